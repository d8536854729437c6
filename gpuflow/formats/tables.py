"""The reader of tables: finding one in delimited text, Parquet or JSON records, before any value is interpreted."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpuflow.errors import InputError
from gpuflow.formats.columns import TaskTable, label, present
from gpuflow.units import format_size

#: An import is held in memory, so that nothing is written unless all of it can be read. These bound that memory.
MAX_BYTES = 200_000_000
MAX_TASKS = 1_000_000
MAX_COLUMNS = 1000
#: Of a sparse or well-compressed table, which can be huge though its file is small.
MAX_CELLS = 50_000_000

DELIMITERS = "\t,;|"
#: More lines than a title and notes take. A file with no header is then refused quickly.
_HEADER_LINES = 100
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_FILLED_LINE = re.compile(r"[^\s,;][^\r\n]*")
_UNIT = re.compile(r"[(\[]?([kmgt]?i?b|bytes|[mu]?s|sec|seconds|min|h|j|%|units?|-|)[)\]]?", re.IGNORECASE)
_SUMMARY_ROW = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_BETWEEN_DOCUMENTS = re.compile(r"\s*")


class Header(NamedTuple):
    headings: list[str]
    delimiter: str

    def cells_of(self, line: str, number: int) -> list[str]:
        """One line by itself, so that a stray quote in a program's output cannot swallow the rows below it."""
        cells = [cell.strip() for _, record in _records(line, self.delimiter, number) for cell in record]
        is_cut_off = line.count('"') % 2
        return cells[:-1] if is_cut_off else cells


def find_header(line: str, accepts: Callable[[list[str]], object], delimiters: str = DELIMITERS) -> Header | None:
    """The line as a header, split at the first delimiter that gives headings which the caller accepts."""
    for delimiter in filter(line.__contains__, delimiters):
        with suppress(InputError):
            headings = [cell.strip() for _, record in _records(line, delimiter, 0) for cell in record]
            if len(headings) > 1 and accepts(headings):
                return Header(headings, delimiter)
    return None


def check_bytes(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"it holds more than the limit of {format_size(MAX_BYTES)}; split it, or keep only recent runs"
        )


def check_size(rows: int, columns: int = 1) -> None:
    for count, limit, what in (
        (rows, MAX_TASKS, "tasks"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(f"it has more than the limit of {limit:,} {what}; split it")


def from_text(text: str, accepts: Callable[[list[str]], object]) -> TaskTable | None:
    """The table under the first line whose headings the caller accepts."""
    filled = ((number, line) for number, line in enumerate(_LINE.finditer(text), 1) if line[0].strip(" \r\n\t,;"))
    for number, line in islice(filled, _HEADER_LINES):
        if len(line[0]) <= csv.field_size_limit() and (header := find_header(line[0], accepts, DELIMITERS + " ")):
            body = text[line.end() :]
            # The count stops just past the limit, so that a refusal is quick.
            check_size(sum(1 for _ in islice(_FILLED_LINE.finditer(body), MAX_TASKS + 1)), len(header.headings))
            return _table_below(header, _records(body, header.delimiter, number + 1))
    return None


def from_parquet(data: bytes) -> TaskTable:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows, len(file.schema_arrow))
        rows: list[Sequence[Any]] = []
        size_bytes = 0
        # In batches, since the metadata does not tell how large repeated values become.
        for batch in file.iter_batches(batch_size=1024, use_threads=False):
            check_bytes(size_bytes := size_bytes + batch.nbytes)
            rows += zip(*map(_values, batch.columns), strict=True)
        return TaskTable(file.schema_arrow.names, rows, range(1, len(rows) + 1))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"this Parquet file is damaged: {str(error)[:100]!r}") from None


def json_documents(text: str) -> list[object]:
    """One document, one to a line, or the items of one list."""
    decoder, documents, position = json.JSONDecoder(), [], 0
    try:
        while (gap := _BETWEEN_DOCUMENTS.match(text, position)) and gap.end() < len(text):
            document, position = decoder.raw_decode(text, gap.end())
            documents += document if isinstance(document, list) else [document]
            check_size(len(documents))
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno} is not valid JSON: {error.msg.removesuffix(' at')}") from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError("this JSON is nested too deeply, or holds an impossible number") from None
    return documents


def from_records(records: list[dict[str, Any]]) -> TaskTable:
    headings = list(dict.fromkeys(name for record in records for name in record))
    check_size(len(records), len(headings))
    return TaskTable(
        headings, [[record.get(name) for name in headings] for record in records], range(1, len(records) + 1)
    )


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_timestamp(column.type):  # Python has no nanoseconds.
        column = column.cast(pa.timestamp("us", "UTC"), safe=False)
    values: list[Any] = column.to_pylist()
    return values


def _records(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each record's line and cells. A quoted cell may span lines."""
    lines = (line.strip(" \r\n") + "\n" if delimiter == " " else line for line in io.StringIO(text, newline=""))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = first_line
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {number} cannot be read ({error}); is a quotation mark left open?") from None


def _table_below(header: Header, records: Iterator[tuple[int, list[str]]]) -> TaskTable:
    labels = [label(heading) for heading in header.headings]
    named = [position for position, name in enumerate(labels) if name]
    first, last, width = named[0], named[-1], len(labels)
    rows: list[Sequence[Any]] = []
    lines = []
    for number, cells in records:
        if all(present(cell) is None for cell in cells) or (cells[0].startswith("#") and not any(cells[last:])):
            continue
        if len(cells) <= last or any(cell.strip() for cell in cells[width:]):
            raise InputError(_misfit(number, len(cells), last + 1, header.delimiter))
        # Files that were joined with `cat` repeat their header.
        if label(cells[first]) == labels[first] and [*map(label, cells[:width])] == labels:
            continue
        rows.append(cells + [""] * (width - len(cells)) if len(cells) < width else cells)
        lines.append(number)
    if rows and all(_UNIT.fullmatch(cell.strip()) for cell in rows[0]):
        raise InputError(f"line {lines[0]} gives units; put them in the headings or beside the values, or remove it")
    if len(rows) > 1 and _is_summary(rows, first):
        raise InputError(f"line {lines[-1]} may be a task or a sum of the others; remove it, or move it up")
    return TaskTable(header.headings, rows, lines, header.delimiter)


def _is_summary(rows: list[Sequence[Any]], column: int) -> bool:
    title = rows[-1][column].strip()
    is_alone = sum(row[column].strip() == title for row in rows) == 1
    # In lower case these are the names of functions, and so of kinds.
    return is_alone and _SUMMARY_ROW.fullmatch(title) is not None and title not in ("sum", "mean", "average")


def _misfit(line: int, found: int, expected: int, delimiter: str) -> str:
    cause = "is it cut short, or a note?" if found < expected else f"a value that holds {delimiter!r} needs quotes"
    return f"line {line} has {found} column{'s' * (found != 1)} and the header has {expected}; {cause}"
