"""On a worker: timed runs of rising size for each part of its device. They use the array library, as tasks do."""

import math
import platform
import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil
from distributed import Worker, get_worker

from gpuflow.cluster.compat.worker import network_rate
from gpuflow.devices import DeviceInfo
from gpuflow.devices.discovery import HOST_ADVICE, find_gpus
from gpuflow.devices.opening import start_cuda
from gpuflow.errors import DeviceError

#: Pairs of an amount and its seconds.
Timings: TypeAlias = list[tuple[float, float]]
#: Pairs of an amount and the call that does it.
_Runs: TypeAlias = Generator[tuple[float, Callable[[], object]], None, None]

#: Each size is repeated for this long, and at least this often. The quickest run counts, as noise only ever adds.
_SECONDS_PER_SIZE, _LEAST_REPEATS = 0.03, 3
#: A run this long is far past every latency and cache, so larger sizes are left out.
_LONG_ENOUGH_S = 0.1
#: Well past the last cache of either sort of device, and past the sizes at which a link's bandwidth still rises.
_LARGEST_ARRAY_BYTES = {"host": 2**27, "cuda": 2**30}
_LARGEST_MESSAGE_BYTES = 2**25
#: A benchmark holds three arrays, and must leave most of the free memory alone.
_ARRAY_SHARE_OF_FREE = 1 / 12


def describe_device(backend: str) -> DeviceInfo:
    """The device that `time_device` would time."""
    host = socket.gethostname()
    if backend != "host" and find_gpus():
        start_cuda()
        from gpuflow.devices.cuda.identity import identify

        # dask-cuda puts a worker's own GPU first among those that it sees.
        gpu = identify(0, warn=lambda _: None)
        return DeviceInfo(gpu.uuid, "cuda", host, gpu.total_bytes, gpu.uuid, gpu.model or gpu.uuid)
    if backend == "cuda":
        raise DeviceError(f"a worker on {host} sees no GPU; {HOST_ADVICE}")
    return DeviceInfo(str(get_worker().name), "host", host, psutil.virtual_memory().total, model=_processor_name())


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name") and (name := line.partition(":")[2].strip()) not in ("", "unknown"):
                return name
    return f"{platform.machine()} processor"


def time_device(backend: str) -> dict[str, Timings]:
    """`backend` is "cuda" or "host"."""
    xp: Any = np
    free_bytes = min(psutil.virtual_memory().available, get_worker().memory_manager.memory_limit or math.inf)
    if backend == "cuda":
        start_cuda()
        import cupy

        xp, free_bytes = cupy, min(free_bytes, cupy.cuda.Device().mem_info[0])
    timings = time_parts(xp, int(min(_LARGEST_ARRAY_BYTES[backend], _ARRAY_SHARE_OF_FREE * free_bytes)))
    if backend == "cuda":
        xp.get_default_pinned_memory_pool().free_all_blocks()  # CuPy has staged each copy in locked RAM, and kept that
    return timings


def time_parts(xp: Any, largest_bytes: int) -> dict[str, Timings]:
    on_gpu = xp is not np
    finish = xp.cuda.get_current_stream().synchronize if on_gpu else lambda: None

    def products(dtype: Any) -> _Runs:
        for side in _doublings(32, math.isqrt(largest_bytes // 8)):
            matrix = xp.ones((side, side), dtype)
            yield 2 * side**3, partial(xp.matmul, matrix, matrix)

    def sums() -> _Runs:
        # The result is allocated afresh, as a task's would be.
        for size in _doublings(2**12, largest_bytes):
            yield 3 * size, partial(xp.add, xp.ones(size // 4, "f4"), xp.ones(size // 4, "f4"))

    def copies(source: Any, copy: Callable[[Any], object]) -> _Runs:
        for size in _doublings(2**10, largest_bytes):
            yield size, partial(copy, source.ones(size // 4, "f4"))

    parts = {"fp32": products("f4"), "fp64": products("f8"), "memory": sums()}
    if on_gpu:
        parts.update(host_to_device=copies(np, xp.asarray), device_to_host=copies(xp, xp.asnumpy))
    timings = {}
    for part, runs in parts.items():
        with closing(runs):
            timings[part] = _timed(runs, finish)
        if on_gpu:
            xp.get_default_memory_pool().free_all_blocks()
    return timings


async def time_network(peer: str, dask_worker: Worker) -> Timings:
    """One way, from echoes through Dask's own connections and serialisation."""
    timings: Timings = []
    for size in _doublings(2**9, _LARGEST_MESSAGE_BYTES, step=4):
        duration = f"{_SECONDS_PER_SIZE / _LEAST_REPEATS} s"
        rates = [await network_rate(dask_worker, peer, size, duration) for _ in range(_LEAST_REPEATS)]
        # A round that was held up before its first echo has the rate 0.
        if best := max(rates):
            timings.append((size, size / best))
            if size / best > _LONG_ENOUGH_S:
                break
    return timings


def _doublings(least: int, most: int, step: int = 2) -> Iterator[int]:
    size = least
    while size == least or size <= most:
        yield size
        size *= step


def _timed(runs: _Runs, finish: Callable[[], None]) -> Timings:
    timings = []
    for amount, run in runs:
        run()  # the first compiles kernels and fills caches
        finish()
        seconds: list[float] = []
        until_s = time.perf_counter() + _SECONDS_PER_SIZE
        while len(seconds) < _LEAST_REPEATS or time.perf_counter() < until_s:
            started_s = time.perf_counter()
            run()
            finish()
            seconds.append(time.perf_counter() - started_s)
        timings.append((amount, min(seconds)))
        if min(seconds) > _LONG_ENOUGH_S:
            break
    return timings
