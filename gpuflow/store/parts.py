"""Parts: the finished Parquet files of a table."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpuflow.errors import GpuflowWarning, InputError
from gpuflow.records import SCHEMAS, Row
from gpuflow.store.conversion import to_batch, to_table
from gpuflow.store.layout import Layout, StorePath, as_store_error, move, names_in, reason

#: Holds no rows. Most readers fail on an empty folder.
EMPTY_PART = "0-empty"
#: Sorts before the parts that are newer than the merge.
MERGED_PREFIX = "0-merged-"
#: The key in a merged part's metadata that lists the parts that it stands for.
MERGED_NAMES_KEY = b"gpuflow.merged"
#: Ends the name of a part that holds what a writer left running, after the name of its last segment.
LOST_SUFFIX = "-lost"
#: The key in such a part's metadata that says that the writer was only silent, and may yet take the part back.
PRESUMED_KEY = b"gpuflow.presumed"
#: A row group is read whole: large enough to compress well, and small enough to fetch for a few rows.
ROW_GROUP_ROWS = 32_768

#: Nearly every value of these differs, so a dictionary or statistics would cost time and gain nothing.
_UNIQUE_COLUMNS = frozenset({"attempt_id", "key"})


class DamagedPart(Exception):
    """The message names the file and the fault."""


def warn_user(message: str) -> None:
    warnings.warn(message, GpuflowWarning, stacklevel=2)


def schema_of(table: str) -> pa.Schema:
    if table not in SCHEMAS:
        raise InputError(f"unknown table {table!r}; the tables are {', '.join(SCHEMAS)}")
    return SCHEMAS[table]


def prepare(layout: Layout) -> None:
    """Make what is missing of a store, and prove that it can be written."""
    # Commands, paths and errors are no business of a node's other accounts. A folder that exists keeps its mode.
    layout.root.mkdir(0o700, parents=True, exist_ok=True)
    for folder in (layout.staging, layout.journal, *(layout.tables / table for table in SCHEMAS)):
        folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=layout.staging).close()
    for table, schema in SCHEMAS.items():
        finish_swaps(layout, table)
        if not layout.part(table, EMPTY_PART).exists():
            write_part(layout, layout.part(table, EMPTY_PART), schema, [])


def write_part(layout: Layout, path: Path, schema: pa.Schema, pieces: Iterable[pa.Table]) -> None:
    repetitive = [field.name for field in schema if field.type == pa.string() and field.name not in _UNIQUE_COLUMNS]
    with (
        layout.publishing(path) as file,
        pq.ParquetWriter(
            file, schema, compression="zstd", use_dictionary=repetitive, write_page_checksum=True
        ) as writer,
    ):
        for piece in pieces:
            writer.write_table(piece, row_group_size=ROW_GROUP_ROWS)


def write_sealed(store: StorePath, name: str, tables: Mapping[str, Sequence[Row]]) -> bool:
    """Write finished parts called `name`. False, with nothing written, if that name is in the store already."""
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputError(f"{name!r} cannot name a part of a store")
    schemas = {table: schema_of(table) for table in tables}
    filled = [table for table in SCHEMAS if tables.get(table)]
    layout = Layout.at(store)
    with as_store_error(f"cannot write to the store {layout.root}"):
        prepare(layout)
        # An interrupted call may have left some of the parts, and a compaction may have merged them since.
        missing = [table for table in filled if not is_sealed(layout, table, name)]
        for table in missing:
            rows = tables[table]
            slices = (rows[start : start + ROW_GROUP_ROWS] for start in range(0, len(rows), ROW_GROUP_ROWS))
            pieces = (to_table(table, [to_batch(table, some, warn_user)]) for some in slices)
            write_part(layout, layout.part(table, name), schemas[table], pieces)
    return bool(missing)


def list_parts(layout: Layout, table: str) -> list[Path]:
    """A part that an unfinished compaction moves meanwhile is listed at least where it no longer is."""
    paths = []
    for merged, old_folder in _unfinished_swaps(layout, table):
        paths += [merged, *_newcomers(merged, old_folder, table)]
    return paths + [layout.tables / table / name for name in names_in(layout.tables / table, ".parquet")]


@contextmanager
def open_part(path: Path, table: str) -> Iterator[pq.ParquetFile]:
    """Any fault of the file's contents, found now or while it is read, is a `DamagedPart`.

    An error of the system, such as a stale handle or too many open files, is not: the file may be sound.
    """
    try:
        # As bytes, since Arrow takes no text that is not UTF-8, and the store's path need not be.
        with pa.OSFile(os.fsencode(path)) as file, pq.ParquetFile(file, page_checksum_verification=True) as part:
            if not part.schema_arrow.equals(SCHEMAS[table]):
                raise DamagedPart(f"{path} does not have the columns of {table}")
            yield part
    except (OSError, pa.ArrowException, UnicodeError) as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
            raise
        raise DamagedPart(f"{path} is damaged ({reason(error)})") from None


def names_within(path: Path, table: str) -> list[str]:
    """A part's own name, and those of the parts that were merged into it."""
    if not path.name.startswith(MERGED_PREFIX):
        return [path.stem]
    with suppress(DamagedPart, KeyError, TypeError, ValueError), open_part(path, table) as part:
        return list(json.loads(part.schema_arrow.metadata[MERGED_NAMES_KEY]))
    return []


def is_presumed(path: Path, table: str) -> bool:
    if not path.stem.endswith(LOST_SUFFIX):
        return False
    with open_part(path, table) as part:
        return PRESUMED_KEY in (part.schema_arrow.metadata or ())


def is_sealed(layout: Layout, table: str, name: str) -> bool:
    return any(name in names_within(path, table) for path in list_parts(layout, table))


def swap_paths(layout: Layout, table: str, generation: str) -> tuple[Path, Path]:
    """Where compaction stages its merged part, and where it moves the table's old folder. That move commits it."""
    return layout.staging / f"{MERGED_PREFIX}{generation}.{table}", layout.replaced / f"{generation}.{table}"


def old_generations(layout: Layout, table: str) -> list[str]:
    return [name.removesuffix(f".{table}") for name in names_in(layout.replaced, f".{table}")]


def _unfinished_swaps(layout: Layout, table: str) -> list[tuple[Path, Path]]:
    swaps = (swap_paths(layout, table, generation) for generation in old_generations(layout, table))
    return [(merged, old_folder) for merged, old_folder in swaps if merged.exists()]


def _newcomers(merged: Path, old_folder: Path, table: str) -> list[Path]:
    """The parts that arrived while a compaction was merging, and went with the old folder."""
    merged_names = set(names_within(merged, table))
    paths = (old_folder / name for name in names_in(old_folder, ".parquet") if not name.startswith(MERGED_PREFIX))
    return [path for path in paths if path.stem not in merged_names]


def finish_swaps(layout: Layout, table: str) -> None:
    """Complete a committed compaction. Anyone may, at any time: each step is one rename that only one can win."""
    for merged, old_folder in _unfinished_swaps(layout, table):
        (layout.tables / table).mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            for path in _newcomers(merged, old_folder, table):
                with suppress(FileNotFoundError):
                    move(path, layout.part(table, path.stem))
            move(merged, layout.part(table, merged.stem))
