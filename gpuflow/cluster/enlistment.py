"""Starting gpuflow on every worker, and keeping track of those on which it has not started or cannot."""

import asyncio
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Scheduler

from gpuflow.cluster.fleet import Fleet, Member
from gpuflow.cluster.messages import OP, PLUGIN_NAME, Sample
from gpuflow.cluster.worker_plugin import GpuflowWorkerPlugin
from gpuflow.devices import DeviceInfo
from gpuflow.errors import ClusterError, DeviceError, GpuflowError, InputError
from gpuflow.placement import Placement
from gpuflow.settings import Settings

_GREETING_TIMEOUT_S = 120.0
_FAREWELL_S = 5.0
_RESTART_S = 90.0


async def poll(condition: Callable[[], bool], timeout_s: float) -> None:
    """Wait until the condition holds or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(0.005)


class Enlistment:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, placement: Placement, warn: Callable[[str], None]) -> None:
        self._scheduler, self._fleet, self._placement, self._warn = scheduler, fleet, placement, warn
        #: Workers that have yet to say what device they have, and those that cannot run gpuflow, with the cause.
        self._expected: set[str] = set()
        self._unusable: dict[str, str] = {}
        #: By nanny, until when a worker whose device may be needed is expected back.
        self._returning: dict[str | None, float] = {}
        self._all_answered = asyncio.Event()
        #: Whether the workers that were there at the start have all joined.
        self.is_complete = False

    async def enlist(self, run_id: str, settings: Settings) -> None:
        for address in self._scheduler.workers:
            self.expect(address)
        plugin = pickle.dumps(GpuflowWorkerPlugin(run_id, settings))
        await self._scheduler.register_worker_plugin(None, plugin, PLUGIN_NAME, idempotent=False)
        try:
            if self._expected:
                await asyncio.wait_for(self._all_answered.wait(), _GREETING_TIMEOUT_S)
        except TimeoutError:
            raise ClusterError(f"worker {min(self._expected)} did not start gpuflow in time") from None
        if error := self._first_refusal():
            raise error
        devices = self._placement.ledger.devices
        if isinstance(named := settings.capacity, dict) and devices and not named.keys() & devices.keys():
            raise InputError(f"capacity names {', '.join(named)}, but the devices are {', '.join(sorted(devices))}")
        self.is_complete = True

    async def dismiss(self) -> None:
        scheduler, members = self._scheduler, self._fleet.members
        if PLUGIN_NAME not in scheduler.worker_plugins:
            return
        asking = asyncio.ensure_future(scheduler.unregister_worker_plugin(None, PLUGIN_NAME))
        asked = set(scheduler.workers)
        await asyncio.sleep(0)
        # Dask would long go on calling workers that have left.
        await poll(lambda: asking.done() or asked.isdisjoint(scheduler.workers), _GREETING_TIMEOUT_S)
        if not asking.cancel():
            asking.result()
        # Their last reports travel on another connection than that answer.
        await poll(lambda: all(member.has_detached for member in members.values()), _FAREWELL_S)

    def abandon(self) -> None:
        self._all_answered.set()

    def expect(self, address: str) -> None:
        self._expected.add(address)
        self._placement.more_workers_expected = True

    def greet(self, address: str, event: str, *arguments: Any) -> Member | None:
        """Answer a worker's first event."""
        member = None
        try:
            if event == "unusable":
                raise DeviceError(arguments[0])
            if event == "joined":
                info, sample = DeviceInfo(**arguments[0]), Sample(*arguments[1])._replace(at=time.time())
                member = self._fleet.join(self._scheduler.workers[address], info, sample)
                self._returning.pop(member.nanny, None)
        except GpuflowError as error:
            self._unusable[address] = str(error)
            if self.is_complete:
                self._warn(f"gpuflow cannot run on worker {address}, so it gets no tasks: {error}")
        self._stop_expecting(address)
        return member

    def forget(self, address: str) -> None:
        self._unusable.pop(address, None)
        if member := self._fleet.members.get(address):
            reach_bytes = member.worker.reach_bytes
            self._fleet.leave(member)
            was_largest = all(each.worker.reach_bytes < reach_bytes for each in self._fleet.members.values())
            # A task that wants several devices may have counted on this one.
            was_wanted = not member.worker.device.workers and any(
                (task.devices or 0) > 1 for task, _ in self._placement.backlog.heads()
            )
            if member.nanny and (was_largest or was_wanted):
                self._returning[member.nanny] = time.monotonic() + _RESTART_S
        self._stop_expecting(address)

    def review(self) -> None:
        """Call this on every tick."""
        self._returning = {nanny: until_s for nanny, until_s in self._returning.items() if until_s > time.monotonic()}
        self._placement.more_workers_expected = bool(self._expected or self._returning)

    def dead_end(self) -> DeviceError | None:
        """The error for waiting tasks, if there are workers and none of them can run gpuflow."""
        return None if self._fleet.members or self._expected else self._first_refusal()

    def _first_refusal(self) -> DeviceError | None:
        refusals = (f"gpuflow cannot run on worker {address}: {cause}" for address, cause in self._unusable.items())
        return next(map(DeviceError, refusals), None)

    def _stop_expecting(self, address: str) -> None:
        self._expected.discard(address)
        self.review()
        if not self._expected:
            self._all_answered.set()


def detach_straggler(scheduler: Scheduler, worker: str, run: str, events: list[Any], **_: Any) -> None:
    """A worker that was joining as the run ended would wait for ever for leases."""
    if events and events[0][0] == "joined" and worker in scheduler.workers:
        scheduler.worker_send(worker, {"op": OP, "run": run, "orders": [("detach",)]})
