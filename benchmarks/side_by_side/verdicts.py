"""Check the verdict of each gpuflow run against measured runs of stock Dask, with one thread and with eight.

It fails if a median estimate is off by more than 15%. Other programs on the machine make the figures meaningless.
"""

import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import dask

from benchmarks.harness import output_option, write_results
from benchmarks.side_by_side import cases
from benchmarks.side_by_side.contest import WARM_UP_SCALE, host_capacity_bytes
from benchmarks.side_by_side.rig import WITHOUT_GPUS, Rig, Shape
from gpuflow.cli.output import print_table
from gpuflow.devices import visible_gpus
from gpuflow.simulation.verdict import verdict
from gpuflow.store import resolve_run

TOLERANCE = 0.15
_ALONE, _THREADS = Shape(1), Shape(8)


class Check(NamedTuple):
    workflow: str
    #: "cold" is the verdict of a run on an empty store, and "warm" that of the next.
    store: str
    threads: int
    measured_s: float
    estimated_s: float

    @property
    def error(self) -> float:
        return self.estimated_s / self.measured_s - 1


def checks(rig: Rig, name: str, scale: float, repeats: int, folder: Path) -> Iterator[Check]:
    case = cases.load(name)
    rig.warm_up(case.graph(min(scale, WARM_UP_SCALE), 2, folder / "warm-up"))
    graph = case.graph(scale, 1, folder / "input")
    alone = rig.run_attached(case, graph, _ALONE, folder / "sizes", None, mode="record")
    capacity_bytes = host_capacity_bytes(rig, name, graph, alone, folder / "sizes")
    measured_s: dict[Shape, list[float]] = defaultdict(list)
    estimated_s: dict[tuple[str, Shape], list[float]] = defaultdict(list)
    for _ in range(repeats):
        shutil.rmtree(store := folder / "store", ignore_errors=True)
        for state, shape in (("cold", _ALONE), ("warm", _THREADS)):
            if not (stock := rig.run_stock(case, graph, shape)).failure:
                measured_s[shape].append(stock.makespan_s)
            outcome = rig.run_attached(case, graph, _THREADS, store, capacity_bytes)
            if outcome.failure or not (found := verdict(store, resolve_run(store, None))):
                raise click.ClickException(f"{name} has no verdict: {outcome.failure}")
            # Sending the graph and gathering the result are in every measured time, and in no verdict.
            around_s = outcome.makespan_s - found.measured_s
            estimated_s[state, _ALONE].append(found.one_per_device.estimated_s + around_s)
            estimated_s[state, _THREADS].append(found.unmanaged.estimated_s + around_s)
    for (state, shape), times_s in estimated_s.items():
        if measured_s[shape]:
            yield Check(name, state, shape.threads, statistics.median(measured_s[shape]), statistics.median(times_s))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(cases.GPU_SCALES)))
@click.option("--host", is_flag=True, help="Use NumPy, even where there is a GPU.")
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies every workflow's size.")
@click.option("--repeats", default=3, type=click.IntRange(1), show_default=True)
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder in which to leave the inputs and stores.")
@output_option
def main(
    names: tuple[str, ...], host: bool, scale: float, repeats: int, keep: Path | None, output: Path | None
) -> None:
    if keep and keep.exists():
        raise click.ClickException(f"{keep} exists; --keep needs a new folder")
    gpu_uuid = None if host else next(iter(visible_gpus()), None)
    scales = cases.GPU_SCALES if gpu_uuid else cases.HOST_SCALES
    chosen = names or [name for name in scales if name != "training" or find_spec("torch")]
    with (
        TemporaryDirectory() as scratch,
        dask.config.set({} if gpu_uuid else WITHOUT_GPUS),
        Rig(gpu_uuid, (_ALONE, _THREADS)) as rig,
    ):
        folder = (keep or Path(scratch)).absolute()
        found = [
            check
            for name in dict.fromkeys(chosen)
            for check in checks(rig, name, scale * scales[name], repeats, folder / name)
        ]
    click.echo(f"Device {gpu_uuid or 'host'}, at a load of {os.getloadavg()[1]:.1f}.")
    print_table(
        ["Workflow", "Store", "Threads", "Measured", "Estimated", "Error"],
        ([*each[:3], f"{each.measured_s:.2f} s", f"{each.estimated_s:.2f} s", f"{each.error:+.0%}"] for each in found),
    )
    write_results(output, {"device": gpu_uuid or "host", "checks": [each._asdict() for each in found]})
    if wrong := sum(abs(each.error) > TOLERANCE for each in found):
        raise click.ClickException(f"{wrong} of {len(found)} estimates are off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
