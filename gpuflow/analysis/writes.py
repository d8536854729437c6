"""Which attempts wrote a file or a dataset, as a later attempt found it or as it is now.

Versions are told apart by the times that their file system gave them, wherever the records have those.

A dataset leads to the attempts that wrote the chunks that were read, so appending keeps the earlier runs and writing
anew drops them. A file that is changed in place leads to all of a run's attempts that changed it. One that was left
open, or that Snakemake touches after its job, may bear a later time; a digest tells that from an edit. A remote file
leads to the last run that wrote its URL.
"""

import math
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.access.locations import folders_above, is_url
from gpuflow.analysis.attempts import as_stored
from gpuflow.analysis.columns import floats
from gpuflow.analysis.provenance import FileVersion, files_in
from gpuflow.analysis.vocabulary import listed
from gpuflow.errors import InputError
from gpuflow.records import TOUCHED_WITHIN_S, json_object
from gpuflow.tasks import digest_of, redact_text

#: The store keeps times to the microsecond.
_ROUNDING_S = 2e-6


@dataclass(frozen=True, slots=True)
class FileUse:
    """One attempt's reading or writing of a file."""

    file: FileVersion
    run_id: str = ""
    attempt_id: str = ""
    #: When a reader started, or a writer ended.
    at_s: float = math.inf
    #: Of some chunks of a dataset, or of a file that is changed in place.
    is_part: bool = False
    oldest_s: float | None = None
    digest: str | None = None
    #: Snakemake touches a job's outputs once the job has ended.
    is_touched_later: bool = False
    #: Its size and time are from before its last handle was closed, which no record tells of.
    is_left_open: bool = False

    @property
    def newest_s(self) -> float | None:
        return self.file.mtime.timestamp() if self.file.mtime else None

    @property
    def is_of_dataset(self) -> bool:
        return self.is_part and self.file.size is None


@dataclass(frozen=True)
class FileSource:
    """A file as some attempts of one run found it."""

    file: FileVersion
    readers: list[FileUse]
    writes: list[FileUse]
    #: No recorded attempt wrote it, or something else has changed it since.
    is_input: bool


def uses_in(attempts: pa.Table, side: str) -> Iterator[FileUse]:
    """`side` is "input" or "output"."""
    table = attempts.filter(attempts[f"{side}_files"].is_valid())
    runs, ids, extras = (table[name].to_pylist() for name in ("run_id", "attempt_id", "extra"))
    times = floats(table["started_at" if side == "input" else "ended_at"])
    at_s = np.nan_to_num(times, nan=math.inf if side == "input" else 0.0).tolist()
    last_row, place, extra = -1, 0, json_object(None)
    for row, file in files_in(table[f"{side}_files"]):
        if row != last_row:
            last_row, place, extra = row, 0, json_object(extras[row])
        details = extra.get(f"{side}_details")
        detail = details[place] if isinstance(details, list) and place < len(details) else None
        detail, place = detail if isinstance(detail, dict) else {}, place + 1
        oldest_s = detail.get("oldest_mtime")
        yield FileUse(
            file,
            runs[row],
            ids[row],
            at_s[row],
            is_part=bool(detail.get("is_part")),
            oldest_s=oldest_s if isinstance(oldest_s, int | float) else None,
            digest=str(detail["digest"]) if detail.get("digest") else None,
            is_touched_later="snakemake_jobid" in extra,
            is_left_open=bool(detail.get("is_left_open")),
        )


def joined(uses: list[FileUse]) -> FileVersion:
    """What several attempts made or saw of one path, as the newest of them has it."""
    return max(uses, key=lambda use: (use.newest_s or 0, use.at_s)).file


class WriteIndex:
    """Every file that a successful attempt wrote."""

    COLUMNS = ("run_id", "attempt_id", "status", "ended_at", "output_files", "extra")

    def __init__(self, attempts: pa.Table) -> None:
        table = attempts.select(self.COLUMNS)
        #: The oldest first.
        self._by_path: dict[str, list[FileUse]] = {}
        is_writer = pc.and_(pc.equal(table["status"], "ok"), table["output_files"].is_valid())
        for write in sorted(uses_in(table.filter(is_writer), "output"), key=lambda write: write.at_s):
            self._by_path.setdefault(write.file.path, []).append(write)
        self._paths = sorted(self._by_path)

    # From a name that the user gives

    def of_file(self, name: str, run_id: str | None) -> list[FileUse]:
        """The writes that made a file, or the folder or dataset that holds it."""
        paths = self._paths_of(run_id)
        name = _spelled_as_stored(name)
        for each in (name, *sorted(folders_above([name]), key=len, reverse=True)):
            if path := _path_named(each, paths):
                return self._now(path, run_id)
        inside = folders_above([os.path.abspath(name)]) & paths if os.path.exists(name) else None
        return self._now(max(inside, key=len), run_id) if inside else []

    def in_folder(self, name: str, run_id: str | None) -> tuple[str, list[FileUse]] | None:
        paths = self._paths_of(run_id)
        if (folder := _path_named(_spelled_as_stored(name), folders_above(paths))) is None:
            return None
        return folder, [write for path in self._below(folder) if path in paths for write in self._now(path, run_id)]

    def _paths_of(self, run_id: str | None) -> set[str]:
        return {path for path, writes in self._by_path.items() if any(run_id in (None, w.run_id) for w in writes)}

    def _now(self, path: str, run_id: str | None) -> list[FileUse]:
        writes = [write for write in self._by_path[path] if run_id in (None, write.run_id)]
        if run_id is None and writes[-1].is_of_dataset and not is_url(path):
            # Only the dataset itself tells whether later writes were added to it, or took the place of earlier ones.
            times = sorted(_times_in(path))
            if kept := [write for write in writes if _has_time_of(write, times)]:
                return kept + [each for each in _last_writing(writes) if each.newest_s is None]
        return _last_writing(writes)

    # From what attempts read

    def sources_of(self, reads: Iterable[FileUse]) -> Iterator[FileSource]:
        """Of one run's reads. Those of a dataset count as one until it is written again, so that links stay few."""
        groups: dict[object, list[FileUse]] = {}
        related: dict[str, tuple[list[str], list[float]]] = {}
        for read in reads:
            if (path := read.file.path) not in related:
                paths = [each for each in (path, *folders_above([path]), *self._below(path)) if each in self._by_path]
                related[path] = paths, sorted(write.at_s for each in paths for write in self._by_path[each])
            version = path if read.is_of_dataset else (read.file, read.digest, read.is_part)
            groups.setdefault((version, bisect_right(related[path][1], read.at_s)), []).append(read)
        for readers in groups.values():
            oldest_s = min((each.oldest_s for each in readers if each.oldest_s is not None), default=None)
            read = replace(readers[0], file=joined(readers), oldest_s=oldest_s)
            writes, is_input = self._source_of(read, related[read.file.path][0])
            yield FileSource(read.file, readers, writes, is_input)

    def _source_of(self, read: FileUse, paths: list[str]) -> tuple[list[FileUse], bool]:
        is_update = read.is_part and not read.is_of_dataset
        found: list[FileUse] = []
        for path in paths:
            writes = self._by_path[path]
            writes = writes[: bisect_right(writes, read.at_s, key=lambda write: write.at_s)]
            if is_update:  # those who change a file together are all its writers, and not each other's sources
                writes = [write for write in writes if not (write.is_part and write.run_id == read.run_id)]
            if not writes:
                continue
            if path != read.file.path or read.is_of_dataset or writes[-1].is_of_dataset:
                found += _overlapping(writes, read)
            elif any(is_same_version(write, read) for write in _last_writing(writes)):
                return _last_writing(writes), False
        times = [_latest_s(write) for write in found if write.newest_s is not None]
        is_newer = bool(times) and read.newest_s is not None and read.newest_s > max(times)
        return found, (is_newer or not found) and not is_update

    def _below(self, folder: str) -> list[str]:
        return self._paths[bisect_left(self._paths, folder + "/") : bisect_left(self._paths, folder + "0")]


def is_same_version(write: FileUse, found: FileUse) -> bool:
    if write.digest and found.digest and write.digest != found.digest:
        return False
    if write.file.size != found.file.size and not write.is_left_open:
        return False
    if write.newest_s is None or found.newest_s is None:
        return write.newest_s == found.newest_s
    return write.newest_s - _ROUNDING_S <= found.newest_s <= _latest_s(write)


def has_changed_since(writes: list[FileUse]) -> bool:
    """Whether the file that is here now is another than these writes left."""
    path = writes[-1].file.path
    if is_url(path) or not os.path.isfile(path):
        return False
    status = os.stat(path)
    file = FileVersion(path, status.st_size, datetime.fromtimestamp(status.st_mtime, UTC))
    found = FileUse(file, digest=digest_of(path) if writes[-1].digest else None)
    return writes[-1].newest_s is not None and not any(is_same_version(write, found) for write in writes)


def _latest_s(write: FileUse) -> float:
    """The latest time that what it wrote can bear."""
    if write.is_left_open:
        return max(write.newest_s or 0.0, write.at_s) + TOUCHED_WITHIN_S
    return (write.newest_s or 0.0) + (TOUCHED_WITHIN_S if write.is_touched_later else _ROUNDING_S)


def _standing(writes: list[FileUse]) -> list[FileUse]:
    """Those from the last that replaced the whole."""
    count = sum(1 for _ in takewhile(lambda write: write.is_part, reversed(writes)))
    return writes[-count - 1 :]


def _last_writing(writes: list[FileUse]) -> list[FileUse]:
    return [write for write in _standing(writes) if write.run_id == writes[-1].run_id]


def _overlapping(writes: list[FileUse], read: FileUse) -> list[FileUse]:
    """Of the writes to one path, those that can have made a part of what was read at, above or below that path."""
    path, last = writes[-1].file.path, _last_writing(writes)
    is_folder = not read.is_part and len(read.file.path) <= len(path)
    oldest_s = None if is_folder else read.oldest_s or read.newest_s
    if oldest_s is None or read.newest_s is None:
        return last

    def overlaps(write: FileUse) -> bool:
        is_whole_folder = not write.is_part and len(path) <= len(read.file.path)
        first_s = -math.inf if is_whole_folder else write.oldest_s or write.newest_s or 0.0
        return first_s - _ROUNDING_S <= (read.newest_s or 0.0) and oldest_s <= _latest_s(write)

    timed = [write for write in _standing(writes) if write.newest_s is not None and overlaps(write)]
    return timed + [write for write in last if write.newest_s is None]


def _times_in(folder: str) -> Iterator[float]:
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                yield os.stat(os.path.join(parent, name)).st_mtime
            except OSError:
                continue


def _has_time_of(write: FileUse, times: list[float]) -> bool:
    if write.newest_s is None:
        return False
    first = bisect_left(times, (write.oldest_s or write.newest_s) - _ROUNDING_S)
    return first < len(times) and times[first] <= _latest_s(write)


def _spelled_as_stored(name: str) -> str:
    name = redact_text(as_stored(name)).removeprefix("file://")
    return name.rstrip("/").replace(":///", "://") if "://" in name else os.path.normpath(os.path.expanduser(name))


def _path_named(name: str, paths: set[str]) -> str | None:
    """By its path from here or, since the store may have been copied from elsewhere, by the end of its path."""
    for path in (os.path.abspath(name), name):
        if path in paths:
            return path
    found = sorted(path for path in paths if path.endswith("/" + name))
    if len(found) > 1:
        raise InputError(f"{name!r} may be {len(found):,} files, such as {listed(found[:2])}; give more of its path")
    return found[0] if found else None
