"""How much slower a task is once its blocks overflow to pinned RAM, on the first visible GPU.

    python -m benchmarks.overflow_cost

It times allocations and kernels in a task that has room and in one that has none, through CuPy and the driver meter.
"""

import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.gpu_tasks import opened_gpu
from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.devices import LimitAction, visible_gpus
from gpuflow.devices.driver import installation
from gpuflow.errors import DeviceError
from gpuflow.units import format_seconds

KERNELS = """
extern "C" __global__ void stream(float *values, unsigned mask) {
    values[(blockIdx.x * blockDim.x + threadIdx.x) & mask] += 1;
}

extern "C" __global__ void scatter(float *values, unsigned mask) {
    values[(blockIdx.x * blockDim.x + threadIdx.x) * 2654435761u & mask] += 1;
}

extern "C" __global__ void compute(float *values, unsigned mask) {
    unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) & mask;
    float value = values[at];
    for (int step = 0; step < 4096; step++) value = value * 0.999f + 1;
    values[at] = value;
}
"""

#: Larger than any card's cache.
_LARGE_BYTES, _SMALL_BYTES = 256 * 2**20, 4096
_THREADS, _REPEATS, _TIMEOUT_S = 256, 3, 120


def _best_s(call: Callable[[], object], count: int = 1) -> float:
    return min(timeit.repeat(call, number=count, repeat=_REPEATS)) / count


def _times_s(cupy: Any, allocate: Callable[[int], Any]) -> dict[str, float]:
    block, count = allocate(_LARGE_BYTES), _LARGE_BYTES // 4

    def run(kernel: Any, thread_count: int) -> None:
        kernel((thread_count // _THREADS,), (_THREADS,), (np.uint64(block.ptr), np.uint32(count - 1)))
        cupy.cuda.runtime.deviceSynchronize()

    # Scattered accesses to RAM are so slow that only a part is made.
    sizes = {"stream": count, "scatter": count // 16, "compute": count}
    times_s = {name: _best_s(partial(run, cupy.RawKernel(KERNELS, name), size)) for name, size in sizes.items()}
    times_s["allocate and free 256 MiB"] = _best_s(partial(allocate, _LARGE_BYTES))
    times_s["allocate and free 4 KiB"] = _best_s(partial(allocate, _SMALL_BYTES), 50)
    return times_s


def measure() -> None:
    """In a child process that has loaded the driver meter: print each time in each tier."""
    rows = []
    with opened_gpu() as backend:
        cupy = backend.arrays
        for way, allocate in {"CuPy": cupy.cuda.alloc, "cudaMalloc": cupy.cuda.Memory}.items():
            tiers = []
            for limit_bytes in (None, 0):
                meter = backend.meter(limit_bytes, lambda _: LimitAction.OVERFLOW)
                tiers.append(meter.run(partial(_times_s, cupy, allocate)))
                if meter.close().overflow_bytes != (0 if limit_bytes is None else 2 * _LARGE_BYTES):
                    sys.exit(f"the blocks of {way} were not in the tier that was to be timed")
            on_device, in_ram = tiers
            for work, device_s in on_device.items():
                times = {"device_s": device_s, "overflow_s": in_ram[work], "slowdown": in_ram[work] / device_s}
                rows.append({"way": way, "work": work, **times})
        print(json.dumps({"model": backend.device.model, "rows": rows}))


@click.command(help=__doc__)
@output_option
def main(output: Path | None) -> None:
    try:
        if not visible_gpus():
            raise DeviceError("this benchmark measures a GPU, and none is visible")
        metered = {**os.environ, **installation.install().variables(os.environ)}
    except DeviceError as error:
        raise click.ClickException(str(error)) from None
    command = [sys.executable, "-c", f"from {__spec__.name} import measure; measure()"]
    figures = json.loads(subprocess.check_output(command, env=metered, timeout=_TIMEOUT_S))
    rows = [
        [row["way"], row["work"], *map(format_seconds, (row["device_s"], row["overflow_s"])), f"{row['slowdown']:.1f}"]
        for row in figures["rows"]
    ]
    print_table(["Blocks from", "Work", "On the device", "In pinned RAM", "Times slower"], rows, title=figures["model"])
    write_results(output, figures)


if __name__ == "__main__":
    main()
