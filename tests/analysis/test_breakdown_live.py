"""The facts that a breakdown and a task's name rest on, from a real cluster."""

import dask.array as da
import numpy as np

from gpuflow.analysis.breakdown import breakdown
from gpuflow.analysis.loader import RecordedRun
from tests.clusters import TIMEOUT_S, attached, host_client, rows


def test_a_fetch_is_timed_and_a_step_is_named_after_its_line(tmp_path):
    with host_client(2, threads=1) as client, attached(client, tmp_path, "100MB"):
        here, there = client.nthreads()
        made = client.submit(np.ones, 10**5, workers=here)
        client.submit(np.sum, made, key="near", workers=here).result(TIMEOUT_S)
        client.submit(np.max, made, key="far", workers=there).result(TIMEOUT_S)
        client.compute(da.arange(8, chunks=2).cumsum(0)).result(TIMEOUT_S)
    assert ["fetch_s" in rows(tmp_path, key=key)[0]["extra"] for key in ("near", "far")] == [False, True]
    assert {part.name: part.task_s for part in breakdown(RecordedRun.find(tmp_path)).parts}["transfers"] is not None
    assert any(row["function"].startswith("cumsum@test_breakdown_live.py:") for row in rows(tmp_path))
