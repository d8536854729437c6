"""Nsight Compute's exports.

Its CSV has a row for each metric (the details page, and summaries) or for each launch (the raw page). Its text has a
heading for each launch or summary, and below it a line for each metric.
"""

import re
from collections.abc import Sequence

from gpuflow.errors import InputError
from gpuflow.formats.profiles import ncu_headings
from gpuflow.formats.profiles.kernels import UNITS, KernelReading, Line, PrintedValue, cut_short
from gpuflow.formats.profiles.metrics import metric_label, our_name
from gpuflow.formats.tables import Header, find_header

_DEVICE_NAME = "device__attribute_display_name"
#: Rows that agree in these describe the same launch, or the same summary of launches.
_IDENTITY = ("id", "process id", "host name", "kernel name", "block size", "grid size", "device", "device id")

_DEVICE_HEADING = re.compile(r"Device \d+, CC (\d+\.\d+)")
_VALUES_START = re.compile(r" (?=\d)")
_NUMBER = re.compile(r"\d{1,3}(?: \d{3})+(?:[.,]\d+)?|\S+")
_VALUES = re.compile(r"[\d.,' \u2019âÂ]+( \(.*)?")
_DEVICE_NAME_LINE = re.compile(r"(device__attribute_display_name) (.+)")


def is_header(line: str) -> bool:
    return _csv_header(line) is not None or ncu_headings.parse(line) is not None


def read(lines: Sequence[Line]) -> list[KernelReading]:
    return _read_csv(lines) + _read_text(lines)


def _csv_header(line: str) -> Header | None:
    return find_header(line, _are_csv_columns) if "kernel name" in line.lower() else None


def _are_csv_columns(headings: list[str]) -> bool:
    columns = set(map(metric_label, headings))
    is_long = "metric name" in columns and bool(columns & {"metric value", "average"})
    is_wide = {"id", "process id"} <= columns or any("__" in column for column in columns)
    return "kernel name" in columns and (is_long or is_wide)


def _read_csv(lines: Sequence[Line]) -> list[KernelReading]:
    tables: list[_NcuTable] = []
    for number, line in lines:
        if header := _csv_header(line):
            tables.append(_NcuTable(header))
        elif tables:
            tables[-1].add_row(line, number)
    return [reading for table in tables for reading in table.readings.values()]


def _add_metric(reading: KernelReading, metric: str, cell: PrintedValue) -> None:
    if metric_label(metric) == _DEVICE_NAME:
        reading.device = cell.text
    else:
        reading.add(our_name(metric, cell.unit), cell)


class _NcuTable:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.columns = [metric_label(heading) for heading in header.headings]
        self.readings: dict[object, KernelReading] = {}
        self.units: dict[str, str] = {}
        self.is_long = "metric name" in self.columns
        self.value = "average" if "average" in self.columns else "metric value"
        self.metrics = [name for name in self.columns if "__" in name and (name == _DEVICE_NAME or our_name(name))]
        if self.is_long and "metric unit" not in self.columns:
            raise InputError("the profile has no column named Metric Unit, so its values cannot be read")
        #: Rows end early where they have no rule's advice, but they reach these.
        self.needed = {"kernel name", *(["metric name", "metric unit", self.value] if self.is_long else self.metrics)}
        self.needed.update(name for name in _IDENTITY if name in self.columns)

    def add_row(self, line: str, number: int) -> None:
        row = dict(zip(self.columns, self.header.cells_of(line, number), strict=False))
        # What else ncu or the program prints has no number in these.
        is_numbered = all(row[name][:1].isdigit() for name in ("id", "process id") if name in row)
        if not self.needed <= row.keys():
            if is_numbered and line.startswith('"') and len(row) > 1:
                raise cut_short(number)
        elif not row["kernel name"]:
            self.units = self.units or {name: row[name] for name in self.metrics if row.get(name)}
        elif is_numbered:
            self._add_values(row, number)

    def _add_values(self, row: dict[str, str], number: int) -> None:
        key = tuple(map(row.get, _IDENTITY)) if self.is_long else number
        if (reading := self.readings.get(key)) is None:
            reading = self.readings[key] = KernelReading(row["kernel name"], compute_capability=row.get("cc", ""))
            reading.add("launches", PrintedValue(row.get("invocations", ""), "", number))
            for shape in ("grid", "block"):
                reading.add_shape(shape, row.get(f"{shape} size", ""), number)
        if self.is_long:
            _add_metric(reading, row["metric name"], PrintedValue(row[self.value], row["metric unit"], number))
        else:
            for name in self.metrics:
                unit = self.units.get(name, "%" if "pct" in name else "")
                _add_metric(reading, name, PrintedValue(row[name], unit, number))


def _read_text(lines: Sequence[Line]) -> list[KernelReading]:
    readings: list[KernelReading] = []
    capability = ""
    for number, line in lines:
        if device := _DEVICE_HEADING.fullmatch(line):
            capability = device[1]
        elif heading := ncu_headings.parse(line):
            readings.append(_start(heading, capability, number))
        elif readings:
            _add_line(readings[-1], " ".join(line.split()), number)
    return readings


def _start(heading: ncu_headings.Heading, capability: str, number: int) -> KernelReading:
    name, facts = heading
    if not name:
        raise InputError(f"line {number} is the end of a kernel's heading, and its name is not above it")
    reading = KernelReading(name, compute_capability=facts.get("CC", capability))
    reading.add("launches", PrintedValue(facts.get("Invocations", ""), "", number))
    reading.add_shape("grid", facts.get("Grid Size", ""), number)
    reading.add_shape("block", facts.get("Block Size", ""), number)
    return reading


def _add_line(reading: KernelReading, line: str, number: int) -> None:
    """Take a metric's name, its unit if it has one, and its value. Rules' prose has no such form."""
    if device := _DEVICE_NAME_LINE.fullmatch(line):
        _add_metric(reading, device[1], PrintedValue(device[2], "", number))
        return
    metric, *rest = _VALUES_START.split(line, maxsplit=1)
    if not rest:
        return
    values, unit = rest[0], ""
    if our_name(metric) is None:
        metric, _, unit = metric.rpartition(" ")
    if unit.lower() not in UNITS or not (unit or _VALUES.fullmatch(values)):
        return
    if "launches" in reading.cells:  # minimum, maximum and average
        values = (values.split() if values.count(" ") == 2 else _NUMBER.findall(values))[-1]
    _add_metric(reading, metric, PrintedValue(values, unit, number))
