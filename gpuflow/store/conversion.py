"""Rows to Arrow, in two steps.

`to_batch` is the only step that visits each row in Python. It leaves times as seconds, because every further Arrow call
gives up the GIL and then waits for a busy scheduler to return it. `to_table` finishes many batches at once.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.records import JSON_COLUMNS, SCHEMAS, Row

_CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError)
_SURROGATES = re.compile("[\ud800-\udfff]")
#: Years 1 to 9999, which is what Python's `datetime` holds.
_EARLIEST_S, _LATEST_S = -62_135_510_400.0, 253_402_214_400.0
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _in_seconds(column_type: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(column_type):
        return pa.float64()
    if pa.types.is_list(column_type):
        return pa.list_(_in_seconds(column_type.value_type))
    if pa.types.is_struct(column_type):
        return pa.struct({field.name: _in_seconds(field.type) for field in column_type})
    return column_type


_ROW_TYPES = {table: _in_seconds(pa.struct(schema)) for table, schema in SCHEMAS.items()}
_JSON_COLUMNS_OF = {table: JSON_COLUMNS.intersection(schema.names) for table, schema in SCHEMAS.items()}

#: The tables' schemas with times as seconds since the epoch.
BATCH_SCHEMAS = {table: pa.schema(row_type) for table, row_type in _ROW_TYPES.items()}


def storable_text(text: str) -> str:
    """Arrow holds only UTF-8, and Python gives a file's name that is not UTF-8 as lone surrogates."""
    return _SURROGATES.sub("\ufffd", text)


def to_batch(table: str, rows: Sequence[Row], warn: Callable[[str], None]) -> pa.RecordBatch:
    """Every row is kept, and none is changed. A value that its column cannot hold is mended or becomes null."""
    row_type = _ROW_TYPES[table]
    try:
        return pa.RecordBatch.from_struct_array(pa.array(_with_json_text(table, rows), row_type))
    except _CONVERSION_ERRORS:
        columns = [_column(table, field, [row.get(field.name) for row in rows], warn) for field in row_type]
        return pa.RecordBatch.from_arrays(columns, schema=BATCH_SCHEMAS[table])


def to_table(table: str, batches: Sequence[pa.RecordBatch]) -> pa.Table:
    schema = SCHEMAS[table]
    rows = pa.Table.from_batches(batches, BATCH_SCHEMAS[table])
    return pa.table([_finish(rows[field.name].combine_chunks(), field.type) for field in schema], schema=schema)


def _with_json_text(table: str, rows: Sequence[Row]) -> list[Row]:
    copies = [row.copy() for row in rows]
    for name in _JSON_COLUMNS_OF[table]:
        for row in copies:
            if (value := row.get(name)) is not None:
                row[name] = _json_text(value)
    return copies


def _json_text(value: object) -> str:
    if not isinstance(value, dict | Mapping):
        raise TypeError("a JSON column holds an object")
    try:
        return _encode_json(value) if value else "{}"
    except (TypeError, ValueError):
        return _encode_json(_jsonable(value))


def _jsonable(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _column(table: str, field: pa.Field, values: list[Any], warn: Callable[[str], None]) -> pa.Array:
    if field.name not in JSON_COLUMNS:
        try:
            return pa.array(values, field.type)
        except _CONVERSION_ERRORS:
            pass
    mended = []
    for value in values:
        try:
            text_or_value = _json_text(value) if field.name in JSON_COLUMNS and value is not None else value
            mended.append(_mend(text_or_value, field.type))
        except Exception as error:  # A user's `__str__` or `__float__` may raise anything.
            warn(f"a value that {table}.{field.name} cannot hold was recorded as null ({type(error).__name__})")
            mended.append(None)
    return pa.array(mended, field.type)


def _mend(value: Any, column_type: pa.DataType) -> object:
    """A value that Arrow is sure to accept. Raises if there is none."""
    if value is None:
        return None
    if pa.types.is_string(column_type):
        return storable_text(str(value))
    if pa.types.is_integer(column_type):
        return int(np.int64(int(value)))
    if pa.types.is_floating(column_type):
        return value.timestamp() if isinstance(value, datetime) else float(value)
    if pa.types.is_list(column_type):
        return [_mend(item, column_type.value_type) for item in value]
    if pa.types.is_struct(column_type):
        items = [value.get(field.name) for field in column_type] if isinstance(value, Mapping) else value
        return tuple(_mend(item, field.type) for item, field in zip(items, column_type, strict=True))
    return bool(value)


def _finish(values: pa.Array, column_type: pa.DataType) -> pa.Array:
    """Seconds become timestamps. What is not a finite number or a possible time is unknown, so null."""
    if pa.types.is_timestamp(column_type):
        seconds = values.to_numpy(zero_copy_only=False)
        known = (seconds >= _EARLIEST_S) & (seconds <= _LATEST_S)
        return pa.array(np.rint(np.where(known, seconds, 0) * 1e6).astype(np.int64), column_type, mask=~known)
    if pa.types.is_floating(column_type):
        return pc.if_else(pc.is_finite(values), values, None)
    if values.type == column_type:
        return values
    if pa.types.is_list(column_type):
        items = _finish(values.values, column_type.value_type)
        return pa.ListArray.from_arrays(values.offsets, items, type=column_type, mask=values.is_null())
    children = [_finish(values.field(field.name), field.type) for field in column_type]
    return pa.StructArray.from_arrays(children, fields=list(column_type), mask=values.is_null())
