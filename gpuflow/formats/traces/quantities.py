"""A table's numbers, sizes and durations, as programs print them and as spreadsheets save them in any locale."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

from gpuflow.formats import numerals
from gpuflow.formats.traces.tables import Table

_PREFIXES = ("k", "m", "g", "t", "p")
_BYTES = {"b": 1.0, "byte": 1.0, "bytes": 1.0} | {f"{p}ib": 1024.0**n for n, p in enumerate(_PREFIXES, 1)}
DECIMAL_SIZES = _BYTES | {f"{prefix}b": 1000.0**power for power, prefix in enumerate(_PREFIXES, 1)}
BINARY_SIZES = _BYTES | {f"{prefix}b": 1024.0**power for power, prefix in enumerate(_PREFIXES, 1)}
SECONDS = {
    unit: scale
    for units, scale in (
        ("us µs", 1e-6),
        ("ms milliseconds", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for unit in units.split()
}

_LARGEST = 2.0**62
_TERM = re.compile(r"(?P<sign>[-+]?)(?P<digits>[.,]?\d[\d.,]{0,40})(?P<power>e[-+]?\d{1,3})?\s*(?P<unit>[a-zµ%]*)\s*")
_CLOCK = re.compile(r"(?:(\d{1,5})(?: days?,? |-))?(\d{1,6}):(\d\d):(\d\d(?:[.,]\d+)?)")


class Numbers:
    """Reads columns as numbers. Whether 1.024 is about one or about a thousand follows from the other cells."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._marks: dict[str | None, set[str]] = {}

    def sizes(self, name: str | None, units: Mapping[str, float], bare: float | None = 1.0) -> list[int | None]:
        """In bytes. `bare` is the unit of a number that has none, and None if that is not known."""
        values = self._measures(name, units, bare, is_whole=bare == 1)
        return [None if value is None else round(value) for value in values]

    def seconds(self, name: str | None, bare: float | None = 1.0) -> list[float | None]:
        values = self._measures(name, SECONDS, bare, is_whole=bare is not None and bare < 1)
        return [None if value is None else round(value, 9) for value in values]

    def counts(self, name: str | None) -> list[int | None]:
        return self.sizes(name, {})

    def reals(self, name: str | None) -> list[float | None]:
        return self._measures(name, {}, 1.0, is_whole=False)

    def where_possible(self, name: str) -> list[Any]:
        """The cells that spell a number become one, and the others stay as they are."""
        cells = self._table.cells(name)
        for row, cell in enumerate(cells):
            if isinstance(cell, Decimal):
                cells[row] = float(cell)
            elif isinstance(cell, str) and len(terms := _terms(cell)) == 1 and not terms[0]["unit"]:
                if numerals.possible_marks(terms[0]["digits"]):
                    cells[row] = self._number(terms[0], row, name, is_whole=False)
            elif isinstance(cell, str) and cell.lower() in ("true", "false"):
                cells[row] = cell.lower() == "true"
        return cells

    def _measures(
        self, name: str | None, units: Mapping[str, float], bare: float | None, *, is_whole: bool
    ) -> list[float | None]:
        values: list[float | None] = []
        for row, cell in enumerate(self._table.cells(name)):
            if cell is None:
                values.append(None)
                continue
            if isinstance(cell, timedelta) and units is SECONDS:
                value = cell.total_seconds()
            elif isinstance(cell, str) and not (cell.isdecimal() and len(cell) < 30):
                value = self._parse(cell, row, name, units, bare, is_whole)
            elif isinstance(cell, str | int | float | Decimal) and not isinstance(cell, bool):
                value = float(max(min(cell, 1e300), -1e300) if isinstance(cell, int) else cell)
                value *= self._bare(bare, row, name) if value else 1.0
            else:
                raise self._table.fault(row, name, "which is not a number")
            if not 0 <= value < _LARGEST:
                raise self._table.fault(row, name, "which is negative" if value < 0 else "which is too large")
            values.append(value)
        return values

    def _parse(
        self, text: str, row: int, name: str | None, units: Mapping[str, float], bare: float | None, is_whole: bool
    ) -> float:
        if units is SECONDS and (clock := _CLOCK.fullmatch(text)):
            parts = (float(part.replace(",", ".")) for part in clock.groups("0"))
            return sum(part * scale for part, scale in zip(parts, (86400, 3600, 60, 1), strict=True))
        terms = _terms(text)
        # Only a duration comes in several terms, as in `1h 2m 3s`.
        if not terms or (len(terms) > 1 and not (units is SECONDS and all(term["unit"] for term in terms))):
            raise self._table.fault(row, name, "which is not a number")
        total = 0.0
        for term in terms:
            if (unit := term["unit"]) and unit not in units:
                known = f"; it takes {', '.join(units)}" if units else ""
                raise self._table.fault(row, name, f"whose unit is unknown{known}")
            number = self._number(term, row, name, is_whole=is_whole and not unit)
            total += number * (units[unit] if unit else self._bare(bare, row, name))
        return total

    def _bare(self, scale: float | None, row: int, name: str | None) -> float:
        if scale is None:
            raise self._table.fault(row, name, "which has no unit; put one in the heading, as in peak_mb or duration_s")
        return scale

    def _number(self, term: re.Match[str], row: int, name: str | None, *, is_whole: bool) -> float:
        digits = term["digits"]
        marks = numerals.possible_marks(digits)
        if not marks:
            raise self._table.fault(row, name, "which is not a number")
        mark = self._settle(digits, row, name, is_whole) if numerals.is_ambiguous(digits) else marks[0]
        return float(term["sign"] + numerals.as_python(digits, mark) + (term["power"] or ""))

    def _settle(self, digits: str, row: int, name: str | None, is_whole: bool) -> str:
        """The decimal mark of a number that could have either."""
        own = self._marks_in(name)
        if is_whole and not own:
            return "." if "," in digits else ","
        # With a point and no other sign of a locale, it is as programs print it.
        if "." in digits and self._table.delimiter != ";" and "," not in (own or self._marks_in_table):
            return "."
        if len(marks := own or self._marks_in_table) == 1:
            return next(iter(marks))
        whole, decimal = re.sub(r"\D", "", digits), digits.replace(",", ".")
        raise self._table.fault(row, name, f"which is ambiguous; write it as {whole} or as {decimal}0")

    def _marks_in(self, name: str | None) -> set[str]:
        if name not in self._marks:
            self._marks[name] = set(_witnesses(self._table.cells(name)))
        return self._marks[name]

    @cached_property
    def _marks_in_table(self) -> set[str]:
        return {mark for row in self._table.rows for mark in _witnesses(row)}


def _terms(text: str) -> list[re.Match[str]]:
    """The numbers, each with its unit, of which a text consists. Empty if it holds anything else."""
    text = numerals.without_gaps(text.lower().replace("\u2212", "-")) if len(text) < 100 else ""
    terms: list[re.Match[str]] = []
    position = 0
    while position < len(text):
        if not (term := _TERM.match(text, position)):
            return []
        terms.append(term)
        position = term.end()
    return terms


def _witnesses(cells: Iterable[Any]) -> Iterator[str]:
    """The decimal mark of each number that can have only one."""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            for term in _terms(cell.strip()):
                if len(marks := numerals.possible_marks(term["digits"])) == 1:
                    yield marks[0]
