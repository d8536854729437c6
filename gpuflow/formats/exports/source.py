"""The records that an export is made from."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.records import ATTEMPTS, RUNS, TOUCHED_WITHIN_S, Row, json_object

#: An attempt's own figures. Those that are unknown are left out of an export, never written as zero.
FIGURES = (
    *("attempt", "kind", "kind_version", "backend", "status", "duration_s", "stalled_s", "wait_reason", "concurrency"),
    *("input_bytes", "predicted_bytes", "first_lease_bytes", "final_lease_bytes", "overdrawn_bytes"),
    *("peak_bytes", "peak_method", "peak_is_lower_bound", "host_peak_bytes", "energy_j", "energy_method"),
)
_LEFT_OUT = ("usage", "neighbours")
BATCH_ROWS = 2000


@dataclass(frozen=True)
class ExportedRun:
    run_id: str
    #: The run's rows of a table, with the given columns or all.
    read: Callable[[str, Sequence[str] | None], pa.Table]

    @cached_property
    def row(self) -> Row:
        """Of `runs`. It may have been lost with a damaged part."""
        return next(iter(self.read("runs", None).to_pylist()), dict.fromkeys(RUNS.names))

    @cached_property
    def end(self) -> tuple[datetime | None, str | None]:
        """Its time and the run's outcome."""
        events = self.read("events", ["time", "event", "extra"])
        for event in events.filter(pc.equal(events["event"], "run_ended")).to_pylist():
            return event["time"], json_object(event["extra"]).get("outcome")
        return None, None

    @cached_property
    def attempts(self) -> pa.Table:
        return self.read("attempts", [name for name in ATTEMPTS.names if name not in _LEFT_OUT])

    def inputs_of(self, attempt: Row) -> list[Row]:
        """A file that the run wrote is given as it was written, though Snakemake has touched it since."""
        inputs = []
        for file in files_of(attempt, "input_files"):
            writes = self._writes.get((file["path"], file["size"]), []) if file["mtime"] else []
            earlier = [(ended_at, written) for ended_at, written in writes if written["mtime"] <= file["mtime"]]
            ended_at, written = max(earlier, key=lambda write: write[1]["mtime"], default=(None, file))
            is_touched = ended_at is not None and (file["mtime"] - ended_at).total_seconds() <= TOUCHED_WITHIN_S
            inputs.append(written if is_touched else file)
        return inputs

    @cached_property
    def _writes(self) -> dict[tuple[str, int | None], list[tuple[datetime | None, Row]]]:
        """By path and size: when each attempt that wrote such a file ended, and the file."""
        writers = self.attempts.select(["ended_at", "output_files"])
        writes: dict[tuple[str, int | None], list[tuple[datetime | None, Row]]] = {}
        for attempt in writers.filter(pc.greater(pc.list_value_length(writers["output_files"]), 0)).to_pylist():
            for file in files_of(attempt, "output_files"):
                if file["mtime"]:
                    writes.setdefault((file["path"], file["size"]), []).append((attempt["ended_at"], file))
        return writes


def in_batches(table: pa.Table) -> Iterator[list[Row]]:
    for start in range(0, len(table), BATCH_ROWS):
        yield table.slice(start, BATCH_ROWS).to_pylist()


def files_of(attempt: Row, column: str) -> list[Row]:
    return [file for file in attempt[column] or () if file and file["path"]]


def name_for(*parts: object) -> str:
    """An identifier that is the same in every export, and holds none of the user's text."""
    return hashlib.sha256(repr([str(part) for part in parts]).encode()).hexdigest()[:16]
