"""What only the host back end and its C extension have to get right."""

import contextvars
import os
import pickle
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpuflow.devices import Aborted, LimitAction, host, looks_out_of_memory
from gpuflow.devices._numpy_account import NumpyAccount
from tests.devices.lab import MB, TIMEOUT_S, Lab, about


@pytest.fixture
def ram():
    lab = Lab("host")
    lab.open()
    return lab


def test_zeroed_and_resized_blocks_keep_their_contents_and_their_count(ram):
    def task():
        values = np.zeros(MB, "u1")
        values[:3] = 7
        values.resize(5 * MB, refcheck=False)
        values.resize(2 * MB, refcheck=False)
        return values

    values, measured = ram.measure(task)
    assert (values.sum(), values.ctypes.data % 16) == (21, 0)
    assert (measured.peak_bytes, ram.backend.resident_bytes()) == (about(5 * MB), 2 * MB)


def test_a_refused_realloc_overdraws_and_aborts_instead_of_crashing(ram):
    keys = pd.Series(np.arange(300_000))

    def task():
        values = np.zeros(1000, "u1")
        values.resize(5 * MB, refcheck=False)
        while True:
            keys.value_counts()

    meter, future = ram.start(task, MB)
    assert isinstance(future.exception(TIMEOUT_S), Aborted)
    assert meter.close().overdrawn_bytes == about(4 * MB)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: np.sort(x, axis=0),
        lambda x: np.fft.rfft2(x).real,
        lambda x: x @ x.T,
        lambda x: np.unique(x.round(2)),
        lambda x: np.fromiter(iter(x.ravel()), float),
        lambda x: pd.DataFrame(x.round(1)).groupby(0).sum().to_numpy(),
    ],
)
def test_results_are_right_when_every_allocation_waits_at_the_gate(ram, operation):
    given = np.random.default_rng(0).random((60, 60))
    expected, waits = operation(given), []

    def gate(total_bytes):
        waits.append(meter.set_limit(total_bytes))
        return LimitAction.RETRY

    meter = ram.backend.meter(0, gate)
    np.testing.assert_array_equal(meter.run(lambda: operation(given)), expected)
    assert waits and meter.close().overdrawn_bytes == 0


def test_a_copy_of_the_tasks_context_in_another_thread_overdraws_and_never_waits(ram):
    def task():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, np.empty, 5 * MB, "u1").result(TIMEOUT_S)

    assert ram.measure(task, MB, lambda _: pytest.fail("it waited"))[1].overdrawn_bytes == about(4 * MB)


def test_an_impossible_size_is_a_memory_error_and_counts_nothing(ram):
    for make in (np.empty, np.zeros):
        meter, future = ram.start(lambda make=make: make(2**59, "u1"))
        assert isinstance(future.exception(TIMEOUT_S), MemoryError)
        assert meter.close().peak_bytes == ram.backend.resident_bytes() == 0


def test_counts_stay_exact_while_threads_free_each_others_arrays(ram):
    def task():
        with ThreadPoolExecutor(4) as pool:
            for size in range(1, 2000):
                pool.submit(list.clear, [np.empty(size)])

    meter = ram.backend.meter(None, lambda _: LimitAction.REFUSE)
    meter.run(task)
    assert meter.live_bytes == 0


def test_an_account_checks_its_arguments_and_runs_once():
    with pytest.raises(ValueError, match="one 64-bit integer"):
        NumpyAccount(1, "name", array("q", [0, 0]), b"")
    with pytest.raises(TypeError):
        NumpyAccount(1, "name", b"readonly", b"")
    account = NumpyAccount(1, "n" * 500, array("q", [0]), b"")
    account.enter(print)
    account.leave()
    with pytest.raises(RuntimeError, match="one task"):
        account.enter(print)


def test_a_forked_child_is_not_held_and_arrays_outlive_everything_at_exit():
    script = """if True:
        import os, numpy as np
        from gpuflow.devices import LimitAction, open_backend

        def task():
            if not (pid := os.fork()):
                np.empty(10**7)
                os._exit(0)
            return os.waitpid(pid, 0)[1], np.ones(10)

        backend = open_backend("host", worker_name="w", warn=print)
        status, kept = backend.meter(1000, lambda _: LimitAction.REFUSE).run(task)
        print(status, kept.sum())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 10.0\n", "")


def test_without_the_extension_tasks_run_and_their_peak_is_unknown(monkeypatch):
    monkeypatch.setattr(host, "NumpyAccount", None)
    lab = Lab("host")
    assert lab.open().device.peak_method is None
    result, measured = lab.measure(lambda: np.ones(MB).sum(), 10)
    assert (result, measured.peak_bytes) == (MB, None)
    assert len(lab.warnings) == 1 and "C compiler" in lab.warnings[0]


@dataclass
class Model:
    weights: object


def unpickled(value):
    buffers = []
    return pickle.loads(pickle.dumps(value, 5, buffer_callback=buffers.append), buffers=map(bytearray, buffers))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: unpickled(x),
        lambda x: pd.DataFrame({"a": x}),
        lambda x: pa.table({"a": x}),
        lambda x: pa.record_batch({"a": x}),
        lambda x: pd.Series(x, dtype="float64[pyarrow]"),
        lambda x: pl.DataFrame({"a": x}),
        lambda x: np.ma.masked_array(x),
        lambda x: Model({"layers": [(x, x)]}),
        lambda x: np.broadcast_to(x, (50, len(x))),
    ],
)
def test_arrays_are_found_inside_values_and_counted_once(ram, make):
    value = make(np.ones(MB))
    assert ram.backend.adopt(value) == ram.backend.adopt(value) == about(8 * MB)
    assert ram.backend.resident_bytes() == about(8 * MB)
    del value
    ram.backend.release_caches()
    assert ram.backend.resident_bytes() == 0


def test_a_mapped_file_and_a_value_that_cannot_be_opened_take_nothing(ram, tmp_path):
    class Closed:
        __slots__ = ("part",)

        def __getattribute__(self, name):
            raise RuntimeError(name)

    cycle = [Closed(), os, np.memmap(tmp_path / "file", "u1", "w+", shape=MB)]
    cycle.append(cycle)
    ram.backend.adopt(cycle)
    assert ram.backend.resident_bytes() == 0


@pytest.mark.parametrize(
    ("text", "is_out_of_memory"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("std::bad_alloc: out_of_memory: RMM failure: Maximum pool size exceeded", True),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 4GiB", True),
        ("CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", True),
        ("CUBLAS_STATUS_ALLOC_FAILED", True),
        ("RESOURCE_EXHAUSTED: quota exceeded", False),
        ("cudaErrorIllegalAddress: an illegal memory access was encountered", False),
    ],
)
def test_out_of_memory_is_told_from_each_librarys_text(text, is_out_of_memory):
    assert looks_out_of_memory(text) is is_out_of_memory
