"""How much memory MemoryModel would have reserved for recorded tasks, beside three simple rules.

python -m benchmarks.memory_model FOLDER [--only NAME] [--lag 8] [--order ascending] [-o FILE]

FOLDER holds Parquet files with the columns kind, seq, peak_bytes and duration_s; input_bytes and p_* as features; and
optionally the lists t_s and used_bytes.

Each task is predicted, then learned. A reservation that is too low is lost whole, and doubles until it fits. Efficiency
is peak x duration over reserved x duration. The simple rules are as written here: no published predictor's code is run.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.models.memory import MemoryModel

#: Of each kind, so many tasks are learned at once and not scored.
WARM_UP = 5
#: After outgrowing its pattern, a task is charged this many times its peak.
OVERRUN_CHARGE = 1.25
Steps = list[tuple[float, int]]


class Task(NamedTuple):
    kind: str
    features: dict[str, float | str]
    peak_bytes: int
    duration_s: float | None
    usage: Steps | None


def load(path: Path, order: str) -> list[Task]:
    table = pq.read_table(path)
    if missing := {"kind", "seq", "peak_bytes", "duration_s"} - set(table.column_names):
        raise click.ClickException(f"{path} lacks the columns {', '.join(sorted(missing))}")
    names = [name for name in table.column_names if name.startswith("p_") or name == "input_bytes"]
    tasks = [
        Task(
            row["kind"],
            {name.removeprefix("p_"): row[name] for name in names if row[name] is not None and row[name] == row[name]},
            row["peak_bytes"],
            row["duration_s"] if row["duration_s"] == row["duration_s"] else None,
            list(zip(row["t_s"], row["used_bytes"], strict=True)) if row.get("t_s") else None,
        )
        for row in table.sort_by("seq").to_pylist()
    ]
    if order == "shuffled":
        return [tasks[position] for position in np.random.default_rng(1).permutation(len(tasks))]
    return sorted(tasks, key=_size) if order == "ascending" else tasks


def _size(task: Task) -> float:
    return float(np.log1p([max(0, value) for value in task.features.values() if type(value) in (int, float)]).sum())


def replay(tasks: list[Task], lag: int) -> Iterator[tuple[Task, list[Task]]]:
    """Each scored task, with the tasks that have ended since the one before."""
    seen: Counter[str] = Counter()
    running: deque[Task] = deque()
    ended = []
    for task in tasks:
        seen[task.kind] += 1
        if seen[task.kind] <= WARM_UP:
            ended.append(task)
            continue
        yield task, ended
        running.append(task)
        ended = [running.popleft()] if len(running) > lag else []


def line_and_deviation(past: list[Task], task: Task) -> float:
    """Least squares on the numbers, plus one standard deviation, from the least peak to four times the largest."""
    names = [name for name, value in task.features.items() if not isinstance(value, str)]
    values = [[row.features.get(name, 0) for name in names] for row in (*past, task)]
    design = np.array([[1, *(0 if isinstance(value, str) else value for value in row)] for row in values], float)
    design /= np.abs(design).max(axis=0) + 1e-300
    peaks = np.array([row.peak_bytes for row in past], float)
    fitted = design @ np.linalg.lstsq(design[:-1], peaks, rcond=None)[0]
    return float(np.clip(fitted[-1] + np.std(peaks - fitted[:-1]), peaks.min(), 4 * peaks.max()))


def byte_seconds(plan: Steps, task: Task) -> tuple[float, bool]:
    """What following a plan holds, and whether the task outgrew it."""
    assert task.usage and task.duration_s is not None
    moments = np.unique([0, *(t_s for t_s, _ in (*plan, *task.usage) if t_s < task.duration_s)])
    planned, used = (
        np.array([held for _, held in steps])[np.searchsorted([t_s for t_s, _ in steps[1:]], moments, "right")]
        for steps in (plan, task.usage)
    )
    has_overrun = np.cumsum(used > planned) > 0
    held = np.maximum(planned, has_overrun * OVERRUN_CHARGE * task.peak_bytes)
    return float(held @ np.diff(moments, append=task.duration_s)), bool(has_overrun[-1])


def judge(bounds: list[float], tasks: list[Task]) -> tuple[float, float]:
    """Efficiency and the share that was too low, in percent."""
    first, peaks = np.maximum(bounds, 1), np.array([task.peak_bytes for task in tasks], float)
    seconds = np.array([1 if task.duration_s is None else task.duration_s for task in tasks])
    tries = 1 + np.ceil(np.log2(np.maximum(1, peaks / first)))
    return 100 * float(peaks @ seconds / (first * (2**tries - 1) @ seconds)), 100 * float(np.mean(tries > 1))


def score(tasks: list[Task], lag: int, with_rivals: bool) -> dict[str, tuple[float, float]]:
    model, scored, plans = MemoryModel(), [], []
    past: dict[str, list[Task]] = defaultdict(list)
    bounds: dict[str, list[float]] = defaultdict(list)
    for task, ended in replay(tasks, lag):
        for each in ended:
            model.observe(*each)
            past[each.kind].append(each)
        scored.append(task)
        bound = model.upper_bound(task.kind, task.features) or 0
        bounds["MemoryModel"].append(bound)
        if with_rivals:
            peaks = [each.peak_bytes for each in past[task.kind]]
            bounds["1.1 x largest"].append(1.1 * max(peaks))
            bounds["95th percentile"].append(float(np.percentile(peaks, 95)))
            bounds["line + deviation"].append(line_and_deviation(past[task.kind][-512:], task))
        if task.usage and task.duration_s:
            flat = [(0.0, bound)]
            plan = model.pattern(task.kind, task.features) or flat
            plans.append((*byte_seconds(plan, task), byte_seconds(flat, task)[0]))
    figures = {name: judge(values, scored) for name, values in bounds.items()}
    if plans:
        stepped, overran, level = np.array(plans).T
        figures["pattern: saving / overruns"] = (100 * (1 - stepped.sum() / level.sum()), 100 * overran.mean())
    return figures


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", default="", help="Only files whose name contains this.")
@click.option("--lag", type=click.IntRange(0), default=0, help="Tasks still running when the next starts.")
@click.option("--order", type=click.Choice(["recorded", "ascending", "shuffled"]), default="recorded")
@click.option("--rivals/--no-rivals", default=True)
@output_option
def main(folder: Path, only: str, lag: int, order: str, rivals: bool, output: Path | None) -> None:
    paths = sorted(path for path in folder.glob("*.parquet") if only in path.stem)
    if not paths:
        raise click.ClickException(f"{folder} has no such Parquet files")
    figures = {path.stem: score(load(path, order), lag, rivals) for path in paths}
    columns = list(dict.fromkeys(name for row in figures.values() for name in row))
    rows = (
        [name, *("{:.1f} / {:.1f}".format(*row[column]) if column in row else None for column in columns)]
        for name, row in figures.items()
    )
    print_table(["data", *columns], rows, title="Efficiency % / too low %")
    write_results(output, {"lag": lag, "order": order, "figures": figures})


if __name__ == "__main__":
    main()
