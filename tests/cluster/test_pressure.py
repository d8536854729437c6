"""Dask's features, with more data or more tasks than the devices hold."""

import asyncio

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import wait, worker_client

import gpuflow
from benchmarks.holding import most_held_bytes
from tests.cluster.tasks import block, filled, hold_mb, hold_until
from tests.clusters import MB, TIMEOUT_S, ask, attached, host_client, results, rows, wait_until


def resident_bytes(client):
    return ask(client, lambda plugin: [worker.resident_bytes for worker in plugin.placement.ledger.workers.values()])


def test_small_tasks_all_overlap_once_their_kind_is_learned(client, store, signals):
    def meet():
        array = block(10)
        if signals.count("learned"):
            signals.meet("all", 8)
        return array.nbytes

    with attached(client, store, "100MB", probe_patience="1h", sharing="memory"):
        results([client.submit(meet, pure=False) for _ in range(4)])
        signals.set("learned")
        assert results([client.submit(meet, pure=False) for _ in range(8)]) == [10 * MB] * 8


def test_a_worker_that_joins_takes_no_more_than_fits(store):
    with host_client(0) as client, attached(client, store):
        futures = [client.submit(hold_mb, 150, pure=False) for _ in range(6)]
        wait_until(lambda: ask(client, lambda plugin: len(plugin.placement.pending) == 6))
        client.cluster.scale(1)
        assert most_held_bytes(results(futures)) == 150 * MB


def test_replicas_and_a_retiring_workers_results_are_spilled_on_arrival(store):
    with host_client(2, 2) as client, attached(client, store, "5MB"):
        arrays = [client.submit(filled, 1, value, workers=[value % 2]) for value in range(12)]
        wait(arrays, TIMEOUT_S)
        client.replicate(arrays[:8])
        wait_until(lambda: max(resident_bytes(client)) <= 5 * MB)
        assert client.retire_workers([client.cluster.workers[0].address])
        wait_until(lambda: sum(resident_bytes(client)) <= 5 * MB)
        assert [array[-1] for array in results(arrays)] == list(range(12))
    assert len(rows(store)) == 12


def test_a_p2p_rechunk_of_more_than_the_devices_hold(store):
    x = da.random.default_rng(0).random((1500, 1500), chunks=(125, 1500))
    config = {"array.chunk-size": "2MB", "distributed.p2p.comm.concurrency": 1}
    with host_client(2, 2) as client, attached(client, store, "8MB", wait_for_capacity=True), dask.config.set(config):
        largest = client.compute(x.rechunk((1500, 125), method="p2p").max(axis=0)).result(TIMEOUT_S)
    np.testing.assert_array_equal(largest, x.max(axis=0).compute(scheduler="sync"))
    assert any("rechunk-transfer" in row["key"] for row in rows(store))


def test_a_persisted_dataframe_larger_than_the_device_leaves_nothing_behind(client, store):
    def part(number):
        return pd.DataFrame({"key": np.arange(MB // 16) % 7, "value": float(number)})

    with attached(client, store, "8MB"):
        frame = dd.from_map(part, range(16)).persist()
        wait(frame, TIMEOUT_S)
        means = client.compute(frame.groupby("key").value.mean()).result(TIMEOUT_S)
        del frame
        wait_until(lambda: sum(resident_bytes(client)) < MB / 10)
    assert means.tolist() == [7.5] * 7
    assert rows(store, "events", event="spill")


def test_tasks_launch_tasks_whose_results_overfill_the_device(client, store):
    def launch(first):
        with worker_client() as client:
            arrays = [client.submit(filled, 3, value) for value in range(first, first + 4)]
            wait(arrays, TIMEOUT_S)
            return results(client.map(np.max, arrays))

    with attached(client, store, "10MB", probe_patience="100ms"):
        assert results(client.map(launch, [0, 4])) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert rows(store, "events", event="spill")


def test_failed_tries_hold_no_memory(client, store):
    def fail(array):
        doubled = array * 2
        raise ValueError(doubled[0])

    with attached(client, store, "10MB"):
        failures = client.map(fail, [client.submit(filled, 3, value) for value in range(5)], retries=1)
        assert [type(each.exception(TIMEOUT_S)) for each in failures] == [ValueError] * 5
        results([client.submit(hold_mb, 9)])
    assert len(rows(store, status="error")) == 10


def test_the_results_of_coroutines_are_counted_and_spilled(client, store):
    async def increment(array):
        await asyncio.sleep(0)
        return array + 1

    with attached(client, store, "10MB"):
        arrays = client.map(increment, [client.submit(filled, 2, value) for value in range(10)])
        wait(arrays, TIMEOUT_S)
        wait_until(lambda: sum(resident_bytes(client)) <= 10 * MB)
        assert results(client.map(np.max, arrays)) == list(range(1, 11))


class Weights:
    def __init__(self):
        self.values = block(60)


def test_an_actors_state_counts_until_the_actor_ends(client, store):
    with attached(client, store):
        wait(actor := client.submit(Weights, actor=True), TIMEOUT_S)
        assert resident_bytes(client) == [60 * MB]
        actor.release()
        wait_until(lambda: resident_bytes(client) == [0])


def test_the_input_of_a_running_task_is_not_spilled(client, store, signals):
    with attached(client, store):
        used = client.submit(block, 60, key="used")
        reader = client.submit(lambda _: hold_until(signals, 1), used)
        signals.wait("holding")
        wait(_newer := client.submit(block, 60, key="newer"), TIMEOUT_S)
        results([client.submit(hold_mb, 100)])
        assert {"used", "newer"} & set(client.cluster.workers[0].data.fast) == {"used"}
        signals.set("go")
        results([reader])


@pytest.mark.parametrize("again", [False, True], ids=["to_stock_dask", "to_another_run"])
def test_spilled_results_outlive_the_run_that_spilled_them(client, store, again):
    with attached(client, store, "5MB"):
        arrays = [client.submit(filled, 2, value) for value in range(8)]
        wait(arrays, TIMEOUT_S)
    with gpuflow.attach(client, store, backend="host", capacity="5MB") as run:
        if not again:
            run.close()
        assert results(client.map(np.max, arrays)) == list(range(8))
