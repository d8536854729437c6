"""Short tasks that fit only one at a time hand their memory on, on a live cluster."""

import numpy as np
import pytest

import gpuflow
from benchmarks.holding import hold, most_held_bytes
from gpuflow.placement import Placement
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
