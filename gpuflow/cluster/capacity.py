"""How much of each device may be leased, from what its workers measure, and the devices' figures for the records."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from gpuflow.cluster.protocol import Sample
from gpuflow.cluster.recorder import Recorder
from gpuflow.cluster.worker_state import WorkerState
from gpuflow.devices import DeviceInfo
from gpuflow.errors import DeviceError
from gpuflow.placement import Device, Placement
from gpuflow.settings import Settings

#: Without a `capacity`, a host device is this share of its worker's memory: the point at which Dask itself spills.
HOST_CAPACITY_SHARE = 0.6
#: A block may change hands during a reading, so the lowest of the last few is the one believed.
_READINGS = 2
_NOTHING_HELD = {"used_bytes": 0, "leased_bytes": 0, "resident_bytes": 0, "running": 0, "power_w": None}


def capacity_of(
    info: DeviceInfo, settings: Settings, *, ours_or_free_bytes: int | None, limit_bytes: int | None
) -> int:
    """`ours_or_free_bytes` is what a GPU has beside other processes, CUDA contexts and library handles."""
    given_bytes = settings.capacity_of(info.device_id)
    if info.backend == "host":
        return given_bytes or int(HOST_CAPACITY_SHARE * (limit_bytes or info.total_bytes or 0))
    measured_bytes = info.total_bytes if ours_or_free_bytes is None else ours_or_free_bytes
    if measured_bytes is None:
        if given_bytes is None:
            raise DeviceError(f"the size of device {info.device_id} is unknown; state it with `capacity`")
        return given_bytes
    usable_bytes = max(0, min(measured_bytes, info.total_bytes or measured_bytes) - settings.headroom_bytes)
    return min(given_bytes or usable_bytes, usable_bytes)


class DeviceMonitor:
    def __init__(
        self, settings: Settings, placement: Placement, recorder: Recorder, workers: Mapping[str, WorkerState]
    ) -> None:
        self._settings, self._placement, self._recorder, self._workers = settings, placement, recorder, workers
        #: By GPU, its latest measures of what is free or held by its workers.
        self._readings: dict[str, deque[int]] = {}
        self._energy_j: dict[str, float] = {}
        self._departed: dict[str, dict[str, Any]] = {}

    def note_joined(self, state: WorkerState) -> None:
        if len(state.worker.device.workers) > 1:
            self._make_room_for_context(state)
        self.note_sample(state, state.sample)

    def note_leaving(self, device: Device) -> None:
        if len(device.workers) == 1:
            self._departed[device.id] = {**self._describe(device), **_NOTHING_HELD}

    def note_left(self, device: Device) -> None:
        self._readings.pop(device.id, None)
        if device.workers:
            self._measure(self.on(device)[0])

    def on(self, device: Device) -> list[WorkerState]:
        return [self._workers[worker.id] for worker in device.workers]

    def note_sample(self, state: WorkerState, sample: Sample) -> None:
        device = state.worker.device
        if sample.utilisation or sample.used_bytes != state.sample.used_bytes:
            device.computed_s = time.monotonic()
        state.sample, state.worker.host_room_bytes = sample, sample.host_room_bytes
        self._measure(state)
        if state.worker is device.workers[0]:
            extra = {**(sample.extra or {}), **self._ram_of(device)}
            row = {**self._memory_of(device), "time": sample.at, "extra": extra or None}
            row.update(power_w=sample.power_w, utilisation=sample.utilisation)
            self._recorder.sample(row, sample.energy_j)
            if row.get("energy_j") is not None:
                self._energy_j[device.id] = self._energy_j.get(device.id, 0.0) + row["energy_j"]

    def describe(self) -> list[dict[str, Any]]:
        """The devices that are here, or once all have left, those that were."""
        return [self._describe(each) for each in self._placement.ledger.devices.values()] or [*self._departed.values()]

    def _measure(self, state: WorkerState) -> None:
        """Each worker knows only what it holds itself. Their figures add up if all saw the device in one state."""
        device, sample = state.worker.device, state.sample
        sharers = self.on(device)
        for other in sharers:
            is_stale = other.worker.leases and abs(other.sample.at - sample.at) > self._settings.sample_interval_s / 2
            if is_stale or other.sample.held_bytes is None or other.sample.free_bytes != sample.free_bytes:
                return
        if sample.free_bytes is not None:
            recent = self._readings.setdefault(device.id, deque(maxlen=_READINGS))
            recent.append(self._capacity_bytes(state))
            if min(recent) != device.capacity_bytes:
                self._placement.set_capacity(device, min(recent))

    def _make_room_for_context(self, state: WorkerState) -> None:
        """At once, not at the next clean reading. Only an added worker will leave for a task that needs the room."""
        device = state.worker.device
        if state.sample.free_bytes is not None and (lost := device.capacity_bytes - self._capacity_bytes(state)) > 0:
            self._readings.pop(device.id, None)
            self._placement.set_capacity(device, device.capacity_bytes - lost, 0 if state.info.is_added else lost)

    def _capacity_bytes(self, state: WorkerState) -> int:
        held_bytes = sum(each.sample.held_bytes or 0 for each in self.on(state.worker.device))
        ours_or_free = (state.sample.free_bytes or 0) + held_bytes
        return capacity_of(state.info, self._settings, ours_or_free_bytes=ours_or_free, limit_bytes=None)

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

    def _ram_of(self, device: Device) -> dict[str, Any]:
        samples = {state.worker.id: state.sample for state in self.on(device) if state.sample.rss_bytes is not None}
        ram: dict[str, Any] = {}
        if samples:
            ram["rss_bytes"] = sum(sample.rss_bytes or 0 for sample in samples.values())
            ram["peak_rss_bytes"] = sum(sample.peak_rss_bytes or 0 for sample in samples.values())
        if len(samples) > 1:
            ram["worker_rss_bytes"] = {address: sample.rss_bytes for address, sample in samples.items()}
        return ram

    def _memory_of(self, device: Device) -> dict[str, Any]:
        resident_bytes = sum(worker.resident_bytes for worker in device.workers)
        return {
            "device_id": device.id,
            "used_bytes": sum(state.sample.used_bytes for state in self.on(device)),
            "leased_bytes": device.committed_bytes - resident_bytes if self._settings.mode == "place" else None,
            "resident_bytes": resident_bytes,
            "capacity_bytes": device.capacity_bytes,
        }
