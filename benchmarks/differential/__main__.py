"""Compare random graphs on stock Dask and under gpuflow: `python -m benchmarks.differential`."""

import logging
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import click
from distributed import Client

import gpuflow
from benchmarks.differential.comparison import compare
from benchmarks.differential.graphs import MOST_CHAINS
from benchmarks.harness import output_option, write_results

#: Each run starts without a history.
_GRAPHS_PER_RUN = 10


@click.command()
@click.option("--graphs", "count", default=2000, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--backend", type=click.Choice(["host", "cuda"]), default="host", show_default=True)
@click.option("--workers", default=1, show_default=True)
@output_option
def main(count: int, first_seed: int, backend: str, workers: int, output: Path | None) -> None:
    warnings.filterwarnings("ignore", "task .* is running slowly")
    options: dict[str, Any] = {"backend": backend, "dashboard_address": None, "silence_logs": logging.ERROR}
    seeds, runs = range(first_seed, first_seed + count), []
    with gpuflow.local_cluster(workers, 2 * MOST_CHAINS, **options) as cluster, Client(cluster) as client:
        for start in range(0, count, _GRAPHS_PER_RUN):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(compare(client, seeds[start : start + _GRAPHS_PER_RUN], Path(folder), backend))
            print(f"from seed {seeds[start]}: {runs[-1]}", flush=True)
    figures = {
        "backend": backend,
        "graphs": count,
        "differing_seeds": [seed for run in runs for seed in run.differing_seeds],
        "attempts": sum(run.attempt_count for run in runs),
        "repeated": sum(run.repeat_count for run in runs),
        "overflowed": sum(run.overflow_count for run in runs),
    }
    print(figures)
    write_results(output, figures)
    sys.exit(bool(figures["differing_seeds"] or figures["repeated"]))


if __name__ == "__main__":
    main()
