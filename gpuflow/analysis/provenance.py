"""What went into attempts and came out of them: versions of files, and parameters."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.attempts import as_stored
from gpuflow.analysis.columns import floats
from gpuflow.analysis.vocabulary import listed
from gpuflow.errors import InputError
from gpuflow.records import TOUCHED_WITHIN_S, Row, json_object

#: A sweep may give a parameter a million values, of which the range says enough.
MAX_VALUES = 20


@dataclass(frozen=True, slots=True)
class FileVersion:
    """One version of a file. The store has no hash of its contents."""

    path: str
    size: int | None
    mtime: datetime | None


class FileWrite(NamedTuple):
    file: FileVersion
    run_id: str
    attempt_id: str
    ended_s: float


def files_in(column: pa.ChunkedArray) -> Iterator[tuple[int, FileVersion]]:
    """Each file of a column such as `input_files`, with its row."""
    rows = np.repeat(np.arange(len(column)), np.nan_to_num(floats(pc.list_value_length(column))).astype(int))
    for row, file in zip(rows.tolist(), pc.list_flatten(column).to_pylist(), strict=True):
        if file and file["path"]:
            yield row, FileVersion(**file)


def files_of(attempt: Row, column: str) -> list[FileVersion]:
    return [FileVersion(**file) for file in attempt[column] or () if file and file["path"]]


class WriteIndex:
    """Every file that a successful attempt wrote, among the attempts of a run or of a whole store."""

    COLUMNS = ("run_id", "attempt_id", "status", "ended_at", "output_files")

    def __init__(self, attempts: pa.Table) -> None:
        table = attempts.select(self.COLUMNS)
        table = table.filter(pc.and_(pc.equal(table["status"], "ok"), table["output_files"].is_valid()))
        runs, attempts = table["run_id"].to_pylist(), table["attempt_id"].to_pylist()
        ended_s = np.nan_to_num(floats(table["ended_at"])).tolist()
        self._by_path: dict[str, list[FileWrite]] = {}
        for row, file in files_in(table["output_files"]):
            self._by_path.setdefault(file.path, []).append(FileWrite(file, runs[row], attempts[row], ended_s[row]))
        for writes in self._by_path.values():
            writes.sort(key=lambda write: -write.ended_s)

    def latest(self, name: str, run_id: str | None) -> FileWrite | None:
        """By its path from here or, since the store may have been copied from elsewhere, by the end of its path."""
        latest = {
            path: write
            for path, writes in self._by_path.items()
            if (write := next((write for write in writes if run_id in (None, write.run_id)), None))
        }
        name = as_stored(name)
        for path in (os.path.abspath(os.path.expanduser(name)), name):
            if path in latest:
                return latest[path]
        ending = os.sep + os.path.normpath(name)
        paths = sorted(path for path in latest if path.endswith(ending))
        if len(paths) > 1:
            raise InputError(
                f"{name!r} may be {len(paths):,} files, such as {listed(paths[:2])}; give more of its path"
            )
        return latest[paths[0]] if paths else None

    def source_of(self, file: FileVersion, read_s: float) -> FileWrite | None:
        """The write that gave this version of the file. None if something unrecorded changed it since."""
        earlier = (write for write in self._by_path.get(file.path, ()) if not write.ended_s > read_s)
        write = next(earlier, None)
        if write is None or write.file == file:
            return write
        is_touched = file.mtime is not None and abs(file.mtime.timestamp() - write.ended_s) <= TOUCHED_WITHIN_S
        return write if is_touched and write.file.size == file.size else None

    def inputs_of(self, attempt: Row) -> list[FileVersion]:
        """Each as it was written, if a recorded attempt wrote it, though Snakemake has touched it since."""
        read_s = attempt["started_at"].timestamp() if attempt["started_at"] else math.nan
        files = files_of(attempt, "input_files")
        return [write.file if (write := self.source_of(file, read_s)) else file for file in files]


@dataclass(frozen=True)
class ParameterValues:
    distinct: int
    #: The first `MAX_VALUES`: numbers in order, then text.
    values: list[float | str]
    #: Of the numbers.
    least: float | None
    most: float | None

    def __str__(self) -> str:
        if self.distinct > 3 and self.least is not None and self.most is not None:
            return f"{_text(self.least)} to {_text(self.most)}"
        if self.distinct > 3:
            return f"{_text(self.values[0])}, {_text(self.values[1])} or {self.distinct - 2:,} more"
        return " or ".join(map(_text, self.values))


def parameters_of(features: pa.ChunkedArray) -> dict[str, ParameterValues]:
    """A task's own arguments come before what is derived from them, such as `image.bytes`."""
    seen: dict[str, set[float | str]] = {}
    for text in pc.unique(features).to_pylist():
        for name, value in json_object(text).items():
            if isinstance(value, int | float | str):
                seen.setdefault(name, set()).add(value)
    names = sorted(seen, key=lambda name: ("." in name or name.endswith(("_bytes", "file_count")), name))
    return {name: _values(seen[name]) for name in names}


def _values(seen: set[float | str]) -> ParameterValues:
    numbers = sorted(value for value in seen if not isinstance(value, str))
    texts = sorted(value for value in seen if isinstance(value, str))
    first: list[float | str] = [*numbers[:MAX_VALUES], *texts[:MAX_VALUES]]
    return ParameterValues(len(seen), first[:MAX_VALUES], min(numbers, default=None), max(numbers, default=None))


def _text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.15g}"
