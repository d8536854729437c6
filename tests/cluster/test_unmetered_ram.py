"""Tasks and results whose RAM is not NumPy's, on a worker with a process of its own."""

import json
import time

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import wait

import gpuflow
from gpuflow.analysis.allocation import recommend_allocation
from gpuflow.store import write_sealed
from tests.clusters import MB, TIMEOUT_S, attached, host_client, results, rows
from tests.unmetered import HOLD_S, SLACK_BYTES, check_second_run, hold_bytes, judged
from workflows import svd


@pytest.fixture(scope="module")
def client():
    with host_client(processes=True) as client:
        yield client


def read_frame(path):
    frame = pd.read_parquet(path)
    time.sleep(HOLD_S)
    return len(frame)


def boost(row_count):
    import xgboost

    inputs = np.random.default_rng(0).random((row_count, 20), dtype="f4")
    matrix = xgboost.DMatrix(inputs, inputs[:, 0])
    model = xgboost.train({"nthread": 1}, matrix, 1)
    time.sleep(HOLD_S)
    return model.num_boosted_rounds()


def test_bytes_share_a_device_within_its_capacity(client, tmp_path):
    check_second_run(client, tmp_path, hold_bytes, 60 * MB, least_bytes=55 * MB, capacity_bytes=200 * MB)
    samples = [sample["extra"] for sample in rows(tmp_path, "samples")]
    assert max(each["peak_rss_bytes"] for each in samples) - min(each["rss_bytes"] for each in samples) > 55 * MB
    assert recommend_allocation(tmp_path).ram_bytes > max(each["peak_rss_bytes"] for each in samples)


def test_arrows_readers_share_a_device_within_its_capacity(client, tmp_path):
    path = tmp_path / "frame.parquet"
    pd.DataFrame(np.random.default_rng(0).random((MB, 6)), columns=list("abcdef")).to_parquet(path)
    check_second_run(client, tmp_path / "store", read_frame, path, least_bytes=40 * MB, capacity_bytes=600 * MB)


def test_xgboosts_training_shares_a_device_within_its_capacity(client, tmp_path):
    pytest.importorskip("xgboost")
    check_second_run(client, tmp_path, boost, 150_000, least_bytes=30 * MB, capacity_bytes=200 * MB)


def test_lapacks_copies_keep_the_svd_within_its_capacity(client, tmp_path):
    graph = svd.build(2.0, workdir=tmp_path)
    svd.check(dask.compute(*graph))
    judged(client, tmp_path / "store", 170 * MB, lambda: dask.compute(*graph))
    rise_bytes, attempts = judged(client, tmp_path / "store", 170 * MB, lambda: svd.check(dask.compute(*graph)))
    assert "process_rss" in {row["peak_method"] for row in attempts}
    assert rise_bytes <= 170 * MB + SLACK_BYTES


def test_the_false_zeros_of_an_older_store_do_not_crowd_the_device(client, tmp_path):
    def run(count):
        return results([client.submit(hold_bytes, 60 * MB, pure=False) for _ in range(count)])

    [row] = judged(client, tmp_path / "new", 200 * MB, lambda: run(1))[1]
    kept = {name: row[name] for name in ("kind", "kind_version", "backend", "status", "features", "duration_s")}
    zero = {**kept, "run_id": "old", "peak_bytes": 0, "peak_method": "numpy_allocator", "peak_is_lower_bound": False}
    write_sealed(tmp_path / "old", "old", {"attempts": [{**zero, "attempt_id": f"old-{i}"} for i in range(40)]})
    with dask.config.set({"gpuflow.probe-patience": TIMEOUT_S}):
        rise_bytes, attempts = judged(client, tmp_path / "old", 200 * MB, lambda: run(8))
    assert attempts[0]["predicted_bytes"] == 0 and attempts[0]["extra"]["probe"]
    assert rise_bytes <= 200 * MB + SLACK_BYTES


def test_results_that_numpy_does_not_own_are_resident_and_spill(client, tmp_path):
    with attached(client, tmp_path, "200MB"):
        futures = []
        for index in range(8):
            futures.append(client.submit(lambda index: {"data": bytes([index]) * (40 * MB)}, index))
            wait(futures, TIMEOUT_S)
        assert results(client.map(lambda value: value["data"][-1], futures)) == list(range(8))
    spills = gpuflow.read(tmp_path, "events").to_pylist()
    assert sum(json.loads(row["extra"])["bytes"] for row in spills if row["event"] == "spill") >= 120 * MB
