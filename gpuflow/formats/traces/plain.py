"""Any table with a kind and a peak for each task. Its other columns are the task's features."""

import json
import math
import re
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, get_args

from gpuflow.errors import InputError
from gpuflow.formats.columns import TaskTable, label
from gpuflow.formats.quantities import DECIMAL_SIZES, LARGEST, SECONDS
from gpuflow.formats.traces import TracedTask, rows_from
from gpuflow.records import ATTEMPTS, MAX_USAGE_POINTS, Row, Status

SOURCE = "table"

KINDS = ("kind", "rule", "process", "function", "task", "name")
_SIZE_UNIT, _TIME_UNIT = (f"(?:in)?(?P<unit>{'|'.join(units)})?" for units in (DECIMAL_SIZES, SECONDS))
_PEAK = re.compile(f"(?:peak(?:gpu)?(?:memory|mem|rss)?|max(?:gpu)?(?:memory|mem|rss)){_SIZE_UNIT}")
_INPUT = re.compile(f"input(?:size(?=.)|(?=.*b)){_SIZE_UNIT}")
_DURATION = re.compile(f"(?:duration|runtime|elapsed){_TIME_UNIT}")
_TIMES = {"ready_at": "readyat", "started_at": "startedat", "ended_at": "endedat"}
_STATUSES = {
    **{status: status for status in get_args(Status)},
    **dict.fromkeys(("completed", "success", "succeeded", "done"), "ok"),
    **dict.fromkeys(("failed", "failure"), "error"),
    **dict.fromkeys(("canceled", "aborted"), "cancelled"),
    "outofmemory": "oom",
}
#: They number or describe the rows, or are results.
_NO_FEATURES = re.compile(
    r"|seq|id|index|row|unnamed\d*|indexlevel\d|notes?|comments?|remarks?|description|ts|usedbytes"
)
_OWN_COLUMNS = frozenset(map(label, ATTEMPTS.names))


def is_header(labels: Collection[str]) -> bool:
    """A kind can come from the command line, so the peak is what marks such a table."""
    return any(_PEAK.fullmatch(name) for name in labels)


def is_explicit(labels: Collection[str]) -> bool:
    """Whether the peak's heading gives its unit, as no other tool's does."""
    return any((peak := _PEAK.fullmatch(name)) and peak["unit"] for name in labels)


def read(table: TaskTable) -> list[TracedTask]:
    kind = table.first_of(*KINDS)
    peak, peak_unit = _measured(table, _PEAK, DECIMAL_SIZES, "peakbytes")
    size, size_unit = _measured(table, _INPUT, DECIMAL_SIZES, "inputbytes")
    duration, duration_unit = _measured(table, _DURATION, SECONDS, "durations")
    rows = rows_from(
        kind=table.texts(kind),
        **{name: table.texts(label(name)) for name in ("key", "error", "worker", "kind_version", "backend")},
        **{name: table.moments(column) for name, column in _TIMES.items()},
        attempt=table.counts("attempt"),
        status=_statuses(table),
        peak_bytes=table.sizes(peak, DECIMAL_SIZES, peak_unit),
        peak_is_lower_bound=(cell in (True, 1) or None for cell in table.values("peakislowerbound")),
        input_bytes=table.sizes(size, DECIMAL_SIZES, size_unit),
        duration_s=table.seconds(duration, duration_unit),
        energy_j=table.reals("energyj"),
        features=_features(table, {kind, peak, size, duration}, peak),
        usage=_usages(table),
    )
    if "rss" in (peak or ""):
        rows = [row | {"backend": row["backend"] or "host"} for row in rows]
    # Two tasks can agree in all their figures, but hardly in when they ran as well.
    return [
        TracedTask(row, (row["key"], row["started_at"], row["ended_at"], row["peak_bytes"], row["duration_s"]))
        if row["started_at"] or row["ended_at"]
        else TracedTask(row)
        for row in rows
    ]


def _measured(
    table: TaskTable, form: re.Pattern[str], units: Mapping[str, float], usual: str
) -> tuple[str | None, float | None]:
    """The column of a quantity, and the unit that its heading gives."""
    found = {name: match["unit"] for name in table.labels if (match := form.fullmatch(name))}
    if usual not in found and len(found) > 1:
        first, second, *_ = map(table.heading, found)
        raise InputError(f"the columns {first!r} and {second!r} give the same quantity; remove one")
    name = usual if usual in found else next(iter(found), None)
    return name, units.get(found[name]) if name else None


def _statuses(table: TaskTable) -> list[str]:
    statuses = []
    for row, text in enumerate(table.texts("status")):
        if (status := _STATUSES.get(label(text or "ok"))) is None:
            raise table.fault(row, "status", f"which is none of {', '.join(get_args(Status))}")
        statuses.append(status)
    return statuses


def _features(table: TaskTable, taken: set[str | None], peak: str | None) -> list[Row]:
    # A parameter's name keeps its capitals, unless they are only the style of the whole header.
    keeps_case = table.heading(peak)[0].islower()
    features = [dict(given or {}) for given in _nested(table, "features", dict)]
    for heading, column in zip(table.headings, table.labels, strict=True):
        is_marked = re.match(r"[pP][_ -]", heading) is not None
        is_other = column in taken or column in _OWN_COLUMNS or _NO_FEATURES.fullmatch(column)
        if is_marked or not (is_other or _PEAK.fullmatch(column) or _DURATION.fullmatch(column)):
            name = re.sub(r"[\s-]+", "_", heading[2:] if is_marked else heading)
            for of_task, value in zip(features, table.values(column), strict=True):
                if value is not None:
                    of_task[name if keeps_case else name.lower()] = value
    return [dict(sorted(of_task.items())) for of_task in features]


def _nested(table: TaskTable, name: str, shape: type) -> list[Any]:
    """A column of lists or of dicts, which a text file holds as JSON."""
    cells = table.cells(name)
    for row, cell in enumerate(cells):
        try:
            cells[row] = json.loads(cell) if isinstance(cell, str) else cell
        except (ValueError, RecursionError):
            raise table.fault(row, name, "which is not JSON") from None
        if not isinstance(cells[row], shape | None):
            raise table.fault(row, name, f"which is not a JSON {'object' if shape is dict else 'list'}")
    return cells


def _usages(table: TaskTable) -> list[list[Row] | None]:
    has_series = {"ts", "usedbytes"} <= set(table.labels)
    columns = [_nested(table, name, list) for name in (("ts", "usedbytes") if has_series else ("usage",))]
    usages = []
    for row, lists in enumerate(zip(*columns, strict=True)):
        try:
            if has_series:
                points = list(zip(lists[0] or (), lists[1] or (), strict=True))
            else:
                points = [(point["t_s"], point["bytes"]) for point in lists[0] or ()]
            usages.append(_bounded(sorted((float(t_s), int(size)) for t_s, size in points)))
        except (TypeError, ValueError, KeyError, OverflowError):
            problem = "which does not give a time and a size of 0 or more for each point"
            raise table.fault(row, "usedbytes" if has_series else "usage", problem) from None
    return usages


def _bounded(points: list[tuple[float, int]]) -> list[Row] | None:
    """Neighbouring points are merged into their maximum."""
    if not all(0 <= t_s < math.inf and 0 <= size < LARGEST for t_s, size in points):
        raise ValueError
    count = min(len(points), MAX_USAGE_POINTS)
    edges = [len(points) * step // count for step in range(count + 1)] if count else []
    spans = (points[start:stop] for start, stop in pairwise(edges))
    return [{"t_s": span[0][0], "bytes": max(size for _, size in span)} for span in spans] or None
