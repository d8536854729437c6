"""Tasks for workers with a GPU, fake or real."""

import os
import time

from distributed import Event

import gpuflow
from gpuflow.cluster.attempt import open_backends
from tests.clusters import wait_until
from tests.fake_gpu import driver, runtime

TIMEOUT_S = 90


def hold(size_bytes, seconds=0.1):
    """Returns when it held how much, and on which GPU."""
    array = gpuflow.array_module().empty(size_bytes, "u1")
    started_at = time.time()
    time.sleep(seconds)
    return started_at, time.time(), array.nbytes, os.environ.get("CUDA_VISIBLE_DEVICES", "")[:1]


def most_held_bytes(spans):
    return max(sum(size for start, end, size, _ in spans if start <= at < end) for at, *_ in spans)


def meet(size_bytes, name, names):
    """Ends only if all the named tasks hold their arrays at once."""
    array = gpuflow.array_module().empty(size_bytes, "u1")
    Event(name).set()
    assert all(Event(each).wait(TIMEOUT_S) for each in names)
    return array.nbytes


def make(size_bytes, fill):
    import numpy as np

    return gpuflow.array_module().asarray(np.full(size_bytes, fill, "u1"))


def ends_of(*arrays):
    return [(type(array).__module__, array.nbytes, array[:1].item(), array[-1:].item()) for array in arrays]


def train(size_bytes, seconds=0.1, until=lambda: True):
    """Like `hold`, straight from the driver, as any library but CuPy."""
    driver.use_device()
    address = driver.allocate(size_bytes)
    started_at = time.time()
    time.sleep(seconds)
    wait_until(until)
    ended_at = time.time()
    driver.free(address)
    return started_at, ended_at, size_bytes, os.getpid()


def held_bytes():
    return open_backends[-1].read().held_bytes


def fake_runtime():
    return runtime
