"""Errors of CostModel, search and LinkModel on published measurements, beside plain baselines.

python -m benchmarks.cost_models FOLDER [--job tuning] [--seeds 3] [-o FILE]

FOLDER holds Parquet files: cost/tuning_* and cost/scaling_* with kind, device, p_* (p_size for scaling), duration_s
and energy_j; and links/* with link, bytes and duration_s. Errors are mean absolute percentages: on the rest of a tuning
space after a random tenth of it, on the larger half of the sizes after the smaller, and on a link's other sizes after
a few probes. A search scores its percent above the optimum.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import click
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.models import CostModel, LinkModel
from gpuflow.models.arrays import Floats
from gpuflow.planning import search

#: The percent error of each contender in one trial.
Trial: TypeAlias = dict[str, float]


def percent_error(predicted: ArrayLike, measured: Floats) -> float:
    return float(100 * np.abs(np.divide(predicted, measured) - 1).mean())


def tuning_spaces(table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Floats]]:
    """Each kernel's parameters and costs on each device: energy if the table has it, else time. NaN is a failure."""
    column = "duration_s" if table["energy_j"].isna().all() else "energy_j"
    for _, runs in table.groupby(["kind", "device"]):
        if runs[column].notna().sum() >= 30:
            yield runs.filter(regex="^p_").astype(float), runs[column].to_numpy(float)


def curves(table: pd.DataFrame, by: list[str], size: str) -> Iterator[tuple[Floats, Floats]]:
    """Sizes in order and their median seconds, for each group that has ten sizes or more."""
    for _, runs in table.groupby(by):
        medians = runs.groupby(size)["duration_s"].median()
        if len(medians) >= 10:
            yield medians.index.to_numpy(float), medians.to_numpy(float)


def tuning_trials(table: pd.DataFrame, seeds: int) -> Iterator[Trial]:
    for parameters, costs in tuning_spaces(table):
        finished, costs = parameters[np.isfinite(costs)], costs[np.isfinite(costs)]
        rows = np.array(finished.to_dict("records"))
        terms = np.column_stack([np.ones(len(costs)), finished])
        sample_size = min(max(round(len(costs) / 10), 8), 500)
        for seed in range(seeds):
            seen = np.isin(np.arange(len(costs)), np.random.default_rng(seed).choice(len(costs), sample_size, False))
            predictions = {"plain least squares": terms[~seen] @ np.linalg.lstsq(terms[seen], costs[seen])[0]}
            for method in ("linear", "svm", "forest", "gp", "auto"):
                predictions[method] = CostModel(method).fit(list(rows[seen]), costs[seen]).predict(list(rows[~seen]))
            yield {name: percent_error(predicted, costs[~seen]) for name, predicted in predictions.items()}


def search_trials(table: pd.DataFrame, seeds: int) -> Iterator[Trial]:
    for parameters, costs in tuning_spaces(table):
        for seed in range(seeds):
            yield search_trial(parameters, costs, seed)


def search_trial(parameters: pd.DataFrame, costs: Floats, seed: int) -> Trial:
    cost_of = dict(zip(parameters.itertuples(index=False, name=None), costs, strict=True))
    runs = 8 if len(costs) < 500 else 100
    best = search(parameters.to_dict("records"), lambda row: cost_of[tuple(row.values())], max_runs=runs, seed=seed)
    draws = np.random.default_rng(seed)
    at_random = np.mean([np.nanmin(draws.choice(costs, runs, replace=False)) for _ in range(100)])
    found = {"random search": at_random, "search": cost_of[tuple(best.values())]}
    return {name: float(100 * (cost / np.nanmin(costs) - 1)) for name, cost in found.items()}


def scaling_trials(table: pd.DataFrame, _seeds: int) -> Iterator[Trial]:
    for sizes, seconds in curves(table, ["kind", "device"], "p_size"):
        (small, large), (known, unknown) = (np.split(column, [len(sizes) // 2]) for column in (sizes, seconds))
        model = CostModel().fit([{"size": size} for size in small], known)
        predictions = {
            "straight line": np.polyval(np.polyfit(small, known, 1), large),
            "power law": np.exp(np.polyval(np.polyfit(np.log(small), np.log(known), 1), np.log(large))),
            "auto": model.predict([{"size": size} for size in large]),
        }
        yield {name: percent_error(predicted, unknown) for name, predicted in predictions.items()}


def link_trials(table: pd.DataFrame, _seeds: int) -> Iterator[Trial]:
    for sizes, seconds in curves(table, ["link"], "bytes"):
        nearest = [np.abs(np.log(sizes / ideal)).argmin() for ideal in np.geomspace(sizes[0], sizes[-1], 8)]
        probed = np.isin(np.arange(len(sizes)), nearest)
        probes, others = (sizes[probed], seconds[probed]), sizes[~probed]
        predictions = {
            "latency + bandwidth": np.polyval(np.polyfit(*probes, 1, w=1 / seconds[probed]), others),
            "straight segments": np.interp(others, *probes),
            "LinkModel": LinkModel().fit(*probes).predict(others),
        }
        yield {name: percent_error(predicted, seconds[~probed]) for name, predicted in predictions.items()}


class Job(NamedTuple):
    files: str
    trials: Callable[[pd.DataFrame, int], Iterator[Trial]]
    summary: str


JOBS = {
    "tuning": Job("cost/tuning_*.parquet", tuning_trials, "mean"),
    "search": Job("cost/tuning_*.parquet", search_trials, "mean"),
    "scaling": Job("cost/scaling_*.parquet", scaling_trials, "median"),
    "links": Job("links/*.parquet", link_trials, "median"),
}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "jobs", type=click.Choice(list(JOBS)), multiple=True, help="Default: all.")
@click.option("--seeds", type=click.IntRange(1), default=3, help="Random samples or searches of each space.")
@output_option
def main(folder: Path, jobs: tuple[str, ...], seeds: int, output: Path | None) -> None:
    results = {}
    for name in jobs or JOBS:
        job = JOBS[name]
        trials = {path.stem: list(job.trials(pd.read_parquet(path), seeds)) for path in sorted(folder.glob(job.files))}
        figures = {stem: pd.DataFrame(found).agg(job.summary) for stem, found in trials.items() if found}
        if not figures:
            raise click.ClickException(f"found no measurements in {folder / job.files}")
        rows = [(stem, *(f"{figure:.1f}" for figure in row)) for stem, row in figures.items()]
        print_table(["data", *next(iter(figures.values())).index], rows, title=f"{name}: {job.summary} percent")
        results[name] = {stem: row.to_dict() for stem, row in figures.items()}
    write_results(output, {"percent": results})


if __name__ == "__main__":
    main()
