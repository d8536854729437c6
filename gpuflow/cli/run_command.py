"""`gpuflow run`."""

import gc
import os
import sys

import click
import dask.config

from gpuflow.cli.options import script_options
from gpuflow.devices.driver import enable_driver_meter
from gpuflow.settings import Settings


def _count_or_all(context: click.Context, option: click.Parameter, value: str | None) -> int | str | None:
    if value is None or value == "all":
        return value
    if not (value.isdecimal() and len(value) < 10 and int(value)):
        raise click.BadParameter(f"{value!r} is neither a number of at least 1 nor `all`")
    return int(value)


@click.command("run", context_settings={"allow_interspersed_args": False})
@script_options
@click.option(
    "--devices",
    callback=_count_or_all,
    metavar="N|all",
    help="How many GPUs or CPU workers to use, each in a process of its own.",
)
@click.option("--quiet", is_flag=True, help="Print no progress, summary or address of the live page.")
def main(
    name: str | None,
    devices: int | str | None,
    threads: int | None,
    workers_per_device: int | None,
    mps: bool,
    quiet: bool,
    script: str,
    args: tuple[str, ...],
    **options: str | None,
) -> None:
    """Run a Dask script so that its tasks share the GPU.

    \b
        gpuflow run script.py
        gpuflow run --capacity 2GB script.py --its-own-option

    Put gpuflow's options before the script's name. If the script makes a Client, gpuflow attaches to that cluster and
    leaves its workers as they are. Otherwise the tasks run in the script's own process, on one device. To use worker
    processes, give `--devices`, `--workers-per-device` or `--mps`, or set DASK_SCHEDULER_ADDRESS.
    """
    given = {key: value for key, value in options.items() if value is not None}
    settings = Settings.load(**given)
    address = dask.config.get("scheduler-address", None)
    is_in_process = not (address or devices or workers_per_device or mps)
    config = {f"gpuflow.{key}": value for key, value in given.items()}
    if not address:
        config["gpuflow.store"] = settings.with_absolute_store().store  # the script may change folder
        with dask.config.set(config):
            (_load_driver_meter if is_in_process else enable_driver_meter)()  # also for the script's own cluster

    # Only now, so that a process which starts again imports all this once. It holds no garbage, so the collector is
    # spared it, now and in every later pass.
    gc.disable()
    from gpuflow.cli.running import ClusterChoice, run_and_report

    gc.freeze()
    gc.enable()
    choice = ClusterChoice(address, is_in_process, devices, threads, workers_per_device, mps)
    sys.exit(run_and_report(script, args, choice, config, name=name, stated=tuple(given), quiet=quiet))


def _load_driver_meter() -> None:
    """The loader reads its path only as a process starts, so this one starts again if the meter is not yet on it."""
    path = os.environ.get("LD_LIBRARY_PATH")
    if enable_driver_meter() and os.environ["LD_LIBRARY_PATH"] != path:
        sys.stdout.flush()
        sys.stderr.flush()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
