"""Dask's private names: each is checked, none is created, and detaching gives all back."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from distributed.protocol import core
from distributed.stealing import WorkStealing

import gpuflow
from gpuflow.cluster.compat import override
from gpuflow.errors import ClusterError, DeviceError
from tests.clusters import attached, host_client, results


def test_an_override_creates_no_name():
    target = SimpleNamespace()
    with pytest.raises(ClusterError, match=r"lacks SimpleNamespace\.gone"):
        override(ExitStack(), target, "gone", print)
    assert not vars(target)


def test_a_renamed_hook_of_work_stealing_is_named(client, store, monkeypatch):
    monkeypatch.delattr(WorkStealing, "steal_time_ratio")
    with pytest.raises(ClusterError, match=r"lacks WorkStealing\.steal_time_ratio"):
        gpuflow.attach(client, store)


def test_a_name_that_a_worker_lacks_is_named(client, store, monkeypatch):
    monkeypatch.delattr("distributed.shuffle._core.ShuffleRun.heartbeat")
    with pytest.raises(DeviceError, match=r"lacks distributed\.shuffle\._core:ShuffleRun\.heartbeat"):
        gpuflow.attach(client, store)


@pytest.mark.parametrize("memory_limit", ["4GB", None])
def test_detaching_undoes_every_override(store, memory_limit):
    with host_client(memory_limit=memory_limit) as client:
        scheduler, (worker,) = client.cluster.scheduler, client.cluster.workers.values()

        def hooks():
            owners = (scheduler, scheduler.extensions["stealing"], worker, core)
            return [
                [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners],
                [stream.interval for stream in (worker.batched_stream, *scheduler.stream_comms.values())],
                worker.handlers["get_data"],
                id(worker.data),
                set(scheduler.plugins),
            ]

        before = hooks()
        with attached(client, store):
            assert results([client.submit(abs, -1)]) == [1]
            assert hooks() != before
        assert hooks() == before
