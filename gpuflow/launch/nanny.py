"""The nanny of a worker that gpuflow starts on a GPU. When the scheduler asks, it starts more workers beside it."""

import asyncio
import atexit
import itertools
import logging
import os
import signal
from contextlib import suppress
from typing import Any, ClassVar, Literal

from distributed import Nanny, Worker, WorkerPlugin
from distributed.core import Status
from tornado.ioloop import PeriodicCallback

from gpuflow.cluster.compat.nanny import before_signals, memory_limit_bytes, set_memory_limit, wait_for_exit
from gpuflow.cluster.compat.worker import add_handler
from gpuflow.cluster.scaling import ADD_WORKER_OP, MEMBERSHIP_KEY, Membership
from gpuflow.devices import mps
from gpuflow.errors import ClusterError
from gpuflow.launch.gpu_node import RAM_SHARE, GpuNode, rss_bytes

ADDED_WORKER_VARIABLE = "GPUFLOW_ADDED_WORKER"

#: dask-cuda's option to its preload.
_MAKE_CONTEXT = "--create-cuda-context"
_SET_LIMIT_OP = "gpuflow_set_memory_limit"
#: Importing from a parallel file system can take most of this.
_START_TIMEOUT_S = 120
#: Near the pace at which Dask itself looks at a worker's memory.
_SHARE_RAM_EVERY_S = 0.25
#: For calls that take no work, so that a busy or absent peer holds nothing up.
_ANSWER_TIMEOUT_S = 1.0
#: Results that have not moved by then are computed again.
_HANDOVER_TIMEOUT_S = 60.0
#: Too short for anyone to notice as a cluster closes.
_POLL_S = 0.05


def nanny_class(node: GpuNode, worker_class: type | None = None) -> type["GpuNanny"]:
    """`worker_class` is the user's own class of nanny or of worker."""
    if worker_class and issubclass(worker_class, Nanny):
        return type(GpuNanny.__name__, (GpuNanny, worker_class), {"node": node})
    return type(GpuNanny.__name__, (GpuNanny,), {"node": node, "worker_class": worker_class})


class GpuNanny(Nanny):
    """The workers that it adds share its worker's memory limit, and end with it."""

    node: ClassVar[GpuNode]
    worker_class: ClassVar[type | None] = None

    def __init__(self, *args: Any, first: "GpuNanny | None" = None, **options: Any) -> None:
        """`first` is the nanny that adds this one."""
        self._arguments, self._first = (args, dict(options)), first
        visible_devices = options["env"]["CUDA_VISIBLE_DEVICES"]
        options["env"] = {**options["env"], **self.node.worker_variables(visible_devices)}
        self._plugin = _GpuWorkerPlugin(has_mps=self.node.has_mps, has_rmm_pool=self.node.has_rmm_pool)
        options["plugins"] = (*options.get("plugins", ()), self._plugin)
        if self.worker_class:
            options["worker_class"] = self.worker_class
        super().__init__(*args, **options)
        if not (self.node.has_rmm_pool or self.scheduler_addr.startswith("ucx")):
            self.preload_argv = [argument for argument in self.preload_argv if argument != _MAKE_CONTEXT]
        self._may_add = self.node.may_add_workers(visible_devices)
        self._limit_bytes = memory_limit_bytes(self)
        #: With the task that starts each.
        self._added: dict[GpuNanny, asyncio.Future[Any]] = {}
        self._serials = itertools.count(1)
        self._is_ending = self._is_limit_shared = False
        if first:
            # This process's settings may have changed since.
            self.env, self.config = {**first.env, ADDED_WORKER_VARIABLE: "1"}, first.config
        elif self._may_add:
            self.handlers[ADD_WORKER_OP] = self.add_worker
            self.periodic_callbacks["gpuflow-share-ram"] = PeriodicCallback(self._share_ram, 1000 * _SHARE_RAM_EVERY_S)

    async def instantiate(self) -> Status:
        if self._may_add:
            first = self._first or self
            self._plugin.membership = Membership(first.address, first is not self, self.node.cores_per_gpu)
        status = await super().instantiate()
        if self.node.has_mps:
            before_signals(self, lambda pid: mps.terminate_clients([pid], {**os.environ, **self.env}))
        return status

    async def add_worker(self, ram_bytes: int) -> bool:
        """Returns once the worker has joined, or at once with False if there is no RAM for it."""
        if self._is_ending or ram_bytes > min(self.node.ram_room_bytes(), self._limit_room_bytes()):
            return False
        args, options = self._arguments
        own_options: dict[str, Any] = {
            "name": f"{self.name}+{next(self._serials)}",
            "death_timeout": self.death_timeout or _START_TIMEOUT_S,
            "resources": {},  # A copy would double what the user has allowed.
            **{port: 0 for port in ("port", "worker_port") if str(options.get(port)).isdecimal()},
        }
        nanny = type(self)(*args, first=self, **{**options, **own_options})
        self.node.promised_bytes[nanny] = ram_bytes
        self._added[nanny] = asyncio.ensure_future(nanny)
        try:
            await asyncio.shield(self._added[nanny])
        except Exception as error:
            self._forget(nanny)
            if self._is_ending:
                return False
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise ClusterError(repr(cause)) from None
        return True

    async def close(self, timeout: float = 5, reason: str = "nanny-close") -> Literal["OK"]:  # type: ignore[override]
        was_ending, self._is_ending = self._is_ending, True
        if self._added and self.status == Status.closing_gracefully and not was_ending:
            await self._hand_over_results()
        await asyncio.gather(*(self._end(nanny, start, timeout, reason) for nanny, start in self._added.items()))
        try:
            return await super().close(timeout=timeout, reason=reason)
        finally:
            if self._first:
                self._first._forget(self)

    async def kill(self, timeout: float = 5, reason: str = "nanny-kill") -> None:
        try:
            await super().kill(timeout=timeout, reason=reason)
        except TimeoutError:  # Dask gives a killed process a second, and one that holds a GPU may need longer
            await wait_for_exit(self)

    def _forget(self, nanny: "GpuNanny") -> None:
        self._added.pop(nanny, None)
        self.node.promised_bytes.pop(nanny, None)

    async def _hand_over_results(self) -> None:
        """Its worker was retired, and may have left its results with the very workers that now end too."""
        if addresses := [nanny.worker_address for nanny in self._added if nanny.status == Status.running]:
            with suppress(OSError, RuntimeError):
                await asyncio.wait_for(self.scheduler.identity(), _ANSWER_TIMEOUT_S)
                retiring = self.scheduler.retire_workers(workers=addresses, remove=False)
                await asyncio.wait_for(retiring, _HANDOVER_TIMEOUT_S)

    @staticmethod
    async def _end(nanny: Nanny, start: asyncio.Future[Any], timeout_s: float, reason: str) -> None:
        # A nanny that is closed as it starts would wait for its worker to join, or leave the process behind.
        while not start.done():
            if pid := nanny.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.wait([start], timeout=_POLL_S)
        with suppress(TimeoutError):
            await nanny.close(timeout=timeout_s, reason=reason)

    def _limit_room_bytes(self) -> float:
        if self._limit_bytes is None:
            return float("inf")
        promised = self.node.promised_bytes
        taken_bytes = sum(max(rss_bytes(nanny.pid), promised.get(nanny, 0)) for nanny in (self, *self._added))
        return RAM_SHARE * self._limit_bytes - taken_bytes

    async def _share_ram(self) -> None:
        """Each worker's limit is its part of what they hold together, so all spill and pause as one worker would.

        Fixed parts would have a task killed that fits the whole. If they reach the limit, the largest is restarted.
        """
        if self._limit_bytes is None or not (self._added or self._is_limit_shared):
            return
        self._is_limit_shared = bool(self._added)
        sizes = {nanny: size for nanny in (self, *self._added) if (size := rss_bytes(nanny.pid))}
        total_bytes, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__, default=None)
        for nanny in (self, *self._added):
            others_bytes = total_bytes - sizes[nanny] if nanny is largest else 0
            set_memory_limit(nanny, max(1, self._limit_bytes - others_bytes))

        async def tell(nanny: Nanny, limit_bytes: int) -> None:
            try:
                call = getattr(self.rpc(nanny.worker_address), _SET_LIMIT_OP)
                await asyncio.wait_for(call(limit_bytes=limit_bytes), _ANSWER_TIMEOUT_S)
            except (OSError, RuntimeError):  # it is busy, or has just ended
                self._is_limit_shared = True

        await asyncio.gather(
            *(
                tell(nanny, self._limit_bytes * size // total_bytes)
                for nanny, size in sizes.items()
                if nanny.status == Status.running and nanny.worker_address
            )
        )


class _GpuWorkerPlugin(WorkerPlugin):
    name = "gpuflow-launch"

    def __init__(self, *, has_mps: bool, has_rmm_pool: bool) -> None:
        self._has_mps, self._has_rmm_pool = has_mps, has_rmm_pool
        self.membership: Membership | None = None

    def setup(self, worker: Worker) -> None:
        if membership := self.membership:
            worker.startup_information[MEMBERSHIP_KEY] = lambda _: tuple(membership)
            add_handler(worker, _SET_LIMIT_OP, lambda limit_bytes: set_memory_limit(worker, limit_bytes))
        if not self._has_rmm_pool:
            worker.metrics.pop("rmm", None)  # It would start CUDA at the first heartbeat, to report on no pool.
        if self._has_mps:
            atexit.register(_end_gpu_work, worker)

    def teardown(self, worker: Worker) -> None:
        # A closing worker cuts off its own heartbeat, and would print a traceback in the middle of a healthy run.
        logging.getLogger("distributed.worker").addFilter(lambda record: "during heartbeat" not in str(record.msg))


def _end_gpu_work(worker: Worker) -> None:
    """Any sooner, a task that still runs would fail of it, and not be run again."""
    if worker.active_threads:
        mps.terminate_clients([os.getpid()], os.environ)
