"""From users' files to sealed rows. Here the readers meet the store, and the features that live tasks get.

Every id follows from the contents, so a repeated, interrupted or simultaneous import writes the same parts again.
"""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pyarrow.compute as pc

from gpuflow import __version__
from gpuflow.cli.reimporting import PREFIX, EarlierImports, origin_of
from gpuflow.errors import InputError
from gpuflow.formats import files
from gpuflow.formats.traces import Trace, TracedTask, snakemake
from gpuflow.formats.traces.rule_names import RuleNames
from gpuflow.programs.kinds import features_from
from gpuflow.records import Row
from gpuflow.store import read, write_sealed
from gpuflow.store.conversion import storable_text
from gpuflow.store.layout import Layout, StorePath
from gpuflow.tasks import redact_row, redact_text, secrets_in, with_file_features
from gpuflow.tasks.hints import MAX_NAME_LENGTH


@dataclass
class Imported:
    """One run of the store: a profile, or all the traces of one format."""

    source: str
    table: str
    paths: list[Path] = field(default_factory=list)
    #: What was added.
    rows: list[Row] = field(default_factory=list)
    #: How many rows the store had already.
    skipped: int = 0
    #: The stored rows of the same tasks under another kind, which are removed.
    replaced: list[Row] = field(default_factory=list)
    #: How many tasks have a GPU's figures that were not asked for.
    unused_gpu_peaks: int = 0
    run_id: str = ""
    has_guessed_kinds: bool = False
    occurrences: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        others = len(self.paths) - 1
        return storable_text(self.paths[0].name) + (f" and {others} more" if others else "")


def import_files(
    paths: Sequence[Path], store: StorePath, *, backend: str = "host", kind: str | None = None
) -> list[Imported]:
    """Nothing is written unless every file can be read."""
    if kind is not None and not _is_kind(kind):
        raise InputError(f"--kind must be a name of 1 to {MAX_NAME_LENGTH} printable characters, not {kind!r:.60}")
    stored, earlier, rule_names = _StoredTasks(store), EarlierImports(store), RuleNames()
    runs: dict[object, Imported] = {}
    for path in {os.path.realpath(path): path for path in paths}.values():
        try:
            found = files.read(files.load(path))
            if isinstance(found, Trace):
                run = runs.setdefault(found.source, Imported(found.source, "attempts"))
                unnamed = [task.row for task in found.tasks if not task.row["kind"]]
                is_guessed = kind is None and found.source == snakemake.SOURCE and len(unnamed) == len(found.tasks)
                for row in unnamed:
                    row["extra"] = {**row.get("extra", {}), "file": origin_of(path)}
                default_kind = storable_text(rule_names.of(path)) if is_guessed else kind
                _add_trace(run, found, stored, backend, default_kind, is_guessed=is_guessed)
                if kind is not None:
                    run.replaced += earlier.misnamed(unnamed, path, {task.row["kind"] for task in found.tasks})
            else:
                run = runs[path] = Imported(found[0]["method"], "kernels", rows=found)
            run.paths.append(path)
        except InputError as error:
            raise InputError(f"cannot import {str(path)!r}: {error}") from None
    for run in runs.values():
        _write(run, store)
    # Last, so that an interrupted import loses nothing, and its repeat completes it.
    if replaced := [row for run in runs.values() for row in run.replaced]:
        earlier.remove(replaced)
    return list(runs.values())


class _StoredTasks:
    """The ids of imported attempts. Each is the task's fingerprint, a hyphen, and that of its kind."""

    def __init__(self, store: StorePath) -> None:
        self._ids: set[str] = set()
        #: How many tasks each earlier import added.
        self.counts: list[int] = []
        if Layout.at(store).tables.is_dir():
            rows = read(store, columns=["attempt_id", "run_id"])
            rows = rows.filter(pc.starts_with(rows["attempt_id"], PREFIX))
            self._ids.update(rows["attempt_id"].to_pylist())
            self.counts = sorted(set(pc.value_counts(rows["run_id"]).field("counts").to_pylist()))
        self._earlier_tasks = {attempt_id.rpartition("-")[0] for attempt_id in self._ids}

    def add(self, attempt_id: str) -> None:
        self._ids.add(attempt_id)

    def has(self, attempt_id: str, *, of_any_kind: bool) -> bool:
        return attempt_id in self._ids or (of_any_kind and attempt_id.rpartition("-")[0] in self._earlier_tasks)


def _add_trace(
    run: Imported, trace: Trace, stored: _StoredTasks, backend: str, default_kind: str | None, *, is_guessed: bool
) -> None:
    if not trace.tasks:
        raise InputError("it lists no tasks")
    run.has_guessed_kinds |= is_guessed
    for number, task in enumerate(trace.tasks, 1):
        if task.on_gpu and backend == "cuda":
            task.row.update(task.on_gpu)
            task.identity = task.identity and (task.identity, task.row["peak_bytes"])
        elif task.on_gpu:
            run.unused_gpu_peaks += 1
        _complete(task.row, number, backend, default_kind)
    # Each of Snakemake's files is a job of its own, even if its figures equal another's. Other traces may overlap.
    ids = _attempt_ids(trace.tasks, run.occurrences if trace.source == snakemake.SOURCE else Counter(), stored)
    for task, attempt_id in zip(trace.tasks, ids, strict=True):
        # A guess follows the file's name, and a copy under another name is still the same job.
        if stored.has(attempt_id, of_any_kind=is_guessed):
            run.skipped += 1
            continue
        stored.add(attempt_id)
        row = task.row
        row.update(attempt_id=attempt_id, key=row["key"] or f"{row['kind']}-{attempt_id[len(PREFIX) :][:10]}")
        row["dependencies"] = [ids[parent] for parent in task.parents] or None
        run.rows.append(row)


def _complete(row: Row, number: int, backend: str, default_kind: str | None) -> None:
    """Make a reader's row like that of a live attempt."""
    kind = row["kind"] or default_kind
    if kind is None:
        raise InputError(f"task {number} has no kind; fill in a column named kind, or give --kind NAME")
    if not _is_kind(kind):
        raise InputError(f"task {number} has the kind {kind!r:.60}; up to {MAX_NAME_LENGTH} printable characters fit")
    own_backend = (row.get("backend") or backend).lower()
    if own_backend not in ("host", backend):
        advice = "give --backend cuda" if own_backend == "cuda" else "it must be host or cuda"
        raise InputError(f"task {number} has the backend {own_backend!r:.40}; {advice}")
    secrets = secrets_in(row["features"].items()) if row.get("features") else ()
    features = features_from(row["features"].items()) if row.get("features") else {}
    if row.get("input_bytes") is not None:
        features = {"input_bytes": float(row["input_bytes"]), **features}
    for listed in (row.get("input_files"), row.get("output_files")):
        for file in listed or ():
            file["path"] = redact_text(file["path"])
    has_peak = row["peak_bytes"] is not None
    row.update(
        {name: row.get(name) and redact_text(row[name]) for name in ("key", "error")},
        kind=kind,
        function=kind,
        backend=own_backend,
        attempt=row.get("attempt") or 1,
        features=with_file_features(features, row.get("input_files") or ()),
        peak_method="imported" if has_peak else None,
        peak_is_lower_bound=bool(row.get("peak_is_lower_bound")) or row["status"] != "ok" if has_peak else None,
        energy_method=None if row.get("energy_j") is None else "imported",
    )
    row.update(redact_row(row, secrets))


def _is_kind(name: str) -> bool:
    return bool(name.strip()) and name.isprintable() and len(name) <= MAX_NAME_LENGTH


def _attempt_ids(tasks: list[TracedTask], seen: Counter[tuple[str, str]], stored: _StoredTasks) -> list[str]:
    """A task that nothing tells from others is known by the whole file, in whatever order that lists them.

    In a file that has grown, that is the file as it was when the task was imported.
    """
    marks = [_fingerprint([task.row["backend"], task.identity or _contents(task.row)]) for task in tasks]
    occurrences = []
    for task, mark in zip(tasks, marks, strict=True):
        seen[mark, task.row["kind"]] += 1
        occurrences.append(seen[mark, task.row["kind"]])

    @cache
    def whole(length: int) -> str:
        return _fingerprint(sorted(marks[:length]))

    def id_of(index: int, length: int) -> str:
        own = _fingerprint([marks[index], occurrences[index], None if tasks[index].identity else whole(length)])
        return f"{PREFIX}{own}-{_fingerprint(tasks[index].row['kind'])[:8]}"

    ids: list[str] = []
    while (start := len(ids)) < len(tasks):
        lengths = [len(tasks), *(start + count for count in stored.counts if start + count < len(tasks))]
        known = (each for each in lengths if stored.has(id_of(start, each), of_any_kind=False))
        length = next(known, len(tasks))
        ids += [id_of(index, length) for index in range(start, length)]
    return ids


def _fingerprint(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=10).hexdigest()


def _contents(row: Row) -> object:
    """Without the features' names, whose spelling changes with the style of a header."""
    values = sorted(str(value).lower() for value in row["features"].values())
    return [values, *(row.get(name) for name in ("kind", "key", "status", "peak_bytes", "duration_s", "ready_at"))]


def _write(run: Imported, store: StorePath) -> None:
    if not run.rows:
        return
    contents = sorted(row.get("attempt_id") or _fingerprint(row) for row in run.rows)
    # A part's name is never used twice, even if a kind is changed and then changed back.
    contents += sorted({row["run_id"] for row in run.replaced})
    run.run_id = PREFIX + _fingerprint(contents)[:12]
    for row in run.rows:
        row["run_id"] = run.run_id
    description = {
        "run_id": run.run_id,
        "name": run.name,
        "source": run.source,
        "started_at": time.time(),
        "versions": {"gpuflow": __version__},
        "extra": {"file": origin_of(run.paths[0]), "files": len(run.paths)},
    }
    if not write_sealed(store, run.run_id, {"runs": [redact_row(description)], run.table: run.rows}):
        run.rows, run.skipped = [], run.skipped + len(run.rows)
