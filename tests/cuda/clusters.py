"""Real clusters on loopback, whose workers are processes on a machine with fake GPUs."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests import clusters
from tests.clusters import MB, TIMEOUT_S, host_client
from tests.metered import metered

HEADROOM_BYTES = 30 * MB
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def process(command, environment, folder):
    environment = {**environment, "DASK_TEMPORARY_DIRECTORY": str(folder)}
    child = subprocess.Popen([sys.executable, "-m", *command], env=environment)
    try:
        yield child
    finally:
        child.send_signal(signal.SIGTERM)
        try:
            child.wait(TIMEOUT_S)
        finally:
            child.kill()


@contextmanager
def fake_client(machine, visible=("0",), *, threads=4, nanny=False, driver_meter=True):
    """One worker for each value of CUDA_VISIBLE_DEVICES, named by its position."""
    with host_client(n_workers=0) as client, ExitStack() as workers:
        for name, devices in enumerate(visible):
            options = [*LOOPBACK, "--name", f"w{name}", "--nthreads", str(threads), "--memory-limit", "8GB"]
            command = ["distributed.cli.dask_worker", client.scheduler.address, *options]
            variables = {"CUDA_VISIBLE_DEVICES": devices, "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
            environment = metered(machine, **variables) if driver_meter else machine.environment(**variables)
            workers.enter_context(process(command if nanny else [*command, "--no-nanny"], environment, machine.folder))
        client.wait_for_workers(len(visible), timeout=TIMEOUT_S)
        yield client


def attached(client, store, capacity=None, **settings):
    settings = {"headroom": HEADROOM_BYTES, "sample-interval": "50ms", "sharing": "memory", **settings}
    return clusters.attached(client, store, capacity, backend="auto", **settings)


def capacities(client):
    return clusters.ask(
        client, lambda plugin: {each["device_id"]: each["capacity_bytes"] for each in plugin.snapshot()["devices"]}
    )


def blocked_count(client):
    """How many running tasks wait for their lease to grow."""
    return clusters.ask(
        client, lambda plugin: sum(lease.wanted_bytes is not None for lease in plugin.placement.ledger.leases.values())
    )
