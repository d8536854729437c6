"""Kill workers and cancel tasks while a real cluster works, then check the results, the ledger and the records.

python -m benchmarks.chaos [--faults 120] [--kill-share 0.5] [--seed 0] [-o FILE]
"""

import gc
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import dask.config
import numpy as np
from distributed import Client, Future, Scheduler, wait

import gpuflow
from benchmarks.harness import output_option, write_results
from benchmarks.holding import MB
from gpuflow.cli.output import print_table
from gpuflow.cluster.requests import plugin_of

_WORKERS = 3
_CHAINS_IN_FLIGHT = 12
#: Anything slower than this is a hang.
_PATIENCE_S = 300
_CONFIG = {
    "distributed.scheduler.allowed-failures": 10**6,
    "distributed.scheduler.validate": True,
    "distributed.deploy.lost-worker-timeout": "1h",
}


def make(seed: int) -> np.ndarray[Any, Any]:
    """Its need cannot be told from its argument, and it asks in two steps, so leases grow and tasks deadlock."""
    size_bytes = random.Random(seed).choice([1, 2, 4, 12, 20]) * MB
    scratch = np.empty(size_bytes, np.uint8)
    time.sleep(0.05)
    more = np.empty(size_bytes, np.uint8)
    time.sleep(0.05)
    return np.full((scratch.size + more.size) // 16, seed % 100, np.uint8)


def combine(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> int:
    return int(np.concatenate([first, second]).max())


def _live_pids(dask_scheduler: Scheduler) -> list[int]:
    return [worker.pid for worker in dask_scheduler.workers.values()]


def _outstanding(dask_scheduler: Scheduler) -> dict[str, int]:
    """All of these are zero once every future is gone."""
    if (plugin := plugin_of(dask_scheduler)) is None:
        raise RuntimeError("gpuflow has detached")
    ledger = plugin.placement.ledger
    ledger.validate()
    return {
        "leaked leases": len(ledger.leases),
        "leaked tasks": len(plugin.placement.pending),
        "leaked bytes": sum(device.committed_bytes for device in ledger.devices.values()),
    }


def wreak(client: Client, faults: int, kill_share: float, draw: random.Random) -> Counter[str]:
    counts: Counter[str] = Counter()
    chains: dict[Future[int], int] = {}

    def collect() -> None:
        for future in [each for each in chains if each.done()]:
            counts["results"] += 1
            counts["wrong results"] += future.result(_PATIENCE_S) != chains.pop(future)

    while counts["kills"] + counts["cancellations"] < faults:
        while len(chains) < _CHAINS_IN_FLIGHT:
            seeds = draw.sample(range(10**9), 2)
            chains[client.submit(combine, *client.map(make, seeds))] = max(seed % 100 for seed in seeds)
        time.sleep(draw.uniform(0, 0.4))
        if draw.random() < kill_share:
            # The scheduler is this process's own, so it names only workers that this process started.
            if len(pids := client.run_on_scheduler(_live_pids)) > 1:
                with suppress(ProcessLookupError):
                    os.kill(draw.choice(pids), signal.SIGKILL)
                    counts["kills"] += 1
        else:
            victim = draw.choice(list(chains))
            counts["cancellations"] += not victim.done()
            victim.cancel()
            del chains[victim], victim
        collect()
    wait(list(chains), _PATIENCE_S)
    collect()
    return counts


def run(faults: int, kill_share: float, seed: int, store: Path) -> Counter[str]:
    with (
        dask.config.set(_CONFIG),
        gpuflow.local_cluster(_WORKERS, 4, backend="host", dashboard_address=None, silence_logs=50) as cluster,
        Client(cluster) as client,
        gpuflow.attach(client, store, backend="host", capacity=50 * MB),
    ):
        counts = wreak(client, faults, kill_share, random.Random(seed))
        deadline_s = time.monotonic() + 30
        while any((outstanding := client.run_on_scheduler(_outstanding)).values()) and time.monotonic() < deadline_s:
            time.sleep(1)
            client.run(gc.collect, on_error="ignore")  # as a worker does before it says that it has no room
        counts.update(outstanding)
    attempts = gpuflow.read(store).select(["attempt_id", "key", "attempt", "status"]).to_pylist()
    distinct = min(len({row["attempt_id"] for row in attempts}), len({(r["key"], r["attempt"]) for r in attempts}))
    counts["doubled records"] = len(attempts) - distinct
    counts.update(f"attempts {row['status']}" for row in attempts)
    return counts


@click.command(help=__doc__)
@click.option("--faults", type=click.IntRange(1), default=120)
@click.option("--kill-share", type=click.FloatRange(0, 1), default=0.5)
@click.option("--seed", type=int, default=0)
@output_option
def main(faults: int, kill_share: float, seed: int, output: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        counts = run(faults, kill_share, seed, Path(folder))
    print_table(["count of", "number"], sorted(counts.items()))
    write_results(output, {"backend": "host", **counts})
    sys.exit(any(count for name, count in counts.items() if name.startswith(("wrong", "leaked", "doubled"))))


if __name__ == "__main__":
    main()
