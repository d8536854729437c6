"""Bokeh figures. Users' text goes only into tooltips: Bokeh would read it as TeX in a title or a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from bokeh.document import Document
from bokeh.models import BoxZoomTool, ColumnDataSource, DataRange1d, HoverTool
from bokeh.plotting import figure
from bokeh.resources import Resources
from markupsafe import Markup

from gpuflow.analysis.columns import Floats, Positions, highest
from gpuflow.analysis.vocabulary import memory_words

COLOURS = {"used": "#2b6cb0", "leased": "#bcd7f2", "stored": "#9aa5b1", "capacity": "#c53030"}
#: A capacity more than this many times what was used is not drawn: it would flatten the rest.
FARTHEST_CAPACITY = 10
_FONT = "Inter, system-ui, sans-serif"
_LABEL_COLOUR = "#52606d"
#: A gap is this many times the usual time between samples.
_GAP_STEPS = 4


class AxisUnit(NamedTuple):
    name: str
    scale: float


SECONDS = AxisUnit("s", 1)


def size_unit(largest_bytes: float | None) -> AxisUnit:
    units = (AxisUnit("GB", 1e9), AxisUnit("MB", 1e6), AxisUnit("kB", 1e3))
    return next((unit for unit in units if (largest_bytes or 1e7) >= 2 * unit.scale), AxisUnit("B", 1))


def bokeh_js() -> Markup:
    return Markup(Resources(mode="inline", components=["bokeh"], log_level="warn").render_js())


def as_json(figures: Mapping[str, figure]) -> dict[str, object]:
    """For `draw` in charts.js. They make one document, so that they can share a range."""
    document = Document()
    with document.models.freeze():
        for chart in figures.values():
            document.add_root(chart)
    return {
        "content": document.to_json(deferred=False),
        "elements": {chart.id: name for name, chart in figures.items()},
    }


def zoom_together(timed: Sequence[figure]) -> None:
    for chart in timed[1:]:
        chart.x_range = timed[0].x_range


def add_tooltip(chart: figure, marks: Any, rows: Sequence[tuple[str, str, str]], *, follows_time: bool = False) -> None:
    """Each row is a label, a column, and its unit unless it holds text. Bokeh finds the marks, and charts.js tells."""
    mode: Literal["vline", "mouse"] = "vline" if follows_time else "mouse"
    chart.add_tools(HoverTool(tooltips=None, tags=[*map(list, rows)], renderers=[marks], mode=mode, visible=False))


def blank(x_label: str, y_label: str, *, height: int, tools: str = "xbox_zoom,xpan,reset", **options: Any) -> figure:
    chart = figure(
        x_axis_label=x_label, y_axis_label=y_label, height=height, sizing_mode="stretch_width", tools=tools, **options
    )
    chart.update(outline_line_color=None, min_border_left=60)
    chart.toolbar.update(logo=None, autohide=True, active_drag=chart.select_one({"type": BoxZoomTool}))
    for grid in chart.grid:
        grid.update(grid_line_color="#edf0f3")
    for axis in chart.axis:
        axis.update(
            axis_line_color="#cbd2d9",
            major_tick_line_color="#cbd2d9",
            minor_tick_line_color=None,
            major_label_text_font=_FONT,
            major_label_text_color=_LABEL_COLOUR,
            axis_label_text_font=_FONT,
            axis_label_text_color=_LABEL_COLOUR,
            axis_label_text_font_size="12px",
            axis_label_text_font_style="normal",
        )
    return chart


def over_time(y_label: str, time_unit: AxisUnit, *, height: int = 220) -> figure:
    return blank(
        f"time since the run began ({time_unit.name})",
        y_label,
        height=height,
        x_range=DataRange1d(range_padding=0),
        y_range=DataRange1d(start=0),
    )


@dataclass(frozen=True)
class MemoryTrace:
    times_s: Floats
    used_bytes: Floats
    #: Leases and stored results together, which is what the ledger holds against the capacity.
    promised_bytes: Floats
    resident_bytes: Floats
    capacity_bytes: Floats

    @classmethod
    def from_samples(cls, times_s: Floats, columns: Mapping[str, Floats], *, most_points: int) -> "MemoryTrace":
        """Where there are too many samples, each point is the highest of those it stands for, so no peak is lost."""
        order, times_s = _held_across_gaps(times_s)
        firsts = np.arange(len(order))
        if len(order) > most_points:
            firsts = np.unique(np.searchsorted(times_s, np.linspace(times_s[0], times_s[-1], most_points)))

        def highest(values: Floats) -> Floats:
            return np.fmax.reduceat(values[order], firsts)

        return cls(
            times_s=times_s[firsts],
            used_bytes=highest(columns["used_bytes"]),
            promised_bytes=highest(columns["leased_bytes"] + np.nan_to_num(columns["resident_bytes"])),
            resident_bytes=highest(columns["resident_bytes"]),
            capacity_bytes=highest(columns["capacity_bytes"]),
        )


def _held_across_gaps(times_s: Floats) -> tuple[Positions, Floats]:
    """The samples to draw, and when. An idle device is not sampled, so the one before a gap is repeated at its end."""
    order = np.argsort(times_s, kind="stable")
    times_s = times_s[order]
    steps_s = np.diff(times_s)
    usual_s = float(np.median(steps_s)) if len(steps_s) else 0.0
    gaps = np.flatnonzero(steps_s > _GAP_STEPS * usual_s)
    return np.insert(order, gaps + 1, order[gaps]), np.insert(times_s, gaps + 1, times_s[gaps + 1] - usual_s)


def memory_columns(
    trace: MemoryTrace, capacity_bytes: float | None, time_unit: AxisUnit = SECONDS
) -> dict[str, Floats]:
    scale = size_unit(capacity_bytes).scale
    most_bytes = highest(np.fmax(trace.promised_bytes, trace.used_bytes)) or np.inf
    is_in_view = trace.capacity_bytes <= FARTHEST_CAPACITY * most_bytes
    return {
        "time": trace.times_s / time_unit.scale,
        "leased": trace.promised_bytes / scale,
        "used": trace.used_bytes / scale,
        "stored": trace.resident_bytes / scale,
        "capacity": trace.capacity_bytes / scale,
        "line": np.where(is_in_view, trace.capacity_bytes / scale, np.nan),
    }


def memory(
    trace: MemoryTrace, capacity_bytes: float | None, backend: str | None, time_unit: AxisUnit = SECONDS
) -> figure:
    unit = size_unit(capacity_bytes)
    whose = memory_words([backend] if backend in ("cuda", "host") else [])
    chart = over_time(f"{whose} ({unit.name})", time_unit)
    source = ColumnDataSource(dict(memory_columns(trace, capacity_bytes, time_unit)))
    for area in ("leased", "used", "stored"):
        chart.varea("time", 0, area, source=source, color=COLOURS[area])
    outline = chart.line("time", "used", source=source, color=COLOURS["used"])
    chart.line("time", "line", source=source, color=COLOURS["capacity"], line_dash="dashed", line_width=1.5)
    labels = {"capacity": "capacity", "leased": "leased and stored", "used": "used", "stored": "stored"}
    add_tooltip(chart, outline, [(label, column, unit.name) for column, label in labels.items()], follows_time=True)
    return chart
