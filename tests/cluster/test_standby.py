"""Short tasks that fit only one at a time hand their memory on, on a live cluster."""

import time

import numpy as np
import pytest
from distributed.core import Status

import gpuflow
from benchmarks.holding import hold, most_held_bytes
from gpuflow.cluster import protocol
from gpuflow.cluster.prediction import LivePredictor
from gpuflow.cluster.worker import Agent
from gpuflow.placement import Estimate, Placement
from gpuflow.placement.reclaim import Reclaimer
from tests.cluster.tasks import hold_until
from tests.clusters import MB, TIMEOUT_S, ask, attached, results, rows, wait_until


def hold_and_count(number, signals):
    signals.set(str(number))
    return hold(150 * MB, 0.05)


def add_one(array):
    return array + 1


@pytest.fixture
def promoted(monkeypatch):
    """The keys of the tasks that their worker has promoted."""
    keys, usual = [], Placement.promoted

    def note(placement, lease, now_s):
        keys.append(lease.task.key)
        usual(placement, lease, now_s)

    monkeypatch.setattr(Placement, "promoted", note)
    return keys


def test_tasks_follow_each_other_within_the_capacity(client, store, promoted):
    spans = []
    with attached(client, store):
        wait_until(
            lambda: spans.extend(results(client.map(hold, [150 * MB] * 8, seconds=0.05, pure=False))) or promoted
        )
    assert most_held_bytes(spans) == 150 * MB
    taken_over = [row for row in rows(store) if row["key"] in promoted]
    assert all(row["status"] == "ok" and row["first_lease_bytes"] >= 150 * MB for row in taken_over) and taken_over


def test_a_link_of_a_chain_takes_over_the_input_of_the_one_before(client, store, promoted):
    def run_chain():
        link = client.submit(np.zeros, 20 * MB, np.uint8, pure=False)
        for _ in range(8):
            link = client.submit(add_one, link)
        assert client.submit(np.min, link).result(TIMEOUT_S) == 8
        return promoted

    with attached(client, store, capacity="50MB"):
        wait_until(run_chain)


def has_standby(client):
    return ask(client, lambda plugin: bool(plugin.placement.ledger.standbys))


def submit_until_one_stands_by(client, signals):
    futures = []

    def is_one_standing_by():
        if all(future.done() for future in futures):
            futures.extend(client.map(hold_and_count, range(len(futures), len(futures) + 12), signals=signals))
        return has_standby(client)

    wait_until(is_one_standing_by)
    return futures


def test_cancelling_leaves_no_lease_and_runs_nothing_twice(client, store, signals):
    with attached(client, store):
        futures = submit_until_one_stands_by(client, signals)
        client.cancel(futures)
        assert results([client.submit(hold, 150 * MB, 0)])
    assert max(signals.count(str(number)) for number in range(len(futures))) == 1


def test_detaching_lets_every_task_run_once(client, store, signals):
    with gpuflow.attach(client, store, backend="host", capacity="200MB"):
        futures = submit_until_one_stands_by(client, signals)
    results(futures)
    assert {signals.count(str(number)) for number in range(len(futures))} == {1}


@pytest.fixture
def patience(monkeypatch):
    """A task stands by until this is undone, however slow the machine."""
    monkeypatch.setattr(LivePredictor, "estimate", lambda *_: Estimate(151 * MB, 151 * MB, 0.1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpuflow.placement.standby.QUEUE_AHEAD_S", TIMEOUT_S)
        patch.setattr(Reclaimer, "revoke", lambda *_: None)
        yield patch


def submit_pair(client, signals):
    """Returns the future that runs until `go`, and the one that stands by."""
    first = client.submit(hold_until, signals, 150, key="first")
    signals.wait("holding")
    second = client.submit(hold_until, signals, 150, key="second")
    (worker,) = client.cluster.workers.values()
    wait_until(lambda: len(worker.state.executing) == 2 and has_standby(client))
    return first, second


def test_a_task_that_was_taken_back_is_recorded_with_its_whole_wait(client, store, signals, patience):
    with attached(client, store):
        futures = submit_pair(client, signals)
        stood_by_at = time.time()
        patience.undo()
        wait_until(lambda: ask(client, lambda plugin: len(plugin.placement.pending)))
        signals.set("go")
        results(futures)
    (row,) = rows(store, key="second")
    assert row["ready_at"].timestamp() < stood_by_at and row["wait_reason"] == "memory"


def test_it_does_not_start_on_a_worker_that_has_paused(client, store, signals, patience):
    (worker,) = client.cluster.workers.values()
    with attached(client, store):
        first, second = submit_pair(client, signals)
        client.run(lambda dask_worker: setattr(dask_worker, "status", Status.paused))
        signals.set("go")
        results([first])
        wait_until(lambda: not worker.state.executing)
        started_count = signals.count("holding")
        client.run(lambda dask_worker: setattr(dask_worker, "status", Status.running))
        results([second])
    assert (started_count, signals.count("holding")) == (1, 2)


def test_it_does_not_start_once_dask_has_cancelled_it(client, store, signals, patience, monkeypatch):
    (worker,) = client.cluster.workers.values()
    late, obey = [], Agent._obey

    def delay_cancellation(agent, order):
        late.append((agent, order)) if isinstance(order, protocol.CancelTask) else obey(agent, order)

    monkeypatch.setattr(Agent, "_obey", delay_cancellation)
    with attached(client, store):
        first, second = submit_pair(client, signals)
        second.cancel()
        wait_until(lambda: late and worker.state.tasks[second.key].state == "cancelled")
        signals.set("go")
        results([first])
        wait_until(lambda: not worker.state.executing)
        worker.loop.add_callback(obey, *late[0])
    assert signals.count("holding") == len(rows(store)) == 1
