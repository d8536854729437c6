"""The one loader of a run. Every question and every export reads a run through `RecordedRun`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import Floats, Labels, Mask, Positions, floats, scan
from gpuflow.analysis.runs import RunIndex, RunInfo, events_named
from gpuflow.records import DEVICES, Row, json_object
from gpuflow.store import read, resolve_run
from gpuflow.store.layout import StorePath

#: The columns of `samples` that describe a device's memory.
MEMORY_SAMPLES = ("used_bytes", "leased_bytes", "resident_bytes", "capacity_bytes")
_SAMPLED = ("time", *MEMORY_SAMPLES, "power_w", "utilisation", "energy_j", "idle_energy_j")


@dataclass(frozen=True)
class RecordedRun:
    """Each part is read when a question first asks for it, and then kept."""

    store: StorePath
    run_id: str
    #: The columns of `attempts.table`. They are named in advance: a second read of a live store has other rows.
    also: Sequence[str] = ()

    @classmethod
    def find(cls, store: StorePath, run: str | None = None, also: Sequence[str] = ()) -> "RecordedRun":
        """`run` is an id, its start, or None for the latest."""
        return cls(store, resolve_run(store, run), also)

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        """The run's rows as they are stored now, for a question that needs none of the figures in `attempts`."""
        return read(self.store, table, run=self.run_id, columns=columns)

    @cached_property
    def attempts(self) -> Attempts:
        return Attempts.load(self.store, self.run_id, self.also)

    @cached_property
    def _index(self) -> RunIndex:
        return RunIndex(self.store)

    @cached_property
    def info(self) -> RunInfo:
        # The index first, so that a run which ends meanwhile is not called whole while some attempts are missing.
        index = self._index
        return index.info(self.run_id, self.attempts.ready_at, self.attempts.started_at, self.attempts.ended_at)

    @property
    def row(self) -> Row:
        """Of `runs`, as it is stored."""
        return self._index.row(self.run_id)

    @property
    def end(self) -> tuple[datetime | None, str | None]:
        """The time and the outcome that were recorded, if any were."""
        event = self._index.ends.get(self.run_id)
        return (event["time"], json_object(event["extra"]).get("outcome")) if event else (None, None)

    @property
    def later_runs(self) -> list[str]:
        return self._index.started_after(self.run_id)

    @property
    def start_s(self) -> float:
        return self.info.started_at.timestamp() if self.info.started_at else np.nan

    @property
    def end_s(self) -> float:
        return self.start_s + (self.info.elapsed_s or 0)

    @cached_property
    def _events(self) -> pa.Table:
        return self.read("events")

    def events_named(self, *names: str) -> list[Row]:
        return events_named(self._events, *names)

    @cached_property
    def worker_events(self) -> dict[str, list[Row]]:
        """By device, its workers' joining and leaving, in order of time."""
        timed = (event for event in self.events_named("worker_joined", "worker_left") if event["time"])
        by_device: dict[str, list[Row]] = {}
        for event in sorted(timed, key=lambda event: event["time"]):
            by_device.setdefault(event["device_id"], []).append(event)
        return by_device

    @cached_property
    def devices(self) -> dict[str, Row]:
        """With those that only its attempts name."""
        rows = {row["device_id"]: row for row in self.read("devices").to_pylist()}
        for device_id, positions in self._attempts_by_device.items():
            backend = self.attempts.backend.at(positions[0])
            rows.setdefault(device_id, dict.fromkeys(DEVICES.names) | {"device_id": device_id, "backend": backend})
        # By length first, so that device 10 comes after device 9.
        return {name: rows[name] for name in sorted(filter(None, rows), key=lambda name: (len(name), name))}

    @cached_property
    def _samples(self) -> tuple[dict[str, Floats], dict[str | None, Positions]]:
        """Columns by name, and each device's rows in order of time."""
        stored = scan(self.store, "samples", self.run_id, ["device_id", *_SAMPLED], encoded=["device_id"])
        columns = {name: floats(stored.pop(name)) for name in _SAMPLED}
        rows_of = {}
        for device_id, rows in Labels.of(stored["device_id"]).groups():
            rows = rows[~np.isnan(columns["time"][rows])]
            rows_of[device_id] = rows[np.argsort(columns["time"][rows], kind="stable")]
        return columns, rows_of

    def samples_of(self, device_id: str) -> dict[str, Floats]:
        """Columns by name, in order of time."""
        columns, rows_of = self._samples
        return {name: values[rows_of.get(device_id, np.arange(0))] for name, values in columns.items()}

    @cached_property
    def device_sets(self) -> list[tuple[list[str], Positions]]:
        """Each set of devices that was leased together, with the attempts that had it."""
        groups = Labels.of(self.attempts.table["several_devices"]).groups()
        found = ((json_object(extra).get("devices"), positions) for extra, positions in groups)
        return [(list(map(str, ids)), positions) for ids, positions in found if isinstance(ids, list)]

    @cached_property
    def _attempts_by_device(self) -> dict[str, Positions]:
        by_device = {device_id: rows for device_id, rows in self.attempts.device_id.groups() if device_id}
        further: dict[str, list[int]] = {}
        for device_ids, positions in self.device_sets:
            for device_id in device_ids[1:]:
                further.setdefault(device_id, []).extend(positions.tolist())
        for device_id, more in further.items():
            by_device[device_id] = np.append(by_device.get(device_id, np.arange(0)), more)
        return by_device

    def positions_on(self, device_id: str) -> Positions:
        """The attempts that held the device, be it as one of several."""
        return self._attempts_by_device.get(device_id, np.arange(0))

    @cached_property
    def held_until_s(self) -> Floats:
        """When each attempt let go of its device. For a lost one: when a worker next left it, or the run ended."""
        attempts = self.attempts
        until_s = attempts.ended_at.copy()
        is_open: Mask = np.isnan(until_s) & attempts.status.is_in("lost")
        if is_open.any():
            until_s[is_open] = self.end_s
            for device_id, events in self.worker_events.items():
                on_device = self.positions_on(device_id)
                for left_s in (event["time"].timestamp() for event in events if event["event"] == "worker_left"):
                    rows = on_device[is_open[on_device] & (attempts.started_at[on_device] <= left_s)]
                    until_s[rows] = np.minimum(until_s[rows], left_s)
        return until_s
