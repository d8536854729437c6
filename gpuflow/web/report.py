"""A run's report: one HTML file that needs no network."""

import warnings
from typing import Any

import numpy as np
from bokeh.plotting import figure

from gpuflow.analysis import findings, sheets
from gpuflow.analysis.breakdown import breakdown
from gpuflow.analysis.columns import total
from gpuflow.analysis.failures import failures_of
from gpuflow.analysis.kernels import characterise
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.summary import RunSummary, summarise
from gpuflow.errors import GpuflowWarning
from gpuflow.simulation.verdict import verdict_on
from gpuflow.store.layout import StorePath
from gpuflow.web import charts, report_charts
from gpuflow.web.charts import MemoryTrace
from gpuflow.web.rendering import render

#: However large the run, the page stays a few megabytes. A chart has about a point for each pixel.
_MOST_DEVICES = 32
_MOST_FUNCTIONS = 300
_MOST_POINTS = 800


def report_html(store: StorePath, run: str | None = None) -> str:
    """Damage to the store is told in the page too, whose reader may never see the terminal."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GpuflowWarning)
        values = _contents(store, run)
    distinct = {str(warning.message): warning for warning in caught}
    for warning in distinct.values():
        warnings.warn(warning.message, stacklevel=2)
    damage = [text for text, warning in distinct.items() if warning.category is GpuflowWarning]
    return render("report.html", damage=damage, **values)


def _contents(store: StorePath, run_name: str | None) -> dict[str, Any]:
    run = RecordedRun.find(store, run_name, also=findings.COLUMNS)
    summary, failures = summarise(run), failures_of(run)
    return {
        "summary": summary,
        "run": run.info,
        "backends": [each.backend for each in summary.functions] or [each.backend for each in summary.devices],
        "verdict": verdict_on(run),
        "breakdown": breakdown(run),
        "findings": findings.findings(run, summary, failures),
        "failures": failures,
        "functions": sheets.function_sheet(summary, _MOST_FUNCTIONS),
        "devices": sheets.device_sheet(summary),
        "waits": sheets.wait_sheet(summary),
        "task_s": total(run.attempts.duration_s),
        "task_energy_j": total(run.attempts.energy_j),
        "device_energy_j": total(np.array([device.energy_j for device in summary.devices], dtype=float)),
        "kernels": characterise(run),
        **_figures(run, summary),
    }


def _figures(run: RecordedRun, summary: RunSummary) -> dict[str, Any]:
    attempts, unit = run.attempts, report_charts.time_unit(run.info.elapsed_s)
    palette = report_charts.Palette.of([function.function for function in summary.functions])
    figures: dict[str, figure] = {}

    sampled = [device for device in summary.devices if device.max_used_bytes is not None]
    for index, device in enumerate(sampled[:_MOST_DEVICES]):
        samples = run.samples_of(device.device_id)
        trace = MemoryTrace.from_samples(samples["time"] - run.start_s, samples, most_points=_MOST_POINTS)
        scale_bytes = min(device.capacity_bytes or np.inf, charts.FARTHEST_CAPACITY * (device.max_used_bytes or 1e6))
        figures[f"memory-{index}"] = charts.memory(trace, scale_bytes, device.backend, unit)

    timed = attempts[run.held_until_s >= attempts.started_at]
    has_bars = len(timed) <= report_charts.MOST_BARS
    if len(timed):
        draw = report_charts.task_bars if has_bars else report_charts.task_areas
        figures["timeline"] = draw(run, timed, palette, unit)

    powered = [each for each in summary.devices if not np.isnan(run.samples_of(each.device_id)["power_w"]).all()]
    for index, device in enumerate(powered[:_MOST_DEVICES]):
        figures[f"power-{index}"] = report_charts.power(run, device.device_id, unit)
    charts.zoom_together(list(figures.values()))
    for chart in figures.values():
        chart.x_range.update(start=0, end=(run.info.elapsed_s or 1) / unit.scale)

    predicted = attempts[~np.isnan(attempts.peak_bytes - attempts.predicted_bytes)]
    if len(predicted):
        figures["predictions"] = report_charts.predictions(predicted, palette)
    return {
        "sampled": sampled,
        "powered": powered,
        "most_devices": _MOST_DEVICES,
        "timed": len(timed),
        "has_bars": has_bars,
        "predicted": len(predicted),
        "most_dots": report_charts.MOST_DOTS,
        "palette": palette,
        "others_colour": report_charts.OTHERS_COLOUR,
        "trouble_colour": report_charts.TROUBLE_COLOUR,
        "colours": charts.COLOURS,
        "bokeh_js": charts.bokeh_js(),
        "figures": charts.as_json(figures),
    }
