"""What gpuflow adds to stock Dask on the host back end: wall time, and the scheduler's processor time and memory.

python -m benchmarks.overhead [--repeats 5] [--only CASE]... [-o FILE]

Every run has a scheduler process of its own. The `scale` and `workers` cases use stand-in workers.
"""

import gc
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil
from distributed import Client, Future, wait

import gpuflow
from benchmarks import stand_ins
from benchmarks.harness import interleaved, median_ratio, output_option, write_results
from gpuflow.cli.output import print_table

_START_TIMEOUT_S = 300
_RUN_TIMEOUT_S = 3600


class Case(NamedTuple):
    tasks: int
    task_s: float = 0.0
    #: With none, there is one real worker of four threads.
    stand_ins: int = 0


CASES = {
    "empty": Case(5_000),
    "100ms": Case(400, task_s=0.1),
    "scale-2k": Case(2_000, stand_ins=2),
    "scale-20k": Case(20_000, stand_ins=2),
    "scale-200k": Case(200_000, stand_ins=2),
    "workers": Case(20_000, stand_ins=1_000),
}


class Cost(NamedTuple):
    wall_s: float
    scheduler_cpu_s: float
    scheduler_bytes: int
    #: The part of the scheduler's processor time that went to Python's garbage collector.
    collecting_s: float


class Cluster(NamedTuple):
    client: Client
    scheduler: psutil.Process
    #: One process holds them all.
    workers: psutil.Process


def rest(number: int, seconds: float) -> None:
    if seconds:
        time.sleep(seconds)


@contextmanager
def _serving(serve: Callable[..., None], *arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    context = multiprocessing.get_context("spawn")
    ours: Connection
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
    process.start()
    try:
        if not ours.poll(_START_TIMEOUT_S):
            raise click.ClickException("the cluster did not start")
        yield ours.recv(), psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


def finish(futures: list[Future[Any]]) -> None:
    """`distributed.wait` costs the client as much for each future as the scheduler spends, and would hide that."""
    deadline_s = time.perf_counter() + _RUN_TIMEOUT_S
    for future in futures:
        while not future.done() and time.perf_counter() < deadline_s:
            time.sleep(0.002)
        if future.status != "finished":
            raise click.ClickException("a task failed")


@contextmanager
def fresh_cluster(folder: str, stand_in_count: int, *, attach: bool) -> Iterator[Cluster]:
    """Without stand-ins, it has one real worker of four threads. The folder gets its store."""
    with (
        _serving(stand_ins.serve_scheduler) as (address, scheduler),
        _serving(stand_ins.serve_workers, address, stand_in_count, folder) as (_, workers),
        Client(address) as client,
        gpuflow.attach(client, Path(folder, "store"), backend="host", capacity="1GB") if attach else nullcontext(),
    ):
        wait(client.map(abs, range(50)), _START_TIMEOUT_S)  # imports and connections
        gc.collect()
        yield Cluster(client, scheduler, workers)


def cpu_s_of(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def measure(case: Case, attach: bool, repeat: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder, fresh_cluster(folder, case.stand_ins, attach=attach) as cluster:
        client, scheduler, _ = cluster
        collecting_before_s = client.run_on_scheduler(stand_ins.collecting_s)
        began_s, cpu_before_s = time.perf_counter(), cpu_s_of(scheduler)
        futures = client.map(rest, range(case.tasks), seconds=case.task_s, pure=False)
        finish(futures)
        wall_s = time.perf_counter() - began_s
        client.run_on_scheduler(stand_ins.drain_records)
        cpu_s = cpu_s_of(scheduler) - cpu_before_s
        collecting_s = client.run_on_scheduler(stand_ins.collecting_s) - collecting_before_s
        return Cost(wall_s, cpu_s, scheduler.memory_info().rss, collecting_s)


def compare(case: Case, repeats: int) -> dict[str, float]:
    costs = interleaved({"stock": partial(measure, case, False), "gpuflow": partial(measure, case, True)}, repeats)
    stock, ours = (Cost(*zip(*costs[name], strict=True))._asdict() for name in ("stock", "gpuflow"))  # type: ignore[arg-type]

    def added_us(name: str) -> float:
        added_s: list[float] = [a - b for a, b in zip(ours[name], stock[name], strict=True)]
        return 1e6 * statistics.median(added_s) / case.tasks

    return {
        **{f"{name}_ratio": median_ratio(ours[name], stock[name]) for name in Cost._fields[:3]},
        "stock_cpu_us_per_task": 1e6 * statistics.median(stock["scheduler_cpu_s"]) / case.tasks,
        "added_cpu_us_per_task": added_us("scheduler_cpu_s"),
        "added_collecting_us_per_task": added_us("collecting_s"),
    }


@click.command(help=__doc__)
@click.option("--repeats", type=click.IntRange(1), default=5)
@click.option("--only", type=click.Choice(list(CASES)), multiple=True)
@output_option
def main(repeats: int, only: tuple[str, ...], output: Path | None) -> None:
    figures = {name: compare(CASES[name], repeats) for name in only or CASES}
    print_table(
        ["case", "wall time", "scheduler CPU", "scheduler memory", "stock µs a task", "added", "of it GC"],
        [(name, *(f"{value:.3g}" for value in ratios.values())) for name, ratios in figures.items()],
        title="gpuflow / stock Dask",
    )
    write_results(output, {"backend": "host", **figures})


if __name__ == "__main__":
    main()
