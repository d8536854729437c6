"""`gpuflow run`."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import click
import dask.config
from distributed import Client, LocalCluster

from gpuflow.cli.options import COUNT, script_options
from gpuflow.cli.progress import print_summaries, showing_progress
from gpuflow.cluster.requests import with_absolute_store
from gpuflow.devices.driver import enable_driver_meter
from gpuflow.errors import GpuflowWarning
from gpuflow.launch.attaching import AttachedScript
from gpuflow.launch.connecting import connect
from gpuflow.launch.local import local_cluster
from gpuflow.launch.script import Script, load_script, report_ending
from gpuflow.settings import Settings
from gpuflow.store import StoreWriter


@click.command("run", context_settings={"allow_interspersed_args": False})
@script_options
@click.option("--devices", type=COUNT, metavar="N", help="How many GPUs or host workers.  [default: every GPU, or 1]")
@click.option("--quiet", is_flag=True, help="Show no progress and no summary.")
def main(
    name: str | None,
    devices: int | None,
    threads: int | None,
    workers_per_device: int | None,
    mps: bool,
    quiet: bool,
    script: str,
    args: tuple[str, ...],
    **options: str | None,
) -> None:
    """Run a Dask script with gpuflow attached.

    \b
        gpuflow run analysis.py --its-own-option
        gpuflow show

    gpuflow attaches to each Client that the script makes. If it makes none, it gets a cluster on this machine, or the
    scheduler named by DASK_SCHEDULER_ADDRESS. --devices, --threads, --workers-per-device and --mps apply only to the
    cluster on this machine. The exit code is the script's.
    """
    given = {key: value for key, value in options.items() if value is not None}
    settings, loaded = Settings.load(**given), load_script(script, args)
    _warn_of_late_options(loaded)
    address = dask.config.get("scheduler-address", None)
    config = {f"gpuflow.{key}": value for key, value in given.items()}
    if not address:
        config["gpuflow.store"] = with_absolute_store(settings).store  # the script may change folder
        StoreWriter(config["gpuflow.store"]).close()
        with dask.config.set(config):
            enable_driver_meter()  # also for a cluster that the script starts

    has_started_cluster = False

    def start_cluster() -> LocalCluster:
        nonlocal has_started_cluster
        has_started_cluster = True
        return local_cluster(devices, threads, workers_per_device=workers_per_device, mps=mps)

    @contextmanager
    def default_client() -> Iterator[Client]:
        with (
            nullcontext() if address else start_cluster() as cluster,
            connect(address) if address else Client(cluster) as client,
        ):
            yield client

    attached = AttachedScript(loaded, default_client, name=name, stated=tuple(given))
    with dask.config.set(config), nullcontext() if quiet else showing_progress(attached.snapshots):
        error = attached.run()
    sys.stdout.flush()
    if mps and not has_started_cluster and attached.snapshots():
        advice = "--mps had no effect, as the script has a cluster of its own; use gpuflow.local_cluster(mps=True)"
        warnings.warn(advice, GpuflowWarning, stacklevel=1)
    exit_code = report_ending(error)
    if not quiet:
        print_summaries(attached.snapshots())
    sys.exit(exit_code)


def _warn_of_late_options(script: Script) -> None:
    """`gpuflow run script.py --mode record` would otherwise place tasks without a word."""
    for name in ("store", "backend", "capacity", "mode"):
        is_passed = any(argument.partition("=")[0] == f"--{name}" for argument in script.arguments)
        if is_passed and name.encode() not in script.source:
            advice = f"--{name} goes to {script.path.name}; gpuflow's own options go before the script's name"
            warnings.warn(advice, GpuflowWarning, stacklevel=1)
