"""Putting a kind right: the rows that an earlier import of a file stored under another name."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pyarrow.compute as pc

from gpuflow.errors import StoreError
from gpuflow.records import Row, json_object
from gpuflow.store import read
from gpuflow.store.compaction import remove_rows
from gpuflow.store.conversion import storable_text
from gpuflow.store.layout import Layout, StorePath
from gpuflow.tasks import redact_text

#: Of the ids of imported runs and attempts.
PREFIX = "import-"
_FIGURES = ("backend", "status", "peak_bytes", "duration_s")


def origin_of(path: Path) -> str:
    """As `extra.file` has it."""
    return redact_text(storable_text(os.path.realpath(path)))


class EarlierImports:
    def __init__(self, store: StorePath) -> None:
        self._store = store

    @cached_property
    def _by_figures(self) -> dict[tuple[object, ...], list[Row]]:
        found = defaultdict(list)
        if Layout.at(self._store).tables.is_dir():
            runs = {row["run_id"]: json_object(row["extra"]) for row in read(self._store, "runs").to_pylist()}
            rows = read(self._store, columns=["attempt_id", "run_id", "kind", "extra", *_FIGURES])
            for row in rows.filter(pc.starts_with(rows["attempt_id"], PREFIX)).to_pylist():
                run = runs.get(row["run_id"], {})
                only_file = run.get("file") if run.get("files") == 1 else None
                row["file"] = json_object(row.pop("extra")).get("file") or only_file
                found[_figures(row)].append(row)
        return found

    def misnamed(self, renamed: Sequence[Row], path: Path, kinds: set[str]) -> list[Row]:
        """The stored rows that these tasks of a file replace. `kinds` are all that the file gives now.

        Jobs of different rules can agree in every figure, so the rows of another file that still exists are left alone.
        """
        origin, found = origin_of(path), []
        for figures, count in Counter(map(_figures, renamed)).items():
            alike = self._by_figures.get(figures, [])
            own = [row for row in alike if row["file"] == origin]
            own = own or [row for row in alike if not os.path.exists(row["file"] or "")][:count]
            for row in (row for row in own if row["kind"] not in kinds):
                alike.remove(row)
                found.append(row)
        return found

    def remove(self, rows: Sequence[Row]) -> None:
        """With the runs that they leave empty."""
        ids = {row["attempt_id"] for row in rows}
        kept = {row["run_id"] for alike in self._by_figures.values() for row in alike}
        try:
            remove_rows(self._store, "attempts", "attempt_id", ids)
            remove_rows(self._store, "runs", "run_id", {row["run_id"] for row in rows} - kept)
        except StoreError as error:
            cause = str(error).partition("; compact")[0]
            raise StoreError(f"the tasks' earlier kind is still in force, as {cause}; repeat this command") from None


def _figures(row: Row) -> tuple[object, ...]:
    return tuple(map(row.get, _FIGURES))
