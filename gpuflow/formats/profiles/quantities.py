"""Numbers and units, as either profiler prints them in any locale."""

import re
from collections.abc import Iterable

from gpuflow.errors import InputError
from gpuflow.formats import numerals
from gpuflow.formats.profiles.readings import Cell

_LARGEST = 1e30
_UNKNOWN = re.compile(r"(\(!\) *)?([-+]?(nan|inf)|n/?a|#n/a|null|no data|error|-|<\w+>)\W*", re.IGNORECASE)
#: nvprof's utilisations, in tenths.
_LEVEL = re.compile(r"(?:Idle|Low|Mid|High|Max) \((\d\d?)\)")
_QUANTITY = re.compile(r"\+?(?P<digits>[.,]?\d[\d.,]*)(?P<exponent>[eE][-+]?\d+)? ?(?P<unit>[%A-Za-zµμ/]*)")

_TIME = re.compile(r"(?P<prefix>[nuµμm]?)(s|sec|second)")
_FRACTIONS = {"": 1.0, "m": 1e-3, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "n": 1e-9}
_AMOUNT = re.compile(
    r"(?P<prefix>[KMGTP]?)(?P<binary>i?)(?P<base>B|bytes?|inst|cycle|sector|thread|warp|block|register|request|SM)"
)


def unit_scale(unit: str) -> float | None:
    """What one of `unit` is in seconds, bytes or shares of one. None if it is no unit."""
    if unit in ("", "%"):
        return 0.01 if unit else 1.0
    amount, _, per = unit.partition("/")
    scale, per_scale = _simple_scale(amount), _simple_scale(per) if per else 1.0
    return scale / per_scale if scale and per_scale else None


def _simple_scale(unit: str) -> float | None:
    if time := _TIME.fullmatch(unit):
        return _FRACTIONS[time["prefix"]]
    if amount := _AMOUNT.fullmatch(unit):
        # ncu's Kbyte is 1000 bytes, and nvprof's KB is 1024.
        step = 1024.0 if amount["binary"] or amount["base"] == "B" else 1000.0
        return step ** " KMGTP".index(amount["prefix"] or " ")
    return None


def decimal_mark(cells: Iterable[Cell], tool: str) -> str:
    """The mark that a profile's numbers show, between them."""
    witnesses: dict[str, Cell] = {}
    doubtful = "."
    for cell in cells:
        quantity = _quantity(cell)
        digits = quantity["digits"] if quantity else ""
        if numerals.is_ambiguous(digits):
            # ncu never prints three decimals, and nvprof never groups thousands.
            doubtful = "," if ("." in digits) == (tool == "ncu") else "."
            continue
        marks = numerals.possible_marks(digits)
        if len(marks) == 1:
            witnesses.setdefault(marks[0], cell)
    if len(witnesses) > 1:
        first, second = (f"{cell.text[:40]!r} on line {cell.line}" for cell in witnesses.values())
        raise InputError(f"the profile mixes decimal marks: {first} and {second}; export it again with LC_ALL=C")
    return next(iter(witnesses), doubtful)


def value_of(cell: Cell, mark: str, *, needs_unit: bool = False) -> float | None:
    """The value in base units, or None where the profiler measured nothing."""
    if _UNKNOWN.fullmatch(cell.text):
        return None
    if level := _LEVEL.fullmatch(cell.text):
        return int(level[1]) / 10
    where = f"line {cell.line} of the profile"
    quantity = _quantity(cell)
    if not quantity or mark not in numerals.possible_marks(quantity["digits"]):
        raise InputError(f"{where} has {cell.text[:40]!r} where a number of 0 or more belongs")
    unit = quantity["unit"] or cell.unit
    if needs_unit and not unit:
        raise InputError(f"{where} has a time with no unit; keep the row of units below the header")
    if (scale := unit_scale(unit)) is None:
        raise InputError(f"{where} has the unknown unit {unit[:40]!r}")
    digits = numerals.as_python(quantity["digits"], mark)
    if (value := float(digits + (quantity["exponent"] or "")) * scale) > _LARGEST:
        raise InputError(f"{where} has {cell.text[:40]!r}, which is too large to be a measurement")
    return value


def _quantity(cell: Cell) -> re.Match[str] | None:
    # With --print-metric-instances, the parts follow the whole in brackets.
    return _QUANTITY.fullmatch(numerals.without_gaps(cell.text.partition(" (")[0]))
