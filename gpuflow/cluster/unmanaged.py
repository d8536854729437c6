"""Tasks that no lease can protect run one to a device: after a fault of gpuflow's, or on a worker that lacks it."""

import time
from collections.abc import Hashable
from typing import Any

from distributed import Scheduler
from sortedcontainers import SortedKeyList

from gpuflow.cluster.compat.scheduler import SchedulerGate

#: A worker's process uses less of a core than this while its tasks only wait.
_QUIET_CPU_PERCENT = 20


class UnmanagedQueue:
    """It shares no state with placement, which may be what has failed."""

    def __init__(self, scheduler: Scheduler, gate: SchedulerGate, stall_timeout_s: float) -> None:
        self._scheduler, self._gate, self._stall_timeout_s = scheduler, gate, stall_timeout_s
        #: By worker. One that is missing counts as a device of its own.
        self.device_ids: dict[str, str] = {}
        self._entries: dict[Hashable, tuple[Any, ...]] = {}
        self._by_priority = SortedKeyList(key=lambda entry: entry[:2])
        #: By device, when it last took a task or was seen at work.
        self._worked_s: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, ts: Any) -> None:
        self.discard(ts.key)
        entry = self._entries[ts.key] = (ts.priority or (), id(ts), ts)
        self._by_priority.add(entry)

    def discard(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._by_priority.remove(entry)

    def admit(self) -> None:
        now_s, admitted = time.monotonic(), {}
        free = self._free_workers(now_s)
        for *_, ts in self._by_priority:
            if not free:
                break
            allowed = self._gate.allowed_workers(ts)
            if choices := free if allowed is None else free & allowed:
                holders = {ws.address for dependency in ts.dependencies for ws in dependency.who_has or ()}
                address = admitted[ts.key] = min(choices & holders or choices)
                self._worked_s[device_id := self._device_id(address)] = now_s
                free = {each for each in free if self._device_id(each) != device_id}
        for key in admitted:
            self.discard(key)
        if admitted:
            self._gate.admit(admitted)

    def _free_workers(self, now_s: float) -> set[str]:
        """Tasks that have seceded, or have long done nothing, may be waiting for the next one."""
        busy = set()
        for ws in self._scheduler.workers.values():
            if len(ws.processing) > len(ws.long_running):
                device_id = self._device_id(ws.address)
                if ws.metrics.get("cpu", 0) >= _QUIET_CPU_PERCENT or device_id not in self._worked_s:
                    self._worked_s[device_id] = now_s
                if now_s - self._worked_s[device_id] < self._stall_timeout_s:
                    busy.add(device_id)
        return {ws.address for ws in self._scheduler.running if self._device_id(ws.address) not in busy}

    def _device_id(self, address: str) -> str:
        return self.device_ids.get(address, address)
