"""Users' scripts for clusters that gpuflow starts on fake GPUs. Each prints what it found, as JSON."""

import json
import os
import sys
import time
from pathlib import Path

import dask
import psutil
from distributed import Client, Event, Worker, WorkerPlugin, get_worker, wait

import gpuflow
from gpuflow.devices.discovery import process_memory_bytes, visible_gpus
from tests.clusters import MB, TIMEOUT_S, ask, wait_until
from tests.cuda import work
from tests.launch import fake_mps


def train(size_bytes, place):
    """Its result stays on its worker."""
    return place, work.train(size_bytes, 0.5)[-1]


def workers_of(client):
    return client.scheduler_info(n_workers=-1)["workers"]


def train_until(client, condition):
    """Returns the futures of the tasks that ran."""
    futures = client.map(train, [100 * MB] * 400, range(400))
    wait_until(lambda: condition([future for future in futures if future.done()]), TIMEOUT_S)
    done = [future for future in futures if future.done()]
    client.cancel([future for future in futures if future not in done])
    wait_until(lambda: ask(client, lambda plugin: not plugin.placement.ledger.leases))
    return done


def train_on(client, count):
    return train_until(client, lambda done: len({at for each in client.who_has(done).values() for at in each}) >= count)


def describe(dask_worker):
    return {
        "pid": os.getpid(),
        "added": os.environ.get("GPUFLOW_ADDED_WORKER"),
        "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
        "pipes": os.environ.get("CUDA_MPS_PIPE_DIRECTORY"),
        "protocol": dask_worker.address.partition(":")[0],
        "threads": dask_worker.state.nthreads,
        "resources": dask_worker.state.total_resources,
        "buffer": type(dask_worker.data).__name__,
        "has_context": bool(process_memory_bytes(visible_gpus(), [os.getpid()])),
    }


def described(client):
    return sorted(client.run(describe).values(), key=lambda worker: worker["added"] or "")


def memory_limits(client):
    return list(client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit).values())


def grow_then_need_the_card(client):
    device, (limit_bytes,) = ask(client, lambda plugin: plugin.snapshot()["devices"][0]), memory_limits(client)
    done = train_on(client, 3)
    found = {"workers": described(client), "plan": len(client.cluster.plan)}
    wait_until(lambda: 0.9 * limit_bytes < sum(memory_limits(client)) < 1.1 * limit_bytes)
    size_bytes = device["capacity_bytes"] - 10 * MB
    # There its own worker's context is in the way as well.
    added = next(address for address, worker in workers_of(client).items() if worker["name"] != 0)
    large = client.submit(
        gpuflow.task(restartable=True)(work.train), size_bytes, workers=[added], allow_other_workers=True
    )
    found["large"] = large.result(TIMEOUT_S)[2:] == (size_bytes, found["workers"][0]["pid"])
    wait_until(lambda: len(workers_of(client)) == 1)
    wait_until(lambda: memory_limits(client) == [limit_bytes])
    return {**found, "kept": len(client.gather(done)) == len(done), "done": len(done)}


def retire_the_first(client):
    """Its results may go to the workers that end with it."""
    train_on(client, 2)
    first = next(address for address, worker in workers_of(client).items() if worker["name"] == 0)
    spare = client.sync(start_spare_worker, client.scheduler.address, client.security)
    values = client.scatter(list(range(1, 41)), workers=[first])
    client.retire_workers([first], close_workers=True)
    wait_until(lambda: list(workers_of(client)) == [spare.address])
    found = {"sum": sum(client.gather(values))}
    client.sync(spare.close)
    return found


async def start_spare_worker(scheduler, security):
    return await Worker(scheduler, security=security, host="127.0.0.1", dashboard_address="127.0.0.1:0")


def close_while_starting(client):
    before = len(psutil.Process().children())
    futures = client.map(train, [100 * MB] * 400, range(400))
    wait_until(lambda: len(psutil.Process().children()) > before)
    return {"futures": len(futures), "pids": [child.pid for child in psutil.Process().children()]}


def close_with_no_time_to_exit(client):
    client.cluster.sync(client.cluster.workers[0].close, timeout=0)
    return {}


def queue_briefly(client):
    """The tasks wait for long enough that a worker would have been asked for."""
    before = len(psutil.Process().children())
    train_until(client, lambda done: len(done) >= 6)
    return {"started": len(psutil.Process().children()) - before, "workers": len(workers_of(client))}


def cupy_alone(client):
    before = len(psutil.Process().children())
    client.gather(client.map(work.hold, [10 * MB] * 200, [0.2] * 200, pure=False))
    return {"started": len(psutil.Process().children()) - before}


class FailsIfAdded(WorkerPlugin):
    def setup(self, worker):
        if "GPUFLOW_ADDED_WORKER" in os.environ:
            os._exit(3)


def fail_to_add(client):
    client.register_plugin(FailsIfAdded())
    train_until(client, lambda _: ask(client, lambda plugin: plugin._scaler._failures.total() >= 3))
    return {"workers": described(client), "after": client.submit(abs, -1).result(TIMEOUT_S)}


def run_a_program(client):
    client.compute(gpuflow.command(["true"])).result(TIMEOUT_S)
    return {"workers": described(client)}


def be_busy_client():
    fake_mps.become_client()
    marker = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "first")
    if not marker.exists():
        marker.touch()
        Event("busy").set()
        time.sleep(600)
    return get_worker().name


def restart_a_busy_client(client):
    workers = described(client)
    future = client.submit(be_busy_client)
    assert Event("busy").wait(TIMEOUT_S)
    client.restart_workers(list(workers_of(client)), timeout=TIMEOUT_S)
    wait(future, TIMEOUT_S)
    return {"workers": workers, "status": future.status}


if __name__ == "__main__":
    store, scenario, options = sys.argv[1:]
    with (
        dask.config.set({"gpuflow.headroom": "30MB", "gpuflow.sharing": "memory"}),
        gpuflow.local_cluster(dashboard_address=None, **json.loads(options)) as cluster,
        Client(cluster) as client,
        gpuflow.attach(client, store),
    ):
        found = globals()[scenario](client)
    left = [
        child.pid
        for child in psutil.Process().children(recursive=True)
        if "resource_tracker" not in str(child.cmdline())
    ]
    print(json.dumps({**found, "left": left}))
