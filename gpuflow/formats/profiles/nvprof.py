"""nvprof's summary, GPU trace, metrics and events. Its text and its CSV hold the same tables."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuflow.formats.profiles.kernels import KernelReading, Line, PrintedValue, TableScope, cut_short
from gpuflow.formats.profiles.metrics import metric_label, our_name
from gpuflow.formats.tables import Header, find_header

#: Each kind of table, by the columns that mark it.
_LAYOUTS = [
    (TableScope.LAUNCHES, {"duration", "grid size", "block size", "name"}),
    (TableScope.LAUNCHES, {"duration", "grid x", "block x", "name"}),
    (TableScope.TOTALS, {"time(%)", "time", "avg", "min", "max", "name"}),
    (TableScope.COUNTERS, {"invocations", "metric name", "avg"}),
    (TableScope.COUNTERS, {"invocations", "event name", "avg"}),
    (TableScope.COUNTERS, {"device", "context", "stream", "kernel"}),
]
_COLUMNS = {
    "duration": "duration_s",
    "time": "total_s",
    "calls": "launches",
    "calls (host)": "launches",
    "calls (device)": "device_launches",
    "invocations": "launches",
    "regs*": "registers",
    "ssmem*": "static_shared_bytes",
    "static smem": "static_shared_bytes",
    "dsmem*": "dynamic_shared_bytes",
    "dynamic smem": "dynamic_shared_bytes",
    **{f"{shape} {axis}": f"{shape}_{axis}" for shape in ("grid", "block") for axis in "xyz"},
}
#: Every header has one. Most lines have none, and are not split.
_HEADER_WORD = re.compile("duration|time|invocations|context")
_COLUMN_GAP = re.compile(r"\s{2,}|\t")
_SECTION = re.compile(r'"?=+\d*=+ +(?P<title>[\w ]+ (?:result|calls)):')
#: The other sections repeat kernels by NVTX range, or list API calls and page faults.
_KERNEL_SECTIONS = {"Profiling result", "Event result", "Metric result", "Trace result"}
_TEXT_CONTEXT = re.compile(r'\s*(?:Device "(?P<device>.*)"|Kernel: (?P<kernel>.*))\s*')
_TEXT_TYPE = re.compile(r"\s*(?P<type>[A-Za-z][\w ()]{0,30}): +(?=\d)")
_TEXT_TIME = re.compile(r"[\d.]+(%|[num]?s)")
_LAUNCH_ID = re.compile(r" \[\d+\]$")
_DEVICE_INDEX = re.compile(r" \(\d+\)$")


def is_header(line: str) -> bool:
    return _NvprofTable.from_header(line, 0) is not None


def read(lines: Sequence[Line]) -> list[KernelReading]:
    tables: list[_NvprofTable] = []
    table, wanted = None, True
    for number, line in lines:
        if section := _SECTION.match(line):
            table, wanted = None, section["title"] in _KERNEL_SECTIONS
        elif wanted and (new_table := _NvprofTable.from_header(line, number)):
            tables.append(table := new_table)
        elif table:
            table.add_line(line, number)
    return [reading for table in tables for reading in table.readings.values()]


def _scope_of(headings: list[str]) -> TableScope | None:
    columns = set(map(metric_label, headings))
    return next((scope for scope, marks in _LAYOUTS if marks <= columns), None)


@dataclass
class _NvprofTable:
    scope: TableScope
    columns: list[str]
    #: None for text.
    csv_header: Header | None
    header_line: int
    readings: dict[object, KernelReading] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    #: Text gives the device, the kernel and the type of activity once for the rows that follow.
    context: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_header(cls, line: str, number: int) -> "_NvprofTable | None":
        if not _HEADER_WORD.search(line.lower()):
            return None
        csv_header = find_header(line, lambda headings: _scope_of(headings) is not None)
        headings = csv_header.headings if csv_header else _COLUMN_GAP.split(line)
        scope = _scope_of(headings)
        return None if scope is None else cls(scope, [*map(metric_label, headings)], csv_header, number)

    def add_line(self, line: str, number: int) -> None:
        row = self._csv_row(line, self.csv_header, number) if self.csv_header else self._text_row(line, number)
        name = _LAUNCH_ID.sub("", row.get("kernel") or row.get("name", ""))
        # Copies, page faults and markers are listed with the kernels, in square brackets.
        if not name or name.startswith("[") or row.get("type", "GPU activities") != "GPU activities":
            return
        device = row.get("device", "")
        metric = row.get("metric name") or row.get("event name")
        reading = self.readings.setdefault(
            (device, name) if metric else number,
            KernelReading(name, self.scope, device=_DEVICE_INDEX.sub("", device), table=self.header_line),
        )
        for column, text in row.items():
            cell = PrintedValue(text, self.units.get(column, ""), number)
            if column in ("grid size", "block size"):
                reading.add_shape(column.removesuffix(" size"), text, number)
            elif metric and column == "avg":
                reading.add(our_name(metric), cell)
            else:
                reading.add(_COLUMNS.get(column) or our_name(column), cell)

    def _csv_row(self, line: str, header: Header, number: int) -> dict[str, str]:
        cells = header.cells_of(line, number)
        row = dict(zip(self.columns, cells, strict=False))
        if not any(cell[:1].isdigit() for cell in cells):
            if not self.units and not self.readings and not (row.get("kernel") or row.get("name")):
                self.units = {column: unit for column, unit in row.items() if unit and line.count(header.delimiter) > 3}
            return {}
        # Rows of markers and page faults may stop at their name; a row of metrics needs every column.
        if "name" in row or len(cells) >= len(self.columns):
            return row
        if len(cells) > 3 and '"' in line and "[" not in line:
            raise cut_short(number)
        return {}

    def _text_row(self, line: str, number: int) -> dict[str, str]:
        if context := _TEXT_CONTEXT.fullmatch(line):
            self.context |= {name: value.strip() for name, value in context.groupdict().items() if value}
            return {}
        columns = [column for column in self.columns if column != "type"]
        if "type" in self.columns and (activity := _TEXT_TYPE.match(line)):
            self.context["type"] = activity["type"]
            line = line[activity.end() :]
        cells = _COLUMN_GAP.split(line.strip(), maxsplit=len(columns) - 1)
        row = dict(zip(columns, cells, strict=False))
        if len(cells) == len(columns):
            is_numbered = all(row[name][:1].isdigit() for name in ("start", "time", "invocations") if name in row)
            return self.context | row if is_numbered and row.get("context", "-")[:1] in "-0123456789" else {}
        if len(cells) > 2 and _TEXT_TIME.fullmatch(cells[0]) and _TEXT_TIME.fullmatch(cells[1]) and "[" not in line:
            raise cut_short(number)
        return {}
