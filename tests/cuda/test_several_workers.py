"""Several worker processes, on one fake GPU or on several."""

import pytest
from distributed import Event, get_worker

import gpuflow
from gpuflow.cluster.attempt import current_attempt
from gpuflow.errors import GpuflowWarning
from tests.clusters import MB, TIMEOUT_S, results, rows, wait_until
from tests.cuda import work
from tests.cuda.clusters import HEADROOM_BYTES, attached, blocked_count, capacities, fake_client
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
    machine, _ = _sharing
    machine.reset()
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
    machine, client = sharing
    with attached(client, store, **{"sample-interval": "20s"}):
        for at in range(4):
            assert client.submit(work.hold, 800 * MB, workers=f"w{at % 2}", pure=False).result(TIMEOUT_S)
    assert len(rows(store)) == 4 and machine.refusals() == 0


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


def train_once_both_workers_do(number):
    """Number 0 shows the kind's size. After it, each worker's first waits for the other's, so that two overlap."""

    def has_met():
        Event(f"{get_worker().name} trains").set()
        return all(Event(f"{name} trains").is_set() for name in ("w0", "w1"))

    return work.train(200 * MB, until=has_met if number else lambda: True)


def test_tasks_of_other_libraries_run_one_to_a_process_and_are_packed_by_what_they_used(sharing, store):
    _, client = sharing
    with attached(client, store):
        spans = results([client.submit(train_once_both_workers_do, 0)])
        spans += results([client.submit(train_once_both_workers_do, at, workers=f"w{at % 2}") for at in range(1, 10)])
    for pid in {span[3] for span in spans}:
        assert work.most_held_bytes([span for span in spans if span[3] == pid]) == 200 * MB
    assert work.most_held_bytes(spans) == 400 * MB
    measured = {(row["status"], row["peak_bytes"], row["peak_method"], row["extra"]["opaque"]) for row in rows(store)}
    assert measured == {("ok", 200 * MB, "driver_meter", True)}


def surprise(pair):
    """Nothing in its arguments tells that it needs far more once its neighbour holds memory."""
    size_bytes, meter = 700 * MB if Event(f"{pair} holds").is_set() else 100 * MB, current_attempt().meter
    try:
        return work.train(size_bytes, 0, until=lambda: meter.peak_bytes >= size_bytes)[2]  # it may take a sample
    except RuntimeError:
        Event(f"{pair} may end").set()
        raise


@gpuflow.task(peak_bytes=500 * MB)
def neighbour(pair):
    array = gpuflow.array_module().empty(500 * MB, "u1")
    Event(f"{pair} holds").set()
    assert Event(f"{pair} may end").wait(TIMEOUT_S)
    return array.nbytes


def start_pair(client, pair):
    for _ in range(3):
        results([client.submit(surprise, pair, workers="w0", pure=False)])
    beside = client.submit(neighbour, pair, workers="w1")
    assert Event(f"{pair} holds").wait(TIMEOUT_S)
    return client.submit(surprise, pair, workers="w0", key="large"), beside


def test_a_task_of_another_library_that_outgrows_its_lease_waits_and_runs_once(sharing, store):
    machine, client = sharing
    with attached(client, store):
        futures = start_pair(client, "waiting")
        wait_until(lambda: blocked_count(client))
        Event("waiting may end").set()
        assert results(futures) == [700 * MB, 500 * MB]
    (row,) = rows(store, key="large")
    assert (row["peak_bytes"], machine.refusals()) == (700 * MB, 0) and row["stalled_s"] > 0


def test_without_the_driver_meter_such_a_task_is_retried_with_more(machine, store):
    with fake_client(machine, ["0", "0"], driver_meter=False) as client:
        with pytest.warns(GpuflowWarning, match="enable_driver_meter") as caught, attached(client, store):
            assert results(start_pair(client, "failing")) == [700 * MB, 500 * MB]
            with pytest.raises(gpuflow.DoesNotFit, match="out of memory"):
                client.submit(work.train, 2000 * MB).result(TIMEOUT_S)
        assert sum("driver meter" in str(each.message) for each in caught) == 1
    *failed, last = sorted(rows(store, key="large"), key=lambda row: row["attempt"])
    assert {row["status"] for row in failed} == {"oom"}
    assert (last["status"], last["peak_bytes"], last["peak_method"]) == ("ok", 700 * MB, "nvml_process")
    assert rows(store, "devices")[0]["extra"]["driver_meter"] is False


def test_a_task_of_another_library_that_fits_no_device_is_refused_at_once(sharing, store):
    machine, client = sharing
    with attached(client, store), pytest.raises(gpuflow.DoesNotFit, match=r"2 GB.*930 MB"):
        client.submit(work.train, 2000 * MB).result(TIMEOUT_S)
    assert len(rows(store)) == 1 and machine.refusals() == 0


@pytest.mark.parametrize("status", ["CUBLAS_STATUS_NOT_INITIALIZED", "CUFFT_INTERNAL_ERROR"])
@pytest.mark.parametrize("fails_alone", [False, True])
def test_a_librarys_vague_error_is_retried_with_room_and_stands_if_it_comes_alone(sharing, store, status, fails_alone):
    _, client = sharing
    first_try = f"{status} {fails_alone}"

    def task():
        if fails_alone or not Event(first_try).is_set():
            Event(first_try).set()
            raise RuntimeError(status)
        return "done"

    with attached(client, store):
        future = client.submit(task)
        if fails_alone:
            assert repr(future.exception(TIMEOUT_S)) == repr(RuntimeError(status))
        else:
            assert future.result(TIMEOUT_S) == "done"


def test_unequal_gpus_in_rotated_orders_are_each_counted_once(machine, store):
    machine.reset(card(0, 300 * MB), card(1, 1000 * MB))
    spare_bytes, movable = CONTEXT_BYTES + HEADROOM_BYTES, gpuflow.task(restartable=True)(work.hold)
    with fake_client(machine, ["0,1", "1,0"]) as client, attached(client, store):
        assert capacities(client) == {uuid_of(0): 300 * MB - spare_bytes, uuid_of(1): 1000 * MB - spare_bytes}
        spans = results(client.map(movable, [size * MB for size in (600, 700, 100, 120, 650, 90, 110, 80)]))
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
