"""The reader of numbers: sizes, durations and times, as programs print them and as spreadsheets save them anywhere."""

import re
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple, TypeAlias

from dateutil import parser

#: The scale of each unit, by its name in lower case.
Units: TypeAlias = Mapping[str, float]


def prefixed(unit: str, step: float) -> dict[str, float]:
    return {prefix + unit: step**power for power, prefix in enumerate("kmgtp", 1)}


_BYTES = {"b": 1.0, "byte": 1.0, "bytes": 1.0} | prefixed("ib", 1024.0)
DECIMAL_SIZES = _BYTES | prefixed("b", 1000.0)
BINARY_SIZES = _BYTES | prefixed("b", 1024.0)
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
#: The store's integers have 64 bits.
LARGEST = 2.0**62
DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?\d\d")

#: A longer text is no quantity, and is not worth a search.
_LONGEST = 100
#: Separators of thousands that are never a decimal mark. ncu can print only the first byte of a wide one, which is â.
_GAP = re.compile(r"(?<=\d)[ '_\u2019\u00a0\u2009\u202fâ](?=\d{3}(?!\d))")
_TERM = re.compile(r"([-+]?)([.,]?\d[\d.,]{0,40})(e[-+]?\d{1,3})?\s*([a-zµμ%/]*)\s*")
_WRITTEN_WITH = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}
_CLOCK = re.compile(r"(?:(\d{1,5})(?: days?,? |-))?(\d{1,6}):(\d\d):(\d\d(?:[.,]\d+)?)")
#: A count since the epoch is in the unit that puts it between 2001 and 2096. A wider range would take in
#: dates that are written without separators, such as 20240620234838.
_EARLIEST_S, _LATEST_S = 1e9, 4e9


class BadQuantity(ValueError):
    """The message goes on from a sentence that quotes the value: "which is negative"."""


class Term(NamedTuple):
    """A number as it is written, and its unit."""

    digits: str
    unit: str
    #: By each decimal mark with which the digits spell a number.
    values: dict[str, float]

    @property
    def is_ambiguous(self) -> bool:
        """As 1,024 is, which may be about one or about a thousand."""
        return len(set(self.values.values())) > 1

    def value(self, decimal_mark: "DecimalMark") -> float:
        if not self.is_ambiguous:
            return next(iter(self.values.values()))
        if (mark := decimal_mark(self)) is None:
            whole, decimal = re.sub(r"\D", "", self.digits), self.digits.replace(",", ".")
            raise BadQuantity(f"which is ambiguous; write it as {whole} or as {decimal}0")
        return self.values[mark]


#: Asked only of an ambiguous term. None if nothing in the file settles it.
DecimalMark: TypeAlias = Callable[[Term], str | None]


def as_programs_print(term: Term) -> str | None:
    """They use a point, and do not group thousands."""
    return "." if "." in term.digits else None


def terms(text: str) -> list[Term]:
    """The numbers, each with its unit, of which a text consists. Empty if it holds anything else."""
    text = _GAP.sub("", text.strip().lower().replace("\u2212", "-")) if len(text) < _LONGEST else ""
    found = []
    position = 0
    while position < len(text):
        if not (match := _TERM.match(text, position)):
            return []
        sign, digits, power, unit = match.groups("")
        values = {
            mark: float(sign + digits.replace(grouping, "").replace(mark, ".") + power)
            for mark, grouping in (".,", ",.")
            # A number with an exponent has no thousands to group.
            if _WRITTEN_WITH[mark].fullmatch(digits) and not (power and grouping in digits)
        }
        if not values:
            return []
        found.append(Term(digits, unit, values))
        position = match.end()
    return found if len(found) == 1 or all(term.unit for term in found) else []


def marks_shown(cell: object) -> list[str]:
    """The decimal mark of each number in a cell that can have only one."""
    if not isinstance(cell, str) or ("." not in cell and "," not in cell):
        return []
    return [mark for term in terms(cell) if len(term.values) == 1 for mark in term.values]


def number(text: str, decimal_mark: DecimalMark = as_programs_print) -> float | None:
    """None unless the text is one number, of either sign and with no unit."""
    found = terms(text)
    return found[0].value(decimal_mark) if len(found) == 1 and not found[0].unit else None


def measure(
    cell: object,
    units: Units,
    bare: float | None = 1.0,
    decimal_mark: DecimalMark = as_programs_print,
    limit: float = LARGEST,
) -> float:
    """A quantity of 0 or more, in base units. `bare` is the scale of a number without a unit; None if it is unknown."""
    if isinstance(cell, str):
        value = _measure_text(cell, units, bare, decimal_mark)
    elif isinstance(cell, timedelta) and units is SECONDS:
        value = cell.total_seconds()
    elif isinstance(cell, int | float | Decimal) and not isinstance(cell, bool) and cell == cell:
        value = _scaled(float(Decimal(cell)), bare)  # An int that is too large for a float becomes infinite.
    else:
        raise BadQuantity("which is not a number")
    if not 0 <= value < limit:
        raise BadQuantity("which is negative" if value < 0 else "which is too large")
    return value


def _measure_text(text: str, units: Units, bare: float | None, decimal_mark: DecimalMark) -> float:
    if text.isdecimal():  # most cells of a large table
        return _scaled(float(text), bare)
    if units is SECONDS and (clock := _CLOCK.fullmatch(text)):
        parts = (float(part.replace(",", ".")) for part in clock.groups("0"))
        return sum(part * scale for part, scale in zip(parts, (86400, 3600, 60, 1), strict=True))
    found = terms(text)
    # Only a duration comes in several terms, as in `1h 2m 3s`.
    if not found or (len(found) > 1 and units is not SECONDS):
        raise BadQuantity("which is not a number")
    if any(term.unit and term.unit not in units for term in found):
        known = f"; it takes {textwrap.shorten(', '.join(units), 150, placeholder=' ...')}" if units else ""
        raise BadQuantity(f"whose unit is unknown{known}")
    return sum(_scaled(term.value(decimal_mark), units[term.unit] if term.unit else bare) for term in found)


def _scaled(value: float, scale: float | None) -> float:
    if scale is None and value:
        raise BadQuantity("which has no unit; put one in the heading, as in peak_mb or duration_s")
    return value * (scale or 1.0)


def moment(value: object, *, day_first: bool = False) -> float | None:
    """In seconds since the epoch, or None if it is no whole date. One that names no zone is taken as UTC."""
    if isinstance(value, int | float):
        counts = (value / per_s for per_s in (1, 10**3, 10**6, 10**9) if 0 < value < LARGEST)
        return next((seconds for seconds in counts if _EARLIEST_S <= seconds < _LATEST_S), None)
    with suppress(ValueError, ArithmeticError):
        if isinstance(value, str):
            value = _parse_time(value, day_first)
        if isinstance(value, datetime):
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        if isinstance(value, date):
            return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    return None


def _parse_time(text: str, day_first: bool) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    day_first = day_first and DAY_AND_MONTH.match(text) is not None
    # dateutil takes what a text lacks from `default`, so two defaults show whether it lacks anything.
    one: datetime
    one, other = (
        parser.parse(text[:_LONGEST], default=datetime(*start), dayfirst=day_first, tzinfos=_offset)
        for start in ((2000, 1, 1), (2004, 3, 3))
    )
    if one != other:
        raise ValueError("not a whole date")
    return one


def _offset(zone: str | None, offset_s: int | None) -> int:
    if zone and offset_s is None:
        raise ValueError("a zone's abbreviation has several meanings")
    return offset_s or 0
