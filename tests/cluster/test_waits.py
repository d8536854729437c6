"""Blocking and refusing inside an allocator, and the waits that the ledger cannot see."""

import sys
from contextlib import suppress

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Event, Lock, fire_and_forget, wait

import gpuflow
from gpuflow.errors import Stalled
from tests.cluster.tasks import block, hold_mb, hold_until
from tests.clusters import MB, TIMEOUT_S, ask, attached, host_client, results, rows, wait_until

QUICK = {"probe_patience": "100ms", "stall_timeout": "1s"}


def wait_for_blocked(client):
    wait_until(
        lambda: ask(client, lambda plugin: any(ls.wanted_bytes for ls in plugin.placement.ledger.leases.values()))
    )


def block_behind_a_holder(client, signals):
    def allocate():
        try:
            return block(100).nbytes
        finally:
            signals.set("released")

    holder = client.submit(hold_until, signals, 150, key="holder")
    signals.wait("holding")
    blocked = client.submit(allocate, key="blocked")
    wait_for_blocked(client)
    return holder, blocked


def test_an_allocation_whose_failure_is_ignored_does_not_crash_the_worker(store):
    def count_values():
        return len(pd.Series(np.arange(MB)).value_counts())

    with host_client(processes=True) as client, attached(client, store, "12MB"):
        with pytest.raises(gpuflow.DoesNotFit):
            results([client.submit(count_values)])
        assert results([client.submit(hold_mb, 5)])
    assert not rows(store, "events", event="worker_left")


def test_a_task_may_recover_by_asking_for_less(client, store):
    def adaptive(size_mb=800):
        while True:
            try:
                return block(size_mb).nbytes
            except MemoryError:
                size_mb /= 2

    with attached(client, store):
        assert results([client.submit(adaptive)]) in ([100 * MB], [200 * MB])


@pytest.mark.parametrize("fallback", [lambda: "fallback", lambda: 1 / 0], ids=["returned", "raised"])
def test_a_fallback_answer_after_a_restart_is_discarded(client, store, signals, fallback):
    def forgiving():
        first = block(80)
        signals.meet("both", 2)
        try:
            return first.nbytes + block(60).nbytes
        except MemoryError:
            pass
        return fallback()

    with attached(client, store, **QUICK):
        assert results([client.submit(forgiving, pure=False) for _ in range(2)]) == [140 * MB] * 2


def test_an_import_overdraws_instead_of_blocking(client, store, signals, tmp_path, monkeypatch):
    (tmp_path / "big_table.py").write_text("import numpy\nSIZE = numpy.empty(100_000_000, 'u1').size\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "big_table", raising=False)
    with attached(client, store):
        holder = client.submit(hold_until, signals, 150)
        signals.wait("holding")
        assert results([client.submit(lambda: __import__("big_table").SIZE, key="importer")]) == [100 * MB]
        signals.set("go")
        results([holder])
    assert rows(store, key="importer")[0]["overdrawn_bytes"] > 0


def test_cancelling_releases_a_blocked_thread(client, store, signals):
    with attached(client, store):
        holder, blocked = block_behind_a_holder(client, signals)
        blocked.cancel()
        wait_until(lambda: rows(store, key="blocked", status="cancelled"))
        signals.set("go")
        results([holder])


def test_detaching_releases_a_blocked_thread(client, store, signals):
    with gpuflow.attach(client, store, backend="host", capacity="200MB"):
        _holder, blocked = block_behind_a_holder(client, signals)
    assert blocked.result(TIMEOUT_S) == 100 * MB


@pytest.mark.parametrize("closing", ["worker", "scheduler"])
def test_closing_releases_a_blocked_thread(client, store, signals, closing):
    gpuflow.attach(client, store, backend="host", capacity="200MB")
    fire_and_forget(block_behind_a_holder(client, signals))
    cluster, worker = client.cluster, client.cluster.workers[0]
    client.close()
    if closing == "worker":
        cluster.sync(worker.close, executor_wait=False)
    else:
        cluster.sync(cluster.scheduler.close)
    signals.wait("released")
    signals.set("go")
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), suppress(OSError):
        cluster.close()  # or it would long try to reach its scheduler


def test_the_unused_lease_of_a_waiting_task_is_lent(client, store):
    waiter = gpuflow.task(peak_bytes="150MB")(lambda: Event("lent").wait(TIMEOUT_S))
    with attached(client, store, **QUICK):
        waiting = client.submit(waiter)
        wait_until(lambda: ask(client, lambda plugin: len(plugin.placement.ledger.leases)))
        assert results([waiting, client.submit(lambda: (block(100), Event("lent").set()) and 1)]) == [True, 1]
    assert {row["status"] for row in rows(store)} == {"ok"}


def wait_for_lock_while_holding(signals):
    array = block(150)
    signals.set("holding")
    signals.wait("locked")
    with Lock("shared"):
        return array.nbytes


def test_a_task_blocked_inside_a_lock_restarts_to_release_it(client, store, signals):
    def allocate_in_lock():
        signals.wait("holding")
        with Lock("shared"):
            signals.set("locked")
            return block(100).nbytes

    with attached(client, store, probe_patience="100ms"):
        futures = [client.submit(wait_for_lock_while_holding, signals), client.submit(allocate_in_lock, key="inside")]
        assert results(futures) == [150 * MB, 100 * MB]
    assert {row["key"] for row in rows(store, status="restarted")} == {"inside"}


LEAKED_LOCKS = []


def allocate_after_bare_acquire(signals):
    signals.wait("holding")
    lock = Lock("shared")
    LEAKED_LOCKS.append(lock)  # or its lease would lapse
    lock.acquire()
    signals.set("locked")
    size_bytes = block(100).nbytes
    lock.release()
    return size_bytes


def test_a_lock_leaked_by_a_restart_ends_in_an_error(store, signals):
    with (
        host_client(processes=True) as client,
        dask.config.set({f"gpuflow.{key}": value for key, value in QUICK.items()}),
        gpuflow.attach(client, store, backend="host", capacity="200MB"),
    ):
        futures = [client.submit(task, signals) for task in (wait_for_lock_while_holding, allocate_after_bare_acquire)]
        with pytest.raises(Stalled, match=r"holds 15\d MB.*bare acquire"):
            futures[0].result(TIMEOUT_S)


def test_a_waiter_that_holds_what_its_setter_needs_ends_in_an_error_that_names_it(client, store, signals):
    def wait_while_holding():
        array = block(120)
        signals.set("holding")
        return Event("never").wait(TIMEOUT_S), array.nbytes

    with attached(client, store, **QUICK):
        waiter = client.submit(wait_while_holding, key="waiter")
        signals.wait("holding")
        with pytest.raises(Stalled, match=r"task waiter holds 12\d MB"):
            results([client.submit(lambda: (block(100), Event("never").set()))])
        Event("never").set()
        wait(waiter, TIMEOUT_S)


def test_a_deadlock_of_tasks_that_may_not_restart_fails_one_and_names_the_other(client, store, signals):
    @gpuflow.task(restartable=False)
    def hold_then_double():
        first = block(80)
        signals.meet("both", 2)
        return first.nbytes + block(60).nbytes

    with attached(client, store, **QUICK):
        futures = [client.submit(hold_then_double, key=key) for key in ("one", "two")]
        wait(futures, TIMEOUT_S)
        failed, finished = sorted(futures, key=lambda future: future.status)
        with pytest.raises(Stalled, match=rf"task {finished.key} holds 8\d MB"):
            failed.result(TIMEOUT_S)
        assert finished.result(TIMEOUT_S) == 140 * MB
    assert signals.count("both") == 2
