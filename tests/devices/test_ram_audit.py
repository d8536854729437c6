"""The audit of RAM on real allocators. Each test has a process of its own, whose memory nothing else moves."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuflow.devices import Entry, LimitAction, _numpy_account, open_backend
from gpuflow.devices.ram.audit import process_audit
from gpuflow.devices.ram.process import read_process_ram
from gpuflow.records import MemoryScope
from tests.clusters import wait_until
from tests.devices.lab import MB, TIMEOUT_S, Helper, Lab, about
from tests.fake_gpu import ROOT

EXACT, SAMPLED = "numpy_allocator", "process_rss"


@pytest.fixture(scope="module")
def _helper():
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    helper = Helper({**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"})
    yield helper
    helper.close()


@pytest.fixture
def ram(request, _helper):
    request.node.helper = _helper
    return Lab("host")


def near(size_bytes):
    return pytest.approx(size_bytes, rel=0.1, abs=2 * MB)


def let_it_be_seen():
    """A sample now, so that no test depends on when the sampler is next given a processor."""
    assert _numpy_account.sample()


def holding(size_bytes):
    held = b"x" * size_bytes
    let_it_be_seen()
    return len(held)


def measured(ram, call, **options):
    """In a thread, as on a worker."""
    meter, future = ram.start(call, **options)
    return future.result(TIMEOUT_S), meter.close()


def test_bytes_are_charged_every_time_though_malloc_would_keep_them(ram):
    ram.open()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(4):
            _, found = thread.submit(ram.measure, lambda: holding(20 * MB), 5 * MB).result(TIMEOUT_S)
            assert (found.peak_bytes, found.audited_bytes, found.peak_method) == (near(20 * MB), near(20 * MB), SAMPLED)
            assert (found.overdrawn_bytes, found.is_per_process) == (near(15 * MB), False)


def test_a_spike_that_never_lets_go_of_the_gil_is_seen(ram):
    ram.open()
    assert measured(ram, lambda: len(b"x" * (300 * MB)))[1].peak_bytes > 150 * MB


def test_co_tenants_of_two_workers_each_get_their_own_figure(ram):
    other = open_backend("host", worker_name="other", warn=print)
    ram.open()
    tasks = [ram.hold(lambda: b"x" * (60 * MB)), ram.hold(lambda: np.ones(30 * MB, "u1"))]
    ram.backend = other
    tasks += [ram.hold(lambda: bytearray(b"x") * (20 * MB)), ram.hold()]
    for _, end in tasks:
        end()
    found = [(each.peak_bytes, each.peak_method) for each in (meter.close() for meter, _ in tasks)]
    assert found == [(near(60 * MB), SAMPLED), (about(30 * MB), EXACT), (near(20 * MB), SAMPLED), (0, EXACT)]


def test_a_running_task_shows_what_it_holds_and_is_not_refused_for_it(ram):
    ram.open()
    meter, end = ram.hold(lambda: (b"x" * (60 * MB), let_it_be_seen(), np.ones(MB, "u1")), 2 * MB)
    wait_until(lambda: meter.live_bytes == near(61 * MB))
    assert (meter.scope, meter.set_limit(0)) == (MemoryScope.UNKNOWN, near(61 * MB))
    end()


def test_a_tasks_child_processes_are_charged_to_it_alone(ram):
    ram.open()
    argv = [sys.executable, "-Sc", "import sys; held = b'x' * 80_000_000; sys.stdin.read()"]
    beside, end_beside = ram.hold()
    meter, end = ram.hold(lambda: subprocess.Popen(argv, stdin=subprocess.PIPE))
    wait_until(lambda: meter.live_bytes > 80 * MB)
    end_beside()
    end().communicate(timeout=TIMEOUT_S)
    found = meter.close()
    assert (found.peak_bytes, found.peak_method, beside.close().peak_bytes) == (near(85 * MB), SAMPLED, 0)


def test_freed_blocks_are_reused_within_a_task_but_never_kept_past_its_limit_or_end(ram):
    ram.open()
    meter, before_bytes = ram.backend.meter(None, lambda _: LimitAction.REFUSE), read_process_ram().rss_bytes

    def kept_bytes():
        return read_process_ram().rss_bytes - before_bytes

    def task():
        first = np.ones(30 * MB, "u1").ctypes.data
        seen = [np.empty(30 * MB, "u1").ctypes.data == first, kept_bytes() > 25 * MB]
        other = np.ones(20 * MB, "u1")
        seen += [kept_bytes() < 30 * MB]
        del other
        meter.set_limit(0)
        seen += [kept_bytes() < 10 * MB]
        meter.set_limit(100 * MB)
        np.ones(30 * MB, "u1")
        return [*seen, not np.zeros(30 * MB, "u1").any(), np.ones(30 * MB, "u1").all()]

    assert meter.run(task) == [True] * 6
    assert kept_bytes() < 10 * MB and meter.close().peak_bytes == about(30 * MB)


def test_the_gate_is_asked_for_numpys_blocks_alone(ram):
    ram.open()
    asked = []

    def task():
        held = b"x" * (60 * MB)
        process_audit()._release()
        return len(held), np.empty(5 * MB, "u1")

    measured(ram, task, limit_bytes=MB, gate=lambda total_bytes: asked.append(total_bytes) or LimitAction.OVERFLOW)
    assert asked == [5 * MB]


def untouched_then_written():
    zeros, empty = np.zeros(40 * MB, "u1"), np.empty(40 * MB, "u1")
    for step in (zeros.sum, lambda: zeros.fill(1), lambda: empty.fill(1)):
        step()
        let_it_be_seen()


def many_small_arrays():
    for _ in range(3):
        arrays = [np.ones(200_000, "u1") for _ in range(400)]
        let_it_be_seen()
        del arrays[:-1]
        let_it_be_seen()
        del arrays


def grown_in_place():
    values = np.ones(MB, "u1")
    for size in (10, 40, 80):
        values.resize(size * MB, refcheck=False)
        let_it_be_seen()


@pytest.mark.parametrize("task", [untouched_then_written, many_small_arrays, grown_in_place])
def test_a_task_that_uses_only_numpy_keeps_its_exact_figure(ram, task):
    ram.open()
    _, found = measured(ram, task)
    assert (found.peak_bytes, found.peak_method, found.audited_bytes) == (about(80 * MB), EXACT, 0)


def test_mapped_files_and_overflow_are_not_charged_as_ram(ram, tmp_path):
    ram.open(overflow_folder=str(tmp_path))
    (tmp_path / "file").write_bytes(bytes(20 * MB))

    def task():
        held = np.memmap(tmp_path / "file", "u1", "r"), np.ones(30 * MB, "u1")
        held[0].max()
        let_it_be_seen()
        return held

    _, found = measured(ram, task, limit_bytes=MB, gate=lambda _: LimitAction.OVERFLOW)
    assert (found.peak_bytes, found.peak_method) == (about(30 * MB), EXACT)


def test_what_the_script_takes_beside_a_task_is_not_the_tasks(ram):
    ram.open()
    meter, end = ram.hold()
    scripts_own = b"x" * (50 * MB), np.ones(50 * MB, "u1")
    end()
    assert (meter.close().peak_bytes, len(scripts_own)) == (0, 2)


def test_an_import_is_the_processs_and_holds_a_probes_siblings_back(ram, tmp_path):
    ram.open()
    sys.path.insert(0, str(tmp_path))
    (tmp_path / "large_module.py").write_text(
        "from gpuflow.devices.ram.audit import process_audit\nTABLE = b'x' * 50_000_000\nprocess_audit()._release()"
    )
    meter, future = ram.start(lambda: __import__("large_module"))
    future.result(TIMEOUT_S)
    assert (meter.scope, meter.close().peak_bytes) == (MemoryScope.UNKNOWN, 0)


def test_lapacks_copies_are_added_to_numpys_arrays(ram):
    ram.open()
    given = np.random.default_rng(0).random((100_000, 48))
    _, found = measured(ram, lambda: np.linalg.qr(given))
    assert found.peak_method == SAMPLED and 3 * given.nbytes < found.peak_bytes < 5 * given.nbytes


def test_arrows_readers_are_charged_every_time(ram, tmp_path):
    ram.open()
    pq.write_table(pa.table({name: np.random.default_rng(0).random(MB) for name in "abcde"}), tmp_path / "table")
    for _ in range(3):
        table, found = measured(ram, lambda: pq.read_table(tmp_path / "table"), kind="read")
        assert found.peak_method == SAMPLED and 30 * MB < found.peak_bytes < 250 * MB
        assert ram.backend.adopt(table) == near(40 * MB)
        del table


def test_what_an_allocator_will_not_give_back_is_charged_to_the_kinds_next_task(ram):
    ram.open()
    pool = []

    def task():
        if not pool:
            helper = threading.Thread(target=lambda: pool.append(b"x" * (40 * MB)))
            helper.start()
            helper.join()

    peaks = [measured(ram, task, kind=kind)[1].peak_bytes for kind in ("pooled", "pooled", "other", "pooled")]
    assert peaks == [near(40 * MB), near(40 * MB), 0, near(40 * MB)]


def test_a_cache_that_is_filled_once_is_charged_once(ram):
    ram.open()
    cache = []
    peaks = [measured(ram, lambda: cache or cache.append(b"x" * (40 * MB)))[1].peak_bytes for _ in range(3)]
    assert peaks == [near(40 * MB), 0, 0]


def test_a_handle_on_a_librarys_memory_is_given_what_its_task_left(ram):
    ram.open()
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    def task():
        handle = ctypes.c_void_p(libc.malloc(30 * MB))
        ctypes.memset(handle, 1, 30 * MB)
        return {"model": handle}

    assert measured(ram, task)[1].hidden_result_bytes == near(30 * MB)
    assert measured(ram, lambda: [b"x" * (30 * MB)])[1].hidden_result_bytes == 0


def test_the_processs_peak_is_reported_once_and_the_kernels_mark_is_left_alone(ram):
    ram.open()
    before = read_process_ram()
    measured(ram, lambda: holding(80 * MB))
    gc.collect()
    after, again = read_process_ram(), read_process_ram()
    assert after.peak_rss_bytes - before.rss_bytes > 70 * MB and again.peak_rss_bytes - before.rss_bytes < 20 * MB
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    assert 1024 * (int(status["VmHWM"].split()[0]) - int(status["VmRSS"].split()[0])) > 60 * MB


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"x" * (8 * MB),
        lambda: {"text": "x" * (4 * MB), "array": np.frombuffer(bytearray(4 * MB), "u1")},
        lambda: [bytearray(8 * MB)] * 100,
        lambda: [float(index) for index in range(MB // 4)],
    ],
)
def test_values_that_give_no_sign_of_their_death_are_resident_while_their_entry_lives(ram, make):
    backend, entry, value = ram.open(), Entry(), make()
    assert backend.adopt(value, entry) == backend.resident_bytes() == near(8 * MB)
    assert backend.adopt(["small", 1.0], Entry()) == 0
    del entry, value
    assert backend.resident_bytes() == 0
