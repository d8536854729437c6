"""What recording its files adds to a task of 100 ms.

    python -m benchmarks.file_watch_cost

It takes the processor time of each task's reading and writing, in all threads, with and without the watch. The rest of
a task's 100 ms passes no hook, so the ratio is of 100 ms plus the difference to 100 ms.
"""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import click
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
import zarr

from benchmarks.harness import output_option, write_results
from gpuflow.access import AccessLog, report_of, watching
from gpuflow.cli.output import print_table

TASK_S = 0.1
_ROUNDS = 60


def _tasks() -> dict[str, Callable[[], object]]:
    """Their files are small, since the watch costs the same for any size."""
    data, objects = np.ones(1000), [{"n": [n]} for n in range(300)]
    np.save("in.npy", data)
    pq.write_table(pa.table({"x": data}), "in.parquet")
    xr.Dataset({"t": ("x", data)}).to_netcdf("in.nc")
    with h5py.File("in.h5", "w") as file:
        file["x"] = data
    source, target = (zarr.create_array(name, data=data, chunks=(100,)) for name in ("in.zarr", "out.zarr"))
    os.mkdir("small")
    small = [Path(f"small/{number}.txt") for number in range(50)]
    for path in small:
        path.write_text("x")

    def slices_of_hdf5() -> None:
        with h5py.File("in.h5") as file:
            dataset = file["x"]
            for start in range(100):
                dataset[start : start + 10]

    def copy_chunks(count: int) -> None:
        target[: 100 * count] = source[: 100 * count]

    return {
        "no file": lambda: copy.deepcopy(objects),
        "NumPy, a file in and out": lambda: np.save("out.npy", np.load("in.npy")),
        "Parquet, a file in and out": lambda: pq.write_table(pq.read_table("in.parquet"), "out.parquet"),
        "netCDF, a file in and out": lambda: xr.load_dataset("in.nc").to_netcdf("out.nc"),
        "HDF5, 100 slices in": slices_of_hdf5,
        "Zarr, a chunk in and out": lambda: copy_chunks(1),
        "Zarr, 10 chunks in and out": lambda: copy_chunks(10),
        "50 small files in": lambda: [path.read_text() for path in small],
    }


def _cpu_s(task: Callable[[], object]) -> float:
    task()  # replacing a method empties the interpreter's caches
    started_s = time.process_time()
    task()
    return time.process_time() - started_s


def _added_s(task: Callable[[], object]) -> float:
    def recorded() -> None:
        log = AccessLog.begin()
        task()
        report_of(log)

    without_s = _cpu_s(task)
    with watching():
        return _cpu_s(recorded) - without_s


@click.command(help=__doc__)
@output_option
def main(output: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        added_s = {name: statistics.median(_added_s(task) for _ in range(_ROUNDS)) for name, task in _tasks().items()}
    figures = {name: {"added_s": each, "ratio": 1 + each / TASK_S} for name, each in added_s.items()}
    rows = [[name, f"{1e3 * each['added_s']:.2f}", f"{each['ratio']:.3f}"] for name, each in figures.items()]
    print_table(["Task", "Added, ms", "Ratio at 100 ms"], rows)
    write_results(output, figures)


if __name__ == "__main__":
    main()
