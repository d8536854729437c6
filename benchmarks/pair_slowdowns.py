"""How much real kernels slow each other on the first visible GPU, and how well `InterferenceModel` predicts that.

    python -m benchmarks.pair_slowdowns

Each kind of work runs alone, and then beside every kind, as two tasks of one worker. A slowdown is the rate alone
divided by the rate in the pair. A pair gains from sharing if its two shares of the lone rates add up to more than 1.
"""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

import click
import numpy as np

from benchmarks.gpu_tasks import as_task, opened_gpu
from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_line, print_table
from gpuflow.devices import Backend
from gpuflow.models import InterferenceModel

SOURCE = """
extern "C" __global__ void multiply_add(float *values, int steps) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    float value = values[at];
    for (int step = 0; step < steps; step++) value = fmaf(value, 0.999f, 0.001f);
    values[at] = value;
}

extern "C" __global__ void gather(const float *values, float *picked, unsigned mask) {
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    picked[at] = values[(at * 2654435761u) & mask];
}
"""

_BLOCK = 256
#: 256 MB of float32, well beyond any cache.
_LARGE = 2**26

Step: TypeAlias = Callable[[], object]
Pair: TypeAlias = tuple[str, str]


def arithmetic(cupy: ModuleType, blocks: int = 4096, steps: int = 20_000) -> Step:
    kernel, values = cupy.RawKernel(SOURCE, "multiply_add"), cupy.zeros(blocks * _BLOCK, "float32")
    return lambda: kernel((blocks,), (_BLOCK,), (values, np.int32(steps)))


def small_grid(cupy: ModuleType) -> Step:
    return arithmetic(cupy, blocks=8, steps=400_000)


def streaming(cupy: ModuleType) -> Step:
    values = cupy.zeros(_LARGE, "float32")
    return lambda: cupy.add(values, values, out=values)


def gathering(cupy: ModuleType) -> Step:
    kernel = cupy.RawKernel(SOURCE, "gather")
    values, picked = cupy.zeros(_LARGE, "float32"), cupy.empty(_LARGE, "float32")
    return lambda: kernel((_LARGE // _BLOCK,), (_BLOCK,), (values, picked, np.uint32(_LARGE - 1)))


def matrix_product(cupy: ModuleType) -> Step:
    square = cupy.zeros((3072, 3072), "float32")
    return lambda: square @ square


def fourier_transform(cupy: ModuleType) -> Step:
    image = cupy.zeros((4096, 4096), "complex64")
    return lambda: cupy.fft.fft2(image)


def many_launches(cupy: ModuleType) -> Step:
    values = cupy.zeros(1024, "float32")
    return lambda: [cupy.add(values, values, out=values) for _ in range(100)]


KINDS: dict[str, Callable[[ModuleType], Step]] = {
    prepare.__name__: prepare
    for prepare in (arithmetic, small_grid, streaming, gathering, matrix_product, fourier_transform, many_launches)
}


def rates(backend: Backend, kinds: Sequence[str], seconds: float) -> list[float]:
    """Steps per second of each of the kinds, run side by side."""
    cupy, all_ready = backend.arrays, threading.Barrier(len(kinds), timeout=120)

    def task(kind: str) -> float:
        try:
            step, stream = KINDS[kind](cupy), cupy.cuda.get_current_stream()
            step()
            stream.synchronize()
        finally:
            all_ready.wait()
        steps, started_s = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - started_s) < seconds:
            step()
            stream.synchronize()
            steps += 1
        return steps / elapsed_s

    with ThreadPoolExecutor(len(kinds)) as pool:
        return list(pool.map(lambda kind: as_task(backend, lambda: task(kind))[0], kinds))


def slowdowns_on(backend: Backend, seconds: float) -> dict[Pair, float]:
    alone = {kind: rates(backend, [kind], seconds)[0] for kind in KINDS}
    slowdowns = {}
    for first, second in itertools.combinations_with_replacement(KINDS, 2):
        first_rate, second_rate = rates(backend, [first, second], seconds)
        if first == second:
            first_rate = second_rate = (first_rate + second_rate) / 2
        slowdowns[first, second], slowdowns[second, first] = alone[first] / first_rate, alone[second] / second_rate
    return slowdowns


def errors_on_unseen_pairs(slowdowns: dict[Pair, float]) -> dict[str, float]:
    """The mean relative error, with each pair in turn left out in both of its orders."""
    model_errors, median_errors = [], []
    for pair, measured in slowdowns.items():
        seen = {other: slowdown for other, slowdown in slowdowns.items() if set(other) != set(pair)}
        predicted = InterferenceModel().fit(list(seen), list(seen.values())).predict([pair])[0]
        model_errors.append(abs(float(predicted) / measured - 1))
        median_errors.append(abs(statistics.median(seen.values()) / measured - 1))
    return {"model": statistics.mean(model_errors), "median": statistics.mean(median_errors)}


@click.command(help=__doc__)
@click.option("--seconds", default=0.4, type=click.FloatRange(0.01), show_default=True, help="For each measurement.")
@output_option
def main(seconds: float, output: Path | None) -> None:
    os.environ["CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"] = "1"  # on one stream, kernels only take turns
    with opened_gpu() as backend:
        slowdowns = slowdowns_on(backend, seconds)
    gains = {(one, other): 1 / slowdown + 1 / slowdowns[other, one] for (one, other), slowdown in slowdowns.items()}
    pairs = sorted(itertools.combinations_with_replacement(KINDS, 2), key=gains.__getitem__, reverse=True)
    rows = [[a, b, f"{slowdowns[a, b]:.2f}", f"{slowdowns[b, a]:.2f}", f"{gains[a, b]:.2f}"] for a, b in pairs]
    print_table(["A", "B", "Slowdown of A", "Slowdown of B", "Throughput"], rows, title=backend.device.model)
    errors = errors_on_unseen_pairs(slowdowns)
    print_line(f"On an unseen pair the model errs by {errors['model']:.1%}, and the median by {errors['median']:.1%}.")
    measured = [
        {"kind": kind, "neighbour": neighbour, "slowdown": slowdown, "throughput": gains[kind, neighbour]}
        for (kind, neighbour), slowdown in slowdowns.items()
    ]
    write_results(output, {"device": asdict(backend.device), "pairs": measured, "unseen_pair_error": errors})


if __name__ == "__main__":
    main()
