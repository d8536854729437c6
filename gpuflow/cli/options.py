"""Options that mean the same in every command."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpuflow.settings import BACKENDS, DEFAULT_STORE, MODES, Settings

_Command = TypeVar("_Command", bound=Callable[..., Any])

COUNT = click.IntRange(min=1)

_STORE_HELP = f"The folder of records.  [default: {DEFAULT_STORE}]"

store_option = click.option("--store", metavar="DIR", default=lambda: Settings.load().store, help=_STORE_HELP)
run_option = click.option("--run", metavar="ID", help="A run's id, or the start of it.  [default: the latest]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, in bytes, seconds and joules.")
backend_option = click.option(
    "--backend", type=click.Choice(BACKENDS), help="`cuda` uses GPUs; `host` uses CPUs and RAM.  [default: auto]"
)

_SCRIPT_OPTIONS = (
    # It has no default, so that a run which is already on the scheduler conflicts only with a store that was stated.
    click.option("--store", metavar="DIR", help=_STORE_HELP),
    backend_option,
    click.option("--capacity", metavar="SIZE", help="The most memory to use on each device, such as 20GB."),
    click.option("--mode", type=click.Choice(MODES), help="`record` only measures; Dask schedules.  [default: place]"),
    click.option("--name", metavar="NAME", help="What to call the run.  [default: the script's name]"),
    click.option("--threads", type=COUNT, metavar="N", help="The most tasks at once on each device.  [default: 8]"),
    click.option(
        "--workers-per-device",
        type=COUNT,
        metavar="N",
        help="A fixed number of worker processes on each GPU.  [default: 1, and more while tasks wait for one]",
    ),
    click.option("--mps", is_flag=True, help="Start NVIDIA's MPS, so that kernels of different processes overlap."),
    click.argument("script"),
    click.argument("args", nargs=-1, type=click.UNPROCESSED),
)


def script_options(command: _Command) -> _Command:
    """What `run` and `launch` both take."""
    for decorate in reversed(_SCRIPT_OPTIONS):
        command = decorate(command)
    return command
