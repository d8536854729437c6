"""A table of tasks, read a column at a time. What one cell leaves open, such as 1.024 or 03/04, the others settle."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, TypeVar

from gpuflow.errors import InputError
from gpuflow.formats import quantities
from gpuflow.formats.quantities import DAY_AND_MONTH, SECONDS, BadQuantity, Term, Units

_T = TypeVar("_T")

#: How Nextflow, Snakemake, pandas, R, databases and spreadsheets write that there is no value.
_MISSING = frozenset({"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat", "\\n"})
_TIME_ADVICE = "write times as 2024-06-20 23:48:38"


def label(heading: str) -> str:
    """A column's name, whatever its case and punctuation: `Peak RSS` and `peak_rss` are both `peakrss`."""
    return re.sub(r"[^\w%]|_", "", heading.lower())


def present(cell: Any) -> Any:
    """The cell without its padding, or None if it stands for no value."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        cell = (cell if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\u00a0", " ")).strip()
        return None if cell.lower() in _MISSING else cell
    return None if cell != cell else cell  # NaN


@dataclass
class TaskTable:
    """A column is named by its label. What is missing is None, as is every cell of a column that is not there."""

    headings: list[str]
    #: Text from a text file, and typed values from Parquet or JSON.
    rows: list[Sequence[Any]]
    #: Each row's line in a text file, or else its number.
    places: Sequence[int]
    delimiter: str | None = None
    _marks_by_column: dict[str | None, set[str]] = field(default_factory=dict)

    @cached_property
    def labels(self) -> list[str]:
        return [label(heading) for heading in self.headings]

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.labels), None)

    def heading(self, name: str | None) -> str:
        return self.headings[self.labels.index(name or "")][:60]

    def fault(self, row: int, name: str | None, problem: str) -> InputError:
        place = f"{'line' if self.delimiter else 'row'} {self.places[row]}"
        value = str(self.rows[row][self.labels.index(name or "")])
        return InputError(f"{place} has {value[:40]!r} for {self.heading(name)!r}, {problem}")

    def cells(self, name: str | None) -> list[Any]:
        if name not in self.labels:
            return [None] * len(self.rows)
        first, *others = (
            [present(row[position]) for row in self.rows] for position, other in enumerate(self.labels) if other == name
        )
        if any(other != first for other in others):
            raise InputError(f"two columns are named {self.heading(name)!r}, and they differ; remove one")
        return first

    def texts(self, name: str | None) -> list[str | None]:
        return self._read(name, str)

    def values(self, name: str | None) -> list[Any]:
        """The cells that spell a number or a truth value become one, and the others stay as they are."""
        return self._read(name, partial(_typed, partial(self._decimal_mark, name, False)))

    def sizes(self, name: str | None, units: Units, bare: float | None = 1.0) -> list[int | None]:
        """In bytes. `bare` is the scale of a number without a unit, and None if that is unknown."""
        mark = partial(self._decimal_mark, name, bare == 1)
        return self._read(name, lambda cell: round(quantities.measure(cell, units, bare, mark)))

    def seconds(self, name: str | None, bare: float | None = 1.0) -> list[float | None]:
        mark = partial(self._decimal_mark, name, bare is not None and bare < 1)
        return self._read(name, lambda cell: round(quantities.measure(cell, SECONDS, bare, mark), 9))

    def counts(self, name: str | None) -> list[int | None]:
        return self.sizes(name, {})

    def reals(self, name: str | None) -> list[float | None]:
        mark = partial(self._decimal_mark, name, False)
        return self._read(name, lambda cell: quantities.measure(cell, {}, 1.0, mark))

    def moments(self, name: str | None) -> list[float | None]:
        """In seconds since the epoch. Nextflow writes 0 for a time that never came."""
        cells = self.values(name)
        day_first = self._is_day_first(name, cells)
        found = []
        for row, cell in enumerate(cells):
            seconds = quantities.moment(cell, day_first=day_first) if cell else None
            if seconds is None and cell:
                raise self.fault(row, name, f"which is not a date and time; {_TIME_ADVICE}")
            found.append(seconds)
        return found

    def _read(self, name: str | None, read: Callable[[Any], _T]) -> list[_T | None]:
        found = []
        for row, cell in enumerate(self.cells(name)):
            try:
                found.append(None if cell is None else read(cell))
            except BadQuantity as problem:
                raise self.fault(row, name, str(problem)) from None
        return found

    def _decimal_mark(self, name: str | None, counts_whole_units: bool, term: Term) -> str | None:
        if name not in self._marks_by_column:
            self._marks_by_column[name] = {mark for cell in self.cells(name) for mark in quantities.marks_shown(cell)}
        marks = self._marks_by_column[name]
        if counts_whole_units and not term.unit and not marks:  # 1.024 bytes are no fraction
            return "." if "," in term.digits else ","
        marks = marks or self._marks_in_table
        if len(marks) == 1:
            return next(iter(marks))
        # Spreadsheets put semicolons between cells where the decimal mark is a comma.
        return None if marks or self.delimiter == ";" else quantities.as_programs_print(term)

    @cached_property
    def _marks_in_table(self) -> set[str]:
        return {mark for row in self.rows for cell in row for mark in quantities.marks_shown(cell)}

    def _is_day_first(self, name: str | None, cells: list[object]) -> bool:
        """Whether 03/04/2024 is in April, judged by the other dates."""
        dates = {row: found for row, cell in enumerate(cells) if (found := DAY_AND_MONTH.match(str(cell)))}
        if not dates:
            return False
        others = [found for row in self.rows for cell in row if (found := DAY_AND_MONTH.match(str(cell).strip()))]
        day_first = any(int(found[1]) > 12 for found in others) or all(found[2] == "." for found in dates.values())
        month_first = any(int(found[3]) > 12 for found in others)
        if day_first == month_first:
            for row, found in dates.items():
                if int(found[1]) != int(found[3]):
                    raise self.fault(row, name, f"whose day and month could be either way round; {_TIME_ADVICE}")
        return day_first


def _typed(decimal_mark: quantities.DecimalMark, cell: Any) -> Any:
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, Decimal) else cell
    if (value := quantities.number(cell, decimal_mark)) is not None:
        return value
    return {"true": True, "false": False}.get(cell.lower(), cell)
