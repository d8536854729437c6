"""The workers and devices of a run, and how much of each device may be leased."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from gpuflow.cluster.clock import WorkerClock
from gpuflow.cluster.messages import Sample
from gpuflow.cluster.recorder import Execution, Recorder
from gpuflow.devices import DeviceInfo
from gpuflow.errors import DeviceError
from gpuflow.placement import Device, Placement, Worker
from gpuflow.settings import Settings

#: Without a `capacity`, a host device is this share of its worker's memory: the point at which Dask itself spills.
HOST_SHARE = 0.6
#: A block may change hands during a reading, so the lowest of the last few is the one believed.
_READINGS = 2
_NOTHING_HELD = {"used_bytes": 0, "leased_bytes": 0, "resident_bytes": 0, "running": 0, "power_w": None}


@dataclass(eq=False)
class Member:
    """A worker that has gpuflow running."""

    worker: Worker
    info: DeviceInfo
    sample: Sample
    #: The address of the process that restarts it, if it has one.
    nanny: str | None
    #: By the worker's own serial number.
    executions: dict[int, Execution] = field(default_factory=dict)
    orders: list[tuple[Any, ...]] = field(default_factory=list)
    clock: WorkerClock = field(default_factory=WorkerClock)
    is_poisoned: bool = False
    #: Its last report has arrived.
    has_detached: bool = False


def capacity_of(
    info: DeviceInfo, settings: Settings, *, ours_or_free_bytes: int | None, limit_bytes: int | None
) -> int:
    """`ours_or_free_bytes` is what a GPU has beside other processes, CUDA contexts and library handles."""
    given_bytes = settings.capacity_of(info.device_id)
    if info.backend == "host":
        return given_bytes or int(HOST_SHARE * (limit_bytes or info.total_bytes or 0))
    measured_bytes = info.total_bytes if ours_or_free_bytes is None else ours_or_free_bytes
    if measured_bytes is None:
        if given_bytes is None:
            raise DeviceError(f"the size of device {info.device_id} is unknown; state it with `capacity`")
        return given_bytes
    usable_bytes = max(0, min(measured_bytes, info.total_bytes or measured_bytes) - settings.headroom_bytes)
    return min(given_bytes or usable_bytes, usable_bytes)


class Fleet:
    def __init__(self, settings: Settings, placement: Placement, recorder: Recorder) -> None:
        self._settings, self._placement, self._recorder = settings, placement, recorder
        self.members: dict[str, Member] = {}
        self.backends: set[str] = set()
        #: By GPU, its latest measures of what is free or held by its workers.
        self._readings: dict[str, deque[int]] = {}
        self._energy_j: dict[str, float] = {}
        self._departed: dict[str, dict[str, Any]] = {}

    def join(self, ws: Any, info: DeviceInfo, sample: Sample) -> Member:
        ours_or_free = None if sample.free_bytes is None else sample.free_bytes + (sample.held_bytes or 0)
        capacity_bytes = capacity_of(info, self._settings, ours_or_free_bytes=ours_or_free, limit_bytes=ws.memory_limit)
        soft = info.backend == "host" and self._settings.capacity_of(info.device_id) is None
        device = Device(info.device_id, capacity_bytes, info.backend, info.host, info.model, soft)
        device.cores, device.is_mig_instance = info.extra.get("cores"), info.is_mig_instance
        device.meters_tasks, device.meters_programs = info.meters_tasks, info.meters_programs
        device.context_bytes, device.is_exclusive_process = info.context_bytes, info.is_exclusive_process
        worker = Worker(ws.address, device, ws.nthreads, info.pool_limit_bytes, ws.resources, info.allocation)
        worker.host_room_bytes = sample.host_room_bytes
        self._placement.add_worker(worker)
        member = self.members[ws.address] = Member(worker, info, sample, ws.nanny)
        self.backends.add(info.backend)
        self._recorder.device(info, min(capacity_bytes, info.pool_limit_bytes or capacity_bytes), soft=soft)
        self._recorder.event("worker_joined", None, ws.address, info.device_id, threads=ws.nthreads, name=str(ws.name))
        if len(worker.device.workers) > 1:
            self._make_room_for_context(member)
        self.note_sample(member, sample)
        return member

    def leave(self, member: Member) -> None:
        address, device = member.worker.id, member.worker.device
        if len(device.workers) == 1:
            self._departed[device.id] = {**self._describe(device), **_NOTHING_HELD}
        del self.members[address]
        for execution in member.executions.values():
            self._recorder.lost(execution, f"its worker, {address}, left")
        self._placement.remove_worker(member.worker)
        self._recorder.event("worker_left", None, address, device.id)
        self._readings.pop(device.id, None)
        if device.workers:
            self._measure(self.on(device)[0])

    def on(self, device: Device) -> list[Member]:
        return [self.members[worker.id] for worker in device.workers]

    def note_sample(self, member: Member, sample: Sample) -> None:
        member.sample, member.worker.host_room_bytes = sample, sample.host_room_bytes
        device = member.worker.device
        self._measure(member)
        if member.worker is device.workers[0]:
            row = {**self._memory_of(device), "time": sample.at, "extra": sample.extra or None}
            row.update(power_w=sample.power_w, utilisation=sample.utilisation)
            self._recorder.sample(row, sample.energy_j)
            if row.get("energy_j") is not None:
                self._energy_j[device.id] = self._energy_j.get(device.id, 0.0) + row["energy_j"]

    def describe(self) -> list[dict[str, Any]]:
        """The devices that are here, or once all have left, those that were."""
        return [self._describe(each) for each in self._placement.ledger.devices.values()] or [*self._departed.values()]

    def _measure(self, member: Member) -> None:
        """Each worker knows only what it holds itself. Their figures add up if all saw the device in one state."""
        device, sample = member.worker.device, member.sample
        sharers = self.on(device)
        for other in sharers:
            is_stale = other.worker.leases and abs(other.sample.at - sample.at) > self._settings.sample_interval_s / 2
            if is_stale or other.sample.held_bytes is None or other.sample.free_bytes != sample.free_bytes:
                return
        if sample.free_bytes is not None:
            recent = self._readings.setdefault(device.id, deque(maxlen=_READINGS))
            recent.append(self._capacity_bytes(member))
            if min(recent) != device.capacity_bytes:
                self._placement.set_capacity(device, min(recent))

    def _make_room_for_context(self, member: Member) -> None:
        """At once, not at the next clean reading. Only an added worker will leave for a task that needs the room."""
        device = member.worker.device
        if member.sample.free_bytes is not None and (lost := device.capacity_bytes - self._capacity_bytes(member)) > 0:
            self._readings.pop(device.id, None)
            self._placement.set_capacity(device, device.capacity_bytes - lost, 0 if member.info.is_added else lost)

    def _capacity_bytes(self, member: Member) -> int:
        held_bytes = sum(each.sample.held_bytes or 0 for each in self.on(member.worker.device))
        ours_or_free = (member.sample.free_bytes or 0) + held_bytes
        return capacity_of(member.info, self._settings, ours_or_free_bytes=ours_or_free, limit_bytes=None)

    def _describe(self, device: Device) -> dict[str, Any]:
        return {
            **self._memory_of(device),
            "backend": device.backend,
            "model": device.model,
            "driver_meter": device.meters_tasks if device.backend == "cuda" else None,
            "running": len(self._recorder.running.get(device.id, ())),
            "most_running": self._recorder.most_running[device.id],
            "power_w": self.on(device)[0].sample.power_w,
            "energy_j": self._energy_j.get(device.id),
        }

    def _memory_of(self, device: Device) -> dict[str, Any]:
        resident_bytes = sum(worker.resident_bytes for worker in device.workers)
        return {
            "device_id": device.id,
            "used_bytes": sum(member.sample.used_bytes for member in self.on(device)),
            "leased_bytes": device.committed_bytes - resident_bytes if self._settings.mode == "place" else None,
            "resident_bytes": resident_bytes,
            "capacity_bytes": device.capacity_bytes,
        }
