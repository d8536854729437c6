"""The GPU benchmarks' own code, given answers that are known. No time is checked: a fake GPU's mean nothing."""

import json
import threading

import pytest
from click.testing import CliRunner

from benchmarks import cuda_facts, pair_slowdowns
from benchmarks.gpu_tasks import opened_gpu
from tests.devices.lab import MB, TIMEOUT_S
from tests.fake_gpu import uuid_of
from tests.fake_gpu.machine import CONTEXT_BYTES


def without_kernels(lab, on_library_call=lambda: None):
    """Returns the kernels that are then launched, by name."""
    import cupy

    launched = []

    def kernel(source, name):
        assert f"void {name}(" in source

        def launch(*_, stream=None):
            lab.runtime.launch(lambda: launched.append(name), stream and stream.ptr)

        return launch

    cupy.RawKernel = kernel
    cupy.eye = lambda size, dtype: type("Square", (), {"__matmul__": lambda *_: None})()
    cupy.add = cupy.linalg.inv = cupy.fft.fft2 = lambda *_, **__: on_library_call()
    return launched


def figures_of(command, folder):
    result = CliRunner().invoke(command, ["-o", str(folder / "figures.json")], catch_exceptions=False)
    assert result.exit_code == 0 and "Fake GPU" in result.output
    return json.loads((folder / "figures.json").read_text())


@pytest.mark.parametrize("benchmark", ["cuda_facts", "pair_slowdowns"])
def test_without_a_gpu_they_say_so(fake, benchmark):
    fake.machine.set(failing={"*": "DRIVER_NOT_LOADED"})
    result = CliRunner().invoke({"cuda_facts": cuda_facts, "pair_slowdowns": pair_slowdowns}[benchmark].main)
    assert (result.exit_code, result.output) == (1, "Error: this benchmark measures a GPU, and none is visible\n")


def test_the_facts_find_the_memory_that_no_meter_sees(fake, tmp_path):
    threads, lock = set(), threading.Lock()

    def take_workspace():
        with lock:
            threads.add(threading.current_thread())
            fake.machine.set(foreign={uuid_of(0): {1: 50 * MB + 3 * MB * len(threads)}})

    launched = without_kernels(fake, take_workspace)
    cuda_facts._CALLS, cuda_facts._ENERGY_WATCH_S = 5, 0.05
    facts = figures_of(cuda_facts.main, tmp_path)
    sizes = [facts[f"{name}_bytes"] for name in ("context", "first_use_of_libraries", "each_further_thread")]
    assert sizes == [CONTEXT_BYTES, 53 * MB, 3 * MB]
    assert facts["nvml_lists_this_process"] and set(launched) == {"spin"}
    assert facts["launch_with_kernel_capture_s"] is None and facts["metered_allocation_s"] > 0


def test_the_kinds_of_a_pair_run_at_once_and_launch_their_own_kernels(fake):
    launched, both_inside = without_kernels(fake), threading.Barrier(2, timeout=TIMEOUT_S)

    def meeting(cupy):
        both_inside.wait()
        return lambda: None

    pair_slowdowns._LARGE, pair_slowdowns.KINDS["meeting"] = 1024, meeting
    with opened_gpu() as backend:
        for kinds in (["meeting", "meeting"], ["small_grid", "streaming", "gathering"]):
            assert [rate > 0 for rate in pair_slowdowns.rates(backend, kinds, 0.2)] == [True] * len(kinds)
    assert set(launched) == {"multiply_add", "gather"}


def test_each_slowdown_is_the_rate_alone_over_the_rate_beside_the_other(fake, tmp_path):
    rates = {"a": [100], "b": [10], "c": [1], "aa": [40, 60], "ab": [80, 5], "ac": [100, 1]}
    rates |= {"bb": [4, 4], "bc": [8, 0.25], "cc": [0.5, 0.5]}
    pair_slowdowns.KINDS = dict.fromkeys("abc")
    pair_slowdowns.rates = lambda backend, kinds, seconds: rates["".join(kinds)]
    pairs = {row["kind"] + row["neighbour"]: row for row in figures_of(pair_slowdowns.main, tmp_path)["pairs"]}
    expected = {"aa": 2, "ab": 1.25, "ba": 2, "ac": 1, "ca": 1, "bb": 2.5, "bc": 1.25, "cb": 4, "cc": 2}
    assert {pair: row["slowdown"] for pair, row in pairs.items()} == expected
    assert [pairs[pair]["throughput"] for pair in ("ab", "ba", "bb")] == pytest.approx([1.3, 1.3, 0.8])
