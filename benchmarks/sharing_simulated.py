"""Placement on simulated devices, with slowdowns that were measured between pairs of training jobs.

    python -m benchmarks.sharing_simulated FILE [--tasks 4000] [--devices 8] [--seeds 3] [-o FILE]

FILE is Parquet, with device, kind_a, kind_b, slowdown_a and slowdown_b. Only pairs were measured, so a device has two
threads. The kinds with the most null pairs, which did not fit together, are left out until none remains.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq
from scipy.optimize import linprog

from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.placement import Policy
from gpuflow.placement.sharing import Sharing
from gpuflow.records import Row
from gpuflow.simulation import Informed, Learned, Machine, Phase, Simulator, Unmetered, Work, Workload

Slowdowns = Mapping[tuple[str, str], float]
_TASK_BYTES = 10**9


class Oracle(Informed):
    """Knows every slowdown, size and run time from the start."""

    def __init__(self, slowdowns: Slowdowns) -> None:
        super().__init__()
        self._slowdowns = slowdowns

    def connect(self, sharing: Sharing) -> None:
        sharing.set_slowdowns(("host", None), self._slowdowns)
        for (kind, other), slowdown in self._slowdowns.items():
            if kind == other and slowdown > 2:
                sharing.set_limit(("host", None), kind, 1)


def slowdowns_of(rows: list[Row]) -> Slowdowns:
    while misfits := [row for row in rows if not (row["slowdown_a"] and row["slowdown_b"])]:
        worst = Counter(row[side] for row in misfits for side in ("kind_a", "kind_b")).most_common(1)[0][0]
        rows = [row for row in rows if worst not in (row["kind_a"], row["kind_b"])]
    return {(row[f"kind_{a}"], row[f"kind_{b}"]): row[f"slowdown_{a}"] for row in rows for a, b in ("ab", "ba")}


def workload_of(slowdowns: Slowdowns, count: int, seed: int) -> Workload:
    """Kinds in random order. Each has a run time of 5 to 20 s, around which its tasks vary by 5%."""
    random, kinds = np.random.default_rng(seed), sorted({kind for kind, _ in slowdowns})
    usual_s = dict(zip(kinds, random.uniform(5, 20, len(kinds)).tolist(), strict=True))
    works = [
        Work(f"task-{number}", kind, usual_s[kind] * float(random.lognormal(0, 0.05)), [(0.0, _TASK_BYTES)])
        for number, kind in enumerate(random.choice(kinds, count).tolist())
    ]

    def slowdown(kind: str, crowd: Mapping[str, int]) -> float:
        neighbours = [other for other, number in crowd.items() if number > (other == kind)]
        return slowdowns[kind, neighbours[0]] if neighbours else 1.0

    return Workload([Phase(works)], slowdown)


def least_device_s(workload: Workload, slowdowns: Slowdowns) -> float:
    """A bound that no scheduler can beat: the best split of device time among all pairs, with tasks cut at will."""
    kinds = sorted({work.kind for work in workload.works})
    pairs = list(itertools.combinations_with_replacement(range(len(kinds)), 2))
    rates = np.hstack([np.zeros((len(kinds), len(pairs))), np.eye(len(kinds))])
    for column, pair in enumerate(pairs):
        for one, other in (pair, pair[::-1]):
            rates[one, column] += 1 / slowdowns[kinds[one], kinds[other]]
    work_s = [sum(work.duration_s for work in workload.works if work.kind == kind) for kind in kinds]
    return float(linprog(np.ones(rates.shape[1]), A_eq=rates, b_eq=work_s).fun)


def compare(slowdowns: Slowdowns, tasks: int, devices: int, seed: int) -> dict[str, float]:
    """Makespans over that of one task per device."""

    def makespan_s(predictor: Informed, seed: int, threads: int = 2, *, learn_sharing: bool = True) -> float:
        machines = [Machine(str(number), 16 * _TASK_BYTES, threads) for number in range(devices)]
        workload = workload_of(slowdowns, tasks, seed)
        return Simulator(workload, machines, predictor, Policy(learn_sharing=learn_sharing)).run().makespan_s

    learned = Learned()
    times_s = {
        "memory alone": makespan_s(Informed(), seed, learn_sharing=False),
        "learned, first run": makespan_s(learned, seed),
        "learned, second run": makespan_s(learned, seed),
        "oracle": makespan_s(Oracle(slowdowns), seed),
        "lower bound": least_device_s(workload_of(slowdowns, tasks, seed), slowdowns) / devices,
    }
    alone_s = makespan_s(Unmetered(), seed, threads=1)
    return {name: time_s / alone_s for name, time_s in times_s.items()}


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--tasks", type=click.IntRange(1), default=4000)
@click.option("--devices", type=click.IntRange(1), default=8)
@click.option("--seeds", type=click.IntRange(1), default=3)
@output_option
def main(file: str, tasks: int, devices: int, seeds: int, output: Path | None) -> None:
    rows, figures = pq.read_table(file).to_pylist(), {}
    for model in sorted({row["device"] for row in rows}):
        slowdowns = slowdowns_of([row for row in rows if row["device"] == model])
        runs = [compare(slowdowns, tasks, devices, seed) for seed in range(seeds)]
        name = f"{model}, {len({kind for kind, _ in slowdowns})} kinds"
        figures[name] = {policy: statistics.mean(run[policy] for run in runs) for policy in runs[0]}
    table = [[name, *(f"{ratio:.3f}" for ratio in ratios.values())] for name, ratios in figures.items()]
    print_table(["Device", *runs[0]], table, title="Simulated makespan over that of one task per device")
    write_results(output, {"simulated": True, **figures})


if __name__ == "__main__":
    main()
