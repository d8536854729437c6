"""One worker on one fake GPU."""

import sys
import warnings
from types import SimpleNamespace

import pytest
from distributed import Event, worker_client

import gpuflow
from gpuflow.errors import GpuflowError
from tests.clusters import MB, TIMEOUT_S, results, rows, wait_until
from tests.cuda import work
from tests.cuda.clusters import HEADROOM_BYTES, attached, capacities, fake_client
from tests.devices import fake_libraries
from tests.devices.lab import about
from tests.fake_gpu import CONTEXT_BYTES, POWER_W, uuid_of

GPU = uuid_of(0)
CAPACITY_BYTES = 1000 * MB - CONTEXT_BYTES - HEADROOM_BYTES


def warnings_in(store):
    return [row["message"] for row in rows(store, "events", event="warning")]


def test_tasks_share_the_gpu_within_its_capacity_and_each_is_measured(one_worker, store):
    _, client = one_worker
    sizes = [size * MB for size in (100, 600, 200, 50, 450, 500, 120, 300, 700, 80, 400, 350)]
    with attached(client, store):
        spans = results(client.map(work.hold, sizes))
        assert results([client.submit(work.meet, 300 * MB, name, "abc") for name in "abc"]) == [300 * MB] * 3
    assert work.most_held_bytes(spans) <= CAPACITY_BYTES
    (device,) = rows(store, "devices")
    assert (device["device_id"], device["backend"], device["capacity_bytes"]) == (GPU, "cuda", about(CAPACITY_BYTES))
    assert device["extra"]["mps"] is False
    attempts = rows(store, status="ok")
    assert sorted(row["peak_bytes"] for row in attempts) == list(map(about, sorted([*sizes, *[300 * MB] * 3])))
    assert {(row["peak_method"], row["backend"], row["device_id"]) for row in attempts} == {
        ("cupy_allocator", "cuda", GPU)
    }
    assert all(row["host_peak_bytes"] is not None for row in attempts)
    assert client.run(lambda: work.fake_runtime().calls["free"]).popitem()[1] == 0


def test_a_task_larger_than_the_gpu_does_not_fit_and_its_neighbours_finish(one_worker, store):
    _, client = one_worker
    with attached(client, store):
        small, large = client.map(work.hold, [10 * MB, 20 * MB]), client.submit(work.hold, 960 * MB)
        with pytest.raises(gpuflow.DoesNotFit, match=r"960 MB.*950 MB"):
            large.result(TIMEOUT_S)
        assert len(results(small)) == 2


def test_recording_measures_overlapping_tasks_and_limits_none(one_worker, store):
    _, client = one_worker
    with attached(client, store, "100MB", mode="record"):
        results([client.submit(work.meet, size * MB, name, "xy") for name, size in (("x", 200), ("y", 300))])
    assert sorted(row["peak_bytes"] for row in rows(store)) == [about(200 * MB), about(300 * MB)]


@pytest.mark.parametrize("in_container", [False, True])
def test_tasks_that_use_no_gpu_run_beside_one_that_fills_it(one_worker, store, in_container):
    machine, client = one_worker
    machine.set(in_container=in_container)
    full, done = f"full {in_container}", f"done {in_container}"
    with attached(client, store):
        results([client.submit(len, "first")])
        filling = client.submit(work.meet, 945 * MB, full, [done])
        assert Event(full).wait(TIMEOUT_S)
        assert results(client.map(len, ["a", "bb", "ccc"])) == [1, 2, 3]
        Event(done).set()
        results([filling])
    peaks = [row["peak_bytes"] for row in rows(store) if row["key"].startswith("len")]
    assert peaks == [0] * 4


def test_children_of_a_task_with_the_slot_are_each_charged_their_own(one_worker, store):
    _, client = one_worker

    def parent():
        work.train(100 * MB)
        with worker_client() as own:
            return len(own.gather([own.submit(work.train, 400 * MB, pure=False) for _ in range(4)]))

    with attached(client, store):
        assert client.submit(parent, key="parent").result(TIMEOUT_S) == 4
    peaks = sorted((row["peak_bytes"], row["key"] == "parent") for row in rows(store))
    assert peaks == [(100 * MB, True), *[(400 * MB, False)] * 4]


def test_the_first_task_of_a_kind_that_uses_no_gpu_does_not_keep_others_off_it(one_worker, store):
    _, client = one_worker

    def compute(path):
        while not path.exists():
            pass

    with attached(client, store, **{"probe-patience": "200ms"}):
        busy = client.submit(compute, flag := store.parent / "flag")
        try:
            results([client.submit(work.hold, 900 * MB), client.submit(work.train, 900 * MB)])
        finally:
            flag.touch()
        results([busy])
    # Beside a task whose helper threads allocate, its peak is unknown.
    assert sorted(row["peak_bytes"] or 0 for row in rows(store)) == [0, about(900 * MB), about(900 * MB)]


def test_a_foreign_process_shrinks_the_device_and_no_task_is_charged(one_worker, store):
    machine, client = one_worker
    with attached(client, store):
        machine.set(foreign={GPU: {11: 300 * MB}})
        wait_until(lambda: capacities(client) == {GPU: about(CAPACITY_BYTES - 300 * MB)})
        spans = results(client.map(work.hold, [400 * MB] * 3, pure=False))
        machine.set(foreign={})
        wait_until(lambda: capacities(client) == {GPU: about(CAPACITY_BYTES)})
    assert work.most_held_bytes(spans) == 400 * MB
    assert [(row["peak_bytes"], row["extra"].get("opaque")) for row in rows(store)] == [(about(400 * MB), None)] * 3


@pytest.mark.filterwarnings("ignore:.*NVML")
@pytest.mark.parametrize("from_the_start", [True, False])
def test_when_nvml_fails_tasks_finish_with_one_warning_and_null_metrics(one_worker, store, from_the_start):
    machine, client = one_worker
    machine.set(failing={"*": "UNKNOWN"} if from_the_start else {})
    with attached(client, store):
        machine.set(failing={"*": "UNKNOWN"})
        assert len(results(client.map(work.hold, [100 * MB] * 4, seconds=0.2, pure=False))) == 4
    (warning,) = warnings_in(store)
    assert "NVML" in warning
    assert [(row["device_id"], row["energy_j"]) for row in rows(store)] == [(GPU, None)] * 4
    last = max(rows(store, "samples"), key=lambda row: row["time"])
    assert (last["power_w"], last["utilisation"], last["energy_j"]) == (None, None, None)
    assert last["capacity_bytes"] == about(CAPACITY_BYTES)


def test_the_energy_of_attempts_and_idle_time_adds_up_to_the_counter(one_worker, store):
    _, client = one_worker

    def hold_beside(name, names, seconds):
        return work.meet(MB, f"energy {name}", [f"energy {each}" for each in names]), work.hold(MB, seconds)

    with attached(client, store):
        results([client.submit(hold_beside, "a", "a", 0.3)])
        results([client.submit(hold_beside, name, "bcd", at / 10) for at, name in enumerate("bcd", 2)])
    attempts = sorted(rows(store), key=lambda row: row["started_at"])
    samples = [row for row in rows(store, "samples") if row["energy_j"] is not None]
    assert attempts[0]["energy_method"] == "nvml_counter"
    assert {row["energy_method"] for row in attempts} == {"nvml_counter", "nvml_apportioned"}
    shared_out_j = sum(row["energy_j"] for row in attempts) + sum(row["idle_energy_j"] for row in samples)
    assert shared_out_j == pytest.approx(sum(row["energy_j"] for row in samples))
    assert {row["power_w"] for row in samples} == {POWER_W}


def test_results_beyond_the_capacity_are_spilled_and_come_back_as_cupy_arrays(one_worker, store):
    _, client = one_worker
    with attached(client, store, "50MB"):
        arrays = [client.submit(work.make, 12 * MB, fill) for fill in range(8)]
        pairs = [client.submit(work.ends_of, *pair) for pair in zip(arrays, arrays[::-1], strict=True)]
        for fill, pair in enumerate(results(pairs)):
            assert pair == [("cupy", 12 * MB, each, each) for each in (fill, 7 - fill)]
        del arrays
    assert rows(store, "events", event="spill")
    assert max(row["used_bytes"] for row in rows(store, "samples")) <= 50 * MB


def test_each_attempts_kernels_are_recorded(one_worker, store):
    _, client = one_worker

    def launch(name, count):
        for _ in range(count):
            sys.modules["cupti.cupti"].launch(name)

    client.run(lambda: fake_libraries.Cupti() and None)
    with attached(client, store, kernels=True):
        results([client.submit(launch, name, count, key=name) for name, count in (("a", 2), ("b", 5))])
    keys = {row["attempt_id"]: row["key"] for row in rows(store)}
    found = {(keys[row["attempt_id"]], row["name"], row["launches"], row["method"]) for row in rows(store, "kernels")}
    assert found == {("a", "a", 2, "cupti"), ("b", "b", 5, "cupti")}


def test_a_rank_of_an_nccl_job_runs_alone_and_is_never_restarted(one_worker, store):
    _, client = one_worker

    def rank(size_bytes):
        work.hold(size_bytes, 0.3)
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")

    rank.__module__ = "xgboost.dask.core"
    with attached(client, store):
        results([client.submit(work.hold, MB)])
        others = client.map(work.hold, [MB] * 8, pure=False)
        assert "out of memory" in str(client.submit(rank, MB, key="rank").exception(TIMEOUT_S))
        results(others)
    (attempt,) = rows(store, key="rank")
    assert attempt["neighbours"] == []


def _managed_memory():
    import rmm

    rmm.reinitialize(managed_memory=True)


def _cudf_spilling():
    sys.modules["cudf"] = SimpleNamespace(get_option={"spill": True}.get)


def _undo_both():
    import rmm

    rmm.reinitialize()
    sys.modules.pop("cudf", None)


@pytest.mark.parametrize(("set_up", "name"), [(_managed_memory, "managed memory"), (_cudf_spilling, "cuDF's own")])
def test_attaching_refuses_by_name_and_leaves_the_cluster_working(one_worker, store, set_up, name):
    _, client = one_worker
    client.run(set_up)
    try:
        with pytest.raises(GpuflowError, match=name):
            gpuflow.attach(client, store)
        assert client.submit(sum, [1, 2], pure=False).result(TIMEOUT_S) == 3
    finally:
        client.run(_undo_both)


def test_an_rmm_pool_is_the_workers_memory_though_nvml_shows_it_as_used(machine, store):
    def make_pool():
        import rmm

        rmm.reinitialize(pool_allocator=True, initial_pool_size=900 * MB)

    with fake_client(machine) as client:
        client.run(make_pool)
        with attached(client, store):
            assert capacities(client) == {GPU: about(CAPACITY_BYTES)}
            assert results([client.submit(work.meet, 400 * MB, name, "ab") for name in "ab"]) == [400 * MB] * 2
    assert rows(store, "devices")[0]["extra"]["upstream"] == "rmm"
    assert [row["peak_bytes"] for row in rows(store)] == [about(400 * MB)] * 2


def test_after_an_illegal_access_the_worker_is_replaced_and_the_suspects_rerun_alone(machine, store):
    def step(name):
        array = gpuflow.array_module().empty(MB, "u1")
        if name != "warm-up":
            Event(name).set()
            assert Event("innocent" if name == "culprit" else "culprit").wait(TIMEOUT_S)
        if name == "culprit":
            work.fake_runtime().launch_illegal_access()
        elif name == "innocent" and not Event("has suffered").is_set():
            Event("has suffered").set()
            wait_until(lambda: work.fake_runtime().is_poisoned)
        return array.nbytes

    with fake_client(machine, nanny=True) as client, warnings.catch_warnings(action="ignore"), attached(client, store):
        results([client.submit(step, "warm-up")])
        innocent, culprit = (client.submit(step, name, key=name) for name in ("innocent", "culprit"))
        assert "cudaErrorIllegalAddress" in str(culprit.exception(TIMEOUT_S))
        assert innocent.result(TIMEOUT_S) == MB
        assert client.submit(work.hold, MB).result(TIMEOUT_S)
    for key, status in (("innocent", "ok"), ("culprit", "error")):
        first, second, *_ = sorted(rows(store, key=key), key=lambda row: row["attempt"])
        assert first["status"] in ("error", "lost")
        assert (second["status"], second["neighbours"]) == (status, [])
        assert second["worker"] != first["worker"]
