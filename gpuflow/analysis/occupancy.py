"""How much of each device a run used."""

from dataclasses import dataclass

import numpy as np

from gpuflow.analysis.columns import Floats, highest, ratio, total, whole
from gpuflow.analysis.recorded import RecordedRun
from gpuflow.records import Row


@dataclass(frozen=True)
class DeviceUse:
    device_id: str
    backend: str | None
    model: str | None
    host: str | None
    capacity_bytes: int | None
    attempts: int
    #: For how long it had a worker, and in how much of that it had no task. From the attempts' own times.
    allocated_s: float | None
    idle_s: float | None
    most_running: int | None
    #: The rest are from samples. `unused_byte_s` is the part of `leased_byte_s` that the tasks did not hold.
    max_used_bytes: int | None
    leased_byte_s: float | None
    unused_byte_s: float | None
    mean_utilisation: float | None
    energy_j: float | None
    idle_energy_j: float | None


def by_device(run: RecordedRun) -> list[DeviceUse]:
    comings_and_goings: dict[str, list[Row]] = {}
    for event in run.events_named("worker_joined", "worker_left"):
        if event["time"]:
            comings_and_goings.setdefault(event["device_id"], []).append(event)
    return [_use(run, device, comings_and_goings.get(device_id, [])) for device_id, device in run.devices.items()]


def _use(run: RecordedRun, device: Row, events: list[Row]) -> DeviceUse:
    rows = run.positions_on(device["device_id"])
    starts_s, ends_s = run.attempts.started_at[rows], run.held_until_s[rows]
    is_timed = ends_s >= starts_s
    busy_s, most_running = _busy(starts_s[is_timed], ends_s[is_timed])
    # An import may hold only some of a device's work, and a live store lacks the attempts that are still running.
    is_complete = not run.info.is_imported and run.info.state != "running"
    allocated_s = None if run.info.is_imported else _allocated_s(run, events)

    samples = run.samples_of(device["device_id"])
    # An idle device is sampled only when something changes, so each sample holds until the next.
    spans_s = np.diff(samples["time"], append=samples["time"][-1:])
    leased_bytes = samples["leased_bytes"] if run.info.was_placed else np.full_like(spans_s, np.nan)
    held_bytes = np.maximum(samples["used_bytes"] - np.nan_to_num(samples["resident_bytes"]), 0)
    utilisation = samples["utilisation"]
    return DeviceUse(
        device_id=device["device_id"],
        backend=device["backend"],
        model=device["model"],
        host=device["host"],
        capacity_bytes=device["capacity_bytes"],
        attempts=len(rows),
        allocated_s=allocated_s,
        idle_s=max(allocated_s - busy_s, 0) if is_complete and allocated_s is not None else None,
        most_running=most_running if is_timed.any() or not len(rows) else None,
        max_used_bytes=whole(highest(samples["used_bytes"])),
        leased_byte_s=total(np.where(np.isnan(held_bytes), np.nan, leased_bytes) * spans_s),
        unused_byte_s=total(np.maximum(leased_bytes - held_bytes, 0) * spans_s),
        mean_utilisation=ratio(total(utilisation * spans_s), total(spans_s[~np.isnan(utilisation)])),
        energy_j=total(samples["energy_j"]),
        idle_energy_j=total(samples["idle_energy_j"]),
    )


def _busy(starts_s: Floats, ends_s: Floats) -> tuple[float, int]:
    """The time in which any of the spans ran, and the most that ran at once."""
    starts_s, ends_s = np.sort(starts_s), np.sort(ends_s)
    if not len(starts_s):
        return 0.0, 0
    gaps_s = np.maximum(starts_s[1:] - ends_s[:-1], 0).sum()
    running = np.arange(1, len(starts_s) + 1) - np.searchsorted(ends_s, starts_s, side="right")
    return float(ends_s[-1] - starts_s[0] - gaps_s), max(int(running.max()), 1)


def _allocated_s(run: RecordedRun, events: list[Row]) -> float | None:
    if run.info.elapsed_s is None or not events:
        return run.info.elapsed_s
    workers: set[str] = set()
    allocated_s, since_s = 0.0, run.start_s
    for event in sorted(events, key=lambda event: event["time"]):
        at_s = min(max(event["time"].timestamp(), run.start_s), run.end_s)
        if workers:
            allocated_s += at_s - since_s
        since_s = at_s
        if event["event"] == "worker_joined":
            workers.add(event["worker"])
        else:
            workers.discard(event["worker"])
    return allocated_s + (run.end_s - since_s if workers else 0)
