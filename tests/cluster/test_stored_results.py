"""Results, inputs and transfers count against a device as running tasks do."""

import dask.array as da
import numpy as np
import pytest
from distributed import Worker, get_worker, wait

import gpuflow
from tests.cluster.tasks import block, filled, hold_mb, identity
from tests.clusters import MB, TIMEOUT_S, ask, attached, host_client, results, rows, wait_until


def resident_bytes(client):
    return ask(client, lambda plugin: sum(w.resident_bytes for w in plugin.placement.ledger.workers.values()))


def stored_bytes(dask_worker):
    return sum(value.nbytes for value in dask_worker.data.fast.values() if isinstance(value, np.ndarray))


def test_a_view_counts_as_the_buffer_that_it_pins(client, store):
    with attached(client, store):
        view = client.submit(lambda: block(60)[:10])
        wait_until(lambda: resident_bytes(client) == 60 * MB)
        del view
        wait_until(lambda: resident_bytes(client) == 0)


def test_aliases_count_once(client, store):
    with attached(client, store):
        array = client.submit(block, 20)
        aliases = [client.submit(identity, array, pure=False) for _ in range(5)]
        wait(aliases, TIMEOUT_S)
        assert resident_bytes(client) == 20 * MB


def test_results_are_spilled_to_make_room(client, store):
    with attached(client, store):
        kept = [client.submit(filled, 45, value) for value in range(4)]
        wait(kept, TIMEOUT_S)
        seen_bytes = client.submit(lambda: (block(150), stored_bytes(get_worker()))[1])
        assert seen_bytes.result(TIMEOUT_S) <= 50 * MB
        assert results([client.submit(np.max, array) for array in kept]) == [0, 1, 2, 3]
    assert rows(store, "events", event="spill")
    assert {row["status"] for row in rows(store)} == {"ok"}


def test_scattered_data_is_counted_and_spilled(client, store):
    with attached(client, store, "100MB"):
        scattered = [client.scatter(filled(30, value)) for value in range(6)]
        wait_until(lambda: 0 < resident_bytes(client) <= 100 * MB)
        assert results([client.submit(np.max, array) for array in scattered]) == list(range(6))


def test_an_array_three_times_the_device_gives_numpys_answer(store):
    capacity_bytes, source = 16 * MB, da.random.default_rng(0).random((2500, 2500), chunks=500)
    with host_client(processes=True) as client, attached(client, store, capacity_bytes):
        x = source.persist()
        wait(x, TIMEOUT_S)
        assert x.nbytes > 3 * capacity_bytes
        answer = client.compute((x + x.T).std()).result(TIMEOUT_S)
        assert max(client.run(stored_bytes).values()) <= capacity_bytes
    whole = source.compute(scheduler="sync")
    assert answer == pytest.approx((whole + whole.T).std(), rel=1e-12)
    assert max(row["used_bytes"] for row in rows(store, "samples")) <= capacity_bytes
    assert not any(row["overdrawn_bytes"] for row in rows(store))


def test_a_gather_does_not_bring_spilled_results_back(client, store):
    with attached(client, store, "10MB"):
        futures = [client.submit(filled, 4, value) for value in range(10)]
        wait(futures, TIMEOUT_S)
        spilled = set(client.cluster.workers[0].data.slow)
        brought_back = []
        client.cluster.workers[0].data.slow_to_fast_callbacks.append(lambda key, value: brought_back.append(key))
        assert [array[-1] for array in client.gather(futures)] == list(range(10))
        assert len(spilled) >= 8 and brought_back == []


def test_room_is_made_for_inputs_before_they_are_fetched(store):
    def use(array):
        return block(40).nbytes + stored_bytes(get_worker())

    with host_client(2, 4) as client, attached(client, store, "100MB"):
        here, there = client.scheduler_info()["workers"]
        held, remote = client.submit(filled, 50, 1, workers=here), client.submit(filled, 30, 2, workers=there)
        wait([held, remote], TIMEOUT_S)
        assert client.submit(use, remote, workers=here).result(TIMEOUT_S) == 70 * MB


def test_a_peers_fetches_flood_neither_device(store):
    with host_client(2, 8) as client, attached(client, store, "12MB"):
        here, there = client.scheduler_info()["workers"]
        arrays = [client.submit(filled, 3, value, workers=there) for value in range(12)]
        wait(arrays, TIMEOUT_S)

        def use(array):
            return int(array[0]), max(
                stored_bytes(worker) for worker in Worker._instances if worker.address in (here, there)
            )

        values, most_bytes = zip(*results([client.submit(use, array, workers=here) for array in arrays]), strict=True)
    assert values == tuple(range(12))
    assert max(most_bytes) <= 12 * MB


def test_inputs_that_cannot_fit_beside_the_work_are_named(client, store):
    with attached(client, store, "100MB"):
        inputs = [client.submit(filled, 30, value) for value in range(3)]
        with pytest.raises(gpuflow.DoesNotFit, match="90 MB of inputs"):
            results([client.submit(np.concatenate, inputs)])


def test_garbage_in_cycles_is_collected_before_a_refusal(client, store):
    def litter():
        cycle = [block(150)]
        cycle.append(cycle)

    with attached(client, store):
        results([client.submit(litter)])
        results([client.submit(hold_mb, 150)])
    assert {row["status"] for row in rows(store)} == {"ok"}


CACHE = []


def fill_cache():
    CACHE.append(block(150))


def test_a_task_overflows_when_a_global_cache_leaves_no_room(client, store):
    try:
        with attached(client, store, probe_patience="50ms"):
            results([client.submit(fill_cache)])
            results([client.submit(hold_mb, 100, key="late")])
        assert rows(store, key="late")[0]["extra"]["overflow_bytes"] == 100 * MB
    finally:
        CACHE.clear()


def test_a_mapped_file_larger_than_the_device_is_used_where_it_lies_and_never_spilled(store, tmp_path):
    path = tmp_path / "map"
    with path.open("wb") as file:
        file.truncate(60 * MB)

    def write(mapped, index):
        mapped[index] = np.ones(9 * MB, "u1")[0]
        return np.empty(9 * MB, "u1")

    with host_client(2, 4) as client, attached(client, store, "20MB"):
        mapped = client.submit(np.memmap, path, "u1", "r+")
        written = [client.submit(write, mapped, index) for index in range(24)]
        wait(written, TIMEOUT_S)
        assert {future.status for future in written} == {"finished"}
    assert np.fromfile(path, "u1", 25).tolist() == [1] * 24 + [0]


def test_an_input_that_is_a_small_view_lets_go_of_its_array_when_its_task_has_no_room(client, store):
    use = gpuflow.task(peak_bytes=100 * MB)(lambda edge: int(edge[0]) + block(100).size)
    with attached(client, store):
        edge = client.submit(lambda: filled(150, 7)[:MB])
        assert results([client.submit(use, edge, key="use")]) == [100 * MB + 7]
    assert "overflow_bytes" not in rows(store, key="use")[0]["extra"]
