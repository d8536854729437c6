"""What is run: the workflows, and two cases in which sharing a device cannot help."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import click
import dask
import numpy as np
from dask.optimization import cull

from gpuflow import array_module

_PRODUCTS, _LINKS = 32, 96


class Graph(NamedTuple):
    """Fixed tasks under fixed keys, so that every policy runs the very same ones."""

    tasks: dict[Hashable, Any]
    output: Hashable


@dataclass(frozen=True)
class Case:
    build: Callable[[float, int, Path], list[Any]]
    check: Callable[[Sequence[Any]], str]

    def graph(self, scale: float, seed: int, folder: Path) -> Graph:
        folder.mkdir(parents=True)
        results = dask.delayed(list)(self.build(scale, seed, folder))
        return Graph(cull(dict(results.__dask_graph__()), [results.key])[0], results.key)


#: The scale on a GPU, where 1 is a second or less on one CPU core. These are estimates, meant to give runs as long.
GPU_SCALES = {
    "molecular_dynamics": 15.0,
    "inference": 4.0,
    "climatology": 4.0,
    "nbody": 7.0,
    "svd": 2.0,
    "training": 1.0,
    "products": 10.0,
    "chain": 10.0,
}
#: On the host: a few seconds on one core, with main tasks of 0.1 s or more. Shorter runs do not repeat to within 5%.
HOST_SCALES = {
    "molecular_dynamics": 1.5,
    "inference": 1.0,
    "climatology": 4.0,
    "nbody": 1.6,
    "svd": 6.0,
    "training": 5.0,
    "products": 1.45,
    "chain": 1.5,
}
#: Their memory is not in NumPy arrays, and malloc keeps it from one run to the next, so the gauge cannot judge it.
UNLIMITED_ON_HOST = frozenset({"molecular_dynamics", "inference", "training"})


def load(name: str) -> Case:
    if name == "products":
        return Case(_build_products, _check_means)
    if name == "chain":
        return Case(_build_chain, _check_means)
    workflow = import_module(f"workflows.{name}")
    return Case(workflow.build, workflow.check)


def runnable(names: Iterable[str], *, on_gpu: bool) -> list[str]:
    """Those for which this machine has the packages and the model. It says why each other one is left out."""
    found = []
    for name in dict.fromkeys(names):
        try:
            _require(name, on_gpu)
        except (ImportError, OSError) as error:
            click.echo(f"{name} is left out: {str(error).splitlines()[0]}", err=True)
        else:
            found.append(name)
    return found


def _require(name: str, on_gpu: bool) -> None:
    load(name)
    if name == "climatology":
        import_module("zarr")
    elif name == "inference":
        workflow = import_module("workflows.inference")
        workflow.find_model(workflow.MODEL)
    elif name == "molecular_dynamics" and on_gpu:
        platforms = import_module("openmm").Platform
        if all(platforms.getPlatform(index).getName() != "CUDA" for index in range(platforms.getNumPlatforms())):
            raise ImportError("OpenMM has no CUDA platform; install openmm[cuda12] or openmm[cuda13]")


def averaging_matrix(size: int) -> Any:
    """Its own square, so that any number of products leaves it as it is."""
    return array_module().full((size, size), 1 / size)


def square(matrix: Any) -> Any:
    squared = matrix @ matrix
    squared /= squared[0].sum()  # each squaring would double the error of the last
    return squared


def row_sum(matrix: Any) -> float:
    return float(matrix[-1].sum())


def product(size: int) -> float:
    return row_sum(square(averaging_matrix(size)))


def _size(base: int, scale: float, seed: int) -> int:
    return max(int(base * scale * np.random.default_rng(seed).uniform(0.95, 1.05)), 8)


def _build_products(scale: float, seed: int, workdir: Path) -> list[Any]:
    """Equal tasks, each of which fills most of a host device's memory, or all of a GPU's cores."""
    return [dask.delayed(product)(_size(1200, scale, seed)) for _ in range(_PRODUCTS)]


def _build_chain(scale: float, seed: int, workdir: Path) -> list[Any]:
    """Each task needs the one before it."""
    matrix = dask.delayed(averaging_matrix)(_size(800, scale, seed))
    for _ in range(_LINKS):
        matrix = dask.delayed(square)(matrix)
    return [dask.delayed(row_sum)(matrix)]


def _check_means(results: Sequence[float]) -> str:
    assert all(math.isclose(result, 1, rel_tol=1e-4) for result in results), f"rows sum to {results}, not 1"
    return "Every row sums to 1."
