"""A script under `gpuflow run`, from loading it to its summary."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import dask.config

from gpuflow.cli.aftermath import LaunchClock
from gpuflow.cli.hints import hints_for
from gpuflow.cli.output import print_line
from gpuflow.cli.progress import print_summaries, showing_progress
from gpuflow.cluster.compat.by_value import CheckingClient
from gpuflow.cluster.compat.nanny import keep_script_out_of_workers
from gpuflow.errors import GpuflowWarning
from gpuflow.launch.attaching import AttachedScript, StandIn
from gpuflow.launch.connecting import connect
from gpuflow.launch.in_process import in_process_cluster
from gpuflow.launch.local import local_cluster
from gpuflow.launch.pages import live_page_of, make_output_private
from gpuflow.launch.script import Script, load_script, report_ending
from gpuflow.launch.terminating import end_within_grace
from gpuflow.store import StoreWriter

#: Dask closes a worker that cannot unpickle a task. Nobody can add another to our own cluster, so its tasks must fail.
_NO_WORKERS, _LONGEST_WITHOUT_WORKERS = "distributed.scheduler.no-workers-timeout", "2m"


class ClusterChoice(NamedTuple):
    """What a script that makes no cluster computes on."""

    address: str | None
    is_in_process: bool
    devices: int | str | None
    threads: int | None
    workers_per_device: int | None
    mps: bool


def run_and_report(
    script: str,
    args: tuple[str, ...],
    choice: ClusterChoice,
    config: dict[str, str],
    *,
    name: str | None,
    stated: tuple[str, ...],
    quiet: bool,
) -> int:
    """Returns the script's exit code."""
    address, is_in_process, devices, threads, workers_per_device, mps = choice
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
                    with dask.config.set({_NO_WORKERS: dask.config.get(_NO_WORKERS, None) or _LONGEST_WITHOUT_WORKERS}):
                        cluster = local_cluster(count, threads, workers_per_device=workers_per_device, mps=mps)
                    client = stack.enter_context(CheckingClient(stack.enter_context(cluster)))  # type: ignore[no-untyped-call]
                get = client.get
            has_started_cluster = not address
            if has_started_cluster and not quiet and make_output_private():
                print_line(f"gpuflow: live page at {live_page_of(client.cluster)}", stderr=True)
            yield StandIn(client, get)

    attached = AttachedScript(loaded, stand_in, as_on_threads=is_in_process, name=name, stated=stated)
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
    return exit_code


def _warn_of_late_options(script: Script) -> None:
    """`gpuflow run script.py --mode record` would otherwise place tasks without a word."""
    for name in ("store", "backend", "capacity", "mode"):
        is_passed = any(argument.partition("=")[0] == f"--{name}" for argument in script.arguments)
        if is_passed and name.encode() not in script.source:
            advice = f"--{name} goes to {script.path.name}; gpuflow's own options go before the script's name"
            warnings.warn(advice, GpuflowWarning, stacklevel=1)
