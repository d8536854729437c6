"""What a script that makes no Client costs under `gpuflow run`, over plain `python`, from launch to exit.

    python -m benchmarks.script_cost [--repeats 5] SCRIPT [ARGUMENTS]

It runs in the current folder. One untimed run of each comes first, which also gives the store a history.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness import interleaved, median_ratio, output_option, write_results

_TIMEOUT_S = 3600


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float


def cost_of(command: list[str], repeat: int) -> Cost:
    # An installed package has its bytecode, so the checkout gets to keep its own.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    before, began_s = os.times(), time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_S)
    wall_s, after = time.perf_counter() - began_s, os.times()
    if done.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{done.stderr}")
    return Cost(wall_s, after.children_user + after.children_system - before.children_user - before.children_system)


@click.command(help=__doc__, context_settings={"allow_interspersed_args": False})
@click.option("--repeats", type=click.IntRange(1), default=5)
@output_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def main(repeats: int, output: Path | None, script: str, arguments: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as store:
        rivals = {
            "python": partial(cost_of, [sys.executable, script, *arguments]),
            "gpuflow": partial(cost_of, [sys.executable, "-m", "gpuflow", "run", "--store", store, script, *arguments]),
        }
        interleaved(rivals, 1)
        costs = interleaved(rivals, repeats)
    figures = {}
    for field in Cost._fields:
        plain, ours = ([getattr(cost, field) for cost in costs[name]] for name in rivals)
        figures[field] = {"python": statistics.median(plain), "ratio": median_ratio(ours, plain)}
        click.echo(f"{field}: {figures[field]['ratio']:.2f} times python's {figures[field]['python']:.1f} s")
    write_results(output, figures)


if __name__ == "__main__":
    main()
