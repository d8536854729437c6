"""All of Dask works as it does without gpuflow."""

import asyncio
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import (
    Event,
    Lock,
    Queue,
    Reschedule,
    Semaphore,
    get_client,
    get_worker,
    rejoin,
    secede,
    wait,
    worker_client,
)

import gpuflow
from benchmarks.holding import most_held_bytes
from tests.cluster.tasks import block, hold_mb, hold_until, identity
from tests.clusters import MB, TIMEOUT_S, ask, attached, host_client, results, rows, wait_until


def where(*_):
    return get_worker().address


def test_errors_keep_their_type_and_traceback(client, store):
    def broken():
        raise KeyError("missing")

    with attached(client, store):
        future = client.submit(broken)
        with pytest.raises(KeyError, match="missing"):
            client.submit(identity, future).result(TIMEOUT_S)
        assert traceback.extract_tb(future.traceback())[-1].name == "broken"
    assert [(row["status"], row["error"]) for row in rows(store)] == [("error", "KeyError: 'missing'")]


def test_a_tasks_own_memory_error_is_not_retried(client, store):
    def give_up():
        raise MemoryError("my own")

    with attached(client, store), pytest.raises(MemoryError, match="my own"):
        results([client.submit(give_up)])
    assert len(rows(store)) == 1


def test_retries_are_attempts_of_one_key(client, store, signals):
    def flaky():
        signals.set("tried")
        return 1 / max(signals.count("tried") - 2, 0)

    with attached(client, store):
        assert results([client.submit(flaky, retries=2)]) == [1]
    assert sorted((row["attempt"], row["status"]) for row in rows(store)) == [(1, "error"), (2, "error"), (3, "ok")]


def test_a_task_may_reschedule_itself(client, store, signals):
    def hesitate():
        signals.set("tried")
        if signals.count("tried") < 3:
            raise Reschedule
        return "done"

    with attached(client, store):
        assert results([client.submit(hesitate)]) == ["done"]


def test_a_cancelled_task_keeps_its_lease_until_its_thread_ends(client, store, signals):
    with attached(client, store):
        running = client.submit(hold_until, signals, 150, key="running")
        signals.wait("holding")
        running.cancel()
        following = client.submit(lambda: (block(150), signals.count("go"))[1])
        wait_until(lambda: ask(client, lambda p: any(ls.wanted_bytes for ls in p.placement.ledger.leases.values())))
        signals.set("go")
        assert following.result(TIMEOUT_S) == 1
    assert rows(store, key="running")[0]["status"] == "cancelled"


def test_a_cancelled_task_that_is_submitted_again_runs_once(client, store, signals):
    with attached(client, store):
        first = client.submit(hold_until, signals, 150, key="same")
        signals.wait("holding")
        first.release()
        wait_until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        again = client.submit(hold_until, signals, 150, key="same")
        wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        signals.set("go")
        assert again.result(TIMEOUT_S) == 150 * MB
    assert signals.count("holding") == len(rows(store)) <= 2


def test_cancelling_waiting_tasks_leaves_no_trace(client, store, signals):
    with attached(client, store, probe_patience="1h"):
        futures = [client.submit(hold_until, signals, 150, pure=False) for _ in range(20)]
        signals.wait("holding")
        client.cancel(futures)
        wait_until(lambda: ask(client, lambda plugin: not plugin.placement.pending))
        signals.set("go")
    assert len(rows(store)) == 1


def test_priorities_decide_the_order(store, signals):
    with host_client(threads=1) as client, attached(client, store):
        blocker = client.submit(hold_until, signals, 1)
        signals.wait("holding")
        futures = [client.submit(hold_mb, 1, 0, priority=priority, pure=False) for priority in (2, 5, 1, 4, 3)]
        wait_until(lambda: ask(client, lambda plugin: len(plugin.placement.pending) == 5))
        signals.set("go")
        starts = [span[0] for span in results([*futures, blocker])[:5]]
    assert np.argsort(starts).tolist() == [1, 3, 4, 0, 2]


def test_worker_restrictions_hold(store):
    with host_client(2, 2) as client, attached(client, store):
        for address, info in client.scheduler_info()["workers"].items():
            for name in (address, info["name"]):
                assert set(results(client.map(where, range(6), workers=[name], pure=False))) == {address}
        assert results([client.submit(where, workers="tcp://127.0.0.1:1", allow_other_workers=True)])


def test_resources_hold_and_a_missing_one_waits_for_its_worker(store):
    with host_client(resources={"licence": 2}) as client, attached(client, store):
        spans = results([client.submit(hold_mb, 1, resources={"licence": 1}, pure=False) for _ in range(12)])
        assert most_held_bytes(spans) <= 2 * MB
        future = client.submit(identity, 1, resources={"rare": 1})
        assert results([client.submit(identity, 2)]) == [2] and not future.done()
        client.run(lambda dask_worker: asyncio.ensure_future(dask_worker.set_resources(rare=1)) and None)
        assert future.result(TIMEOUT_S) == 1


def fibonacci(number):
    if number < 2:
        return number + block(5).size * 0
    with worker_client() as client:
        return sum(client.gather([client.submit(fibonacci, number - back) for back in (1, 2)]))


def test_tasks_may_launch_tasks(store):
    with host_client(threads=2, processes=True) as client, attached(client, store, probe_patience="1h"):
        assert results([client.submit(fibonacci, 7)]) == [13]

        def by_hand():
            future = get_client().submit(hold_mb, 100)
            secede()
            size_bytes = future.result(TIMEOUT_S)[2]
            rejoin()
            return size_bytes

        assert results([client.submit(by_hand)]) == [100 * MB]
        # The task's allocator reaches the event loop through context variables, where it must never block.
        assert results([client.submit(lambda: get_client().submit(np.ones, MB).result(TIMEOUT_S).sum())]) == [MB]


def test_coroutines_run_and_their_peak_is_unknown(client, store):
    async def double(value):
        await asyncio.sleep(0.01)
        return 2 * value

    with attached(client, store):
        assert results(client.map(double, range(5))) == [0, 2, 4, 6, 8]
    assert {(row["status"], row["peak_bytes"]) for row in rows(store)} == {("ok", None)}


def test_tasks_on_another_executor_run(store):
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        host_client(executor={"processes": pool}) as client,
        attached(client, store),
        dask.annotate(executor="processes"),
    ):
        assert results([client.submit(abs, -3)]) == [3]


class Tally:
    def __init__(self):
        self.counts = np.zeros(MB)

    def add(self):
        self.counts = self.counts + 1
        return self.counts[0]


def test_actors_work(client, store):
    with attached(client, store):
        tally = client.submit(Tally, actor=True).result(TIMEOUT_S)
        assert [tally.add().result(TIMEOUT_S) for _ in range(3)] == [1, 2, 3]
        assert results([client.submit(lambda actor: actor.add().result(TIMEOUT_S), tally)]) == [4]


def test_scatter_replicate_and_rebalance_work(store):
    with host_client(2, 2) as client, attached(client, store):
        arrays = client.scatter([np.full(MB, value, np.uint8) for value in range(4)], broadcast=True)
        client.replicate(arrays, 1)
        client.rebalance()
        assert results(client.map(np.max, arrays)) == [0, 1, 2, 3]


def test_p2p_shuffle_and_rechunk_work(store):
    values = np.random.default_rng(0).random((600, 600))
    frame = pd.DataFrame({"key": np.arange(6000) * 7919 % 101, "value": values.ravel()[:6000]})
    with host_client(2, 2) as client, attached(client, store):
        rechunked = da.from_array(values, chunks=(100, 600)).rechunk((600, 100), method="p2p")
        np.testing.assert_array_equal(client.compute(rechunked).result(TIMEOUT_S), values)
        shuffled = dd.from_pandas(frame, npartitions=6).shuffle("key", shuffle_method="p2p")
        pd.testing.assert_frame_equal(client.compute(shuffled).result(TIMEOUT_S).sort_index(), frame)


def test_xarray_and_bags_work(client, store):
    field = xr.DataArray(np.random.default_rng(0).random((48, 50)), {"time": np.arange(48) % 12}, ("time", "x"))
    with attached(client, store):
        xr.testing.assert_allclose(field.chunk(time=12).groupby("time").mean().compute(), field.groupby("time").mean())
        assert db.range(100, npartitions=5).map(abs).sum().compute() == 4950


def test_locks_semaphores_and_queues_work(store):
    def locked(guard):
        with guard:
            return hold_mb(1, 0.01)

    with host_client(processes=True) as client, attached(client, store):
        for guard, holders in ((Lock("one"), 1), (Semaphore(2, "two"), 2)):
            assert (
                most_held_bytes(results([client.submit(locked, guard, pure=False) for _ in range(8)])) <= holders * MB
            )
        queue = Queue()
        taking = client.submit(lambda: queue.get(TIMEOUT_S))
        assert results([taking, client.submit(lambda: queue.put(7))])[0] == 7


def test_as_many_tasks_as_threads_can_wait_for_each_other(client, store, signals):
    def meet(number):
        Event(f"here-{number}").set()
        return all(Event(f"here-{other}").wait(TIMEOUT_S) for other in range(8))

    with attached(client, store, probe_patience="100ms"):
        assert results(client.map(meet, range(8))) == [True] * 8
        wait([client.submit(signals.meet, "files", 8, pure=False) for _ in range(8)], TIMEOUT_S)
    assert {row["status"] for row in rows(store)} == {"ok"}


def test_an_error_that_is_not_valid_text_reaches_the_client(client, store):
    def parse():
        raise ValueError(os.fsdecode(b"cannot parse caf\xe9.dat"))

    with attached(client, store), pytest.raises(ValueError, match="cannot parse caf"):
        results([client.submit(parse)])
    assert [row["status"] for row in rows(store)] == ["error"]


def read_lines():
    try:
        raise OSError("a bad line")
    except OSError as error:
        yield error
    yield "the next line"


READERS = []


def raise_first_line():
    READERS.append(read_lines())
    raise next(READERS[-1])


def test_an_error_leaves_a_shared_generator_open(client, store):
    with attached(client, store), pytest.raises(OSError, match="a bad line"):
        results([client.submit(raise_first_line)])
    assert list(READERS.pop()) == ["the next line"]


def test_a_resumed_task_holds_one_lease(client, store, signals):
    task = gpuflow.task(peak_bytes="90MB")(hold_until)
    with attached(client, store):
        first = client.submit(task, signals, 90, key="same")
        signals.wait("holding")
        first.release()
        wait_until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        again = client.submit(task, signals, 90, key="same")
        wait_until(lambda: any(client.processing().values()))
        assert results([client.submit(lambda: (block(100).nbytes, signals.set("go"))[0]), again]) == [100 * MB, 90 * MB]
