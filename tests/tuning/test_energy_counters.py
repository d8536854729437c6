"""A GPU's worker beside a CPU's. The real CuPy and pynvml run over fake hardware, whose GPU draws a steady power."""

import time

import dask
import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster

import gpuflow
from tests.clusters import attached, results, rows
from tests.fake_gpu import POWER_W, Machine, runtime, uuid_of

#: Far above the GPU's, so that no load on the machine makes up for it.
CPU_WATTS = {"host": 1e9}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    environment = Machine.create(tmp_path_factory.mktemp("machine")).environment()
    options = {"host": "127.0.0.1", "nthreads": 2, "dashboard_address": "127.0.0.1:0", "silence_logs": 40}
    scheduler = {"cls": Scheduler, "options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
    with pytest.MonkeyPatch.context() as patch, SpecCluster({}, scheduler) as cluster, Client(cluster) as client:
        for name, variables in (("cpu", {}), ("gpu", environment)):
            # The fake hardware is installed as the interpreter starts, which is before a nanny's `env` applies.
            for variable, value in variables.items():
                patch.setenv(variable, value)
            cluster.worker_spec[name] = {"cls": Nanny, "options": options}
            cluster.scale(len(cluster.worker_spec))
            client.wait_for_workers(len(cluster.worker_spec), timeout=90)
        patch.undo()
        yield client


def library(_):
    time.sleep(0.05)
    return gpuflow.array_module().__name__


def test_a_sweep_runs_on_the_gpu_and_reads_its_counter(client, store):
    gpuflow.sweep(lambda size: library(size), {"size": [1, 2]}, max_runs=1, objective="energy", store=store)
    [run] = rows(store)
    assert run["device_id"] == uuid_of(0)
    assert run["extra"]["sweep"]["watts"] == pytest.approx(POWER_W, rel=0.5)


def test_distribute_weighs_a_counter_against_stated_watts(client, store):
    found = gpuflow.distribute(library, range(20), objective="energy", watts=CPU_WATTS, store=store)
    assert sorted(found) == ["cupy"] * 19 + ["numpy"]


def test_so_does_the_objective_of_an_ordinary_graph(client, store):
    with attached(client, store, None, backend="auto", objective="energy", watts=CPU_WATTS):
        results(client.map(library, range(3), workers=["cpu"], pure=False))
        results(client.map(library, range(40), workers=["gpu"], pure=False))
        assert set(dask.compute(*map(dask.delayed(library), range(10)))) == {"cupy"}


def test_a_timed_call_waits_for_the_kernels_of_other_libraries(client, store):
    def launch(size):
        runtime.launch(lambda: time.sleep(0.2), stream=0)

    gpuflow.sweep(launch, {"size": [1]}, max_runs=1, store=store)
    [run] = rows(store)
    assert run["extra"]["sweep"]["call_s"] >= 0.2
