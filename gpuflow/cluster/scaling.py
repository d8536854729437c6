"""Carrying out `placement.scaling`: the scheduler asks a worker's nanny for more, and retires them itself."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from distributed import Scheduler
from distributed.core import Status

from gpuflow.cluster.compat.scheduler import retire
from gpuflow.cluster.protocol import PLUGIN_NAME
from gpuflow.cluster.registry import WorkerRegistry
from gpuflow.cluster.worker_state import WorkerState
from gpuflow.placement import Placement, TaskPredictor
from gpuflow.placement.scaling import IDLE_S, Add, Retire, ScalingPolicy, WorkerGroup
from gpuflow.records import Row
from gpuflow.settings import Settings
from gpuflow.store import History

logger = logging.getLogger("distributed.gpuflow")

#: The key of a worker's `Membership` in its startup information.
MEMBERSHIP_KEY = "gpuflow_group"
#: A nanny's handler. It takes `ram_bytes`, and answers once the worker has joined, or with False if RAM is short.
ADD_WORKER_OP = "gpuflow_add_worker"

#: A process that has loaded a GPU library takes about this much RAM, even if the first worker has yet to show it.
_LEAST_WORKER_RAM_BYTES = 2**30
#: The share of its memory limit at which Dask has a worker spill to disk.
_RAM_PRESSURE = 0.7
#: By then the cause is no accident, and the GPU keeps the workers that it has.
_MOST_FAILURES = 3
#: After a refusal for lack of RAM, or a failure.
_RETRY_S = 10.0
#: Enough for a kind's use of the processor.
_RECALLED_ATTEMPTS = 32

#: Retirements outlast their run, and the loop holds its tasks only weakly.
_background_tasks: set[asyncio.Task[None]] = set()


class Membership(NamedTuple):
    """What a worker whose GPU may get more tells the scheduler as it joins."""

    #: The address of the first worker's nanny.
    nanny: str
    is_added: bool
    #: Its GPU's share of the node's cores.
    cores: float


class Scaler:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        placement: Placement,
        predictor: TaskPredictor,
        registry: WorkerRegistry,
        history: History | None,
        warn: Callable[[str], None],
    ) -> None:
        self._scheduler, self._settings, self._registry = scheduler, settings, registry
        self._history, self._warn = history, warn
        self._policy = ScalingPolicy(placement, predictor)
        self._unrecalled = {kind for backend, kind in history.kinds() if backend == "cuda"} if history else set()
        # By the address of a first worker's nanny:
        self._starting: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._retry_at_s: dict[str, float] = {}
        # By the address of an added worker:
        self._abandons_task: dict[str, bool] = {}
        self._pinned_until_s: dict[str, float] = {}

    def observe(self, row: Row) -> None:
        """Take the row of an attempt that has ended."""
        if row["backend"] == "cuda":
            self._policy.note_used(row["worker"], time.monotonic())
            self._note_cpu_use(row["kind"], row)

    def review(self) -> None:
        """Call this on every tick."""
        now_s = time.monotonic()
        if "cuda" not in self._registry.backends or not (nannies := self._groups(now_s)):
            return
        if self._unrecalled:
            queues = self._policy.tasks_without_slot(next(iter(nannies)).device)
            for kind in self._unrecalled & {task.kind for task, _ in queues}:
                self._unrecalled.remove(kind)
                _in_background(self._recall(kind))
        for change in self._policy.decide(list(nannies), now_s):
            match change:
                case Add(group, task_ram_bytes):
                    self._starting[nannies[group]] += 1
                    _in_background(self._add(nannies[group], self._worker_ram_bytes(group) + task_ram_bytes))
                case Retire(worker, abandons_task):
                    if worker.id not in self._abandons_task:
                        _in_background(self._retire(worker.id))
                    self._abandons_task[worker.id] = abandons_task

    def close(self) -> None:
        """Added workers wait a while for another run, since without one nothing keeps their tasks apart."""
        if any(map(_membership, self._scheduler.workers.values())):
            asyncio.get_running_loop().call_later(IDLE_S, _retire_unless_attached, self._scheduler)

    def _groups(self, now_s: float) -> dict[WorkerGroup, str]:
        """With each one's nanny."""
        groups: dict[str, WorkerGroup] = {}
        added: list[tuple[str, Any, WorkerState]] = []
        for address, state in self._registry.workers.items():
            ws = self._scheduler.workers.get(address)
            if ws is None or (membership := _membership(ws)) is None:
                continue
            if membership.is_added:
                added.append((membership.nanny, ws, state))
            else:
                groups[membership.nanny] = self._group_of(state, membership, now_s)
        for nanny, ws, state in added:
            if group := groups.get(nanny):
                group.added.append(state.worker)
                if ws.address in self._abandons_task or ws.status == Status.closing_gracefully:
                    group.retiring.add(state.worker)
                elif ws.actors or now_s < self._pinned_until_s.get(ws.address, now_s):
                    group.pinned.add(state.worker)
        for group in groups.values():
            states = [self._scheduler.workers[worker.id] for worker in (group.first, *group.added)]
            if limit_bytes := states[0].memory_limit:
                group.is_short_of_ram = sum(ws.memory.process for ws in states) > _RAM_PRESSURE * limit_bytes
        return {group: nanny for nanny, group in groups.items()}

    def _group_of(self, first: WorkerState, membership: Membership, now_s: float) -> WorkerGroup:
        nanny, device = membership.nanny, first.worker.device
        is_held_back = self._failures[nanny] >= _MOST_FAILURES or now_s < self._retry_at_s.get(nanny, now_s)
        ours_or_free_bytes = (first.sample.free_bytes or 0) + sum(
            each.sample.held_bytes or 0 for each in self._registry.devices.on(device)
        )
        return WorkerGroup(
            first.worker,
            starting_count=self._starting[nanny],
            most_count=1 if is_held_back or first.info.pool_limit_bytes else first.worker.threads,
            cores=membership.cores,
            spare_bytes=max(0, ours_or_free_bytes - self._settings.headroom_bytes - device.capacity_bytes),
        )

    def _worker_ram_bytes(self, group: WorkerGroup) -> int:
        states = (self._scheduler.workers[worker.id] for worker in group.staying)
        return max(_LEAST_WORKER_RAM_BYTES, min(int(ws.memory.unmanaged) for ws in states))

    async def _add(self, nanny: str, ram_bytes: int) -> None:
        asked_s = time.monotonic()
        try:
            has_joined = await getattr(self._scheduler.rpc(nanny), ADD_WORKER_OP)(ram_bytes=ram_bytes)
        except Exception as error:
            has_joined = False
            is_closing = all(ws.nanny != nanny for ws in self._scheduler.running)
            if not (is_closing or self._failures.total()):
                self._warn(f"a worker could not be added to a GPU, so fewer tasks share it: {error}")
            self._failures[nanny] += 1
        finally:
            self._starting[nanny] -= 1
        if has_joined:
            self._policy.start_s = time.monotonic() - asked_s
        else:
            self._retry_at_s[nanny] = time.monotonic() + _RETRY_S

    async def _retire(self, address: str) -> None:
        try:
            if not await retire(self._scheduler, address, lambda: self._abandons_task[address]):
                self._pinned_until_s[address] = time.monotonic() + IDLE_S
        finally:
            del self._abandons_task[address]

    async def _recall(self, kind: str) -> None:
        assert self._history
        for row in (await asyncio.to_thread(self._history.rows, "cuda", kind))[-_RECALLED_ATTEMPTS:]:
            self._note_cpu_use(kind, row)

    def _note_cpu_use(self, kind: str, row: Row) -> None:
        if row["status"] == "ok" and row["duration_s"] and (cpu_s := row["extra"].get("cpu_s")) is not None:
            self._policy.note_cpu_share(kind, min(1.0, cpu_s / row["duration_s"]))


def _membership(ws: Any) -> Membership | None:
    fields = ws.extra.get(MEMBERSHIP_KEY)
    return Membership(*fields) if fields else None


def _retire_unless_attached(scheduler: Scheduler) -> None:
    async def retire_one(address: str) -> None:
        await retire(scheduler, address, lambda: False)

    if scheduler.status == Status.running and PLUGIN_NAME not in scheduler.plugins:
        for ws in scheduler.running:
            if (membership := _membership(ws)) and membership.is_added:
                _in_background(retire_one(ws.address))


def _in_background(work: Coroutine[Any, Any, None]) -> None:
    def finish(task: asyncio.Task[None]) -> None:
        _background_tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning("gpuflow failed to change the workers of a GPU", exc_info=error)

    task = asyncio.create_task(work)
    _background_tasks.add(task)
    task.add_done_callback(finish)
