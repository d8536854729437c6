"""What every layout is reduced to, and from that a row of `kernels` for each name, launch shape and model of device."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import NamedTuple, TypeAlias

from gpuflow.errors import InputError
from gpuflow.formats.profiles.metrics import counters_from
from gpuflow.formats.quantities import BINARY_SIZES, BadQuantity, marks_shown, measure, number, prefixed, terms
from gpuflow.records import Row

#: A line's number and its text.
Line: TypeAlias = tuple[int, str]

#: The whole numbers that a float holds exactly.
_LARGEST_COUNT = 2**53
#: Above any counter of 64 bits, and far enough below a float's range for sums and products.
_LARGEST_VALUE = 1e30
_UNMEASURED = re.compile(r"(\(!\) *)?([-+]?(nan|inf)|n/?a|#n/a|null|no data|error|-|<\w+>)\W*", re.IGNORECASE)
#: nvprof's utilisations, in tenths.
_LEVEL = re.compile(r"(?:Idle|Low|Mid|High|Max) \((\d\d?)\)")

_FRACTIONS = {"": 1.0, "m": 1e-3, "u": 1e-6, "μ": 1e-6, "n": 1e-9}
_TIMES = {prefix + name: scale for prefix, scale in _FRACTIONS.items() for name in ("s", "sec", "second")}
_THINGS = dict.fromkeys(
    ("byte", "bytes", "inst", "cycle", "sector", "thread", "warp", "block", "register", "request", "sm"), 1.0
)
# nvprof's KB is 1024 bytes, and ncu's Kbyte is 1000.
_AMOUNTS = (
    _TIMES
    | BINARY_SIZES
    | _THINGS
    | {unit: scale for name in _THINGS for unit, scale in prefixed(name, 1000.0).items()}
)
#: In seconds, bytes or shares of one.
UNITS = (
    {"": 1.0, "%": 0.01}
    | _AMOUNTS
    | {
        f"{unit}/{per}": scale / per_scale
        for unit, scale in _AMOUNTS.items()
        for per, per_scale in (_TIMES | _THINGS).items()
    }
)


class PrintedValue(NamedTuple):
    """A value as printed. Only the whole file shows whether 1.024 is about one or about a thousand."""

    text: str
    unit: str
    line: int

    @property
    def quantity(self) -> str:
        """With ncu's --print-metric-instances, the parts follow the whole in brackets."""
        return self.text.partition(" (")[0]


class TableScope(IntEnum):
    """nvprof can print several tables of the same launches. A kernel's are counted from its lowest scope alone."""

    LAUNCHES = 0
    TOTALS = 1
    COUNTERS = 2


@dataclass
class KernelReading:
    """One launch of a kernel, or the mean of several."""

    name: str
    scope: TableScope = TableScope.LAUNCHES
    #: By the names in `metrics`. The first value under a name stands.
    cells: dict[str, PrintedValue] = field(default_factory=dict)
    device: str = ""
    compute_capability: str = ""
    #: Which table of the file it is from.
    table: int = 0

    def add(self, name: str | None, cell: PrintedValue) -> None:
        if name and cell.text:
            self.cells.setdefault(name, cell)

    def add_shape(self, name: str, text: str, line: int) -> None:
        """Add a `grid` or a `block`: three dimensions in brackets, or their product."""
        if text.startswith("("):
            for axis, size in zip("xyz", re.split(r",? +", text.strip("() ")), strict=False):
                self.add(f"{name}_{axis}", PrintedValue(size, "", line))
        else:
            self.add(f"{name}_size", PrintedValue(text, "", line))


def cut_short(line: int) -> InputError:
    return InputError(f"line {line} of the profile has fewer columns than its header; was the file cut short?")


@dataclass
class _Measured:
    reading: KernelReading
    launches: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    compute_capability: str
    #: Per launch.
    values: dict[str, float]


def kernel_rows(tool: str, readings: list[KernelReading]) -> list[Row]:
    mark = _decimal_mark([cell for reading in readings for cell in reading.cells.values()], tool)
    by_name = defaultdict(list)
    for reading in readings:
        by_name[reading.name].append(_measure(reading, mark))
    return [row for kernel in by_name.values() for row in _rows_of_kernel(tool, kernel)]


def _decimal_mark(cells: list[PrintedValue], tool: str) -> str:
    """The mark that a profile's numbers show, between them."""
    examples = {mark: cell for cell in reversed(cells) for mark in marks_shown(cell.quantity)}
    if len(examples) > 1:
        first, second = (f"{cell.text[:40]!r} on line {cell.line}" for cell in examples.values())
        raise InputError(f"the profile mixes decimal marks: {first} and {second}; export it again with LC_ALL=C")
    # Where none shows it: ncu never prints three decimals, and nvprof never groups thousands.
    ambiguous = (term.digits for cell in cells for term in terms(cell.quantity) if term.is_ambiguous)
    return next(chain(examples, ("," if ("." in digits) == (tool == "ncu") else "." for digits in ambiguous)), ".")


def _value_of(cell: PrintedValue, mark: str, *, needs_unit: bool) -> float | None:
    """The value in base units, or None where the profiler measured nothing."""
    if _UNMEASURED.fullmatch(cell.text):
        return None
    if level := _LEVEL.fullmatch(cell.text):
        return int(level[1]) / 10
    where, bare = f"line {cell.line} of the profile", UNITS.get(cell.unit.lower())
    if bare is None:
        raise InputError(f"{where} has the unknown unit {cell.unit[:40]!r}")
    if needs_unit and not cell.unit and number(cell.quantity, lambda _: mark) is not None:
        raise InputError(f"{where} has a time with no unit; keep the row of units below the header")
    try:
        return measure(cell.quantity, UNITS, bare, lambda _: mark, _LARGEST_VALUE)
    except BadQuantity as problem:
        raise InputError(f"{where} has {cell.text[:40]!r}, {problem}") from None


def _measure(reading: KernelReading, mark: str) -> _Measured:
    values = {}
    for name, cell in reading.cells.items():
        if (value := _value_of(cell, mark, needs_unit=name in ("duration_s", "total_s"))) is not None:
            values[name] = value
    launches = _count(values.pop("launches", 1) + values.pop("device_launches", 0), reading)
    if launches < 1:
        raise InputError(f"the profile gives the kernel {reading.name[:60]!r} no launches")
    if "total_s" in values:
        values["duration_s"] = values.pop("total_s") / launches
    major, minor = values.pop("capability_major", None), values.pop("capability_minor", None)
    if major is not None and minor is not None:
        capability = f"{major:.0f}.{minor:.0f}"
    else:
        printed = number(reading.compute_capability, lambda _: mark)  # A spreadsheet saves 8.0 as 8, 8,0 or 8.00.
        capability = f"{printed:.1f}" if printed else ""
    grid, block = (_pop_shape(name, values, reading) for name in ("grid", "block"))
    return _Measured(reading, launches, grid, block, capability, values)


def _pop_shape(name: str, values: dict[str, float], reading: KernelReading) -> tuple[int, ...]:
    """Three dimensions; their product alone where the profile has no more; or nothing."""
    dimensions = [values.pop(f"{name}_{axis}", 0) for axis in "xyz"]
    product = [values.pop(f"{name}_size", 0)]
    known = next((sizes for sizes in (dimensions, product) if min(sizes) >= 1), [])
    return tuple(_count(size, reading) for size in known)


def _count(value: float, reading: KernelReading) -> int:
    if value > _LARGEST_COUNT:
        raise InputError(f"the profile gives the kernel {reading.name[:60]!r} the impossible count {value:g}")
    return round(value)


def _rows_of_kernel(tool: str, kernel: list[_Measured]) -> list[Row]:
    scope = min(measured.reading.scope for measured in kernel)
    shapes = defaultdict(list)
    shapeless = defaultdict(list)
    for measured in kernel:
        if measured.reading.scope == scope:
            key = (measured.grid, measured.block, measured.reading.device, measured.compute_capability)
            shapes[key].append(measured)
        elif measured.reading.scope == TableScope.COUNTERS:
            shapeless[measured.reading.device].append(measured)
    # nvprof measures counters in runs of their own, and prints no launch shape with them.
    counters = {device: _means(group) for device, group in shapeless.items()}
    only_device = next(iter(counters)) if len(counters) == 1 else ""
    rows = []
    for group in shapes.values():
        device = group[0].reading.device or only_device
        row = _row(tool, group, device, counters.get(device, {}) | _means(group))
        if device in counters and len(shapes) > 1:
            row["extra"]["counters_span_shapes"] = True
        rows.append(row)
    return rows


def _means(group: list[_Measured]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    launches: Counter[str] = Counter()
    for measured in group:
        for name, value in measured.values.items():
            sums[name] += value * measured.launches
            launches[name] += measured.launches
    return {name: total / launches[name] for name, total in sums.items()}


def _tidy(value: float) -> float:
    """Twelve digits keep what was printed, and none of the noise of scaling and adding."""
    return float(f"{value:.12g}")


def _launches(group: list[_Measured]) -> int:
    if group[0].reading.scope != TableScope.COUNTERS:
        return sum(measured.launches for measured in group)
    # Each table of counters goes over the same launches again.
    by_table: Counter[int] = Counter()
    for measured in group:
        by_table[measured.reading.table] += measured.launches
    return max(by_table.values())


def _row(tool: str, group: list[_Measured], device: str, values: dict[str, float]) -> Row:
    first = group[0]
    launches = _count(_launches(group), first.reading)
    duration_s = values.pop("duration_s", None)
    registers = values.pop("registers", None)
    shared_bytes = values.pop("static_shared_bytes", math.nan) + values.pop("dynamic_shared_bytes", math.nan)
    occupancy = values.pop("theoretical_occupancy", None)
    extra = {
        "device_name": device,
        "compute_capability": first.compute_capability,
        "multiprocessors": _count(values.pop("multiprocessors", 0), first.reading),
    }
    return {
        "name": first.reading.name,
        "grid": list(first.grid) or None,
        "block": list(first.block) or None,
        "registers": None if registers is None else _count(registers, first.reading),
        "shared_memory_bytes": None if math.isnan(shared_bytes) else _count(shared_bytes, first.reading),
        "launches": launches,
        "duration_s": None if duration_s is None else _tidy(duration_s * launches),
        "theoretical_occupancy": None if occupancy is None else _tidy(occupancy),
        "method": tool,
        "counters": {name: _tidy(value) for name, value in counters_from(values).items()},
        "extra": {name: value for name, value in extra.items() if value},
    }
