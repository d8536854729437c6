"""Made-up runs whose time on stock Dask can be worked out by hand."""

import pytest

from gpuflow.simulation.miniature import MOST_WORKS
from gpuflow.simulation.scenarios import Changes, Replay
from gpuflow.simulation.verdict import verdict
from tests.analysis.stores import answer, attempt, device, words, write_run

JOINED = {"time": 0, "event": "worker_joined", "device_id": "d0", "worker": "tcp://w0", "extra": {"threads": 8}}


def waves(widths, duration_s, extra=lambda width: {}, *, start=0.0, peak=10, backend="host"):
    """Groups of equal tasks that were all ready at `start`. `duration_s` and `extra` take the size of the group."""
    rows, at_s = [], start
    for width in widths:
        end_s = at_s + duration_s(width)
        columns = {"ready_at": start, "concurrency": width, "backend": backend, "extra": extra(width)}
        rows += [attempt(f"{start}-{len(rows) + n}", "blur", at_s, end_s, peak, **columns) for n in range(width)]
        at_s = end_s
    return rows


def judged(store, rows, run_id="run", backend="host", **options):
    devices = [device(backend=backend, extra={"node_cores": 2, "node_ram_bytes": 10**12})]
    write_run(store, run_id, rows, end=rows[-1]["ended_at"], devices=devices, events=[JOINED], **options)
    return verdict(store, run_id)


def sleeping(width):
    return {"cpu_s": 0.01}


def computing(width):
    """For one second, on two cores."""
    return {"cpu_s": 1.0, "cpu_wait_s": max(width / 2, 1) - 1.0}


SIZES = pytest.mark.parametrize("groups", [16, MOST_WORKS], ids=["task by task", "merged"])


@SIZES
def test_tasks_that_wait_gain_by_their_number_and_threads_would_overfill(tmp_path, groups):
    found = judged(tmp_path, waves([4] * groups, lambda _: 1, sleeping, peak=20))
    assert found.measured_s == groups
    assert found.one_per_device.speed_up == pytest.approx(4, rel=0.03)
    assert found.unmanaged.speed_up == pytest.approx(0.5, rel=0.05)
    assert found.headline == (
        "Estimated speed: 4.0 times as fast as one task per device; "
        "stock Dask with 8 threads would have run out of memory."
    )
    assert "160 MB instead of 100 MB" in found.details[0]


@SIZES
def test_stock_dask_too_waits_while_its_worker_imports_the_first_task(tmp_path, groups):
    rows = waves([1] * 2 * groups, lambda _: 1, computing, start=groups)
    rows = [row | {"ready_at": 0, "wait_reason": "memory" if index else None} for index, row in enumerate(rows)]
    assert judged(tmp_path, rows).one_per_device.speed_up == pytest.approx(1, rel=0.03)


@SIZES
@pytest.mark.parametrize("width", [2, 8])
def test_tasks_that_compute_gain_by_the_cores_alone(tmp_path, groups, width):
    found = judged(tmp_path, waves([width] * groups, lambda width: width / 2, computing))
    assert found.one_per_device.speed_up == pytest.approx(2, rel=0.03)
    assert found.unmanaged.speed_up == pytest.approx(1, rel=0.03)
    assert "no gain over stock Dask with 8 threads" in found.headline


@pytest.mark.parametrize("width", [1, 2, 8])
def test_simulate_agrees_that_threads_beyond_the_cores_gain_nothing(tmp_path, width):
    found = judged(tmp_path, waves([width] * (64 // width), lambda width: max(width / 2, 1), computing))
    policies = answer(tmp_path, "simulate", "--policy", "one-per-device", "--policy", "threads")["policies"]
    assert [each["makespan_s"] for each in policies] == pytest.approx([64, 32], rel=0.02)
    assert [found.one_per_device.estimated_s, found.unmanaged.estimated_s] == pytest.approx([64, 32], rel=0.02)


@pytest.mark.parametrize(
    ("changes", "makespan_s"),
    [(Changes(threads=64), 32), (Changes(devices=4), 8), (Changes(slices=4), 32), (Changes(slices=4, threads=1), 32)],
)
def test_more_devices_bring_cores_and_more_threads_or_slices_bring_none(tmp_path, changes, makespan_s):
    judged(tmp_path, waves([8] * 8, lambda _: 4, computing))
    assert Replay(tmp_path, changes=changes).simulate("threads").makespan_s == pytest.approx(makespan_s, rel=0.02)


def test_a_replay_takes_the_recorded_time_though_sharing_added_processor_time(tmp_path):
    found = judged(tmp_path, waves([8] * 8, lambda _: 4, computing, backend="cuda"), backend="cuda")
    assert found.one_per_device.estimated_s < 64  # alone, each is taken to spin less while it waits for the GPU
    assert Replay(tmp_path).simulate("threads").makespan_s == pytest.approx(32, rel=0.02)


def test_tasks_that_fill_a_gpu_gain_nothing_and_an_earlier_run_shows_it(tmp_path):
    first = judged(tmp_path, waves([1, 2, 4, 1, 1, 1], float, backend="cuda"), "first", "cuda")
    second = judged(tmp_path, waves([1] * 16, float, start=100, backend="cuda"), "second", "cuda", start=100)
    for found in (first, second):
        assert (
            found.headline
            == "Estimated speed: no gain over one task per device; no gain over stock Dask with 8 threads."
        )
        assert not found.caveats
    assert verdict(tmp_path, "first") == first


def test_without_evidence_the_estimate_says_that_it_is_rough(tmp_path):
    assert "rough" in judged(tmp_path, waves([4] * 4, float, backend="cuda"), backend="cuda").caveats[0]


@SIZES
def test_the_scripts_own_pauses_count_on_every_side(tmp_path, groups):
    halves = [waves([4] * groups, lambda _: 1, sleeping, start=start) for start in (0, 9 * groups)]
    found = judged(tmp_path, halves[0] + halves[1])
    assert found.one_per_device.estimated_s == pytest.approx(16 * groups, rel=0.03)


@pytest.mark.parametrize("run", [{"settings": {"mode": "record"}}, {"source": "nextflow"}])
def test_a_run_that_gpuflow_did_not_place_has_none(tmp_path, run):
    assert judged(tmp_path, waves([2], float), run=run) is None
    assert answer(tmp_path, "show")["verdict"] is None


@pytest.mark.parametrize(
    ("width", "peak", "headline"),
    [
        (1, 10, None),
        (4, 30, "Estimated: stock Dask with 8 threads would have run out of memory."),
        (8, 10, "Estimated speed: 6.4 times as fast as one task per device."),
    ],
)
def test_nothing_is_said_of_a_difference_that_fixed_delays_could_explain(tmp_path, width, peak, headline):
    rows = [row | {"ended_at": 0.25} for row in waves([width], lambda _: 0.2, lambda _: {"cpu_s": 0.001}, peak=peak)]
    found = judged(tmp_path, rows)
    assert (found and found.headline) == headline


def test_show_and_the_report_open_with_it(tmp_path):
    found = judged(tmp_path, waves([4] * 4, lambda _: 1, sleeping))
    assert f"0 restarted. {found.headline}" in words(tmp_path, "show")
    assert answer(tmp_path, "show")["verdict"]["simulated"] is True
    words(tmp_path, "report", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index(found.headline) < page.index("Where the time went") < page.index("What failed")


def test_a_co_tenant_that_was_stalled_slowed_nobody(tmp_path):
    judged(tmp_path, waves([1, 2, 4, 1, 1, 1], float, backend="cuda"), "first", "cuda")
    stalled = attempt("b", start=100, end=110, concurrency=2, stalled_s=10.0, duration_s=0.0)
    rows = [attempt("a", start=100, end=110, concurrency=2), stalled]
    assert judged(tmp_path, rows, "second", "cuda", start=100).one_per_device.speed_up == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize("count", [20, 2 * MOST_WORKS])
def test_a_chain_gains_nothing_and_a_slow_scheduler_counts_on_every_side(tmp_path, count):
    links = [
        attempt(str(n), start=n + 0.2, end=n + 1, ready_at=n, concurrency=1, dependencies=[str(n - 1)])
        for n in range(count)
    ]
    found = judged(tmp_path, links)
    assert (found.one_per_device.speed_up, found.unmanaged.speed_up) == pytest.approx((1, 1), rel=0.02)


def test_tasks_that_sleep_on_a_busy_node_still_gain_by_more_threads(tmp_path):
    found = judged(tmp_path, waves([4] * 16, lambda _: 1, lambda _: {"cpu_s": 0.01, "cpu_wait_s": 0.02}))
    assert found.unmanaged.speed_up == pytest.approx(0.5, rel=0.05)
