"""An added worker leaves without costing a result or a task."""

import threading

import pytest
from distributed import Event, wait

from gpuflow.cluster.compat import scheduler as retiring
from tests.clusters import TIMEOUT_S, attached, host_client, rows, wait_until


def work_until(started, may_end):
    started.set()
    assert may_end.wait(TIMEOUT_S)
    return "done"


@pytest.fixture
def pair(store):
    with host_client(2, processes=True) as client, attached(client, store):
        yield client, *client.nthreads()


def retire(client, address, *, may_abandon_tasks=False):
    return client.sync(retiring.retire, client.cluster.scheduler, address, lambda: may_abandon_tasks)


def test_it_finishes_its_task_and_hands_the_result_over(pair, store):
    client, leaving, staying = pair
    started, may_end = Event(), Event()
    future = client.submit(work_until, started, may_end, workers=[leaving], allow_other_workers=True)
    assert started.wait(TIMEOUT_S)
    retirement = threading.Thread(target=retire, args=(client, leaving))
    retirement.start()
    wait_until(lambda: len(client.cluster.scheduler.running) == 1)
    may_end.set()
    retirement.join(TIMEOUT_S)
    wait_until(lambda: list(client.nthreads()) == [staying])
    assert future.result(TIMEOUT_S) == "done"
    assert [row["worker"] for row in wait_until(lambda: rows(store))] == [leaving]


def test_an_abandoned_task_starts_again_elsewhere_without_blame(pair):
    client, leaving, _ = pair
    started, may_end = Event(), Event()
    future = client.submit(work_until, started, may_end, workers=[leaving], allow_other_workers=True)
    assert started.wait(TIMEOUT_S)
    assert retire(client, leaving, may_abandon_tasks=True)
    may_end.set()
    assert future.result(TIMEOUT_S) == "done" and not client.cluster.scheduler.tasks[future.key].suspicious


def test_it_stays_and_works_on_if_a_result_cannot_move(pair, monkeypatch):
    client, leaving, _ = pair
    monkeypatch.setattr(retiring, "_MOVING_TIMEOUT_S", 1.0)
    lock = client.submit(threading.Lock, workers=[leaving])
    wait(lock, TIMEOUT_S)
    assert not retire(client, leaving)
    assert client.submit(lambda lock: lock.locked(), lock, workers=[leaving]).result(TIMEOUT_S) is False
