"""Real clusters on loopback, and ways to ask what gpuflow did on them."""

import json
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager

import dask
from distributed import Client

import gpuflow
from gpuflow.cluster.requests import plugin_of

MB = 10**6
#: Reached only by a failing test, however loaded the machine.
TIMEOUT_S = 90


@contextmanager
def host_client(n_workers=1, threads=8, *, processes=False, **options):
    """Workers in this process start in a moment. Only those in processes of their own can be killed.

    With `protocol="tcp"` the cluster has no key, so that workers and clients which the test starts itself can join.
    So it is for one that starts without workers.
    """
    warnings.filterwarnings("ignore", "the protocol tcp has no authentication")
    options.setdefault("protocol", "tls" if n_workers else "tcp")
    options = {"dashboard_address": None, "memory_limit": "8GB", **options}
    config = {"distributed.scheduler.validate": True, "distributed.worker.validate": True}
    if not processes:
        # They would each take the whole test process's memory for their own.
        config |= {f"distributed.worker.memory.{threshold}": False for threshold in ("spill", "pause")}
    with (
        dask.config.set(config),
        gpuflow.local_cluster(n_workers, threads, backend="host", processes=processes, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def attached(client, store, capacity="200MB", *, backend="host", mode=None, **settings):
    """A run that must end with gpuflow still attached, its ledger sound and no lease left open."""
    with (
        dask.config.set({f"gpuflow.{key}": value for key, value in settings.items()}),
        gpuflow.attach(client, store, backend=backend, capacity=capacity, mode=mode) as run,
    ):
        yield run
        wait_until(lambda: ask(client, _open_leases) == 0)


def ask(client, question):
    """Call `question` on the scheduler with the plugin."""
    return client.run_on_scheduler(lambda dask_scheduler: question(plugin_of(dask_scheduler)))


def _open_leases(plugin):
    assert plugin is not None and plugin.is_open and not plugin._has_failed, "gpuflow has detached"
    plugin.placement.ledger.validate()
    return len(plugin.placement.ledger.leases)


def wait_until(condition, timeout_s=TIMEOUT_S):
    deadline_s = time.monotonic() + timeout_s
    while not (answer := condition()):
        assert time.monotonic() < deadline_s, "the condition did not come true in time"
        time.sleep(0.02)
    return answer


def results(futures):
    return [future.result(timeout=TIMEOUT_S) for future in futures]


def rows(store, table="attempts", **equal_to):
    """A table's rows, with JSON columns parsed."""
    found = gpuflow.read(store, table).to_pylist()
    for row in found:
        row.update({name: json.loads(row[name] or "{}") for name in ("extra", "features") if name in row})
    return [row for row in found if all(row[name] == value for name, value in equal_to.items())]


def gpuflow_command(*arguments, **options):
    """The command in a process of its own, as a user runs it."""
    command = [sys.executable, "-m", "gpuflow", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT_S, **options)
