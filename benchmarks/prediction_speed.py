"""CPU time of a memory prediction, as the scheduler's loop makes it, and of learning.

python -m benchmarks.prediction_speed [FOLDER] [-o FILE]

The histories are synthetic. With a FOLDER as for benchmarks.memory_model, the commonest kind of each file is added.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import click
import numpy as np

from benchmarks.harness import output_option, write_results
from benchmarks.memory_model import load
from gpuflow.cli.output import print_table
from gpuflow.models.memory import KindLearner, Observation
from gpuflow.units import format_seconds

_RISK = 0.01
_STORED = 500


def synthetic(count: int) -> dict[str, list[Observation]]:
    draw = np.random.default_rng(0)
    sizes = draw.integers(10**6, 10**8, count).tolist()

    def peaking(size: int) -> Observation:
        return Observation({"size": float(size)}, size, 1.0, [(0.0, size // 10), (0.45, size), (0.55, size // 10)])

    def irregular(size: int, count_of_numbers: int, count_of_labels: int) -> Observation:
        numbers = draw.uniform(1, 9, count_of_numbers - 1)
        features: dict[str, float | str] = {f"x{i}": number for i, number in enumerate(numbers.tolist())}
        features |= {"size": float(size)} | {f"label{i}": f"v{size // 4**i % 4}" for i in range(count_of_labels)}
        peak = size * (3 + np.sin(numbers[0]) + size % 4) * draw.lognormal(0, 0.05)
        return Observation(features, int(peak), size * 1e-8)

    return {
        "empty tasks": [Observation({"i": float(i)}, 0, 1e-5) for i in range(count)],
        "exact formula with a pattern": [peaking(size) for size in sizes],
        "no formula, 10 features": [irregular(size, 9, 1) for size in sizes],
        "no formula, 48 features": [irregular(size, 40, 8) for size in sizes],
    }


def recorded(folder: Path) -> dict[str, list[Observation]]:
    histories = {}
    for path in sorted(folder.glob("*.parquet")):
        tasks = load(path, "recorded")
        [(commonest, _)] = Counter(task.kind for task in tasks).most_common(1)
        histories[path.stem] = [Observation(*task[1:]) for task in tasks if task.kind == commonest]
    return histories


def cpu_s(work: Callable[[], object]) -> float:
    started_s = time.thread_time()
    work()
    return time.thread_time() - started_s


def measure(history: list[Observation]) -> dict[str, float]:
    stored, live = KindLearner(_RISK), KindLearner(_RISK)
    load_s = cpu_s(lambda: stored.learn(history[-_STORED:]))

    def learn_singly() -> None:
        for observation in history:
            live.learn([observation])

    learn_s = cpu_s(learn_singly) / len(history)
    forecaster, asked = live.forecaster(), [observation.features for observation in history[-100:]]
    assert forecaster
    rounds_s = [cpu_s(lambda: list(map(forecaster.forecast, asked))) for _ in range(15)]
    return {"prediction": statistics.median(rounds_s) / len(asked), "learning one attempt": learn_s, "loading": load_s}


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--attempts", type=click.IntRange(1), default=5000, help="The length of a synthetic history.")
@output_option
def main(folder: Path | None, attempts: int, output: Path | None) -> None:
    histories = synthetic(attempts) | (recorded(folder) if folder else {})
    import_module("gpuflow.models.gaussian")  # a process loads SciPy once, which is no part of any one history
    seconds = {name: measure(history) for name, history in histories.items()}
    rows = ([name, len(histories[name]), *map(format_seconds, row.values())] for name, row in seconds.items())
    print_table(["history", "attempts", *next(iter(seconds.values()))], rows, title="CPU time")
    write_results(output, {"cpu_seconds": seconds})


if __name__ == "__main__":
    main()
