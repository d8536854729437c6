"""What each run was, and how it ended."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from gpuflow.analysis.columns import Floats, Labels, floats, highest, lowest, moment
from gpuflow.analysis.vocabulary import FAILED_STATUSES, state_words
from gpuflow.records import ORDERLY_OUTCOMES, RUNS, Row, command_line, json_object
from gpuflow.store import live_runs, read
from gpuflow.store.layout import StorePath
from gpuflow.units import format_seconds

_TIMES = ("ready_at", "started_at", "ended_at")
#: The sources that gpuflow itself records. Any other is the format of an import.
_RECORDED = ("live", "calibration", None)


@dataclass(frozen=True)
class RunInfo:
    run_id: str
    name: str | None
    source: str | None
    #: The outcome of its `run_ended` event. Without one: running, imported or cut_short.
    state: str
    started_at: datetime | None
    #: Until its end, or else its last record.
    elapsed_s: float | None
    command: list[str] | None
    script: str | None
    script_hash: str | None
    git_commit: str | None
    git_dirty: bool | None
    versions: dict[str, Any]
    settings: dict[str, Any]
    environment: dict[str, Any]

    @property
    def is_imported(self) -> bool:
        return self.source not in _RECORDED

    @property
    def was_placed(self) -> bool:
        """Otherwise it has no leases or predictions."""
        return not self.is_imported and self.settings.get("mode") != "record"

    @property
    def is_whole(self) -> bool:
        """Nothing says that it stopped early, or has more to do."""
        return self.is_imported or self.state in ORDERLY_OUTCOMES

    @property
    def title(self) -> str:
        return f"Run {self.run_id}" + (f" ({self.name})" if self.name else "")

    @property
    def ending(self) -> str:
        return state_words(self.state) + ("" if self.elapsed_s is None else f", {format_seconds(self.elapsed_s)}")

    def origins(self) -> dict[str, str]:
        """What is known of the code and the environment that it ran with, by label."""
        facts = {
            "Imported from": self.source if self.is_imported else None,
            "Command": command_line(self.command),
            "Script": " ".join(filter(None, (self.script, self.script_hash and f"(SHA-256 {self.script_hash})"))),
            "Git commit": self.git_commit and self.git_commit + (", with uncommitted changes" * bool(self.git_dirty)),
            "Versions": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
            "Environment": ", ".join(f"{name}={value}" for name, value in self.environment.items()),
        }
        return {label: text for label, text in facts.items() if text}


@dataclass(frozen=True)
class RunListing(RunInfo):
    attempts: int
    failed: int
    restarted: int
    devices: int
    backends: list[str]


class RunIndex:
    """The runs of a store."""

    def __init__(self, store: StorePath) -> None:
        self._store = store
        # First, so that a run which ends meanwhile is not taken for one that was cut short.
        self._live = live_runs(store)
        self._rows: dict[str, Row] = {row["run_id"]: row for row in read(store, "runs").to_pylist() if row["run_id"]}
        events = read(store, "events", columns=["run_id", "time", "event", "extra"])
        #: The `run_ended` event of each run that has one.
        self.ends = {row["run_id"]: row for row in events_named(events, "run_ended")}

    def row(self, run_id: str) -> Row:
        """Of `runs`. It is all nulls if it was lost with a damaged part."""
        return self._rows.get(run_id) or dict.fromkeys(RUNS.names)

    def info(self, run_id: str, *times_s: Floats) -> RunInfo:
        """`times_s` are those of its attempts."""
        row = self.row(run_id)
        end, extra = self.ends.get(run_id), json_object(row["extra"])
        is_imported = row["source"] not in _RECORDED
        if is_imported:
            state = "imported"
        elif end:
            state = str(json_object(end["extra"]).get("outcome") or "ended")
        else:
            state = "running" if run_id in self._live else "cut_short"
            times_s += (floats(read(self._store, "samples", run=run_id, columns=["time"])["time"]),)
        # An import's own time says nothing of when its work was done.
        moments = [] if is_imported else [row["started_at"], end["time"] if end else None]
        bounds = [each.timestamp() for each in moments if each]
        bounds += [bound for column in times_s for bound in (lowest(column), highest(column)) if bound is not None]
        first_s, last_s = min(bounds, default=None), max(bounds, default=None)
        return RunInfo(
            run_id=run_id,
            name=row["name"],
            source=row["source"],
            state=state,
            started_at=moment(first_s),
            elapsed_s=last_s - first_s if first_s is not None and last_s is not None and last_s > first_s else None,
            command=row["command"],
            script=extra.get("script"),
            script_hash=row["script_hash"],
            git_commit=row["git_commit"],
            git_dirty=extra.get("git_dirty"),
            versions=json_object(row["versions"]),
            settings=json_object(row["settings"]),
            environment=json_object(row["environment"]),
        )

    def listings(self) -> list[RunListing]:
        """Oldest first. A run whose own row was lost is still listed, by its attempts."""
        attempts = read(self._store, columns=["run_id", "status", "backend", *_TIMES])
        statuses, backends = Labels.of(attempts["status"]), Labels.of(attempts["backend"])
        times_s = [floats(attempts[name]) for name in _TIMES]
        rows_of = dict(Labels.of(attempts["run_id"]).groups())
        devices = Labels.of(read(self._store, "devices", columns=["run_id"])["run_id"]).counts()
        listings = []
        for run_id in sorted({*self._rows, *filter(None, rows_of)}, key=self.start_order):
            rows = rows_of.get(run_id, np.arange(0))
            listings.append(
                RunListing(
                    **vars(self.info(run_id, *(column[rows] for column in times_s))),
                    attempts=len(rows),
                    failed=int(statuses[rows].is_in(*FAILED_STATUSES).sum()),
                    restarted=int(statuses[rows].is_in("restarted").sum()),
                    devices=devices.get(run_id, 0),
                    backends=sorted(filter(None, backends[rows].counts())),
                )
            )
        return listings

    def started_after(self, run_id: str) -> list[str]:
        return [other for other in self._rows if self.start_order(other) > self.start_order(run_id)]

    def start_order(self, run_id: str) -> tuple[float, str]:
        started_at = self.row(run_id)["started_at"]
        return started_at.timestamp() if started_at else -np.inf, run_id


def events_named(events: pa.Table, *names: str) -> list[Row]:
    return list(events.take(np.flatnonzero(Labels.of(events["event"]).is_in(*names))).to_pylist())
