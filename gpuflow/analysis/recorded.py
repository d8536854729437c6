"""One run, read from a store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import Floats, Labels, Mask, Positions, floats
from gpuflow.analysis.memory_trace import SAMPLED_COLUMNS
from gpuflow.analysis.runs import RunIndex, RunInfo, events_named
from gpuflow.analysis.scanning import scan
from gpuflow.records import DEVICES, Row, json_object
from gpuflow.store import read, resolve_run
from gpuflow.store.layout import StorePath

_SAMPLED = ("time", *SAMPLED_COLUMNS, "power_w", "utilisation", "energy_j", "idle_energy_j")


@dataclass(frozen=True)
class RecordedRun:
    store: StorePath
    info: RunInfo
    attempts: Attempts
    events: pa.Table

    @classmethod
    def load(cls, store: StorePath, run: str | None = None, also: Sequence[str] = ()) -> "RecordedRun":
        """`run` is an id, its start, or None for the latest. `also` names more columns of `attempts`."""
        run_id = resolve_run(store, run)
        attempts = Attempts.load(store, run_id, also)
        info = RunIndex(store).info(run_id, attempts.ready_at, attempts.started_at, attempts.ended_at)
        return cls(store, info, attempts, read(store, "events", run=run_id))

    @property
    def start_s(self) -> float:
        return self.info.started_at.timestamp() if self.info.started_at else np.nan

    @property
    def end_s(self) -> float:
        return self.start_s + (self.info.elapsed_s or 0)

    def events_named(self, *names: str) -> list[Row]:
        return events_named(self.events, *names)

    @cached_property
    def devices(self) -> dict[str, Row]:
        """With those that only its attempts name."""
        rows = {row["device_id"]: row for row in read(self.store, "devices", run=self.info.run_id).to_pylist()}
        for device_id, positions in self._attempts_by_device.items():
            backend = self.attempts.backend.at(positions[0])
            rows.setdefault(device_id, dict.fromkeys(DEVICES.names) | {"device_id": device_id, "backend": backend})
        # By length first, so that device 10 comes after device 9.
        return {name: rows[name] for name in sorted(filter(None, rows), key=lambda name: (len(name), name))}

    @cached_property
    def _samples(self) -> tuple[dict[str, Floats], dict[str | None, Positions]]:
        """Columns by name, and each device's rows in order of time."""
        stored = scan(self.store, "samples", self.info.run_id, ["device_id", *_SAMPLED], encoded=["device_id"])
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
            departures = [event for event in self.events_named("worker_left") if event["time"]]
            for event in departures:
                left_s = event["time"].timestamp()
                rows = self.positions_on(event["device_id"])
                rows = rows[is_open[rows] & (attempts.started_at[rows] <= left_s)]
                until_s[rows] = np.minimum(until_s[rows], left_s)
        return until_s
