"""Run, take the advice, and run again at exactly that size."""

import dask.array as da
import numpy as np
import pytest

import gpuflow
from gpuflow.analysis.allocation import recommend_allocation
from gpuflow.analysis.loader import RecordedRun
from tests.clusters import MB, TIMEOUT_S, attached, host_client


@pytest.fixture(scope="module")
def client():
    with host_client(threads=4) as client:
        yield client


def fill(size_bytes):
    return int(np.ones(size_bytes, np.uint8).sum())


def went_smoothly(store):
    attempts = RecordedRun.find(store).attempts
    return not attempts.has_failed.any() and not (attempts.overflow_bytes > 0).any()


def test_the_advice_after_a_refusal_holds_the_task(client, tmp_path):
    with attached(client, tmp_path, "4MB"), pytest.raises(gpuflow.DoesNotFit, match="needs at least 50 MB"):
        client.submit(fill, 50 * MB, pure=False).result(TIMEOUT_S)
    with attached(client, tmp_path, recommend_allocation(tmp_path).least_device_bytes):
        assert client.submit(fill, 50 * MB, pure=False).result(TIMEOUT_S) == 50 * MB
    assert went_smoothly(tmp_path)


def test_a_p2p_shuffle_runs_on_the_smallest_device_at_its_own_size_and_at_four_times_that(client, tmp_path):
    def shuffle(rows, capacity):
        array = da.ones((4 * rows, 1000), chunks=(rows, 1000)).rechunk((-1, 250), method="p2p")
        with attached(client, tmp_path, capacity):
            assert client.compute(array.sum()).result(TIMEOUT_S) == 4000 * rows

    shuffle(500, "500MB")
    for scale, advice in [(scale, recommend_allocation(tmp_path, scale=scale)) for scale in (1, 4)]:
        shuffle(500 * scale, advice.least_device_bytes)
        assert not RecordedRun.find(tmp_path).attempts.has_failed.any()
