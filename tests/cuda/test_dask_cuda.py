"""The real dask-cuda, at the Dask that it pins, on fake GPUs."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from distributed import Client

from tests.clusters import MB, TIMEOUT_S, results, rows, wait_until
from tests.cuda import work
from tests.cuda.clusters import process
from tests.devices.lab import about
from tests.fake_gpu import CONTEXT_BYTES, card, uuid_of

pytestmark = pytest.mark.skipif(find_spec("dask_cuda") is None, reason="dask-cuda is not installed")


def run_script(machine, store, scenario, capacity="", **options):
    command = [sys.executable, "-m", "tests.cuda.dask_cuda_script", store, scenario, capacity, json.dumps(options)]
    environment = machine.environment(DASK_TEMPORARY_DIRECTORY=str(machine.folder))
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * TIMEOUT_S)


def printed_by(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_local_cluster_has_each_gpu_once_however_many_workers_are_on_it(machine, store):
    machine.reset(card(0, 300 * MB), card(1, 500 * MB))
    found = printed_by(run_script(machine, store, "pack", workers_per_device=2))
    assert (found["cluster"], found["workers"]) == ("LocalCUDACluster", 4)
    assert sorted(row["device_id"] for row in rows(store, "devices")) == [uuid_of(0), uuid_of(1)]
    for gpu, total_bytes in (("0", 300 * MB), ("1", 500 * MB)):
        spans = [span for span in found["spans"] if span[3] == gpu]
        assert not spans or work.most_held_bytes(spans) <= total_bytes - 2 * CONTEXT_BYTES
    assert len(rows(store, status="ok", backend="cuda", peak_method="cupy_allocator")) == 6


@pytest.mark.parametrize("device_memory_limit", ["default", None])
def test_results_spill_through_its_device_to_host_buffer(machine, store, device_memory_limit):
    found = printed_by(run_script(machine, store, "spill_and_use", "50MB", device_memory_limit=device_memory_limit))
    assert found["pairs"] == [[["cupy", 12 * MB, each, each] for each in (fill, 7 - fill)] for fill in range(8)]
    assert found["gathered"] == list(range(8))
    ((buffer, on_device),) = found["buffers"]
    assert buffer == "DeviceHostFile" and on_device <= 4
    assert rows(store, "events", event="spill")
    assert max(row["used_bytes"] for row in rows(store, "samples")) <= 50 * MB


def test_the_maximum_of_its_rmm_pool_bounds_the_worker(machine, store):
    found = printed_by(run_script(machine, store, "pack", rmm_pool_size="100MB", rmm_maximum_pool_size="400MB"))
    assert work.most_held_bytes(found["spans"]) <= 400 * MB
    (device,) = rows(store, "devices")
    assert (device["capacity_bytes"], device["extra"]["upstream"]) == (about(400 * MB), "rmm")
    assert not rows(store, status="oom")


def test_its_managed_memory_is_refused_by_name(machine, store):
    done = run_script(machine, store, "pack", rmm_managed_memory=True)
    assert done.returncode and "refuses managed memory" in done.stderr.splitlines()[-1]


def test_dask_cuda_worker_joins_a_scheduler_that_preloads_gpuflow(machine, store):
    contact = machine.folder / "scheduler.json"
    environment = machine.environment(DASK_GPUFLOW__STORE=str(store), DASK_GPUFLOW__HEADROOM="30MB")
    common = ["--scheduler-file", contact, "--host", "127.0.0.1", "--preload", "gpuflow", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    with (
        process(["dask", "scheduler", "--port", "0", *common], environment, machine.folder),
        process(["dask", "cuda", "worker", "--nthreads", "4", *common], environment, machine.folder),
        Client(scheduler_file=contact, timeout=TIMEOUT_S) as client,
    ):
        assert results([client.submit(work.meet, 300 * MB, name, "abc") for name in "abc"]) == [300 * MB] * 3
        wait_until(lambda: len(rows(store, status="ok")) == 3)
    for row in rows(store, status="ok"):
        assert (row["device_id"], row["peak_bytes"]) == (uuid_of(0), about(300 * MB))


def test_the_real_rmm_has_what_its_stand_in_has():
    rmm = pytest.importorskip("rmm")
    used = {
        "PoolMemoryResource": ["pool_size", "get_upstream"],
        "StatisticsResourceAdaptor": ["allocation_counts", "push_counters", "pop_counters"],
        "LimitingResourceAdaptor": ["get_allocation_limit"],
        "ArenaMemoryResource": [],
        "CudaAsyncMemoryResource": [],
        "ManagedMemoryResource": [],
    }
    for name, members in used.items():
        assert getattr(rmm.mr, name).__name__ == name
        assert set(members) <= set(dir(getattr(rmm.mr, name)))
    assert rmm.DeviceBuffer.__module__.startswith("rmm.") and callable(rmm.pylibrmm.stream.Stream)
    assert callable(rmm.register_reinitialize_hook)
    driver = pytest.importorskip("cuda.bindings.driver")
    assert driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
