"""The facts about CUDA that gpuflow's design assumes, measured on the first visible GPU.

    python -m benchmarks.cuda_facts

They are the memory outside any meter, what freeing costs beside a running kernel, how often the energy counter moves,
whether NVML knows this process, and what the meter and kernel capture cost. Use an otherwise idle GPU.
"""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.gpu_tasks import as_task, opened_gpu
from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.devices import Backend, nvml, process_memory_bytes
from gpuflow.devices.discovery import find_gpus
from gpuflow.errors import DeviceError
from gpuflow.settings import Settings
from gpuflow.units import UNKNOWN, format_seconds, format_size

SPIN = """
extern "C" __global__ void spin(long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""

#: About a quarter of a second.
_NEIGHBOUR_CYCLES = 400_000_000
_BLOCK_BYTES = 64 * 2**20
_THREADS = 8
_CALLS = 5000
_REPEATS = 3
_ENERGY_WATCH_S = 2.0

Facts = dict[str, float | bool | None]


def free_before_cuda() -> dict[str, int | None]:
    try:
        return {gpu.uuid: nvml.Sensors(gpu, print).free_bytes() for gpu in find_gpus()}
    except DeviceError:
        return {}


def unmetered_memory(backend: Backend, free_before_bytes: int | None) -> Facts:
    """What the headroom has to cover is the growth after the context, until the next sample sees it."""
    cupy, all_running = backend.arrays, threading.Barrier(_THREADS, timeout=60)

    def usable_bytes() -> int:
        reading = backend.read()
        return (reading.free_bytes or 0) + (reading.held_bytes or 0)

    def use_libraries() -> None:
        square = cupy.eye(512, dtype="float32")
        cupy.fft.fft2(cupy.linalg.inv(square @ square))

    def in_own_thread(_: int) -> None:
        all_running.wait()
        as_task(backend, use_libraries)
        all_running.wait()

    cupy.cuda.runtime.free(0)  # makes the context
    started_bytes = usable_bytes()
    as_task(backend, use_libraries)
    one_thread_bytes = usable_bytes()
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(in_own_thread, range(_THREADS)))
        all_threads_bytes = usable_bytes()
    return {
        "context_bytes": None if free_before_bytes is None else free_before_bytes - started_bytes,
        "first_use_of_libraries_bytes": started_bytes - one_thread_bytes,
        "each_further_thread_bytes": (one_thread_bytes - all_threads_bytes) / _THREADS,
        "default_headroom_bytes": Settings().headroom_bytes,
    }


def freeing_beside_a_kernel(backend: Backend) -> Facts:
    """The time to allocate and free a block while another stream runs a long kernel."""
    cupy = backend.arrays
    spin, neighbour = cupy.RawKernel(SPIN, "spin"), cupy.cuda.Stream(non_blocking=True)

    def seconds_beside_kernel(allocate: Callable[[int], Any]) -> float:
        spin((1,), (1,), (np.int64(_NEIGHBOUR_CYCLES),), stream=neighbour)
        started_s = time.perf_counter()
        as_task(backend, lambda: allocate(_BLOCK_BYTES) is None)
        elapsed_s = time.perf_counter() - started_s
        neighbour.synchronize()
        return elapsed_s

    sources = {
        "cuda_free": cupy.cuda.Memory,
        "cupy_pool": cupy.get_default_memory_pool().malloc,
        "gpuflow": cupy.cuda.alloc,
    }
    return {
        f"{name}_beside_a_kernel_s": statistics.median(seconds_beside_kernel(allocate) for _ in range(_REPEATS))
        for name, allocate in sources.items()
    }


def energy_counter(backend: Backend) -> Facts:
    if not backend.device.has_energy_counter:
        return {"energy_period_s": None}
    sensors = nvml.Sensors(next(gpu for gpu in nvml.cards() if gpu.uuid == backend.device.uuid), print)
    moved_at_s, energy_j = [], sensors.energy_j()
    until_s = time.perf_counter() + _ENERGY_WATCH_S
    while (now_s := time.perf_counter()) < until_s:
        if energy_j != (energy_j := sensors.energy_j()):
            moved_at_s.append(now_s)
    periods_s = [later - earlier for earlier, later in itertools.pairwise(moved_at_s)]
    return {"energy_period_s": statistics.median(periods_s) if periods_s else None}


def own_process(backend: Backend) -> Facts:
    def listed_bytes() -> int | None:
        return process_memory_bytes([backend.device.device_id], {os.getpid()})

    before_bytes, block = listed_bytes(), backend.arrays.cuda.Memory(_BLOCK_BYTES + 1)
    after_bytes = listed_bytes()
    rounding_bytes = None if before_bytes is None or after_bytes is None else after_bytes - before_bytes - block.size
    return {"nvml_lists_this_process": before_bytes is not None, "cuda_malloc_rounding_bytes": rounding_bytes}


def meter_costs(backend: Backend) -> Facts:
    cupy = backend.arrays
    pool_malloc = cupy.get_default_memory_pool().malloc
    return {
        "allocation_from_cupy_pool_s": seconds_each(backend, partial(pool_malloc, 4096)),
        "metered_allocation_s": seconds_each(backend, partial(cupy.cuda.alloc, 4096)),
        "empty_task_s": _best_s(lambda: [as_task(backend, list) for _ in range(_CALLS)]) / _CALLS,
        "sample_s": _best_s(backend.read),
    }


def launch_s(backend: Backend) -> float:
    return seconds_each(backend, partial(backend.arrays.RawKernel(SPIN, "spin"), (1,), (1,), (np.int64(0),)))


def captured_launch_s() -> float | None:
    with opened_gpu(kernels=True) as backend:
        spin = backend.arrays.RawKernel(SPIN, "spin")
        is_capturing = as_task(backend, lambda: spin((1,), (1,), (np.int64(0),)))[1].kernels
        return launch_s(backend) if is_capturing else None


def seconds_each(backend: Backend, call: Callable[[], object]) -> float:
    def task() -> None:
        for _ in range(_CALLS):
            call()

    return _best_s(lambda: as_task(backend, task)) / _CALLS


def _best_s(call: Callable[[], object]) -> float:
    times_s = []
    for _ in range(_REPEATS):
        started_s = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def _row(name: str, value: float | bool | None) -> list[str]:
    words, _, unit = name.rpartition("_")
    if unit in ("bytes", "s"):
        return [words.replace("_", " "), (format_size if unit == "bytes" else format_seconds)(value)]
    return [name.replace("_", " "), UNKNOWN if value is None else "yes" if value else "no"]


@click.command(help=__doc__)
@output_option
def main(output: Path | None) -> None:
    free_bytes = free_before_cuda()
    with opened_gpu() as backend:
        device = backend.device
        facts = unmetered_memory(backend, free_bytes.get(device.device_id))
        for measure in (freeing_beside_a_kernel, energy_counter, own_process, meter_costs):
            facts |= measure(backend)
        facts["launch_s"] = launch_s(backend)
    facts["launch_with_kernel_capture_s"] = captured_launch_s()
    title = f"{device.model}, driver {device.driver}, upstream {device.extra['upstream']}"
    print_table(["Fact", "Measured"], [_row(name, value) for name, value in facts.items()], title=title)
    write_results(output, {"device": asdict(device), **facts})


if __name__ == "__main__":
    main()
