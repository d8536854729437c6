"""Tasks that fit a GPU together, and not its node's RAM."""

import time

import numpy as np

from tests.clusters import MB, results, rows
from tests.cuda import work
from tests.cuda.clusters import attached, fake_client


def load_then_compute(number):
    loaded = np.empty(400 * MB, "u1")  # it takes no RAM until it is filled
    began = time.time()
    work.hold(MB, 0.3)
    loaded[:] = 1
    return began, time.time(), loaded.nbytes, number


def test_tasks_share_a_gpu_only_while_the_allocations_ram_lasts(machine, store, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1500")
    with fake_client(machine, threads=8) as client:
        with attached(client, store):
            results([client.submit(load_then_compute, 0, pure=False)])
        with attached(client, store):
            spans = results([client.submit(load_then_compute, 0, pure=False) for _ in range(6)])
    assert work.most_held_bytes(spans) <= 1200 * MB
    assert rows(store, wait_reason="host_memory")
