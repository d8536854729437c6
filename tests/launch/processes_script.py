"""Graphs that write into the script's memory, and some that only seem to. It prints how each ended."""

import sqlite3

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask import delayed

OUT, SEEN, TABLE = np.zeros(4), [], {"scale": 2}
count = 0


class Accumulator:
    total = 0

    def add(self, n):
        self.total += n


def fill(target):
    target[0] = 1


def tally():
    global count
    count += 1


def sort_in_place(values):
    values.sort()
    return values


def writes_store():
    target = np.zeros(4)
    da.store(da.ones(4, chunks=2), target)


def writes_memory_map():
    da.store(da.ones(4, chunks=2), np.memmap("map.bin", "f8", "w+", shape=4), lock=False)


def writes_view():
    delayed(fill)(OUT[1:3]).compute()


def writes_input():
    delayed(fill)(delayed(OUT)).compute()


def writes_global():
    delayed(lambda: SEEN.append(1))().compute()


def writes_through_a_method():
    delayed(SEEN.append)(1).compute()


def writes_counter():
    delayed(tally)().compute()


def writes_attribute():
    accumulator = Accumulator()
    delayed(accumulator.add)(1).compute()


def writes_generator():
    rng = np.random.default_rng(0)
    dask.compute([delayed(lambda: rng.random())() for _ in range(2)])


def writes_xarray():
    target = xr.DataArray(np.zeros(4))
    da.store(da.ones(4, chunks=2), target, lock=False)


def holds_connection():
    database = sqlite3.connect(":memory:")
    delayed(lambda: database.execute("select 1"))().compute()


def reads_globals():
    return delayed(lambda: float(OUT.sum() + len(SEEN) + TABLE["scale"]))().compute()


def reads_a_frame():
    frame = pd.DataFrame({"a": [1, 1, 2], "b": [1.0, 2.0, 3.0]})
    return delayed(lambda: float(frame.groupby("a").b.sum().loc[1] + frame.loc[0, "b"]))().compute()


def reads_random_arrays():
    source, rng = np.arange(8), da.random.default_rng(0)
    return int((da.from_array(source, chunks=2) + 0 * rng.random(8, chunks=2)).persist().sum().compute())


def reads_through_what_compiles_itself():
    double = np.vectorize(lambda n: 2 * n, otypes=[int])
    return delayed(lambda: double([1, 2]).tolist())().compute()


def sorts_a_temporary():
    return delayed(sort_in_place)(np.array([2, 1])).compute().tolist()


def submits():
    from distributed import get_client

    return get_client().submit(fill, OUT).result()


for name, check in list(globals().items()):
    if name.startswith(("writes_", "holds_", "reads_", "sorts_", "submits")):
        try:
            print(name, check(), sep=": ")
        except RuntimeError as error:
            print(name, error, sep=": ")
