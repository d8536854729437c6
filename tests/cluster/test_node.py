"""A node's cores and RAM, and clusters that grow for the want of them."""

import sys

import pytest
from distributed import get_worker

import gpuflow
from benchmarks.holding import most_held_bytes
from gpuflow.devices.node import NodeLimits
from tests.cluster.tasks import block
from tests.clusters import MB, attached, gpuflow_command, host_client, results, rows, wait_until


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr("gpuflow.cluster.worker.node_limits", lambda: NodeLimits(4, 10**12))


def test_programs_keep_to_the_nodes_cores_and_the_commands_say_that_they_waited(four_cores, store):
    program = [sys.executable, "-S", "-c", "import time; time.sleep(0.2)"]
    with host_client(2) as client, attached(client, store):
        results(client.compute([gpuflow.command(program, devices=0, threads=2) for _ in range(6)]))
    spans = [(row["started_at"], row["ended_at"], row["extra"]["threads"]) for row in rows(store)]
    assert most_held_bytes(spans) == 4
    assert "cores" in gpuflow_command("explain", "--store", store).stdout
    assert "waited for their node's cores" in gpuflow_command("simulate", "--store", store).stdout


def test_an_adaptive_cluster_grows_while_tasks_wait_for_memory_and_shrinks_afterwards(store, signals):
    def work(_):
        array = block(150)
        signals.set("holding")
        signals.work_until("go")
        return array.nbytes and get_worker().name

    with host_client() as client, attached(client, store):
        client.cluster.adapt(minimum=1, maximum=2, interval="100ms", target_duration="100ms")
        futures = client.map(gpuflow.task(peak_bytes=150 * MB)(work), range(2))
        signals.wait("holding", 2)
        signals.set("go")
        assert len(set(results(futures))) == 2
        del futures
        wait_until(lambda: len(client.cluster.scheduler.workers) == 1)
