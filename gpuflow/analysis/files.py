"""The files that attempts read and wrote."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import floats
from gpuflow.analysis.selection import as_stored
from gpuflow.analysis.vocabulary import listed
from gpuflow.errors import InputError
from gpuflow.records import TOUCHED_WITHIN_S
from gpuflow.store import read
from gpuflow.store.layout import StorePath


@dataclass(frozen=True, slots=True)
class File:
    """One version of a file. The store has no hash of its contents."""

    path: str
    size: int | None
    mtime: datetime | None


class Write(NamedTuple):
    file: File
    run_id: str
    attempt_id: str
    ended_s: float


def files_in(column: pa.ChunkedArray) -> Iterator[tuple[int, File]]:
    """Each file of a column such as `input_files`, with its row."""
    rows = np.repeat(np.arange(len(column)), np.nan_to_num(floats(pc.list_value_length(column))).astype(int))
    for row, file in zip(rows.tolist(), pc.list_flatten(column).to_pylist(), strict=True):
        if file and file["path"]:
            yield row, File(**file)


class Writes:
    """Every file that a successful attempt wrote, in any run of a store."""

    def __init__(self, store: StorePath) -> None:
        table = read(store, columns=["run_id", "attempt_id", "status", "ended_at", "output_files"])
        table = table.filter(pc.and_(pc.equal(table["status"], "ok"), table["output_files"].is_valid()))
        runs, attempts = table["run_id"].to_pylist(), table["attempt_id"].to_pylist()
        ended_s = np.nan_to_num(floats(table["ended_at"])).tolist()
        self._by_path: dict[str, list[Write]] = {}
        for row, file in files_in(table["output_files"]):
            self._by_path.setdefault(file.path, []).append(Write(file, runs[row], attempts[row], ended_s[row]))
        for writes in self._by_path.values():
            writes.sort(key=lambda write: -write.ended_s)

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def latest(self, name: str, run_id: str | None) -> Write | None:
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

    def source_of(self, file: File, read_s: float) -> Write | None:
        """The write that gave this version of the file. None if something unrecorded changed it since."""
        earlier = (write for write in self._by_path.get(file.path, ()) if not write.ended_s > read_s)
        write = next(earlier, None)
        if write is None or write.file == file:
            return write
        is_touched = file.mtime is not None and abs(file.mtime.timestamp() - write.ended_s) <= TOUCHED_WITHIN_S
        return write if is_touched and write.file.size == file.size else None
