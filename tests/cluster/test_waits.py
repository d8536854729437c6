"""Blocking and refusing inside an allocator, and the waits that the ledger cannot see."""

import sys
import threading
from contextlib import suppress

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Event, Lock, fire_and_forget, wait

import gpuflow
from tests.cluster.tasks import block, filled, hold_mb, hold_until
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


def test_a_retry_loop_ends_with_the_result_that_it_has_without_gpuflow(client, store):
    def stubborn():
        while True:
            with suppress(MemoryError):
                return block(300).nbytes

    with attached(client, store, probe_patience="20ms"):
        assert results([client.submit(stubborn)]) == [300 * MB]
    assert rows(store)[0]["extra"]["overflow_bytes"] == 300 * MB


def test_a_task_falls_back_as_often_as_it_likes(client, store):
    def by_chunks():
        try:
            return block(500).nbytes
        except MemoryError:
            return block(10).nbytes

    with attached(client, store, probe_patience="20ms"):
        assert results([client.submit(lambda: [by_chunks() for _ in range(6)])]) == [[10 * MB] * 6]


@pytest.mark.parametrize("error", [MemoryError("mine"), ValueError("mine"), RuntimeError("mine is out of memory")])
@pytest.mark.parametrize("is_at_once", [False, True])
def test_a_tasks_own_error_after_a_refusal_stays_its_own(client, store, error, is_at_once):
    def fail():
        try:
            block(500)
        except MemoryError as refusal:
            if is_at_once:
                raise error from refusal
        raise error

    with attached(client, store), pytest.raises(type(error), match="mine"):
        results([client.submit(fail)])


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
    @gpuflow.task(restartable=True)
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


def test_a_blocked_task_that_is_cancelled_runs_to_its_end_as_on_stock_dask(client, store, signals):
    with attached(client, store):
        holder, blocked = block_behind_a_holder(client, signals)
        blocked.cancel()
        wait_until(lambda: ask(client, lambda p: any(ls.is_cancelled for ls in p.placement.ledger.leases.values())))
        signals.set("go")
        results([holder])
    (row,) = rows(store, key="blocked")
    assert (row["status"], row["error"], row["peak_bytes"]) == ("cancelled", None, 100 * MB)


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


PLAIN_LOCK = threading.Lock()


def take_lock_after(signals, name, is_dasks, size_mb):
    array = block(150) if name == "locked" else signals.wait("holding")
    signals.set("holding")
    if name == "locked":
        signals.wait("locked")
    lock = Lock("shared") if is_dasks else PLAIN_LOCK
    assert lock.acquire(timeout=TIMEOUT_S)
    signals.set("locked")
    size_bytes = block(size_mb).nbytes
    lock.release()
    return size_bytes if array is None else array.nbytes


@pytest.mark.parametrize("is_dasks", [False, True])
def test_a_task_blocked_inside_a_lock_that_the_holder_wants_overflows(client, store, signals, is_dasks):
    with attached(client, store, probe_patience="50ms"):
        holder = client.submit(take_lock_after, signals, "locked", is_dasks, 0)
        inside = client.submit(take_lock_after, signals, "holding", is_dasks, 100, key="inside")
        assert results([holder, inside]) == [150 * MB, 100 * MB]
    assert [row["status"] for row in rows(store)] == ["ok", "ok"]
    assert rows(store, key="inside")[0]["extra"]["overflow_bytes"] == 100 * MB


def wait_while_holding(signals, is_busy=False):
    array = block(120)
    signals.set("holding")
    return (signals.work_until("set") if is_busy else Event("set").wait(TIMEOUT_S)), array.nbytes


@pytest.mark.parametrize("is_busy", [False, True], ids=["on an event", "in a busy loop"])
def test_a_task_overflows_when_its_waiter_holds_what_it_needs(client, store, signals, is_busy):
    with attached(client, store, **QUICK):
        waiter = client.submit(wait_while_holding, signals, is_busy)
        signals.wait("holding")
        setter = client.submit(lambda: (block(100).nbytes, Event("set").set(), signals.set("set"))[0], key="setter")
        assert results([setter, waiter])[0] == 100 * MB
    assert rows(store, key="setter")[0]["extra"]["overflow_bytes"] == 100 * MB


def test_an_input_that_has_no_room_beside_its_tasks_waiter_is_read_where_it_was_spilled(client, store, signals):
    def resident_bytes(plugin):
        return sum(worker.resident_bytes for worker in plugin.placement.ledger.workers.values())

    def read(array):
        signals.set("reading")
        signals.wait("measured")
        Event("set").set()
        return int(array[::MB].sum())

    with attached(client, store, **QUICK):
        wait(stored := client.submit(filled, 100, 2), TIMEOUT_S)
        waiter = client.submit(wait_while_holding, signals)
        signals.wait("holding")
        setter = client.submit(read, stored)
        signals.wait("reading")
        assert ask(client, resident_bytes) < MB
        signals.set("measured")
        assert results([setter, waiter])[0] == 200


def test_a_result_that_overflowed_counts_as_spilled(client, store, signals):
    with attached(client, store, **QUICK):
        waiter = client.submit(wait_while_holding, signals)
        signals.wait("holding")
        wait(result := client.submit(filled, 100, 3, key="result"), TIMEOUT_S)
        wait_until(lambda: "result" in client.cluster.workers[0].data.slow)
        Event("set").set()
        assert results([waiter, client.submit(lambda array: int(array[::MB].sum()), result)])[1] == 300
