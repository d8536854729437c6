"""Readings in; a row of `kernels` out for each kernel name, launch shape and model of device."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from gpuflow.errors import InputError
from gpuflow.formats.profiles.metrics import counters_from
from gpuflow.formats.profiles.quantities import decimal_mark, value_of
from gpuflow.formats.profiles.readings import Reading, Scope
from gpuflow.records import Row

_LARGEST_COUNT = 2**53
#: A spreadsheet saves 8.0 as 8, 8,0 or 8.00.
_CAPABILITY = re.compile(r"(\d+)(?:[.,](\d)0*)?")


@dataclass
class _Measured:
    reading: Reading
    launches: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    compute_capability: str
    #: Per launch.
    values: dict[str, float]


def kernel_rows(tool: str, readings: list[Reading]) -> list[Row]:
    mark = decimal_mark((cell for reading in readings for cell in reading.cells.values()), tool)
    by_name = defaultdict(list)
    for reading in readings:
        by_name[reading.name].append(_measure(reading, mark))
    return [row for kernel in by_name.values() for row in _rows_of_kernel(tool, kernel)]


def _measure(reading: Reading, mark: str) -> _Measured:
    values = {}
    for name, cell in reading.cells.items():
        if (value := value_of(cell, mark, needs_unit=name in ("duration_s", "total_s"))) is not None:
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
        printed = _CAPABILITY.fullmatch(reading.compute_capability)
        capability = f"{printed[1]}.{printed[2] or 0}" if printed else ""
    grid, block = (_pop_shape(name, values, reading) for name in ("grid", "block"))
    return _Measured(reading, launches, grid, block, capability, values)


def _pop_shape(name: str, values: dict[str, float], reading: Reading) -> tuple[int, ...]:
    """Three dimensions; their product alone where the profile has no more; or nothing."""
    dimensions = [values.pop(f"{name}_{axis}", 0) for axis in "xyz"]
    product = [values.pop(f"{name}_size", 0)]
    known = next((sizes for sizes in (dimensions, product) if min(sizes) >= 1), [])
    return tuple(_count(size, reading) for size in known)


def _count(value: float, reading: Reading) -> int:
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
        elif measured.reading.scope == Scope.COUNTERS:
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
    if group[0].reading.scope != Scope.COUNTERS:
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
