"""Whether gpuflow's cost stays level with many kinds, large shared arguments and long runs, on the host back end.

python -m benchmarks.scale [--repeats 3] [--only CASE]... [-o FILE]

Each figure is a ratio of two runs on fresh clusters, or of two moments of one run. `benchmarks.overhead` has the case
of many workers.
"""

import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import click
import numpy as np
import pandas as pd
from dask._task_spec import Task
from distributed import Client, Future

from benchmarks import stand_ins
from benchmarks.harness import interleaved, median_ratio, output_option, write_results
from benchmarks.overhead import Cluster, cpu_s_of, finish, fresh_cluster
from gpuflow.cli.output import print_table

#: Prepares what it needs in a folder, and returns what submits the tasks.
Workload: TypeAlias = Callable[[Client, Path], Callable[[], list[Future[Any]]]]

_KINDS = 5_000
_WAVES, _WAVE_TASKS = 50, 10_000
_FORGET_TIMEOUT_S = 120


class Run(NamedTuple):
    workload: Workload
    attach: bool = True
    #: The same tasks have run before, into the same store.
    has_history: bool = False


class Case(NamedTuple):
    meaning: str
    measured: Run
    reference: Run
    counts_worker: bool = False


def _submit(client: Client, tasks: list[Task]) -> Callable[[], list[Future[Any]]]:
    graph = {task.key: task for task in tasks}
    return partial(client.get, graph, list(graph), sync=False)


def _of_kinds(kind_count: int, declared: str, client: Client, folder: Path) -> Callable[[], list[Future[Any]]]:
    functions = (f"{declared}\ndef f{number}(): return np.empty(20000).size\n" for number in range(_KINDS))
    (folder / "many_kinds.py").write_text("import gpuflow, numpy as np\n" + "".join(functions))
    client.run(_import_kinds, str(folder))
    client.run_on_scheduler(_import_kinds, str(folder))
    _import_kinds(str(folder))
    module = sys.modules["many_kinds"]
    return _submit(client, [Task(("kinds", i), getattr(module, f"f{i % kind_count}")) for i in range(_KINDS)])


def _import_kinds(folder: str) -> None:
    sys.path.insert(0, folder)
    sys.modules.pop("many_kinds", None)
    importlib.import_module("many_kinds")
    sys.path.remove(folder)


def ignore(number: int, shared: object) -> None:
    pass


def _sharing(make: Callable[[Path], object], client: Client, folder: Path) -> Callable[[], list[Future[Any]]]:
    shared = make(folder)
    finish(_submit(client, [Task("imports", ignore, 0, shared)])())
    return _submit(client, [Task(("shared", number), ignore, number, shared) for number in range(1000)])


def _folder_of_files(folder: Path) -> str:
    (folder / "data").mkdir()
    for number in range(1900):
        (folder / "data" / str(number)).touch()
    return str(folder / "data")


def _kinds_case(meaning: str, declared: str = "", *, has_history: bool = False) -> Case:
    many, one = (Run(partial(_of_kinds, count, declared), has_history=has_history) for count in (_KINDS, 1))
    return Case(f"scheduler CPU, {_KINDS:,} kinds over one{meaning}", many, one)


def _literal_case(what: str, make: Callable[[Path], object]) -> Case:
    workload = partial(_sharing, make)
    return Case(f"scheduler CPU with {what} in every task, over stock Dask", Run(workload), Run(workload, attach=False))


CASES = {
    "kinds": _kinds_case(""),
    "kinds-again": _kinds_case(", in a second run", has_history=True),
    "kinds-large": _kinds_case(", where two tasks fit", '@gpuflow.task(peak_bytes="400MB")'),
    "folder": Case(
        "scheduler and worker CPU, a folder of 1,900 files as an argument over a number",
        Run(partial(_sharing, _folder_of_files)),
        Run(partial(_sharing, lambda _: 7)),
        counts_worker=True,
    ),
    "frame": _literal_case("a frame of 2,000 columns", lambda _: pd.DataFrame(np.zeros((2, 2000)))),
    "records": _literal_case("a list of 500 dicts", lambda _: [{"name": f"n{i}", "size": i} for i in range(500)]),
}


def cpu_s(run: Run, counts_worker: bool, repeat: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(1 + run.has_history):
            with fresh_cluster(folder, 0, attach=run.attach) as (client, scheduler, workers):
                submit, counted = run.workload(client, Path(folder)), (scheduler, workers)[: 1 + counts_worker]
                before_s = sum(map(cpu_s_of, counted))
                finish(futures := submit())
                client.run_on_scheduler(stand_ins.drain_records)
                spent_s = sum(map(cpu_s_of, counted)) - before_s
                del futures
    return spent_s


def compare(case: Case, repeats: int) -> dict[str, Any]:
    runs = {"measured": case.measured, "reference": case.reference}
    costs = interleaved({name: partial(cpu_s, run, case.counts_worker) for name, run in runs.items()}, repeats)
    medians = {name: statistics.median(costs[name]) for name in runs}
    return {"ratio": median_ratio(*costs.values()), **medians, "unit": "s", "meaning": case.meaning}


def _bytes_after_wave(cluster: Cluster) -> int:
    client = cluster.client
    finish(client.map(abs, range(_WAVE_TASKS), pure=False))
    deadline_s = time.monotonic() + _FORGET_TIMEOUT_S
    while client.run_on_scheduler(stand_ins.count_tasks) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return int(cluster.scheduler.memory_info().rss)


def memory_in_waves() -> dict[str, Any]:
    """Dask's own logs fill during the first waves, so the fifth is the first that counts."""
    with tempfile.TemporaryDirectory() as folder, fresh_cluster(folder, 2, attach=True) as cluster:
        sizes = [_bytes_after_wave(cluster) / 1e6 for _ in range(_WAVES)]
    early, late = statistics.median(sizes[4:9]), statistics.median(sizes[-5:])
    meaning = f"scheduler memory, in the last five of {_WAVES} waves of {_WAVE_TASKS:,} tasks over waves 5 to 9"
    return {"ratio": late / early, "measured": late, "reference": early, "unit": "MB", "meaning": meaning, "all": sizes}


@click.command(help=__doc__)
@click.option("--repeats", type=click.IntRange(1), default=3, help="Of each case but `waves`, which runs once.")
@click.option("--only", type=click.Choice([*CASES, "waves"]), multiple=True)
@output_option
def main(repeats: int, only: tuple[str, ...], output: Path | None) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads that spin would count as CPU time
    names = only or (*CASES, "waves")
    figures = {name: compare(CASES[name], repeats) if name in CASES else memory_in_waves() for name in names}
    rows = [
        (name, f"{each['ratio']:.2f}", "{measured:.3g} / {reference:.3g} {unit}".format(**each), each["meaning"])
        for name, each in figures.items()
    ]
    print_table(["case", "ratio", "from", "of"], rows)
    write_results(output, {"backend": "host", **figures})


if __name__ == "__main__":
    main()
