"""Written for Dask's threads, with no thought of a cluster. It prints what it sees, which gpuflow must not change."""

import contextlib
import gc
import io
import sqlite3
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from dask.diagnostics import Profiler, ProgressBar

MB = 10**6
TIMEOUT_S = 90
TOTALS = np.zeros(5 * MB, "u1")
calls = []


class Model:
    def fit(self):
        self.weights = np.ones(5 * MB, "u1")
        return self


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("x" * 20_000)
        self.lock = threading.Lock()


def fail(error):
    raise error


def stores_into_its_own_array():
    out = np.zeros((100, 100))
    da.store(da.ones(out.shape, chunks=50), out)
    return out.sum()


def uses_what_cannot_be_pickled():
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        delayed(database.execute)("create table t as select 7").compute()
        return database.execute("select * from t").fetchall()


def gets_back_the_same_objects():
    values = [np.ones(3), {"a": [1]}, Model(), threading.Lock()]
    return [delayed(lambda value=value: value)().compute() is value for value in values]


def catches_the_same_errors():
    caught = []
    for error in (Unpicklable(), SystemExit(3), StopIteration(), KeyboardInterrupt(), KeyError("k")):
        try:
            delayed(abs)(delayed(lambda error=error: fail(error))()).compute()
        except BaseException as raised:
            caught.append(raised is error)
    return caught


def runs_a_task_once_for_each_compute():
    task = delayed(lambda: calls.append(1))()
    for _ in range(20):
        task.compute()
    return len(calls), [delayed(abs)(n, dask_key_name="same").compute() for n in range(20)]


def keeps_two_computations_of_one_key_apart():
    barrier = threading.Barrier(2, timeout=TIMEOUT_S)

    def compute(n):
        return delayed(abs)(delayed(lambda: (barrier.wait(), n)[1])(dask_key_name="shared")).compute()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(compute, [1, 2]))


def computes_within_tasks():
    def total(n):
        with ThreadPoolExecutor(1) as pool:
            return int(pool.submit(da.ones(n, chunks=2).sum().compute).result() + da.ones(n).sum().compute())

    return dask.compute(*(delayed(total)(n) for n in range(1, 20)))


def keeps_its_context_and_ignores_annotations():
    with np.errstate(divide="raise"), dask.annotate(resources={"GPU": 1}), contextlib.suppress(FloatingPointError):
        return delayed(np.divide)(1, np.zeros(1)).compute()
    return "raised"


def limits_its_threads():
    lock = threading.Lock()

    def alone(n):
        if is_alone := lock.acquire(blocking=False):
            threading.Event().wait(0.01)
            lock.release()
        return is_alone

    return all(dask.compute(*map(delayed(alone), range(20)), num_workers=1))


def sees_no_cluster():
    out = np.zeros(4)
    da.store(da.ones(4, chunks=2), out, compute=False).persist()
    return out.sum(), xr.backends.locks.get_dask_scheduler(), dask.utils.get_default_shuffle_method()


def follows_its_progress():
    with ProgressBar(out=(bar := io.StringIO())), Profiler() as profiler:
        da.from_array(np.ones(8), chunks=2).sum().compute()
    return len(profiler.results), "100% Completed" in bar.getvalue()


def frees_what_it_drops():
    value = np.ones(10)
    is_alive = weakref.ref(value)
    delayed(np.sum)(value).compute()
    del value
    for _ in range(100 * TIMEOUT_S):
        gc.collect()
        if is_alive() is None:
            return True
        threading.Event().wait(0.01)


def changes_its_objects_after_others_were_spilled():
    model, own = Model(), np.zeros(10 * MB, "u1")
    held = [delayed(model.fit)(), delayed(lambda: TOTALS)(), delayed(lambda: {"half": own[::2]})()]
    chain = [delayed(lambda *_: np.ones(10 * MB, "u1"))(*held)]
    for _ in range(12):
        chain.append(delayed(np.add)(chain[-1], 1))
    last = delayed(lambda array: int(array[0]))(chain[-1])
    firsts = [delayed(lambda array, _: int(array[0]))(array, last) for array in chain]

    def change(fitted, totals, views, *_):
        fitted.is_done, totals[0], views["half"][0] = True, 1, 2

    delayed(change)(*held, *firsts).compute()
    return hasattr(model, "is_done"), TOTALS[0], own[0]


def reads_an_array_larger_than_the_device():
    return da.from_array(np.ones(150 * MB, "u1"), chunks=5 * MB, name=False).max().compute()


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if getattr(check, "__module__", "") == "__main__" and "_" in name and name in (sys.argv[1:] or [name]):
            print(name, check(), flush=True)
