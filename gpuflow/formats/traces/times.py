"""Moments in time, as seconds since the epoch. One that names no zone is taken as UTC."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime

from dateutil import parser

from gpuflow.formats.traces.quantities import Numbers
from gpuflow.formats.traces.tables import Table

_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?\d\d")
#: A count since the epoch is in the unit that puts it between 2001 and 2096. A wider range would take in
#: dates that are written without separators, such as 20240620234838.
_EARLIEST_S, _LATEST_S = 1e9, 4e9
_ADVICE = "write times as 2024-06-20 23:48:38"


def moments(table: Table, name: str | None) -> list[float | None]:
    cells = Numbers(table).where_possible(name) if name else table.cells(None)
    day_first = _is_day_first(table, name, cells)
    found = []
    for row, cell in enumerate(cells):
        seconds = None if cell is None or cell == 0 else moment(cell, day_first=day_first)
        if seconds is None and cell:
            raise table.fault(row, name, f"which is not a date and time; {_ADVICE}")
        found.append(seconds)
    return found


def moment(value: object, *, day_first: bool = False) -> float | None:
    if isinstance(value, int | float):
        counts = (value / per_s for per_s in (1, 10**3, 10**6, 10**9) if 0 < value < 1e21)
        return next((seconds for seconds in counts if _EARLIEST_S <= seconds < _LATEST_S), None)
    with suppress(ValueError, ArithmeticError):
        if isinstance(value, str):
            value = _parse(value, day_first)
        if isinstance(value, datetime):
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        if isinstance(value, date):
            return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    return None


def _parse(text: str, day_first: bool) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    day_first = day_first and _DAY_AND_MONTH.match(text) is not None
    # dateutil takes what a text lacks from `default`, so two defaults show whether it lacks anything.
    one: datetime
    one, other = (
        parser.parse(text[:100], default=datetime(*start), dayfirst=day_first, tzinfos=_offset)
        for start in ((2000, 1, 1), (2004, 3, 3))
    )
    if one != other:
        raise ValueError("not a whole date")
    return one


def _offset(zone: str | None, offset_s: int | None) -> int:
    if zone and offset_s is None:
        raise ValueError("a zone's abbreviation has several meanings")
    return offset_s or 0


def _is_day_first(table: Table, name: str | None, cells: list[object]) -> bool:
    """Whether 03/04/2024 is in April, judged by the other dates."""
    dates = {row: found for row, cell in enumerate(cells) if (found := _DAY_AND_MONTH.match(str(cell)))}
    if not dates:
        return False
    others = [found for row in table.rows for cell in row if (found := _DAY_AND_MONTH.match(str(cell).strip()))]
    day_first = any(int(found[1]) > 12 for found in others) or all(found[2] == "." for found in dates.values())
    month_first = any(int(found[3]) > 12 for found in others)
    if day_first == month_first:
        for row, found in dates.items():
            if int(found[1]) != int(found[3]):
                raise table.fault(row, name, f"whose day and month could be either way round; {_ADVICE}")
    return day_first
