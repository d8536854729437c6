"""Memory that is, or only seems to be, beyond the reach of spilling."""

import asyncio
import time
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait, worker_client
from distributed.shuffle import _core, _rechunk

import gpuflow
from gpuflow.cluster.results import StoredResults
from tests.cluster.tasks import block, hold_until
from tests.clusters import MB, TIMEOUT_S, attached, host_client, results, rows, wait_until


@pytest.mark.parametrize("is_early", [False, True], ids=["during", "before"])
def test_chunks_that_came_with_the_graph_can_be_spilled(client, store, is_early):
    values = np.random.default_rng(0).random(MB)
    x = da.from_array(values, chunks=MB // 8)
    if is_early:
        wait(x := x.persist(), TIMEOUT_S)
    with attached(client, store, "3MB", probe_patience="100ms"):
        wait(x := x.persist(), TIMEOUT_S)
        assert results([client.compute((x + 1).max())]) == [values.max() + 1]


CACHE = []


def fill_cache():
    CACHE.append(block(150))


def test_a_task_that_has_no_room_beside_a_cache_starts_however_slow_spilling_is(client, store, monkeypatch):
    async def spill_slowly(*arguments, spill=StoredResults.spill, **options):
        await asyncio.sleep(0.1)
        return await spill(*arguments, **options)

    monkeypatch.setattr(StoredResults, "spill", spill_slowly)
    try:
        with attached(client, store, probe_patience="50ms"):
            results([client.submit(fill_cache)])
            assert results([client.submit(gpuflow.task(peak_bytes="100MB")(lambda: block(100).size))]) == [100 * MB]
    finally:
        CACHE.clear()


class Shard:
    def __init__(self):
        self.weights = block(70)

    def size(self):
        return self.weights.size


def test_an_actor_is_no_input_of_the_tasks_that_call_it(store):
    with host_client(2, 2) as client, attached(client, store, "100MB"):
        shards = [client.submit(Shard, actor=True, workers=[name], pure=False) for name in (0, 1)]
        total = client.submit(lambda shards: sum(shard.size().result(TIMEOUT_S) for shard in shards), shards)
        assert total.result(TIMEOUT_S) == 140 * MB


def test_a_task_finishes_on_a_device_that_an_actor_fills(store):
    with host_client(2, 2) as client, attached(client, store, "100MB", probe_patience="50ms"):
        shard, nearby = client.submit(Shard, actor=True, workers=[0]), client.submit(block, 5, workers=[0])
        wait([shard, nearby], TIMEOUT_S)
        assert results([client.submit(lambda _: block(50).size, nearby)]) == [50 * MB]


def test_a_task_waits_for_a_busy_device_when_an_actor_fills_the_idle_one(store, signals):
    with host_client(2, 2) as client, attached(client, store, "100MB", probe_patience="50ms"):
        wait(_shard := client.submit(Shard, actor=True, workers=[0]), TIMEOUT_S)
        busy = client.submit(hold_until, signals, 80, workers=[1])
        signals.wait("holding")
        needy = client.submit(gpuflow.task(peak_bytes="50MB")(lambda: block(50).size))
        time.sleep(1.5)  # long enough for a verdict on the idle device
        signals.set("go")
        assert results([busy, needy]) == [80 * MB, 50 * MB]


def test_a_task_overflows_once_actors_fill_every_device(store):
    with host_client(2, 2) as client, attached(client, store, "100MB", probe_patience="50ms"):
        wait(_shards := [client.submit(Shard, actor=True, workers=[name], pure=False) for name in (0, 1)], TIMEOUT_S)
        assert results([client.submit(lambda: block(50).size, key="task")]) == [50 * MB]
    assert rows(store, key="task")[0]["extra"]["overflow_bytes"] == 50 * MB


def test_garbage_left_beside_a_small_result_does_not_refuse_its_dependents(client, store):
    def fit(score):
        cycle = [block(60)]
        cycle.append(cycle)
        return SimpleNamespace(score=score)

    with attached(client, store):
        best = client.submit(lambda fits: max(each.score for each in fits), client.map(fit, range(8)))
        assert best.result(TIMEOUT_S) == 7


def test_a_rechunk_that_is_kept_in_memory_loses_no_part_in_a_deadlock(client, store, signals, monkeypatch):
    def convert_in_two_steps(*arguments, convert=_rechunk.convert_chunk):
        first = block(80)
        signals.set("converting")
        until_s = time.monotonic() + 2  # the other part may be made to wait its turn
        wait_until(lambda: signals.count("converting") > 1 or time.monotonic() > until_s)
        return (first, block(60), convert(*arguments))[-1]

    monkeypatch.setattr(_rechunk, "convert_chunk", convert_in_two_steps)
    with (
        attached(client, store, probe_patience="50ms"),
        dask.config.set({"distributed.p2p.storage.disk": False, "array.chunk-size": 16}),
    ):
        columns = da.from_array(np.eye(2), chunks=(1, 2)).rechunk((2, 1), method="p2p")
        assert client.compute(columns).result(TIMEOUT_S).tolist() == [[1, 0], [0, 1]]


def test_the_parts_of_a_shuffle_that_wait_for_a_slow_peer_are_waited_for(client, store, monkeypatch):
    async def send_late(*arguments, send=_core.ShuffleRun._send):
        if not due_s:
            due_s.append(time.monotonic() + 2.5)  # long enough for a verdict
        await asyncio.sleep(due_s[0] - time.monotonic())
        return await send(*arguments)

    due_s = []
    monkeypatch.setattr(_core.ShuffleRun, "_send", send_late)
    x = da.random.default_rng(0).random((1000, 1000), chunks=(100, 1000))
    config = {"array.chunk-size": "1MB", "distributed.p2p.comm.concurrency": 1}
    with attached(client, store, "4MB", probe_patience="50ms"), dask.config.set(config):
        largest = client.compute(x.rechunk((1000, 100), method="p2p").max()).result(TIMEOUT_S)
    assert largest == x.max().compute(scheduler="sync")


def gather_then_allocate(signals):
    with worker_client() as client:
        part = client.gather(client.submit(block, 80, pure=False))
    signals.meet("gathered", 2)
    return part.size + block(60).size


def test_tasks_that_pin_what_they_gathered_are_in_a_deadlock_that_overflow_ends(client, store, signals):
    with attached(client, store, probe_patience="50ms"):
        assert results([client.submit(gather_then_allocate, signals, pure=False) for _ in range(2)]) == [140 * MB] * 2
