"""A table as CSV that is safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, TextIO

import pyarrow as pa

#: Rows become Python objects only so many at a time, as a run may have millions.
_BATCH_ROWS = 8192
#: What makes a spreadsheet read a cell as a formula; and the mark itself, so that it can always be taken off again.
_FORMULA = re.compile(r"['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def write_csv(table: pa.Table, file: TextIO, escape: Callable[[str], str] = str) -> None:
    """Unknown is an empty cell, a time is ISO 8601 and a list is JSON. Every cell goes through `escape`."""
    # Where the separator is a semicolon, an unquoted cell would be split there, and the rest could be a formula.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    writer.writerow(table.column_names)
    writers = [_writer_of(field.type) for field in table.schema]
    for batch in table.to_batches(_BATCH_ROWS):
        columns = [
            [None if value is None else escape(write(value)) for value in column.to_pylist()]
            for write, column in zip(writers, batch.columns, strict=True)
        ]
        writer.writerows(zip(*columns, strict=True))


def _writer_of(column_type: pa.DataType) -> Callable[[Any], str]:
    if pa.types.is_string(column_type):
        return _as_text
    if pa.types.is_timestamp(column_type):
        return _as_time
    if pa.types.is_list(column_type) or pa.types.is_boolean(column_type):
        return json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_time).encode
    return str


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _as_time(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds")
