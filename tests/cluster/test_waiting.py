"""A snapshot's reasons for waiting are those that the tasks' records get."""

from collections import Counter

import dask
import pytest
from distributed import Event

from tests.clusters import TIMEOUT_S, ask, attached, host_client, results, rows, wait_until


def block(index, event):
    return event.wait(TIMEOUT_S)


def await_queue(client, running, **reasons):
    def figures(plugin):
        return [plugin.snapshot()[name] for name in ("running", "waiting", "wait_reasons")]

    wait_until(lambda: ask(client, figures) == [running, sum(reasons.values()), reasons])


@pytest.mark.parametrize("saturation", [1.1, float("inf")], ids=["on the scheduler", "on the worker"])
def test_record_mode_counts_dask_s_queue(store, saturation):
    with (
        dask.config.set({"distributed.scheduler.worker-saturation": saturation}),
        host_client(threads=2) as client,
        attached(client, store, mode="record"),
    ):
        futures = client.map(block, range(12), event=(release := Event()))
        await_queue(client, 2, threads=10)
        homeless = client.submit(abs, -1, workers=["nobody"])
        await_queue(client, 2, threads=10, no_worker=1)
        homeless.cancel()
        await_queue(client, 2, threads=10)
        release.set()
        results(futures)
        await_queue(client, 0)
    assert Counter(row["wait_reason"] for row in rows(store)) == {None: 2, "threads": 10}


def test_record_mode_counts_tasks_that_wait_for_resources(store):
    with host_client(threads=4, resources={"licence": 1}) as client, attached(client, store, mode="record"):
        futures = client.map(block, range(3), event=(release := Event()), resources={"licence": 1})
        await_queue(client, 1, resources=2)
        release.set()
        results(futures)
    assert Counter(row["wait_reason"] for row in rows(store)) == {None: 1, "resources": 2}


def test_a_reason_that_no_longer_holds_is_not_shown(store):
    with host_client(threads=2) as client, attached(client, store, probe_patience="1h"):
        first, rest = Event(), Event()
        futures = [client.submit(block, -1, first, priority=1), *client.map(block, range(40), event=rest)]
        wait_until(lambda: ask(client, lambda plugin: plugin.snapshot()["running"]))
        first.set()
        wait_until(lambda: ask(client, lambda plugin: plugin.snapshot()["wait_reasons"].keys() == {"threads"}))
        rest.set()
        results(futures)
    assert Counter(row["wait_reason"] for row in rows(store)).most_common(1)[0][0] == "threads"
