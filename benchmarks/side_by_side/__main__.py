"""Run workflows on one device under each of: one task at a time, fixed thread counts, exact sizes in `resources=`, and
gpuflow with an empty store and with one earlier run. On a GPU, gpuflow also runs in several processes.

`products` and `chain` are cases in which sharing cannot help. A host device's capacity is 1.5 times what the workflow
needs with one task at a time, and a run fails if the worker's resident memory rises by over 1.1 times that. A GPU's
capacity is the whole card.
"""

import math
import os
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import dask

from benchmarks.harness import output_option, write_results
from benchmarks.side_by_side.cases import GPU_SCALES, HOST_SCALES, runnable
from benchmarks.side_by_side.contest import Result, contest
from benchmarks.side_by_side.rig import WITHOUT_GPUS, Rig, Shape
from benchmarks.side_by_side.tables import markdown
from gpuflow.devices import visible_gpus
from gpuflow.errors import GpuflowError

_HOST_SHAPES = (Shape(1), Shape(2), Shape(4), Shape(8))
_GPU_SHAPES = (Shape(1), Shape(4), Shape(8), Shape(2, processes=4))
_GPU_TIME_LIMIT_S = 140.0
_POSITIVE = click.FloatRange(0, 1e6, min_open=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(GPU_SCALES)))
@click.option("--host", is_flag=True, help="Use NumPy, even where there is a GPU.")
@click.option("--scale", default=1.0, type=_POSITIVE, help="Multiplies every workflow's size.")
@click.option("--repeats", type=click.IntRange(1), help="Rounds.  [default: 5, or 3 on a GPU]")
@click.option("--time-limit", type=_POSITIVE, help="Run fewer rounds to end in these seconds.  [default: 140 on a GPU]")
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder in which to leave the inputs and stores.")
@output_option
def main(
    names: tuple[str, ...],
    host: bool,
    scale: float,
    repeats: int | None,
    time_limit: float | None,
    keep: Path | None,
    output: Path | None,
) -> None:
    if keep and keep.exists():
        raise click.ClickException(f"{keep} exists; --keep needs a new folder")
    results: list[Result] = []
    try:
        gpu_uuid = None if host else next(iter(visible_gpus()), None)
        chosen = runnable(names or GPU_SCALES, on_gpu=gpu_uuid is not None)
        with TemporaryDirectory() as scratch:
            _run_all(results, chosen, gpu_uuid, scale, repeats, time_limit, (keep or Path(scratch)).absolute())
    except GpuflowError as error:
        raise click.ClickException(str(error)) from None
    finally:
        if results:
            device, cores = gpu_uuid or "host", len(os.sched_getaffinity(0))
            click.echo(f"Device {device}; {cores} CPU cores, at a load of {os.getloadavg()[1]:.1f}.\n")
            click.echo(markdown(results))
            write_results(output, {"device": device, "results": [asdict(result) for result in results]})


def _run_all(
    results: list[Result],
    names: list[str],
    gpu_uuid: str | None,
    scale: float,
    repeats: int | None,
    time_limit_s: float | None,
    folder: Path,
) -> None:
    """Appends as it goes, so that an error or an interruption leaves the finished cases to be shown."""
    shapes = _GPU_SHAPES if gpu_uuid else _HOST_SHAPES
    end = time.monotonic() + (time_limit_s or (_GPU_TIME_LIMIT_S if gpu_uuid else math.inf))
    with dask.config.set({} if gpu_uuid else WITHOUT_GPUS), Rig(gpu_uuid, shapes) as rig:
        for done, name in enumerate(names):
            now = time.monotonic()
            own_scale = scale * (GPU_SCALES if gpu_uuid else HOST_SCALES)[name]
            deadline = now + (end - now) / (len(names) - done)
            results.append(
                contest(rig, shapes, name, own_scale, repeats or (3 if gpu_uuid else 5), deadline, folder / name)
            )
            click.echo(f"{name} took {time.monotonic() - now:.0f} s", err=True)
            for policy, outcomes in results[-1].outcomes.items():
                for failure in {outcome.failure for outcome in outcomes if outcome.failure}:
                    click.echo(f"  {policy}: {failure}", err=True)


if __name__ == "__main__":
    main()
