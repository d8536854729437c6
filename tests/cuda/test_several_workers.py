"""Several worker processes, on one fake GPU or on several."""

import pytest
from distributed import Event

import gpuflow
from tests.clusters import MB, TIMEOUT_S, results, rows, wait_until
from tests.cuda import work
from tests.cuda.clusters import HEADROOM_BYTES, attached, capacities, fake_client
from tests.devices import fake_libraries
from tests.devices.lab import about
from tests.fake_gpu import CONTEXT_BYTES, Machine, card, uuid_of

SHARED_BYTES = 1000 * MB - 2 * CONTEXT_BYTES - HEADROOM_BYTES


@pytest.fixture(scope="module")
def _sharing(tmp_path_factory):
    machine = Machine.create(tmp_path_factory.mktemp("machine"))
    with fake_client(machine, ["0", "0"]) as client:
        yield machine, client


@pytest.fixture
def sharing(_sharing):
    """Two workers on one GPU."""
    machine, client = _sharing
    machine.reset()
    client.run(lambda: fake_libraries.torch().empty_cache())
    return _sharing


def test_workers_on_one_gpu_share_one_ledger(sharing, store):
    _, client = sharing
    sizes = [size * MB for size in (400, 450, 300, 420, 380, 440, 350, 410)]
    with attached(client, store):
        wait_until(lambda: capacities(client) == {uuid_of(0): about(SHARED_BYTES)})
        spans = results([client.submit(work.hold, size, workers=f"w{at % 2}") for at, size in enumerate(sizes)])
    assert work.most_held_bytes(spans) <= SHARED_BYTES
    assert len(rows(store, "devices")) == 1
    assert len({row["worker"] for row in rows(store, status="ok")}) == 2


def test_one_workers_cache_is_released_for_anothers_task(sharing, store):
    _, client = sharing
    with attached(client, store):
        for at in range(4):
            assert client.submit(work.hold, 800 * MB, workers=f"w{at % 2}", pure=False).result(TIMEOUT_S)
    assert len(rows(store, status="ok")) == 4


def test_an_array_from_another_worker_is_counted_while_a_view_holds_it(sharing, store):
    _, client = sharing
    with attached(client, store) as run:
        array = client.submit(work.make, 20 * MB, 7, workers="w0")
        view = client.submit(lambda whole: whole[:10], array, workers="w1", key="use")
        del array
        assert client.submit(work.ends_of, view, workers="w1").result(TIMEOUT_S) == [("cupy", 10, 7, 7)]

        def used_bytes():
            run.flush()
            return [row["used_bytes"] for row in sorted(rows(store, "samples"), key=lambda row: row["time"])][-1:]

        wait_until(lambda: used_bytes() == [about(20 * MB)])
        del view
        wait_until(lambda: used_bytes() == [0])
    (attempt,) = rows(store, key="use")
    assert (attempt["peak_bytes"], attempt["extra"].get("opaque")) == (0, None)


def test_opaque_tasks_run_one_to_a_process_and_are_packed_by_what_they_used(sharing, store):
    _, client = sharing
    with attached(client, store):
        spans = results(client.map(work.train, [200 * MB] * 10, seconds=0.2, pure=False))
    for pid in {span[3] for span in spans}:
        assert work.most_held_bytes([span for span in spans if span[3] == pid]) == 200 * MB
    assert work.most_held_bytes(spans) == 400 * MB
    measured = {(row["status"], row["peak_bytes"], row["peak_method"], row["extra"]["opaque"]) for row in rows(store)}
    assert measured == {("ok", 200 * MB, "torch_counters", True)}


def test_an_opaque_task_that_runs_out_of_memory_is_retried_with_more(sharing, store):
    _, client = sharing

    def neighbour(size_bytes):
        array = gpuflow.array_module().empty(size_bytes, "u1")
        Event("holding").set()
        assert Event("ran out").wait(TIMEOUT_S)
        return array.nbytes

    def surprise():
        """Nothing in its arguments tells that it now needs far more."""
        try:
            return work.train(700 * MB if Event("holding").is_set() else 50 * MB, 0)[2]
        except RuntimeError:
            Event("ran out").set()
            raise

    with attached(client, store):
        for _ in range(3):
            results([client.submit(surprise, workers="w0", pure=False)])
        beside = client.submit(gpuflow.task(peak_bytes=500 * MB)(neighbour), 500 * MB, workers="w1")
        assert Event("holding").wait(TIMEOUT_S)
        assert results([client.submit(surprise, workers="w0", key="large"), beside]) == [700 * MB, 500 * MB]
    *failed, last = sorted(rows(store, key="large"), key=lambda row: row["attempt"])
    assert {row["status"] for row in failed} == {"oom"}
    assert (last["status"], last["peak_bytes"]) == ("ok", 700 * MB)


def test_an_opaque_task_that_fails_alone_does_not_fit(sharing, store):
    _, client = sharing
    with attached(client, store), pytest.raises(gpuflow.DoesNotFit, match="CUDA out of memory"):
        client.submit(work.train, 2000 * MB).result(TIMEOUT_S)


def test_unequal_gpus_in_rotated_orders_are_each_counted_once(machine, store):
    machine.reset(card(0, 300 * MB), card(1, 1000 * MB))
    spare_bytes = CONTEXT_BYTES + HEADROOM_BYTES
    with fake_client(machine, ["0,1", "1,0"]) as client, attached(client, store):
        assert capacities(client) == {uuid_of(0): 300 * MB - spare_bytes, uuid_of(1): 1000 * MB - spare_bytes}
        spans = results(client.map(work.hold, [size * MB for size in (600, 700, 100, 120, 650, 90, 110, 80)]))
    assert {gpu for _, _, size, gpu in spans if size > 300 * MB} == {"1"}
    assert sorted(row["device_id"] for row in rows(store, "devices")) == [uuid_of(0), uuid_of(1)]


def test_mig_slices_of_one_card_are_devices_of_their_own(machine, store):
    machine.reset(card(instances=[200 * MB, 400 * MB]))
    slices = [uuid_of(0, "MIG"), uuid_of(1, "MIG")]
    with fake_client(machine, slices) as client, attached(client, store):
        assert capacities(client) == dict(zip(slices, [150 * MB, 350 * MB], strict=True))
        results([client.submit(work.hold, 300 * MB, 0.2)])
    assert [(row["device_id"], row["energy_j"]) for row in rows(store, status="ok")] == [(slices[1], None)]
    assert {row["utilisation"] for row in rows(store, "samples")} == {None}
