"""From an attempt's accesses to the files in its record."""

import logging
import os
import stat
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath
from typing import NamedTuple

from gpuflow.access.folders import stat_folder
from gpuflow.access.locations import dataset_of, folders_above, is_metadata, is_url, location_of
from gpuflow.access.log import Access, AccessLog, Use, status_of
from gpuflow.records import Row
from gpuflow.tasks import digest_of, stat_files, stored_path

#: With more inputs or outputs, an attempt's record has their folders instead.
MAX_FILES = 256
#: The clock that stamps files advances in ticks, so a file may be written twice and keep its time.
_TICK_S = 0.01
#: Linux's limit, so longer text is no path.
_LONGEST_PATH = 4096
#: What a list of files has no fields for.
_DETAILS = ("is_part", "oldest_mtime", "is_left_open")


@dataclass(slots=True)
class FileReport:
    input_files: list[Row] | None = None
    output_files: list[Row] | None = None
    #: For the attempt's `extra`.
    extra: Row = field(default_factory=dict)


class _Entry(NamedTuple):
    location: str
    size: int | None = None
    mtime: float | None = None
    #: The attempt used only a part of it. In a dataset, `mtime` is then that of the newest file in that part.
    is_part: bool = False
    oldest_mtime: float | None = None
    is_left_open: bool = False


def report_of(log: AccessLog, result: object = None) -> FileReport:
    """Closes the log. A failure here must not fail the task."""
    try:
        return _report_of(log, log.close(), result)
    except Exception as error:
        _warn_once(type(error).__name__)
        return FileReport()


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger("distributed.gpuflow").warning("a task's files could not be recorded: %s", cause)


def _report_of(log: AccessLog, accesses: dict[str, Access], result: object) -> FileReport:
    returned = _returned_path(result)
    if not (accesses or log.named or returned):
        return FileReport()
    if log.caches:
        caches = tuple(folder + "/" for folder in log.caches)
        accesses = {location: access for location, access in accesses.items() if not location.startswith(caches)}

    # A library that is not watched may have used a path that the task was given, or returns.
    seen = {*accesses, *folders_above(accesses)} if log.named or returned else set()
    accesses |= {location: access for location, access in log.named if location not in seen}
    reads, writes = _judge(accesses, log.datasets, log.ready_s)
    if returned and returned not in seen and returned not in accesses:
        found = _entries(returned, stat_files([returned]))
        writes += [each for each in found if (each.mtime or 0) > log.opened_at - _TICK_S]

    outputs = _by_dataset(writes, log.datasets)
    # Writing to a dataset takes a look at its metadata, and at chunks that may not be there.
    written = {entry.location for entry in outputs}
    inputs = [each for each in _by_dataset(reads, log.datasets) if each.mtime or each.location not in written]
    report = FileReport()
    report.input_files, report.output_files = _rows(inputs, "input", report), _rows(outputs, "output", report)
    if new := {place: location for place, (location, access) in enumerate(log.named) if access.before is None}:
        locations = [entry.location for entry in writes]
        made = {*locations, *folders_above(locations)}
        if places := [place for place, location in new.items() if location in made]:
            report.extra["output_paths"] = places
    return report


def digests_of(files: Sequence[Row]) -> list[Row]:
    """Details for files that a workflow manager touches, after which their times cannot tell versions apart."""
    return [{"digest": digest} if (digest := digest_of(file["path"])) else {} for file in files]


def _returned_path(result: object) -> str | None:
    path = str(result) if isinstance(result, str | PurePath) else ""
    return location_of(path) if len(path) < _LONGEST_PATH and ("/" in path or "." in path) else None


def _judge(accesses: dict[str, Access], datasets: Collection[str], ready_s: float) -> tuple[list[_Entry], list[_Entry]]:
    """What was read, as it was found, and what was written, as it is now."""
    reads, writes = [], []
    for location, access in accesses.items():
        before, write = access.before, access.write
        if is_url(location):
            if access.is_read:
                reads.append(_Entry(location))
            if write in (Use.REPLACE, Use.UPDATE):
                writes.append(_Entry(location, is_part=write is Use.UPDATE))
            continue
        after = status_of(location) if write else before
        if after and stat.S_ISDIR(after.st_mode):
            for entry in _entries(location, stat_folder(location, after, ready_s)):
                if write and location in datasets:
                    writes.append(_Entry(location, None, entry.mtime, True, access.first_at - _TICK_S))
                elif write and (_differ(before, after) or (entry.mtime or 0) > access.first_at):
                    writes.append(entry)
                else:
                    reads.append(entry)
            continue
        is_written = after is not None and _is_written(location, access, after)
        is_in_place = is_written and before is not None and write is not Use.REPLACE
        if is_written and after:
            writes.append(_Entry(location, after.st_size, after.st_mtime, is_in_place, None, access.is_left_open))
        elif write is Use.REPLACE and after is None and dataset_of(location, datasets) in datasets:
            writes.append(_Entry(location))  # Zarr stores no chunk of fill values
        if before and (access.is_read or write is Use.UPDATE or (write is Use.UNKNOWN and not is_written)):
            reads.append(_Entry(location, before.st_size, before.st_mtime, is_in_place))
    return reads, writes


def _is_written(location: str, access: Access, after: os.stat_result) -> bool:
    if access.write is None:
        return False
    if access.is_changed or _differ(access.before, after):
        return True
    # It may have failed to open the file, or have opened it and changed nothing.
    could_be_unseen = access.write is Use.REPLACE or after.st_mtime > access.first_at - _TICK_S
    return access.write is not Use.UNKNOWN and could_be_unseen and os.access(location, os.W_OK)


def _differ(before: os.stat_result | None, after: os.stat_result) -> bool:
    return before is None or any(getattr(before, name) != getattr(after, name) for name in _VERSION)


_VERSION = ("st_mtime_ns", "st_size", "st_ino")


def _entries(location: str, files: list[Row]) -> list[_Entry]:
    return [_Entry(location, file["size"], file["mtime"]) for file in files]


def _by_dataset(entries: list[_Entry], datasets: Collection[str]) -> list[_Entry]:
    entries = _joined(entries, [dataset_of(entry.location, datasets) for entry in entries])
    if len(entries) > MAX_FILES:
        folders = [None if entry.is_part else entry.location.rpartition("/")[0] for entry in entries]
        entries = _joined(entries, folders)
    return entries


def _joined(entries: list[_Entry], folders: Iterable[str | None]) -> list[_Entry]:
    """One entry for each folder, in place of those that have one."""
    single, times_in = [], dict[str, list[float]]()
    for entry, folder in zip(entries, folders, strict=True):
        if not folder:
            single.append(entry)
            continue
        times = times_in.setdefault(folder, [])
        if entry.mtime is not None and not is_metadata(entry.location):
            times += (entry.mtime, entry.oldest_mtime or entry.mtime)
    parts = [_Entry(each, None, max(ts, default=None), True, min(ts, default=None)) for each, ts in times_in.items()]
    return [entry for entry in single if entry.location not in times_in] + parts


def _rows(entries: list[_Entry], side: str, report: FileReport) -> list[Row] | None:
    if len(entries) > MAX_FILES:
        report.extra[f"{side}_files_left_out"] = len(entries) - MAX_FILES
        entries = entries[:MAX_FILES]
    details = [{name: getattr(entry, name) for name in _DETAILS if getattr(entry, name)} for entry in entries]
    if any(details):
        report.extra[f"{side}_details"] = details
    return [{"path": stored_path(each.location), "size": each.size, "mtime": each.mtime} for each in entries] or None
