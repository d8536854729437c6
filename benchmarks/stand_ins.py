"""The processes of the overhead benchmark. A stand-in worker speaks Dask's protocol, and ends every task at once."""

import asyncio
import gc
import logging
import pickle
import resource
import time
from collections.abc import Hashable
from contextlib import suppress
from multiprocessing.connection import Connection

import dask.config
from distributed import Scheduler, Worker
from distributed.batched import BatchedSend
from distributed.comm import Comm, CommClosedError, connect, listen
from distributed.protocol import to_serialize
from distributed.versions import get_versions

from gpuflow.cluster import protocol
from gpuflow.cluster.requests import plugin_of
from gpuflow.devices import DeviceInfo
from gpuflow.devices.node import NodeLimits

_THREADS = 4
_TASK_S = 1e-5
_NONE_TYPE = pickle.dumps(type(None))
_collecting_s = [0.0]


def serve_scheduler(pipe: Connection) -> None:
    async def serve() -> None:
        async with Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0", dashboard=False) as scheduler:
            pipe.send(scheduler.address)
            await scheduler.finished()

    _prepare_process()
    gc.callbacks.append(_time_collection)
    asyncio.run(serve())


def collecting_s() -> float:
    """The processor time that the scheduler has spent collecting garbage."""
    return _collecting_s[0]


def _time_collection(phase: str, info: object) -> None:
    _collecting_s[0] += time.thread_time() if phase == "stop" else -time.thread_time()


def serve_workers(pipe: Connection, scheduler_address: str, stand_ins: int, folder: str) -> None:
    async def serve() -> None:
        if not stand_ins:
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
            await Worker(scheduler_address, nthreads=_THREADS, **options)  # type: ignore[arg-type]
        versions = get_versions()
        serving = [await StandIn().start(scheduler_address, versions) for _ in range(stand_ins)]
        pipe.send("ready")
        await asyncio.gather(*serving, asyncio.Event().wait())

    _prepare_process()
    asyncio.run(serve())


async def drain_records(dask_scheduler: Scheduler) -> None:
    """So that the cost of writing every record is counted."""
    if plugin := plugin_of(dask_scheduler):
        await plugin.flush()


def count_tasks(dask_scheduler: Scheduler) -> int:
    return len(dask_scheduler.tasks)


def _prepare_process() -> None:
    logging.disable(logging.WARNING)
    dask.config.set({"distributed.scheduler.worker-ttl": None})  # stand-ins send no heartbeats
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


class StandIn:
    def __init__(self) -> None:
        self._stream = BatchedSend(interval="2ms")
        self._run_id = ""
        self._lease_ids: dict[Hashable, int | None] = {}
        self._address = ""

    async def start(self, scheduler_address: str, versions: object) -> "asyncio.Task[None]":
        self._listener = await listen("tcp://127.0.0.1:0", self._answer)
        self._address = self._listener.contact_address
        comm = await connect(scheduler_address, deserialize=False)
        metrics = {
            "bandwidth": {"total": 1e9, "workers": {}, "types": {}},
            "managed_bytes": 0,
            "spilled_bytes": {"memory": 0, "disk": 0},
            "memory": 0,
            "digests_total_since_heartbeat": {},
        }
        identity = dict.fromkeys(("address", "name", "server_id", "stimulus_id"), self._address)
        await comm.write(
            {"op": "register-worker", "reply": False, "status": "running", "nthreads": _THREADS, "now": time.time()}
            | {"resources": {}, "memory_limit": 0, "local_directory": "", "services": {}, "nanny": None, "extra": {}}
            | {"versions": versions, "metrics": metrics, **identity}
        )
        await comm.read()
        self._stream.start(comm)
        return asyncio.create_task(self._follow(comm))

    async def _answer(self, comm: Comm) -> None:
        with suppress(CommClosedError):
            while message := await comm.read():
                if message["op"] == "plugin-add":
                    self._join(pickle.loads(message["plugin"])._run_id)
                result = pickle.loads(message["function"])() if message["op"] == "run" else None
                await comm.write({"status": "OK", "result": to_serialize(result)})

    def _join(self, run_id: str) -> None:
        self._run_id = run_id
        info = DeviceInfo(self._address, "host", "stand-in", 10**10, peak_method="numpy_allocator")
        self._report(protocol.Joined(info, protocol.Sample(time.time(), 0), NodeLimits(8, 10**12)))

    async def _follow(self, comm: Comm) -> None:
        with suppress(CommClosedError):
            while messages := await comm.read():
                for message in messages:
                    if message["op"] == protocol.OP:
                        for order in protocol.unpack_orders(message["orders"]):
                            if isinstance(order, protocol.GrantLease):
                                self._lease_ids[order.key] = order.lease_id
                            elif isinstance(order, protocol.Detach):
                                self._report(protocol.Detached())
                    elif message["op"] == "compute-task":
                        self._finish(message["key"], message["run_id"])

    def _finish(self, key: Hashable, dask_run_id: int) -> None:
        now = time.time()
        if lease_id := self._lease_ids.pop(key, None):
            outcome = protocol.Outcome(
                lease_id,
                "ok",
                now - _TASK_S,
                now,
                peak_bytes=0,
                peak_method="numpy_allocator",
                usage=[(0.0, 0)],
                output_bytes=16,
                result=protocol.ResultSize(0, None, False),
            )
            self._report(protocol.Started(lease_id, lease_id, key, now - _TASK_S), outcome)
        self._stream.send(
            {"op": "task-finished", "status": "OK", "key": key, "run_id": dask_run_id, "stimulus_id": "stand-in"}
            | {"nbytes": 16, "type": _NONE_TYPE, "typename": "NoneType", "metadata": {}, "thread": 1}
            | {"startstops": [{"action": "compute", "start": now - _TASK_S, "stop": now}]}
        )

    def _report(self, *events: protocol.WorkerEvent) -> None:
        self._stream.send(protocol.pack_events(self._run_id, events, time.time()))
