"""The three analytical models' predictions of a stencil graph at twice the largest side that they have seen.

python -m benchmarks.stencil_prediction [--side 5800] [--repeats 5] [-o FILE]

A live cluster with one worker calibrates itself, and runs Jacobi sweeps over strips of grids with 1/2, 0.71 and 1 times
the side. The grid with twice the side, four times the data, is predicted from those records alone, and then run.
By default the strips are larger than a processor's caches, and the largest grid takes about 3 GB.
"""

import json
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import dask
from distributed import Client

import gpuflow
from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.models.analytical import Catalogue, DurationModel, Hardware
from gpuflow.records import Features, Row
from gpuflow.tuning import calibration
from gpuflow.units import format_seconds

STRIPS, ROUNDS, SWEEPS = 4, 2, 8


def make_strip(shape: tuple[int, int]) -> Any:
    return gpuflow.array_module().ones(shape)


def relax(strip: Any, above: Any, below: Any) -> Any:
    """Two buffers take turns. With temporaries, most of the time would be the operating system's page faults."""
    xp = gpuflow.array_module()
    grid = xp.concatenate([above[-SWEEPS:], strip, below[:SWEEPS]])
    spare = grid.copy()
    for _ in range(SWEEPS):
        inner = xp.add(grid[:-2, 1:-1], grid[2:, 1:-1], out=spare[1:-1, 1:-1])
        inner += grid[1:-1, :-2]
        inner += grid[1:-1, 2:]
        inner *= 0.25
        grid, spare = spare, grid
    return grid[SWEEPS:-SWEEPS]


def total(strip: Any) -> float:
    return float(strip.sum())


def run_graph(client: Client, store: Path, side: int, label: str) -> dict[str, Row]:
    """The attempts, by their place in the graph."""

    def node(function: Any, place: str, *arguments: Any) -> Any:
        return dask.delayed(function)(*arguments, dask_key_name=f"{place}@{label}")

    strips = [node(make_strip, f"make-{i}", (side // STRIPS, side)) for i in range(STRIPS)]
    for round_ in range(ROUNDS):
        strips = [
            node(relax, f"relax-{round_}-{i}", strips[i], strips[i - 1], strips[(i + 1) % STRIPS])
            for i in range(STRIPS)
        ]
    with gpuflow.attach(client, store) as run:
        client.gather(client.compute([node(total, f"total-{i}", strip) for i, strip in enumerate(strips)]))
    rows = gpuflow.read(store, run=run.id).to_pylist()
    return {row["key"].partition("@")[0]: row for row in rows if row["status"] == "ok"}


def makespan_s(attempts: Mapping[str, Row]) -> float:
    rows = attempts.values()
    return float((max(row["ended_at"] for row in rows) - min(row["started_at"] for row in rows)).total_seconds())


def doubled(half: Row, whole: Row) -> Features:
    """A task's features grow from the side to twice the side as they did from half of it."""
    before, after = json.loads(half["features"]), json.loads(whole["features"])
    return {
        name: v * v / before[name] if not isinstance(v, str) and before.get(name) else v for name, v in after.items()
    }


def predictions_s(seen: list[dict[str, Row]], hardware: Hardware) -> dict[str, float]:
    tasks = [(row["kind"], doubled(seen[0][place], row)) for place, row in seen[-1].items()]
    rows = [row for attempts in seen for row in attempts.values()]

    def graph_s(device: Hardware, attempts: list[Row]) -> float:
        kinds = {kind for kind, _ in tasks}
        models = {kind: DurationModel(device).fit(row for row in attempts if row["kind"] == kind) for kind in kinds}
        return sum(duration.seconds for kind, features in tasks if (duration := models[kind].predict(features)))

    between_tasks_s = statistics.median(
        makespan_s(run) - sum(row["duration_s"] for row in run.values()) for run in seen
    )
    return {
        "subjective": graph_s(Hardware.typical(hardware.backend), []),
        "objective": graph_s(hardware, []),
        "hybrid": graph_s(hardware, rows) + between_tasks_s,
    }


@click.command(help=__doc__)
@click.option("--side", type=click.IntRange(128), default=5800, help="The largest side that is seen.")
@click.option("--repeats", type=click.IntRange(1), default=5)
@output_option
def main(side: int, repeats: int, output: Path | None) -> None:
    trials = []
    with (
        tempfile.TemporaryDirectory() as folder,
        gpuflow.local_cluster(1, 1, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        events = calibration.measure(client, "auto").events
        [hardware] = Catalogue({**event, "event": "calibration"} for event in events).devices()
        run_graph(client, Path(folder, "warm-up"), side // 2, "warm-up")
        for repeat in range(repeats):
            store, sides = Path(folder, str(repeat)), [side // 2, int(side / 2**0.5), side]
            predicted = predictions_s([run_graph(client, store, each, f"{repeat}.{each}") for each in sides], hardware)
            trials.append({**predicted, "measured": makespan_s(run_graph(client, store, 2 * side, str(repeat)))})
    errors = {way: [100 * (trial[way] / trial["measured"] - 1) for trial in trials] for way in predicted}
    rows = [
        (
            way,
            format_seconds(statistics.median(trial[way] for trial in trials)),
            f"{statistics.median(map(abs, each)):.1f}%",
            ", ".join(f"{error:+.0f}" for error in each),
        )
        for way, each in errors.items()
    ]
    measured = format_seconds(statistics.median(trial["measured"] for trial in trials))
    title = f"Side {2 * side} on {hardware.model} ({hardware.backend}) took {measured}"
    print_table(["model", "predicted", "median error", "each repeat, %"], rows, title=title)
    write_results(output, {"device": hardware.model, "backend": hardware.backend, "seconds": trials})


if __name__ == "__main__":
    main()
