"""Merging each table's parts into one, on request and with no writer about.

No merge in place is invisible to readers that list a folder and then open its files. So the merged part is staged, and
one rename of the table's folder commits it: a crash can leave a table's folder missing, but never a row doubled.
"""

import json
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.errors import StoreError
from gpuflow.records import SCHEMAS
from gpuflow.store import parts
from gpuflow.store.journal import Journal, find_journals
from gpuflow.store.layout import Layout, StorePath, as_store_error, move, names_in
from gpuflow.store.runs import new_run_id
from gpuflow.store.writer import HEARTBEAT_S, JournalWriter

#: A writer that we cannot see gets longer than readers give it: another compaction is silent while it syncs.
PATIENCE_S = 300.0
#: Then it is watched for this long, as some file systems take their times from each node's own clock.
WATCH_S = 3 * HEARTBEAT_S


@dataclass(frozen=True)
class CompactedTable:
    table: str
    rows: int
    files_before: int
    files_after: int


@dataclass
class Compaction:
    tables: list[CompactedTable] = field(default_factory=list)
    journals_sealed: int = 0
    #: The folder that keeps the parts that were merged, if any were.
    replaced: Path | None = None


def compact(store: StorePath) -> Compaction:
    """Seal the journals of writers that are gone, set damaged parts aside, and merge the rest."""
    layout = Layout.existing(store)
    with _alone_in(layout) as own_journal:
        return _compact(layout, own_journal)


def remove_rows(store: StorePath, table: str, column: str, values: Collection[str]) -> None:
    """Merge the parts that hold such sealed rows into one without them."""
    if not values:
        return
    layout, unwanted = Layout.existing(store), pc.field(column).isin(list(values))

    def must_merge(path: Path) -> bool:
        with suppress(parts.DamagedPart), parts.open_part(path, table) as part:
            # A table has at most one merged part.
            return path.name.startswith(parts.MERGED_PREFIX) or len(part.read([column]).filter(unwanted)) > 0
        return False

    with _alone_in(layout) as own_journal:
        _merge(layout, table, list(filter(must_merge, parts.list_parts(layout, table))), own_journal, ~unwanted)


@contextmanager
def _alone_in(layout: Layout) -> Iterator[JournalWriter]:
    with as_store_error(f"cannot compact the store {layout.root}"):
        _watch_for_life(layout, _abandoned_journals(layout, own=None))
        parts.prepare(layout)
        own_journal = JournalWriter(layout, parts.warn_user)  # keeps a second compaction away
        try:
            yield own_journal
        finally:
            own_journal.finish()


def _compact(layout: Layout, own_journal: JournalWriter) -> Compaction:
    result = Compaction()
    for journal in _abandoned_journals(layout, own_journal.writer):
        journal.seal(parts.warn_user)
        result.journals_sealed += 1
    _clear_staging(layout)
    for table in SCHEMAS:
        paths = [path for path in parts.list_parts(layout, table) if path.stem != parts.EMPTY_PART]
        row_counts = {path: rows for path in paths if (rows := _check(layout, table, path, own_journal)) is not None}
        _check(layout, table, layout.part(table, parts.EMPTY_PART), own_journal)
        lasting = [path for path in row_counts if not parts.is_presumed(path, table)]
        if len(lasting) > 1:
            _merge(layout, table, lasting, own_journal)
            result.replaced = layout.replaced
        files_after = len(row_counts) - max(len(lasting) - 1, 0)
        result.tables.append(CompactedTable(table, sum(row_counts.values()), len(paths), files_after))
    parts.prepare(layout)
    return result


def _abandoned_journals(layout: Layout, own: str | None) -> list[Journal]:
    journals = find_journals(layout, other_than=own)
    for journal in journals:
        if not journal.is_gone(PATIENCE_S):
            if journal.is_running:
                raise _in_use(journal)
            raise StoreError(
                f"{_who(journal)} wrote to the store {layout.root} {max(journal.silent_s, 0):.0f} s ago and may "
                f"still be running; compact it after {PATIENCE_S / 60:.0f} minutes of silence"
            )
    return journals


def _watch_for_life(layout: Layout, journals: list[Journal]) -> None:
    if last_written := {journal.writer: journal.written_at for journal in journals if journal.is_running is None}:
        time.sleep(WATCH_S)
        for journal in find_journals(layout):
            if last_written.get(journal.writer, journal.written_at) != journal.written_at:
                raise _in_use(journal)


def _in_use(journal: Journal) -> StoreError:
    return StoreError(f"{_who(journal)} is writing to the store {journal.layout.root}; compact it when that has ended")


def _who(journal: Journal) -> str:
    return f"process {journal.owner.pid} on {journal.owner.host}" if journal.owner else "an unknown process"


def _clear_staging(layout: Layout) -> None:
    """Remove what killed processes left. A recent file may belong to an import in progress."""
    now = layout.now()
    for name in names_in(layout.staging):
        with suppress(FileNotFoundError):
            if now - (layout.staging / name).stat().st_mtime > PATIENCE_S:
                (layout.staging / name).unlink()


def _row_groups(path: Path, table: str, own_journal: JournalWriter) -> Iterator[pa.Table]:
    with parts.open_part(path, table) as part:
        for group in range(part.num_row_groups):
            yield part.read_row_group(group)
    own_journal.write()  # a heartbeat


def _check(layout: Layout, table: str, path: Path, own_journal: JournalWriter) -> int | None:
    """A part's number of rows, or None if it was damaged and has been set aside."""
    try:
        return sum(map(len, _row_groups(path, table, own_journal)))
    except parts.DamagedPart as damage:
        parts.warn_user(f"{damage}; it is now {layout.set_aside(path)}")
        return None


def _full_row_groups(paths: list[Path], table: str, own_journal: JournalWriter) -> Iterator[pa.Table]:
    waiting = SCHEMAS[table].empty_table()
    for path in paths:
        for rows in _row_groups(path, table, own_journal):
            waiting = pa.concat_tables([waiting, rows.cast(waiting.schema)])
            while len(waiting) >= parts.ROW_GROUP_ROWS:
                yield waiting.slice(0, parts.ROW_GROUP_ROWS)
                waiting = waiting.slice(parts.ROW_GROUP_ROWS)
    if len(waiting):
        yield waiting


def _merge(
    layout: Layout, table: str, paths: list[Path], own_journal: JournalWriter, kept: pc.Expression | None = None
) -> None:
    earlier_generations = parts.old_generations(layout, table)
    merged, old_folder = parts.swap_paths(layout, table, new_run_id())
    names = [name for path in paths for name in parts.names_within(path, table)]
    schema = SCHEMAS[table].with_metadata({parts.MERGED_NAMES_KEY: json.dumps(names)})
    groups = _full_row_groups(paths, table, own_journal)
    if kept is not None:
        groups = filter(len, (rows.filter(kept) for rows in groups))
    parts.write_part(layout, merged, schema, groups)
    if find_journals(layout, other_than=own_journal.writer):
        merged.unlink()
        raise StoreError(f"a run began to write to the store {layout.root}; compact it when that has ended")
    layout.replaced.mkdir(exist_ok=True)
    move(layout.tables / table, old_folder)
    parts.finish_swaps(layout, table)
    for generation in earlier_generations:
        shutil.rmtree(parts.swap_paths(layout, table, generation)[1])
