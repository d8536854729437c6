"""The report's own figures. However large the run, each holds a bounded number of marks."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from bokeh.models import ColumnDataSource, FixedTicker, PlainText, Range1d
from bokeh.plotting import figure
from numpy.typing import NDArray

from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import Floats, highest, known, lowest
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.vocabulary import memory_words, peak_words, shortened
from gpuflow.units import UNKNOWN, format_seconds, format_size
from gpuflow.web import charts
from gpuflow.web.charts import AxisUnit

#: Each mark carries the text of its tooltip, so these bound the page's size.
MOST_BARS = 8000
MOST_DOTS = 4000
_LONGEST_TEXT = 80
#: Points along a time axis: about one for every two pixels.
_STEPS = 600
#: Red is kept for trouble.
_PALETTE = ("#2b6cb0", "#e69f00", "#2f9e77", "#9163c7", "#56b4e9", "#cc79a7", "#8c6d31", "#a3b83a")
OTHERS_COLOUR, TROUBLE_COLOUR = "#b4bcc6", "#d62728"


@dataclass(frozen=True)
class Palette:
    colours: Mapping[str, str]
    has_others: bool

    @classmethod
    def of(cls, functions: Sequence[str]) -> "Palette":
        """The first functions get a colour each."""
        distinct = list(dict.fromkeys(functions))
        return cls(dict(zip(distinct, _PALETTE, strict=False)), len(distinct) > len(_PALETTE))

    def for_each(self, attempts: Attempts) -> list[str]:
        colours = [self.colours.get(str(name), OTHERS_COLOUR) for name in attempts.function.names]
        return [colours[code] for code in attempts.function.codes.tolist()]


def time_unit(elapsed_s: float | None) -> AxisUnit:
    units = (AxisUnit("h", 3600), AxisUnit("min", 60))
    return next((unit for unit in units if (elapsed_s or 0) >= 4 * unit.scale), charts.SECONDS)


def task_bars(run: RecordedRun, timed: Attempts, palette: Palette, unit: AxisUnit) -> figure:
    """A bar for each attempt, in a band of lanes for each device."""
    starts_s, ends_s = timed.started_at - run.start_s, run.held_until_s[timed.positions] - run.start_s
    rows_of = dict(timed.device_id.groups())
    lanes, labels, borders = np.zeros(len(timed)), {}, [0]
    for device_id in [*run.devices, None]:
        if (rows := rows_of.get(device_id)) is not None:
            lanes[rows] = borders[-1] + free_lanes(starts_s[rows], ends_s[rows])
            borders.append(int(lanes[rows].max()) + 2)
            labels[(borders[-2] + borders[-1]) / 2 - 1] = PlainText(text=shortened(device_id or "none", 18))
    chart = charts.over_time("device", unit, height=min(max(70 + 14 * borders[-1], 150), 640))
    chart.y_range = Range1d(start=borders[-1] - 1, end=-1)
    chart.yaxis.update(ticker=FixedTicker(ticks=list(labels)), major_label_overrides=labels, major_tick_line_color=None)
    chart.ygrid.update(visible=False)
    chart.hspan(y=[border - 1 for border in borders[1:-1]], line_color="#cbd2d9")

    is_trouble = timed.has_failed | timed.status.is_in("restarted")
    data = {
        "left": starts_s / unit.scale,
        "right": ends_s / unit.scale,
        "lane": lanes.astype(np.float32),
        "colour": palette.for_each(timed),
        **_descriptions(timed),
        "took": [format_seconds(known(seconds)) for seconds in timed.duration_s.tolist()],
        "waited": [format_seconds(known(seconds)) for seconds in timed.waited_s.tolist()],
        "status": [timed.status.at(row) or UNKNOWN for row in range(len(timed))],
    }
    source = ColumnDataSource(data, name="tasks")
    # Without a line, a bar that is narrower than a pixel would not show.
    bars = chart.hbar("lane", 0.78, "right", "left", source=source, color="colour", fill_alpha=0.7, line_width=0.6)
    trouble = {"x": ends_s[is_trouble] / unit.scale, "y": lanes[is_trouble]}
    chart.scatter("x", "y", source=ColumnDataSource(trouble), marker="x", size=9, color=TROUBLE_COLOUR, line_width=2.5)
    _hover(chart, bars, "task", "function", "status", "took", "waited", "peak")
    return chart


def task_areas(run: RecordedRun, timed: Attempts, palette: Palette, unit: AxisUnit) -> figure:
    """For more attempts than could be told apart: how many of each function ran."""
    starts_s, ends_s = timed.started_at - run.start_s, run.held_until_s[timed.positions] - run.start_s
    edges_s = np.linspace(0, max(run.info.elapsed_s or 0, 1e-3), _STEPS + 1)
    times = (edges_s[:-1] + edges_s[1:]) / 2 / unit.scale
    chart = charts.over_time("tasks running", unit, height=280)
    layers = [(colour, timed.function.is_in(name)) for name, colour in palette.colours.items()]
    below = np.zeros(_STEPS)
    for colour, rows in [*layers, (OTHERS_COLOUR, ~timed.function.is_in(*palette.colours))]:
        above = below + mean_running(starts_s[rows], ends_s[rows], edges_s)
        chart.varea(times, below, above, color=colour, fill_alpha=0.85)
        below = above
    has_trouble = np.histogram(ends_s[timed.has_failed | timed.status.is_in("restarted")], edges_s)[0] > 0
    chart.scatter(times[has_trouble], 1.06 * below.max(), marker="x", size=7, color=TROUBLE_COLOUR, line_width=2)
    return chart


def predictions(predicted: Attempts, palette: Palette) -> figure:
    """Of too many, up to half of the dots are the worst shortfalls, and the rest are spread evenly."""
    if len(predicted) > MOST_DOTS:
        too_low = np.flatnonzero(predicted.is_too_low)
        worst = too_low[np.argsort((predicted.predicted_bytes - predicted.peak_bytes)[too_low])[: MOST_DOTS // 2]]
        spread = np.linspace(0, len(predicted) - 1, MOST_DOTS - len(worst)).astype(np.intp)
        predicted = predicted[np.union1d(worst, spread)]
    sizes_bytes = np.concatenate([predicted.predicted_bytes, predicted.peak_bytes])
    most_bytes = max(highest(sizes_bytes) or 0, 1)
    unit, whose = charts.size_unit(most_bytes), memory_words(predicted.backend.counts())
    # A logarithmic axis has no zero, and tiny tasks would take most of it: they are drawn at its edge.
    least_bytes = max(lowest(sizes_bytes) or 0, most_bytes / 1e4)
    ends = [least_bytes / 1.5 / unit.scale, most_bytes * 1.5 / unit.scale]
    chart = charts.blank(
        f"predicted upper bound ({unit.name})",
        f"measured peak, {whose} ({unit.name})",
        height=360,
        tools="box_zoom,pan,reset",
        x_axis_type="log",
        y_axis_type="log",
        x_range=tuple(ends),
        y_range=tuple(ends),
    )
    steps = (1, 2, 5) if ends[1] < 300 * ends[0] else (1,)
    ticks = [float(f"{step}e{power}") for power in range(-5, 8) for step in steps]
    ticks = [tick for tick in ticks if ends[0] <= tick <= ends[1]]
    for axis in chart.axis:
        axis.update(ticker=FixedTicker(ticks=ticks), major_label_overrides={tick: f"{tick:g}" for tick in ticks})
    chart.patch([ends[0], ends[1], ends[0]], [ends[0], ends[1], ends[1]], color=TROUBLE_COLOUR, alpha=0.04)
    chart.line(ends, ends, color=TROUBLE_COLOUR, line_dash="dashed", line_width=1.5)
    data = {
        "x": np.maximum(predicted.predicted_bytes, least_bytes) / unit.scale,
        "y": np.maximum(predicted.peak_bytes, least_bytes) / unit.scale,
        "colour": palette.for_each(predicted),
        "predicted": [format_size(size) for size in predicted.predicted_bytes.tolist()],
        **_descriptions(predicted),
    }
    dots = chart.scatter("x", "y", source=ColumnDataSource(data), size=7, color="colour", alpha=0.6)
    _hover(chart, dots, "task", "function", "predicted", "peak")
    return chart


def power(run: RecordedRun, device_id: str, unit: AxisUnit) -> figure:
    samples = run.samples_of(device_id)
    is_known = ~np.isnan(samples["power_w"])
    times_s, power_w = samples["time"][is_known] - run.start_s, samples["power_w"][is_known]
    firsts = np.arange(0, len(times_s), -(-len(times_s) // _STEPS))
    mean_w = np.add.reduceat(power_w, firsts) / np.diff(firsts, append=len(times_s))
    chart = charts.over_time("power (W)", unit, height=180)
    source = ColumnDataSource({"time": times_s[firsts] / unit.scale, "power": mean_w})
    chart.varea("time", 0, "power", source=source, color="#fbe3b3")
    line = chart.line("time", "power", source=source, color="#c77c02")
    charts.add_tooltip(chart, line, [("power", "power", "W")], follows_time=True)
    return chart


def _descriptions(attempts: Attempts) -> dict[str, list[str]]:
    peaks = zip(map(known, attempts.peak_bytes.tolist()), attempts.peak_is_lower_bound.tolist(), strict=True)
    return {
        "task": [shortened(key or UNKNOWN, _LONGEST_TEXT) for key in attempts.column("key").to_pylist()],
        "function": [shortened(str(attempts.function.at(row)), _LONGEST_TEXT) for row in range(len(attempts))],
        "peak": [peak_words(*peak) for peak in peaks],
    }


def _hover(chart: figure, marks: Any, *columns: str) -> None:
    charts.add_tooltip(chart, marks, [(column, column, "") for column in columns])


def free_lanes(starts_s: Floats, ends_s: Floats) -> NDArray[np.int64]:
    """For each span, the lowest lane that is free when it starts."""
    assigned = np.zeros(len(starts_s), dtype=np.int64)
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for index in np.argsort(starts_s, kind="stable").tolist():
        while busy and busy[0][0] <= starts_s[index]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        assigned[index] = lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (ends_s[index], lane))
    return assigned


def mean_running(starts_s: Floats, ends_s: Floats, edges_s: Floats) -> Floats:
    """The mean number of spans that ran between each edge and the next."""

    def time_since(moments_s: Floats) -> Floats:
        moments_s = np.sort(moments_s)
        passed = np.searchsorted(moments_s, edges_s)
        return np.asarray(passed * edges_s - np.append(0, np.cumsum(moments_s))[passed])

    return np.maximum(np.diff(time_since(starts_s) - time_since(ends_s)) / np.diff(edges_s), 0)
