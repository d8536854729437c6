"""Running the same graphs on stock Dask and under gpuflow, on one cluster."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import dask
from distributed import Client

import gpuflow
from benchmarks.differential import graphs
from gpuflow.records import json_object

#: The waits are those of the defaults, shortened so that a graph takes about a second.
_QUICK = {"gpuflow.probe-patience": "20ms", "gpuflow.stall-timeout": "200ms", "gpuflow.sample-interval": "20ms"}


class Comparison(NamedTuple):
    differing_seeds: list[int]
    attempt_count: int
    #: Attempts that did not end well or were not a task's first, and those that overflowed.
    repeat_count: int
    overflow_count: int


def compare(client: Client, seeds: Sequence[int], folder: Path, backend: str) -> Comparison:
    """The first graph meets no history, and each later one what the earlier ones have taught."""
    library = "cupy" if backend == "cuda" else "numpy"
    stock = {seed: graphs.run(client, seed, folder / f"stock-{seed}", library) for seed in seeds}
    with (
        dask.config.set(_QUICK),
        gpuflow.attach(client, folder / "store", backend=backend, capacity=graphs.CAPACITY_BYTES),
    ):
        ours = {seed: graphs.run(client, seed, folder / f"ours-{seed}", library) for seed in seeds}
    rows = gpuflow.read(folder / "store").to_pylist()
    return Comparison(
        [seed for seed in seeds if stock[seed] != ours[seed]],
        len(rows),
        sum(row["status"] != "ok" or row["attempt"] > 1 for row in rows),
        sum("overflow_bytes" in json_object(row["extra"]) for row in rows),
    )
