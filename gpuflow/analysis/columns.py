"""Columns of the store as NumPy arrays, and sums over them in which unknown stays unknown."""

import functools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpuflow.records import SCHEMAS
from gpuflow.store.layout import StorePath
from gpuflow.store.reading import Snapshot, consult

#: A column of numbers, in which unknown is NaN.
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
Positions: TypeAlias = NDArray[np.intp]
_ENCODED = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class Labels:
    """A column of text that has few distinct values."""

    codes: NDArray[np.int32]
    names: list[str | None]

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> "Labels":
        encoded = column.dictionary_encode().combine_chunks()
        names = [*encoded.dictionary.to_pylist(), None]
        return cls(encoded.indices.fill_null(len(names) - 1).to_numpy(), names)

    def __getitem__(self, rows: Mask | Positions) -> "Labels":
        return Labels(self.codes[rows], self.names)

    def at(self, row: int) -> str | None:
        return self.names[int(self.codes[row])]

    def is_in(self, *names: str | None) -> Mask:
        return np.array([name in names for name in self.names], dtype=bool)[self.codes]

    def counts(self) -> dict[str | None, int]:
        """The most frequent first."""
        counts = np.bincount(self.codes)
        return {self.names[code]: int(counts[code]) for code in np.argsort(-counts, kind="stable") if counts[code]}

    def groups(self) -> Iterator[tuple[str | None, Positions]]:
        order = np.argsort(self.codes.astype(np.min_scalar_type(len(self.names))), kind="stable")
        counts = np.bincount(self.codes)
        for name, end, count in zip(self.names, np.cumsum(counts), counts, strict=False):
            if count:
                yield name, order[end - count : end]


def floats(column: pa.ChunkedArray | pa.Array) -> Floats:
    """Read-only. Timestamps become seconds since the epoch."""
    if pa.types.is_timestamp(column.type):
        column = pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    column = column.cast(pa.float64(), safe=False)
    column = column.fill_null(math.nan) if column.null_count else column
    # The result stays in Arrow's pool, which reuses the memory of columns that were dropped.
    return np.asarray(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)


def flags(column: pa.ChunkedArray) -> Mask:
    """Unknown counts as false."""
    return np.asarray(column.fill_null(False).to_numpy(), dtype=bool)


def known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def whole(value: float | None) -> int | None:
    return round(value) if value is not None and math.isfinite(value) else None


def total(values: Floats) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.sum()) if len(values) else None


def lowest(values: Floats) -> float | None:
    return known(np.fmin.reduce(values, initial=math.inf))


def highest(values: Floats) -> float | None:
    return known(np.fmax.reduce(values, initial=-math.inf))


def mean(values: Floats) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else None


def quantiles(values: Floats, *shares: float) -> list[float | None]:
    """Each is one of the values: the least that the share of them does not exceed."""
    values = np.sort(values[~np.isnan(values)])
    return [float(values[math.ceil(share * len(values)) - 1]) if len(values) else None for share in shares]


def ratio(part: float | None, of: float | None) -> float | None:
    return part / of if part is not None and of else None


def moment(epoch_s: float | None) -> datetime | None:
    return None if epoch_s is None or math.isnan(epoch_s) else datetime.fromtimestamp(epoch_s, UTC)


def scan(
    store: StorePath,
    table: str,
    run_id: str,
    columns: Sequence[str],
    *,
    encoded: Collection[str],
    reduce: Callable[[pa.Table], pa.Table] = lambda rows: rows,
    first_where: Mapping[str, object] | None = None,
) -> dict[str, pa.ChunkedArray]:
    """A run's columns by name, as `read` finds them. Pop each as it is converted, and none is in memory twice.

    Filling fresh memory, not decoding, is most of what a plain `read` of a large run costs.
    Text columns in `encoded` stay the dictionaries that Parquet holds. `reduce` sees each piece before it is kept.
    Given `first_where`, only rows with those values are read, and no more row groups once one has been found.
    """
    fields = map(SCHEMAS[table].field, columns)
    schema = pa.schema(field.with_type(_ENCODED) if field.name in encoded else field for field in fields)

    wanted = {"run_id": run_id, **(first_where or {})}

    def is_wanted(rows: pa.Table) -> pa.ChunkedArray:
        return functools.reduce(pc.and_, (pc.equal(rows[name], value) for name, value in wanted.items()))

    def of_part(path: Path, checked: pq.ParquetFile) -> Iterator[pa.Table]:
        options = {"read_dictionary": ["run_id", *encoded], "page_checksum_verification": True}
        with pa.OSFile(os.fsencode(path)) as file, pq.ParquetFile(file, metadata=checked.metadata, **options) as part:
            for group in range(part.num_row_groups):
                is_of_run = is_wanted(part.read_row_group(group, list(wanted)))
                if count := pc.sum(is_of_run).as_py():
                    rows = part.read_row_group(group, columns)
                    yield reduce((rows if count == len(rows) else rows.filter(is_of_run)).cast(schema))
                    if first_where:
                        return

    def gather(snapshot: Snapshot) -> pa.Table:
        found = (
            piece for path in snapshot.parts for piece in snapshot.from_part(path, functools.partial(of_part, path))
        )
        pieces = list(islice(found, 1 if first_where else None))
        for rows in [*snapshot.unsealed, SCHEMAS[table].empty_table()]:
            pieces.append(reduce(rows.filter(is_wanted(rows)).select(columns).cast(schema)))
        return pa.concat_tables(pieces)

    rows = consult(store, table, gather)
    return dict(zip(rows.column_names, rows.columns, strict=True))
