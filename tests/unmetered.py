"""Runs of tasks whose RAM passes through no meter, judged by the kernel's high-water mark."""

import time

import gpuflow
from benchmarks.side_by_side.gauges import HostGauge
from tests.clusters import MB, attached, results, rows

#: The interpreter's own growth, and what an allocator keeps for a moment, come on top of the leases.
SLACK_BYTES = 30 * MB
#: Long enough that tasks which start together hold their memory together.
HOLD_S = 0.3


def hold_bytes(size_bytes):
    held = b"x" * size_bytes
    time.sleep(HOLD_S)
    return len(held)


def hold_tensor(size_bytes):
    import torch

    held = torch.ones(size_bytes, dtype=torch.uint8)
    time.sleep(HOLD_S)
    return len(held)


def judged(client, store, capacity_bytes, work):
    """The rise of the worker's resident memory during the work, and the run's attempts."""
    with attached(client, store, capacity_bytes, sharing="memory") as run:
        gauge = HostGauge(client)
        work()
        rise_bytes = gauge.stop().peak_bytes
    return rise_bytes, rows(store, run_id=run.id)


def check_second_run(client, store, task, argument, *, least_bytes, capacity_bytes):
    """Eight of the tasks at once would pass the capacity, and two fit."""

    def run(count):
        return results([client.submit(task, argument, pure=False) for _ in range(count)])

    run(1)  # imports, and starts the library's threads
    judged(client, store, capacity_bytes, lambda: [run(1) for _ in range(5)])
    rise_bytes, attempts = judged(client, store, capacity_bytes, lambda: run(8))
    alone = gpuflow.read(store).to_pylist()[:5]
    assert {row["peak_method"] for row in alone} == {"process_rss"}
    assert sorted(row["peak_bytes"] for row in alone)[2] >= least_bytes
    assert min(row["first_lease_bytes"] for row in attempts) <= capacity_bytes / 2
    assert rise_bytes <= capacity_bytes + SLACK_BYTES
