"""Attaching and detaching, and workers and clients that come and go."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import dask
import numpy as np
import pyarrow.parquet as pq
import pytest
from distributed import Client, Scheduler, Worker, WorkerPlugin, wait
from distributed.core import Status

import gpuflow
from benchmarks.holding import most_held_bytes
from gpuflow.cluster import protocol
from gpuflow.cluster.compat.scheduler import SchedulerGate, send_to_worker
from gpuflow.cluster.requests import plugin_of
from gpuflow.errors import ClusterError, DeviceError, GpuflowWarning, InputError, StoreError
from gpuflow.records import Estimate
from tests.cluster.tasks import block, hold_mb, hold_until, identity
from tests.clusters import MB, TIMEOUT_S, ask, attached, host_client, results, rows, wait_until


def outcomes(store):
    return [row["extra"]["outcome"] for row in rows(store, "events", event="run_ended")]


def test_attaching_in_mid_run_takes_over_the_tasks_that_have_not_started(store, signals):
    with host_client(threads=2) as client:
        running = [client.submit(hold_until, signals, 1, pure=False) for _ in range(2)]
        signals.wait("holding", 2)
        later = [client.submit(hold_mb, 150, pure=False) for _ in range(10)]
        with attached(client, store):
            signals.set("go")
            assert most_held_bytes(results(later)) == 150 * MB
            results(running)
    assert len(rows(store, status="ok")) == 10


class Transitions(WorkerPlugin):
    name = "transitions"
    count = 0

    def transition(self, key, start, finish, **kwargs):
        self.count += 1


def test_a_later_run_and_a_later_plugin_still_hear_of_transitions(client, store):
    def resident_keys():
        return ask(
            client, lambda plugin: [key for w in plugin.placement.ledger.workers.values() for key in w.resident_keys]
        )

    with attached(client, store):
        pass
    client.register_plugin(Transitions())
    with attached(client, store):
        future = client.submit(block, 10)
        wait_until(lambda: resident_keys() == [future.key])
        future.release()
        wait_until(lambda: not resident_keys())
    assert all(client.run(lambda dask_worker: dask_worker.plugins["transitions"].count).values())


def test_detaching_in_mid_run_leaves_the_tasks_to_dask(client, store, signals):
    with gpuflow.attach(client, store, backend="host", capacity="200MB"):
        futures = [client.submit(hold_until, signals, 150, pure=False) for _ in range(12)]
        signals.wait("holding")
    signals.wait("holding", 8)
    signals.set("go")
    assert results(futures) == [150 * MB] * 12
    assert {row["status"] for row in rows(store)} == {"lost"}
    assert not {"is_rootish", "decide_worker_non_rootish"} & vars(client.cluster.scheduler).keys()


def test_attaching_twice_joins_the_run(client, store, tmp_path):
    with attached(client, store) as outer:
        with gpuflow.attach(client, store) as inner:
            results([client.submit(identity, 1)])
        with pytest.raises(ClusterError, match="already attached with store="):
            gpuflow.attach(client, tmp_path / "other")
        results([client.submit(identity, 2)])
    outer.close()
    assert [row["run_id"] for row in rows(store)] == [outer.id, inner.id]
    assert outcomes(store) == ["ok"]


def test_an_asynchronous_client_attaches(store):
    async def main():
        async with (
            gpuflow.local_cluster(
                backend="host", processes=False, asynchronous=True, dashboard_address=None
            ) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            async with gpuflow.attach(client, store, backend="host", capacity="200MB") as run:
                spans = await client.gather(client.map(hold_mb, [150, 120, 110]))
                await run.flush()
            await (await gpuflow.attach(client, store, backend="host")).close()
            return spans

    assert most_held_bytes(asyncio.run(asyncio.wait_for(main(), TIMEOUT_S))) == 150 * MB
    assert outcomes(store) == ["ok", "ok"]


def test_a_dead_clients_run_is_sealed(keyless_client, store):
    client = keyless_client
    script = """
        import os, sys, distributed, gpuflow
        client = distributed.Client(sys.argv[1])
        gpuflow.attach(client, sys.argv[2], backend="host")
        client.submit(abs, -1).result()
        os.kill(os.getpid(), 9)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), client.scheduler.address, store]
    assert subprocess.run(command, timeout=TIMEOUT_S).returncode == -signal.SIGKILL
    wait_until(lambda: outcomes(store) == ["client_left"])
    assert results([client.submit(abs, -2)]) == [2]
    assert len(rows(store)) == 1


def test_sigterm_seals_the_store_of_a_scheduler_in_the_same_process(store):
    script = """
        import signal, sys, time, distributed, gpuflow
        client = distributed.Client(gpuflow.local_cluster(backend="host", processes=False, dashboard_address=None))
        gpuflow.attach(client, sys.argv[1], backend="host")
        client.submit(abs, -1).result()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), store]
    assert subprocess.run(command, timeout=TIMEOUT_S).returncode == -signal.SIGTERM
    assert pq.read_table(store / "v1" / "attempts")["status"].to_pylist() == ["ok"]
    assert outcomes(store) == ["interrupted"]


def test_sigkill_of_the_whole_cluster_leaves_what_ran_as_lost_and_not_out_of_memory(store):
    script = """
        import os, sys, time, distributed, gpuflow
        client = distributed.Client(gpuflow.local_cluster(backend="host", processes=False, dashboard_address=None))
        gpuflow.attach(client, sys.argv[1], backend="host")
        client.submit(abs, -1, key="finished").result()
        future = client.submit(time.sleep, 600, key="cut-" + "short")  # the journal has this script too
        time.sleep(600)
    """

    def is_journalled():
        with suppress(FileNotFoundError):  # a segment was sealed meanwhile
            return any(b"cut-short" in path.read_bytes() for path in store.glob("journal/*"))

    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script), store]) as process:
        try:
            wait_until(is_journalled)
        finally:
            process.kill()
    assert {(row["key"], row["status"]) for row in rows(store)} == {("finished", "ok"), ("cut-short", "lost")}


def test_a_killed_worker_and_a_restart_lose_no_result(store, signals):
    with host_client(processes=True) as client, attached(client, store):
        future = client.submit(hold_until, signals, 150)
        signals.wait("holding")
        wait_until(lambda: ask(client, lambda plugin: any(plugin.recorder.running.values())))
        os.kill(*client.run(os.getpid).values(), signal.SIGKILL)
        signals.wait("holding", 2)
        signals.set("go")
        assert future.result(TIMEOUT_S) == 150 * MB
        assert sorted(
            (row["attempt"], row["status"]) for row in wait_until(lambda: rows(store)[1:] and rows(store))
        ) == [
            (1, "lost"),
            (2, "ok"),
        ]
        client.restart(timeout=TIMEOUT_S)
        assert most_held_bytes(results(client.map(hold_mb, [150, 120]))) == 150 * MB


def test_workers_may_join_and_retire(store):
    with host_client(0, 2) as client, attached(client, store):
        arrays = [client.submit(np.full, MB, value, np.uint8) for value in range(8)]
        client.cluster.scale(2)
        wait(arrays, TIMEOUT_S)
        client.wait_for_workers(2, TIMEOUT_S)
        leaving = next(iter(client.who_has(arrays[:1]).values()))
        assert client.retire_workers(leaving)
        assert results(client.map(np.max, arrays)) == list(range(8))
    assert len(rows(store)) == 16


def set_status(dask_worker, status):
    dask_worker.status = status


def test_a_restricted_task_waits_for_a_paused_worker_that_can_hold_it(store):
    with host_client(2, 2, resources={"GPU": 1}) as client, attached(client, store, {"0": "20MB", "1": "200MB"}):
        large = [client.cluster.workers[1].address]
        client.run(set_status, status=Status.paused, workers=large)
        wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.running)) == 1)
        future = client.submit(gpuflow.task(restartable=True)(hold_mb), 100, resources={"GPU": 1})
        wait_until(lambda: rows(store))
        client.run(set_status, status=Status.running, workers=large)
        assert future.result(TIMEOUT_S)[2] == 100 * MB


def test_a_task_waits_for_the_largest_worker_to_be_restarted(store, signals):
    with host_client(2, 2, processes=True) as client, attached(client, store, {"0": "20MB", "1": "200MB"}):
        future = client.submit(gpuflow.task(restartable=True)(hold_until), signals, 100)
        signals.wait("holding")
        os.kill(client.cluster.workers[1].pid, signal.SIGKILL)
        signals.wait("holding", 2)
        signals.set("go")
        assert future.result(TIMEOUT_S) == 100 * MB


def test_recording_from_mid_run_covers_the_tasks_that_have_not_started(store, signals):
    with host_client(threads=1) as client:
        running = client.submit(hold_until, signals, 1)
        signals.wait("holding")
        sent = [client.submit(identity, number, workers=[0]) for number in range(5)]
        wait_until(lambda: sum(map(len, client.processing().values())) == 6)
        with attached(client, store, mode="record"):
            signals.set("go")
            results([running, *sent])
    assert len(rows(store)) == 5


def test_a_run_that_is_never_closed_is_sealed_quietly_at_exit(store):
    script = """
        import sys, distributed, gpuflow
        client = distributed.Client(gpuflow.local_cluster(backend="host", processes=False, dashboard_address=None))
        gpuflow.attach(client, sys.argv[1], backend="host")
        client.submit(abs, -1).result()
    """
    command = [sys.executable, "-c", textwrap.dedent(script), store]
    done = subprocess.run(command, timeout=TIMEOUT_S, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert pq.read_table(store / "v1" / "attempts").num_rows == 1


def test_a_paused_worker_gets_no_tasks(store):
    with host_client(2, 2) as client, attached(client, store):
        paused, other = client.scheduler_info()["workers"]
        client.run(set_status, status=Status.paused, workers=[paused])
        wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.running)) == 1)
        pinned = client.submit(identity, "pinned", workers=paused, key="pinned")
        results(client.map(identity, range(20)))
        client.run(set_status, status=Status.running, workers=[paused])
        results([pinned])
    assert {row["worker"] for row in rows(store) if row["key"] != "pinned"} == {other}


def test_an_adaptive_cluster_scales_for_waiting_tasks(store):
    with host_client(0, 2) as client, attached(client, store):
        client.cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=2)
        assert len(results(client.map(hold_mb, range(1, 20)))) == 19
        wait_until(lambda: not client.nthreads())


def test_dasks_timeout_for_unplaceable_tasks_spares_those_that_wait_their_turn(store):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "400ms"}),
        host_client(threads=1) as client,
        attached(client, store),
    ):
        assert len(results([client.submit(hold_mb, 1, 0.3, pure=False) for _ in range(5)])) == 5
        with pytest.raises(Exception, match=r"no-workers-timeout|timed out"):
            results([client.submit(identity, 1, resources={"absent": 1})])


def test_dasks_timeout_counts_only_from_when_a_task_had_no_worker(store, signals):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "1h"}),
        host_client(threads=1) as client,
        attached(client, store),
    ):
        scheduler = client.cluster.scheduler
        futures = [client.submit(hold_until, signals, 1), client.submit(identity, 1)]
        signals.wait("holding")
        wait_until(lambda: scheduler.unrunnable)

        def check_without_workers(hours_ago):
            scheduler.unrunnable.update({ts: at - 3600 * hours_ago for ts, at in scheduler.unrunnable.items()})
            running, scheduler.running = scheduler.running, set()
            scheduler._check_no_workers()
            scheduler.running = running
            return len(scheduler.unrunnable)

        async def check_twice():
            return check_without_workers(2), check_without_workers(0.9)

        assert client.sync(check_twice) == (1, 1)
        signals.set("go")
        assert results(futures) == [MB, 1]


def test_closing_does_not_wait_for_a_frozen_worker_which_detaches_when_it_wakes(store, monkeypatch):
    monkeypatch.setattr("gpuflow.cluster.registry._FAREWELL_S", 0.2)
    with host_client(processes=True) as client:
        (pid,) = client.run(os.getpid).values()
        try:
            with gpuflow.attach(client, store, backend="host"):
                os.kill(pid, signal.SIGSTOP)
            assert rows(store, "events", event="run_ended") and not rows(store, "events", event="worker_left")
        finally:
            os.kill(pid, signal.SIGCONT)
        assert results([client.submit(identity, 1)]) == [1]
        assert not any(client.run(lambda dask_worker: "gpuflow" in dask_worker.plugins).values())


class HardToReceive:
    def __init__(self, signals, failures):
        self.signals, self.failures = signals, failures

    def __setstate__(self, state):
        vars(self).update(state)
        self.signals.set("received")
        if self.signals.count("received") <= self.failures:
            raise MemoryError("out of memory while receiving")


@pytest.mark.parametrize("failures", [2, 1000])
def test_a_failed_transfer_is_tried_again_and_never_hangs(store, signals, failures):
    with host_client(2, 2) as client, attached(client, store):
        here, there = client.scheduler_info()["workers"]
        sent = client.submit(HardToReceive, signals, failures, workers=there)
        future = client.submit(lambda value: value.failures, sent, workers=here)
        if failures == 2:
            assert future.result(TIMEOUT_S) == 2
        else:
            with pytest.raises(ClusterError, match="times to receive"):
                future.result(TIMEOUT_S)


def test_preloading_attaches_for_the_schedulers_life(store):
    async def main():
        async with (
            Scheduler(
                host="127.0.0.1", dashboard_address="127.0.0.1:0", dashboard=False, preload=["gpuflow"]
            ) as scheduler,
            Worker(scheduler.address, host="127.0.0.1", nthreads=4, preload=["gpuflow"]),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            return await client.gather(client.map(hold_mb, [150, 120, 110]))

    with dask.config.set({"gpuflow": {"store": str(store), "capacity": "200MB", "backend": "host"}}):
        assert most_held_bytes(asyncio.run(asyncio.wait_for(main(), TIMEOUT_S))) == 150 * MB
    assert (len(rows(store)), outcomes(store)) == (3, ["scheduler_closed"])


def test_a_preload_that_fails_closes_the_scheduler():
    async def main():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        await (await Scheduler(**options, preload=["gpuflow"])).finished()
        return "closed"

    with dask.config.set({"gpuflow.capacity": "lots"}):
        assert asyncio.run(asyncio.wait_for(main(), TIMEOUT_S)) == "closed"


def test_another_version_on_a_worker_is_named(store):
    with host_client(processes=True) as client:
        client.run(lambda: setattr(__import__("gpuflow"), "__version__", "0.0.0"))
        with pytest.raises(ClusterError, match=r"is version 0\.0\.0 on worker tls"):
            gpuflow.attach(client, store)


def test_a_changed_private_interface_is_named(client, store, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "decide_worker_non_rootish", lambda task: None)
    with pytest.raises(ClusterError, match=r"lacks Scheduler\.decide_worker_non_rootish\(ts=\)"):
        gpuflow.attach(client, store)


def test_a_failed_attach_leaves_the_cluster_as_it_was(client, store, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Not a directory"):
        gpuflow.attach(client, tmp_path / "file" / "store")
    with pytest.raises(InputError, match="capacity names gpu7, but the devices are 0"):
        gpuflow.attach(client, store, backend="host", capacity={"gpu7": "1GB"})
    assert results([client.submit(identity, 1)]) == [1]
    assert rows(store, "runs") == []


def test_a_store_that_fails_warns_once_and_the_computation_goes_on(client, store):
    with pytest.warns(GpuflowWarning, match="cannot write to the store") as caught, attached(client, store) as run:
        store.rename(store.with_name("moved"))
        store.touch()
        for batch in range(3):
            assert results(client.map(identity, [batch] * 2, pure=False)) == [batch] * 2
            run.flush()
        wait_until(lambda: caught.list)
    messages = [str(warning.message) for warning in caught if warning.category is GpuflowWarning]
    assert len(messages) == len(set(messages))


def test_a_fault_in_learning_warns_and_tasks_still_fit(client, store, monkeypatch):
    monkeypatch.setattr("gpuflow.models.memory.KindLearner.learn", lambda *_: 1 / 0)
    with pytest.warns(GpuflowWarning, match="learning failed") as caught, attached(client, store):
        assert most_held_bytes(results(client.map(hold_mb, [10, 150, 120, 110]))) <= 200 * MB
        wait_until(lambda: caught.list)


def test_a_worker_on_which_gpuflow_fails_to_start_runs_tasks_as_before(client, store, monkeypatch):
    monkeypatch.setattr("gpuflow.cluster.worker.Agent._sample", lambda _: 1 / 0)
    with pytest.raises(DeviceError, match="ZeroDivisionError"):
        gpuflow.attach(client, store)
    assert results([client.submit(identity, 1)]) == [1]


@pytest.mark.parametrize(
    "faulty",
    [
        "placement.Placement.decide",
        "cluster.protocol.GrantLease.__getnewargs__",
        "cluster.protocol.unpack_orders",
        "cluster.attempt.Attempt.__init__",
        "cluster.worker.Agent._watch_attempts",
    ],
)
def test_a_fault_of_gpuflows_detaches_it_and_loses_no_result(client, store, monkeypatch, faulty):
    with pytest.warns(GpuflowWarning, match="has detached") as caught, gpuflow.attach(client, store, backend="host"):
        monkeypatch.setattr(f"gpuflow.{faulty}", lambda *_: 1 / 0)
        assert results(client.map(identity, range(20))) == list(range(20))
        wait_until(lambda: caught.list)


def test_a_task_that_its_worker_took_back_as_the_run_closed_still_runs(store, signals):
    async def revoke_and_close(dask_scheduler):
        plugin = plugin_of(dask_scheduler)
        (lease,) = (each for each in plugin.placement.ledger.leases.values() if each.task.key == "queued")
        orders = [protocol.RevokeLease("queued", lease.id)]
        send_to_worker(dask_scheduler, lease.worker.id, protocol.pack_orders(plugin.run_id, orders))
        await plugin.stop("ok")

    with host_client(threads=2) as client:
        gpuflow.attach(client, store, backend="host")
        (worker,) = client.cluster.workers.values()
        worker.state.nthreads = 1  # so that a task with a lease has to wait there
        running = client.submit(hold_until, signals, 1)
        signals.wait("holding")
        queued = client.submit(identity, 7, key="queued")
        wait_until(lambda: "queued" in worker.state.tasks)
        client.sync(revoke_and_close, client.cluster.scheduler)
        signals.set("go")
        assert results([running, queued]) == [MB, 7]


def test_a_task_that_arrives_with_the_order_to_detach_runs_without_a_limit(client, store, monkeypatch):
    """Nobody would be left to let its lease grow."""
    admit = SchedulerGate.admit

    def admit_and_detach(gate, addresses):
        admit(gate, addresses)
        plugin.registry.dismiss_workers(plugin.run_id)  # in the same batch
        stops.append(asyncio.ensure_future(plugin.stop("ok")))

    gpuflow.attach(client, store, backend="host", capacity="200MB")
    plugin, stops = plugin_of(client.cluster.scheduler), []
    monkeypatch.setattr("gpuflow.cluster.prediction.LivePredictor.estimate", lambda *_: Estimate(MB, MB, 0.1))
    monkeypatch.setattr(SchedulerGate, "admit", admit_and_detach)
    assert results([client.submit(lambda: block(150).nbytes)]) == [150 * MB]
    wait_until(stops[0].done)


def test_a_worker_may_leave_while_the_store_is_sealed(client, store, signals):
    scheduler = client.cluster.scheduler
    with gpuflow.attach(client, store, backend="host"):
        plugin = plugin_of(scheduler)
        running = client.submit(hold_until, signals, 1)
        wait_until(lambda: ask(client, lambda plugin: plugin.snapshot()["running"]))

    async def leave():
        plugin.remove_worker(scheduler, next(iter(scheduler.workers)))

    client.sync(leave)
    signals.set("go")
    assert results([running]) == [MB] and not plugin._has_failed
    assert [row["status"] for row in rows(store)] == ["lost"]
