"""A table's rows, from its parts and from the journals. Nothing here changes a store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpuflow.errors import InputError, StoreError
from gpuflow.store.conversion import storable_text
from gpuflow.store.journal import find_journals
from gpuflow.store.layout import Layout, StorePath, as_store_error, is_stale, past_stale_handles, reason
from gpuflow.store.parts import LOST_SUFFIX, DamagedPart, list_parts, old_generations, open_part, schema_of, warn_user

_T = TypeVar("_T")
#: Only a compaction makes a read start over, so this many mean that something else is removing files.
_TRIES = 10


@dataclass(frozen=True)
class Snapshot:
    """Where each row of a table lay at one moment, each in exactly one place."""

    table: str
    parts: list[Path]
    unsealed: list[pa.Table]
    problems: list[str]

    @classmethod
    def take(cls, layout: Layout, table: str) -> "Snapshot":
        # Journals come first: a segment that is gone by the time we open it has parts by the time we list them.
        unsealed, problems = {}, []
        for journal in find_journals(layout):
            try:
                for segment in journal.segments():
                    unsealed.update(segment.parts(table))
                    if segment.contents.is_damaged:
                        problems.append(f"{segment.path} is damaged; some of its records are missing")
            except (PermissionError, IsADirectoryError) as error:
                problems.append(f"{error.filename} was skipped: {reason(error)}")
        parts = list_parts(layout, table)
        for path in parts:
            unsealed.pop(path.stem, None)
            unsealed.pop(path.stem + LOST_SUFFIX, None)
        return cls(table, parts, list(unsealed.values()), problems)

    def from_part(self, path: Path, extract: Callable[[pq.ParquetFile], Iterable[_T]]) -> list[_T]:
        """All that `extract` gives, or nothing if the part cannot be read."""

        def extracted() -> list[_T]:
            with open_part(path, self.table) as part:
                return list(extract(part))

        try:
            return past_stale_handles(path, extracted)
        except DamagedPart as damage:
            self.problems.append(f"{damage} and was skipped; `gpuflow compact` sets it aside")
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not path.is_symlink():  # moved by a compaction
                raise
            self.problems.append(f"{path} was skipped: {reason(error)}")
        return []


def consult(store: StorePath, table: str, question: Callable[[Snapshot], _T]) -> _T:
    """Answer from a snapshot, and again if a compaction moved the files meanwhile."""
    layout = Layout.existing(store)
    with as_store_error(f"cannot read the store {layout.root}"):
        for tries_left in reversed(range(_TRIES)):
            try:
                generations = old_generations(layout, table)
                snapshot = Snapshot.take(layout, table)
                answer = question(snapshot)
                if old_generations(layout, table) == generations:
                    for problem in snapshot.problems:
                        warn_user(problem)
                    return answer
            except OSError as error:
                if not (isinstance(error, FileNotFoundError) or (is_stale(error) and tries_left)):
                    raise
    raise StoreError(f"cannot read the store {layout.root}: files of {table} keep disappearing")


def read(
    store: StorePath, table: str = "attempts", *, run: str | None = None, columns: Sequence[str] | None = None
) -> pa.Table:
    """One table of a store, as a `pyarrow.Table`. It is safe during a run, and includes the very latest records.

    `run` keeps only the rows of the run with that full id, and `columns` only those columns.
    """
    schema = schema_of(table)
    wanted = schema.names if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if unknown := [name for name in wanted if name not in schema.names]:
        raise InputError(f"{table} has no column {unknown[0]!r}; its columns are {', '.join(schema.names)}")
    run = run and storable_text(run)
    run_id_column = schema.get_field_index("run_id")

    def select(rows: pa.Table) -> pa.Table:
        return (rows if run is None else rows.filter(pc.equal(rows["run_id"], run))).select(wanted)

    def extract(part: pq.ParquetFile) -> Iterable[pa.Table]:
        for group in range(part.num_row_groups):
            is_of_run = run is None or _is_of_run(part.metadata.row_group(group), run_id_column, run)
            if is_of_run is not False:
                names = list(dict.fromkeys(wanted if is_of_run and wanted else [*wanted, "run_id"]))
                rows = part.read_row_group(group, names).cast(pa.schema(map(schema.field, names)))
                yield rows.select(wanted) if is_of_run else select(rows)

    def gather(snapshot: Snapshot) -> pa.Table:
        pieces = [piece for path in snapshot.parts for piece in snapshot.from_part(path, extract)]
        pieces += map(select, snapshot.unsealed)
        filled = [piece for piece in pieces if len(piece)]
        return pa.concat_tables(filled) if filled else schema.empty_table().select(wanted)

    return consult(store, table, gather)


def _is_of_run(group: pq.RowGroupMetaData, run_id_column: int, run: str) -> bool | None:
    """True if all its rows are, False if none is, and None if only reading them can tell."""
    statistics = group.column(run_id_column).statistics
    if statistics is None or not statistics.has_min_max:
        return None
    if not statistics.min <= run <= statistics.max:
        return False
    return True if statistics.min == statistics.max and statistics.null_count == 0 else None
