"""Tasks that no lease can protect."""

import dask
import dask.array as da
import pytest
from distributed import Event, worker_client

import gpuflow
from benchmarks.holding import most_held_bytes
from gpuflow.errors import GpuflowWarning
from tests.cluster.tasks import hold_mb, identity
from tests.clusters import MB, TIMEOUT_S, attached, host_client, results, rows, wait_until


def through_a_subtask():
    with worker_client() as client:
        return client.submit(identity, 1, pure=False).result(TIMEOUT_S)


def test_after_a_fault_tasks_run_one_to_a_device_until_the_run_closes(client, store, monkeypatch):
    with pytest.warns(GpuflowWarning, match="one to a device"), gpuflow.attach(client, store, backend="host"):
        monkeypatch.setattr("gpuflow.placement.Placement.decide", lambda *_: 1 / 0)
        for _ in range(2):
            assert most_held_bytes(results([client.submit(hold_mb, 1, pure=False) for _ in range(6)])) == MB
        assert results([client.submit(through_a_subtask)]) == [1]
    assert rows(store, "events", event="run_ended")[0]["extra"]["outcome"] == "failed"
    assert results([client.submit(Event("after").wait, TIMEOUT_S), client.submit(Event("after").set)])[0]


def test_after_a_fault_a_task_that_waits_for_another_does_not_hang(store, monkeypatch):
    with (
        host_client(processes=True) as client,
        dask.config.set({"gpuflow.stall-timeout": "500ms"}),
        pytest.warns(GpuflowWarning, match="one to a device"),
        gpuflow.attach(client, store, backend="host"),
    ):
        monkeypatch.setattr("gpuflow.placement.Placement.decide", lambda *_: 1 / 0)
        assert results([client.submit(Event("set").wait, TIMEOUT_S), client.submit(Event("set").set)])[0]


def test_a_late_worker_that_cannot_run_gpuflow_runs_what_only_it_can(client, store, monkeypatch):
    with pytest.warns(GpuflowWarning, match="cannot run on worker") as caught, attached(client, store):
        monkeypatch.setattr("gpuflow.cluster.worker.check_worker", lambda _: 1 / 0)
        pinned = [client.submit(hold_mb, 1, resources={"late": 1}, pure=False) for _ in range(4)]
        spec = client.cluster.new_spec
        client.cluster.new_spec = {**spec, "options": {**spec["options"], "resources": {"late": 8}}}
        client.cluster.scale(2)
        assert most_held_bytes(results(pinned)) == MB
        wait_until(lambda: caught.list)
        columns = da.ones((200, 200), chunks=(50, 200)).rechunk((200, 50), method="p2p")
        assert results([client.compute(columns.sum())]) == [40000]
