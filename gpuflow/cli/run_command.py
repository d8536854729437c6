"""`gpuflow run`."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import click
import dask.config

from gpuflow.cli.aftermath import LaunchClock
from gpuflow.cli.hints import hints_for
from gpuflow.cli.options import script_options
from gpuflow.cli.output import print_line
from gpuflow.cli.progress import print_summaries, showing_progress
from gpuflow.cluster.compat.by_value import CheckingClient
from gpuflow.cluster.compat.nanny import keep_script_out_of_workers
from gpuflow.cluster.requests import with_absolute_store
from gpuflow.devices.driver import enable_driver_meter
from gpuflow.errors import GpuflowWarning
from gpuflow.launch.attaching import AttachedScript, StandIn
from gpuflow.launch.connecting import connect
from gpuflow.launch.in_process import in_process_cluster, load_driver_meter
from gpuflow.launch.local import local_cluster
from gpuflow.launch.pages import live_page_of, make_output_private
from gpuflow.launch.script import Script, load_script, report_ending
from gpuflow.launch.terminating import end_within_grace
from gpuflow.settings import Settings
from gpuflow.store import StoreWriter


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
        config["gpuflow.store"] = with_absolute_store(settings).store  # the script may change folder
        with dask.config.set(config):
            (load_driver_meter if is_in_process else enable_driver_meter)()  # also for a cluster that the script starts
    loaded = load_script(script, args)
    _warn_of_late_options(loaded)
    if not address:
        StoreWriter(config["gpuflow.store"]).close()
    has_started_cluster, clock = False, LaunchClock()

    @contextmanager
    def stand_in() -> Iterator[StandIn]:
        nonlocal has_started_cluster
        clock.note_cluster_wanted()
        with ExitStack() as stack:
            if is_in_process:
                client, get = stack.enter_context(in_process_cluster(threads))
            else:
                keep_script_out_of_workers()
                if address:
                    client = stack.enter_context(connect(address, CheckingClient))
                else:
                    count = devices if isinstance(devices, int) else None
                    cluster = local_cluster(count, threads, workers_per_device=workers_per_device, mps=mps)
                    client = stack.enter_context(CheckingClient(stack.enter_context(cluster)))  # type: ignore[no-untyped-call]
                get = client.get
            has_started_cluster = not address
            if has_started_cluster and not quiet and make_output_private():
                print_line(f"gpuflow: live page at {live_page_of(client.cluster)}", stderr=True)
            yield StandIn(client, get)

    attached = AttachedScript(loaded, stand_in, as_on_threads=is_in_process, name=name, stated=tuple(given))
    summary = threading.Lock()  # whoever takes it prints the summary

    def end_now() -> None:
        attached.seal_before_death()
        if not quiet and summary.acquire(blocking=False):
            print_summaries(attached.last_snapshots(), interrupted_by="SIGTERM")

    with dask.config.set(config), nullcontext() if quiet else showing_progress(attached.snapshots):
        error = attached.run(on_sigterm=partial(end_within_grace, end_now))
    sys.stdout.flush()
    if mps and not has_started_cluster and attached.snapshots():
        advice = "--mps had no effect, as the script has a cluster of its own; use gpuflow.local_cluster(mps=True)"
        warnings.warn(advice, GpuflowWarning, stacklevel=1)
    exit_code = report_ending(error)
    if not address:
        clock.record(attached.last_snapshots())
    if not quiet and summary.acquire(blocking=False):
        snapshots = attached.snapshots()
        if isinstance(error, KeyboardInterrupt):
            print_summaries(snapshots, interrupted_by=signal.Signals(exit_code - 128).name)
        else:
            is_only_run = is_in_process and has_started_cluster and len(snapshots) == 1
            print_summaries(snapshots, hints=hints_for(snapshots[0]) if is_only_run else ())
    sys.exit(exit_code)


def _warn_of_late_options(script: Script) -> None:
    """`gpuflow run script.py --mode record` would otherwise place tasks without a word."""
    for name in ("store", "backend", "capacity", "mode"):
        is_passed = any(argument.partition("=")[0] == f"--{name}" for argument in script.arguments)
        if is_passed and name.encode() not in script.source:
            advice = f"--{name} goes to {script.path.name}; gpuflow's own options go before the script's name"
            warnings.warn(advice, GpuflowWarning, stacklevel=1)
