"""Workers joining and leaving: starting gpuflow on each, and those on which it has not started or cannot."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from distributed import Scheduler

from gpuflow.cluster import protocol
from gpuflow.cluster.capacity import DeviceMonitor, capacity_of
from gpuflow.cluster.compat.scheduler import add_worker_plugin, remove_worker_plugin, requeue, send_to_worker
from gpuflow.cluster.protocol import Joined, Unusable
from gpuflow.cluster.recorder import Recorder
from gpuflow.cluster.worker import GpuflowWorkerPlugin
from gpuflow.cluster.worker_state import WorkerState
from gpuflow.errors import ClusterError, DeviceError, GpuflowError, InputError
from gpuflow.placement import Device, Node, Placement, Worker
from gpuflow.settings import Settings

#: Importing CUDA's libraries from a busy shared file system can take minutes.
_GREETING_TIMEOUT_S = 120.0
#: A worker that has not sent its last report by then is frozen, or so busy that closing should not wait for it.
_FAREWELL_S = 5.0
#: How long a nanny may take to bring a worker back.
_RESTART_S = 90.0
#: The rest is for what no task is charged with, and for what is taken between two readings.
_LEASED_RAM_SHARE = 0.9


async def poll(condition: Callable[[], bool], timeout_s: float) -> None:
    """Wait until the condition holds or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(0.005)


class WorkerRegistry:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        placement: Placement,
        recorder: Recorder,
        warn: Callable[[str], None],
    ) -> None:
        self._scheduler, self._settings, self._placement = scheduler, settings, placement
        self._recorder, self._warn = recorder, warn
        #: By address.
        self.workers: dict[str, WorkerState] = {}
        self.backends: set[str] = set()
        self.devices = DeviceMonitor(settings, placement, recorder, self.workers)
        #: Workers that have yet to say what device they have, and those that cannot run gpuflow, with the cause.
        self._expected: set[str] = set()
        self._unusable: dict[str, str] = {}
        #: By nanny, until when a worker whose device may be needed is expected back.
        self._returning: dict[str | None, float] = {}
        self._all_answered = asyncio.Event()
        #: Whether the workers that were there at the start have all joined.
        self.is_complete = False

    async def attach_workers(self, run_id: str) -> None:
        for address in self._scheduler.workers:
            self.expect(address)
        await add_worker_plugin(self._scheduler, GpuflowWorkerPlugin(run_id, self._settings))
        try:
            if self._expected:
                await asyncio.wait_for(self._all_answered.wait(), _GREETING_TIMEOUT_S)
        except TimeoutError:
            raise ClusterError(f"worker {min(self._expected)} did not start gpuflow in time") from None
        if error := self._first_refusal():
            raise error
        devices = self._placement.ledger.devices
        if isinstance(named := self._settings.capacity, dict) and devices and not named.keys() & devices.keys():
            raise InputError(f"capacity names {', '.join(named)}, but the devices are {', '.join(sorted(devices))}")
        self.is_complete = True

    def dismiss_workers(self, run_id: str) -> None:
        """The order travels in line with all others, so even a frozen worker obeys it when it wakes."""
        remove_worker_plugin(self._scheduler)
        for address in self._scheduler.workers.keys() - self._unusable.keys():
            send_to_worker(self._scheduler, address, protocol.pack_orders(run_id, [protocol.Detach()]))

    async def await_last_reports(self) -> None:
        await poll(lambda: all(state.has_detached for state in self.workers.values()), _FAREWELL_S)

    def lack_gpuflow(self, addresses: Collection[str] | None) -> bool:
        return bool(self._unusable and addresses and all(each in self._unusable for each in addresses))

    def meters_all_programs(self) -> bool:
        devices = self._placement.ledger.devices.values()
        return bool(devices) and all(device.meters_programs and not device.is_exclusive_process for device in devices)

    def abandon(self) -> None:
        self._all_answered.set()

    def expect(self, address: str) -> None:
        self._expected.add(address)
        self._placement.more_workers_expected = True

    def greet(self, address: str, event: Joined | Unusable) -> WorkerState | None:
        """Answer a worker's first event."""
        state = None
        try:
            if isinstance(event, Unusable):
                raise DeviceError(event.cause)
            state = self._join(self._scheduler.workers[address], event)
            self._returning.pop(state.nanny, None)
        except GpuflowError as error:
            self._unusable[address] = str(error)
            if self.is_complete:
                self._warn(f"gpuflow cannot run on worker {address}, so it gets no tasks that others can run: {error}")
        self._stop_expecting(address)
        return state

    def forget(self, address: str) -> None:
        self._unusable.pop(address, None)
        if state := self.workers.get(address):
            reach_bytes = state.worker.reach_bytes
            self._leave(state)
            was_largest = all(each.worker.reach_bytes < reach_bytes for each in self.workers.values())
            # A task that wants several devices may have counted on this one.
            was_wanted = not state.worker.device.workers and any(
                (task.devices or 0) > 1 for task, _ in self._placement.pending.heads()
            )
            if state.nanny and (was_largest or was_wanted):
                self._returning[state.nanny] = time.monotonic() + _RESTART_S
        self._stop_expecting(address)

    def review(self) -> None:
        """Call this on every tick."""
        self._returning = {nanny: until_s for nanny, until_s in self._returning.items() if until_s > time.monotonic()}
        self._placement.more_workers_expected = bool(self._expected or self._returning)

    def dead_end(self) -> DeviceError | None:
        """The error for waiting tasks, if there are workers and none of them can run gpuflow."""
        return None if self.workers or self._expected else self._first_refusal()

    def _join(self, ws: Any, event: Joined) -> WorkerState:
        info, sample, limits = event.device, event.sample._replace(at=time.time()), event.node
        ours_or_free = None if sample.free_bytes is None else sample.free_bytes + (sample.held_bytes or 0)
        capacity_bytes = capacity_of(info, self._settings, ours_or_free_bytes=ours_or_free, limit_bytes=ws.memory_limit)
        soft = info.backend == "host" and self._settings.capacity_of(info.device_id) is None
        device = Device(info.device_id, capacity_bytes, info.backend, info.host, info.model, soft)
        device.cores, device.is_mig_instance = info.extra.get("cores"), info.is_mig_instance
        device.meters_tasks, device.meters_programs = info.meters_tasks, info.meters_programs
        device.context_bytes, device.is_exclusive_process = info.context_bytes, info.is_exclusive_process
        worker = Worker(ws.address, device, ws.nthreads, info.pool_limit_bytes, ws.resources, info.allocation)
        worker.node = Node((info.host, limits), limits.cores, int(_LEASED_RAM_SHARE * limits.ram_bytes))
        worker.host_room_bytes = sample.host_room_bytes
        self._placement.add_worker(worker)
        state = self.workers[ws.address] = WorkerState(worker, info, sample, ws.nanny)
        self.backends.add(info.backend)
        self._recorder.device(
            info, min(capacity_bytes, info.pool_limit_bytes or capacity_bytes), worker.node, soft=soft
        )
        self._recorder.event("worker_joined", None, ws.address, info.device_id, threads=ws.nthreads, name=str(ws.name))
        self.devices.note_joined(state)
        return state

    def _leave(self, state: WorkerState) -> None:
        address, device = state.worker.id, state.worker.device
        self.devices.note_leaving(device)
        del self.workers[address]
        for record in state.records.values():
            self._recorder.lost(record, f"its worker, {address}, left")
        self._placement.remove_worker(state.worker)
        self._recorder.event("worker_left", None, address, device.id)
        self.devices.note_left(device)

    def _first_refusal(self) -> DeviceError | None:
        refusals = (f"gpuflow cannot run on worker {address}: {cause}" for address, cause in self._unusable.items())
        return next(map(DeviceError, refusals), None)

    def _stop_expecting(self, address: str) -> None:
        self._expected.discard(address)
        self.review()
        if not self._expected:
            self._all_answered.set()


def detach_straggler(scheduler: Scheduler, worker: str, run: str, events: bytes, **_: Any) -> None:
    """Late reports of a run that has ended. A worker that was joining, or a task that was taken back, must not wait."""
    for event in protocol.unpack_events(events):
        if isinstance(event, Joined):
            send_to_worker(scheduler, worker, protocol.pack_orders(run, [protocol.Detach()]))
        elif isinstance(event, protocol.Returned) and event.forgotten_key in scheduler.tasks:
            requeue(scheduler, event.forgotten_key, worker)
