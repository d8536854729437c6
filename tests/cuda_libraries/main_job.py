"""A user's script, with no annotations: gpuflow run [--devices all] main_job.py LIBRARY[,LIBRARY...] [PROGRAM]

It prints each task's key and the library's own count as JSON. With SURPRISE set, one more task then takes eight times
what its arguments say, beside a task that leaves no room for that. SMALL_FIRST sorts the tasks by size.
"""

import json
import os
import sys
import time
from pathlib import Path

import distributed

import gpuflow
from tests.clusters import wait_until
from tests.cuda.clusters import blocked_count
from tests.cuda_libraries import libraries
from tests.cuda_libraries.sizes import CARD_BYTES, HOLD_S, SIZES


def hold(library, size_bytes):
    _array, counted_bytes = libraries.allocate(library, size_bytes * (8 if Path("surprise").exists() else 1))
    time.sleep(HOLD_S)
    return counted_bytes


def with_pytorch(size_bytes):
    return hold("pytorch", size_bytes)


def with_jax(size_bytes):
    return hold("jax", size_bytes)


def with_numba(size_bytes):
    return hold("numba", size_bytes)


def with_cupy(size_bytes):
    return hold("cupy", size_bytes)


def neighbour():
    _array = libraries.cupy(CARD_BYTES // 2)
    Path("surprise").touch()
    wait_until(Path("may end").exists)


def submit(client, library, size_bytes, **options):
    if library == "program":
        return client.compute(gpuflow.command([sys.argv[2], size_bytes, HOLD_S]))
    return client.submit(globals()[f"with_{library}"], size_bytes, pure=False, **options)


client, names = distributed.default_client(), sys.argv[1].split(",")
jobs = [(names[index % len(names)], size) for index, size in enumerate(SIZES)]
if os.environ.get("SMALL_FIRST"):
    jobs.sort(key=lambda job: job[1])
futures = [submit(client, *job) for job in jobs]
print(json.dumps({each.key: int(getattr(each.result(), "stdout", each.result())) for each in futures}))
if os.environ.get("SURPRISE"):
    beside = client.submit(neighbour)
    wait_until(Path("surprise").exists)
    surprise = submit(client, names[0], CARD_BYTES // 16, key="surprise")
    wait_until(lambda: blocked_count(client))
    time.sleep(1)
    assert not surprise.done()
    Path("may end").touch()
    client.gather([beside, surprise])
