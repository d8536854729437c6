"""End to end on a real card."""

from contextlib import contextmanager
from importlib.util import find_spec

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import gpuflow
from tests.clusters import MB, TIMEOUT_S, attached, results, rows
from tests.cuda import work
from tests.devices.lab import about
from tests.fake_gpu import skip_without_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu_client():
    """One worker process. Without dask-cuda it is a plain one."""
    skip_without_gpu()
    with _cluster() as cluster, Client(cluster) as client:
        yield client


@contextmanager
def _cluster():
    if find_spec("dask_cuda"):
        cluster = gpuflow.local_cluster(1, 8, backend="cuda", dashboard_address=None)
    else:
        gpuflow.enable_driver_meter()
        cluster = LocalCluster(n_workers=1, threads_per_worker=8, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster:
        yield cluster


def test_real_kernels_share_the_card_within_its_capacity(gpu_client, store):
    def total(size_bytes):
        return int(gpuflow.array_module().ones(size_bytes, "u1").sum(dtype="i8"))

    sizes = [size * MB for size in (80, 160, 300, 600, 1300, 90, 170, 310, 650, 1200)]
    with attached(gpu_client, store, "2GB", backend="cuda"):
        assert results(gpu_client.map(total, sizes)) == sizes
        assert work.most_held_bytes(results(gpu_client.map(work.hold, sizes))) <= 2000 * MB
        with pytest.raises(gpuflow.DoesNotFit):
            gpu_client.submit(total, 2010 * MB).result(TIMEOUT_S)
    attempts = rows(store, status="ok")
    assert {(row["peak_method"], row["extra"].get("opaque")) for row in attempts} == {("cupy_allocator", None)}
    assert all(row["peak_bytes"] == about(row["features"]["size_bytes"]) for row in attempts)
    assert max(row["concurrency"] for row in attempts) > 1


def test_an_array_three_times_the_capacity_gives_numpys_answer(gpu_client, store):
    pytest.importorskip("numba.cuda", reason="Dask needs it to spill CuPy arrays")
    cupy = pytest.importorskip("cupy")
    values = np.random.default_rng(0).random((6000, 6000))
    on_host = da.from_array(values, chunks=1000)
    with attached(gpu_client, store, "96MB", backend="cuda"):
        x = on_host.map_blocks(lambda block: cupy.asarray(block), meta=cupy.empty((0, 0))).persist()
        assert float((x + x.T).std().compute()) == pytest.approx((values + values.T).std())
    assert rows(store, "events", event="spill")


def test_energy_adds_up_to_the_cards_counter(gpu_client, store):
    with attached(gpu_client, store, None, backend="cuda"):
        results(gpu_client.map(work.hold, [MB] * 4, seconds=1.0, pure=False))
    samples = [row for row in rows(store, "samples") if row["energy_j"] is not None]
    if not samples:
        pytest.skip("this GPU has no energy counter")
    shared_out_j = sum(row["energy_j"] for row in rows(store)) + sum(row["idle_energy_j"] for row in samples)
    assert shared_out_j == pytest.approx(sum(row["energy_j"] for row in samples))


def test_pytorch_tasks_are_metered_at_the_driver(gpu_client, store):
    if not pytest.importorskip("torch").backends.cuda.is_built():
        pytest.skip("this PyTorch has no CUDA")

    def total(count):
        import torch

        return torch.ones(count, device="cuda").sum().item()

    counts = [2**power for power in (24, 23, 22)]
    with attached(gpu_client, store, "2GB", backend="cuda"):
        assert results(gpu_client.map(total, counts)) == counts
    for row in rows(store):
        assert row["peak_method"] == "driver_meter"
        assert row["peak_bytes"] == pytest.approx(4 * row["features"]["count"], abs=22 * 2**20)


def test_an_illegal_access_costs_only_its_own_task(gpu_client, store):
    def store_nowhere():
        source = 'extern "C" __global__ void store(long long at) { *(int *)at = 1; }'
        gpuflow.array_module().RawKernel(source, "store")((1,), (1,), (np.int64(8),))

    with attached(gpu_client, store, "2GB", backend="cuda"), pytest.warns(match="illegal memory access"):
        others = gpu_client.map(work.hold, [MB] * 4, seconds=0.5, pure=False)
        assert "illegal" in str(gpu_client.submit(store_nowhere).exception(TIMEOUT_S))
        assert len(results([*others, gpu_client.submit(work.hold, 2 * MB)])) == 5
