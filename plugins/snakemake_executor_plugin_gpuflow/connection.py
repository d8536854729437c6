"""The Dask cluster that runs a workflow's jobs, with gpuflow attached."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, Future, LocalCluster

from gpuflow.cluster.attach import Run
from gpuflow.cluster.provenance import run_row
from gpuflow.cluster.requests import snapshot_of_run
from gpuflow.devices import visible_gpus
from gpuflow.errors import InputError
from gpuflow.launch.connecting import connect
from gpuflow.launch.local import local_cluster
from gpuflow.programs.environment import undo_nannys_variables
from gpuflow.settings import Settings

#: The longest wait for cancelled jobs to end. On a shared cluster, other clients' tasks look the same from here.
_CANCEL_TIMEOUT_S = 10
#: Dask's chores serve many short Python tasks. Beside a few programs they would only take 5% of a core from them.
_FEW_CHORES = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "2s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Connection:
    def __init__(self, flags: Any, snakefile: str, most_jobs: int | None) -> None:
        given = {name: value for name in ("store", "capacity", "mode") if (value := getattr(flags, name, None))}
        settings = Settings.load(**given).with_absolute_store()  # a given scheduler has a working directory of its own
        scheduler = getattr(flags, "scheduler", None) or dask.config.get("scheduler-address", None)
        mps = bool(getattr(flags, "mps", False))
        if mps and scheduler:
            raise InputError(
                "--gpuflow-mps applies only to the cluster that the executor starts; in a Slurm job, "
                "use `gpuflow launch --mps snakemake`"
            )
        with ExitStack() as stack:
            if scheduler:
                self.client = stack.enter_context(connect(scheduler, set_as_default=False))
            else:
                stack.enter_context(dask.config.set(_FEW_CHORES))
                cluster = stack.enter_context(_embedded_cluster(settings.backend, most_jobs, mps))
                undo_nannys_variables(os.environ)  # Local rules run in this process.
                self.client = stack.enter_context(Client(cluster, set_as_default=False))
            row = run_row(os.path.basename(os.getcwd()), snakefile)
            row["extra"]["workdir"] = os.getcwd()
            self._run = Run(self.client, settings, tuple(given), row)
            self.client.sync(self._run._start)
            self._stack = stack.pop_all()

    @property
    def records_at(self) -> tuple[str, str]:
        """The run's id and its store, which are those of a run that it has joined."""
        return self._run.id, self._run._snapshot["store"]

    @property
    def has_gpus(self) -> bool:
        """As the run began."""
        return any(device["backend"] == "cuda" for device in self._run._snapshot["devices"])

    def cancel(self, futures: Sequence["Future[Any]"]) -> None:
        """Returns once their processes have ended and their attempts are recorded."""
        deadline = time.monotonic() + _CANCEL_TIMEOUT_S
        with suppress(OSError, RuntimeError):  # The scheduler is gone, and its workers stop their programs.
            self.client.cancel(futures)
            while futures and time.monotonic() < deadline:
                run = self.client.run_on_scheduler(snapshot_of_run)
                if not run or not (run["running"] or run["leases"]):
                    return
                time.sleep(0.1)

    def close(self, outcome: str) -> None:
        with self._stack:
            self._run._call(self._run._close, outcome)


def _embedded_cluster(backend: str, most_jobs: int | None, mps: bool) -> LocalCluster:
    # A thread only watches its job, so every worker gets enough of them for Snakemake's `-j` to be the limit.
    threads = most_jobs if most_jobs and most_jobs != sys.maxsize else max(CPU_COUNT, 8)
    options: dict[str, Any] = {
        "threads_per_worker": threads,
        "mps": mps,
        "dashboard_address": None,
    }
    options["silence_logs"] = logging.CRITICAL  # Snakemake reports a failed job, and Dask would once more.
    if backend == "cuda" or (backend == "auto" and visible_gpus()):
        return local_cluster(backend="cuda", **options)
    # A host worker has no device to keep to itself, and starts a second sooner in this process.
    return local_cluster(backend="host", processes=False, **options)
