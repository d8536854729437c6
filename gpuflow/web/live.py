"""The page that follows a run, and the state that it polls for."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuflow.analysis.columns import known
from gpuflow.analysis.loader import MEMORY_SAMPLES
from gpuflow.records import Row
from gpuflow.web import charts
from gpuflow.web.charts import MemoryTrace
from gpuflow.web.rendering import render

#: The scheduler's process builds every chart's points each second.
_MOST_CHARTS = 16
_MOST_POINTS = 400


def page_html(snapshot: Mapping[str, Any] | None, samples: Sequence[Row], now_s: float) -> str:
    """The snapshot is None before any run, and has an `outcome` after one. It was taken at `now_s`, since the epoch."""
    first = state(snapshot, samples, now_s, drawn_layout="")
    return render("live.html", state=first, bokeh_js=charts.bokeh_js())


def state(
    snapshot: Mapping[str, Any] | None, samples: Sequence[Row], now_s: float, drawn_layout: str | None = None
) -> dict[str, Any]:
    """What the page shows, as JSON. New charts come with it if the page has drawn those of another layout."""
    if snapshot is None:
        return {
            "run_id": None,
            "is_over": False,
            "layout": "",
            "parts": {"status": render("status.html", snapshot=None)},
        }
    # In the report's order, and not in that of joining or leaving, which would have the charts drawn anew.
    snapshot = {**snapshot, "devices": sorted(snapshot["devices"], key=lambda d: (len(d["device_id"]), d["device_id"]))}
    devices = snapshot["devices"][:_MOST_CHARTS]
    traces = [_trace(device, samples, now_s, snapshot["elapsed_s"]) for device in devices]
    columns = (
        charts.memory_columns(trace, each["capacity_bytes"]) for each, trace in zip(devices, traces, strict=True)
    )
    found = {
        "run_id": snapshot["run_id"],
        "is_over": "outcome" in snapshot,
        "layout": _layout(snapshot["run_id"], devices),
        "parts": {part: render(f"{part}.html", snapshot=snapshot) for part in ("status", "overview", "details")},
        "series": [
            {name: list(map(known, values.round(4).tolist())) for name, values in each.items()} for each in columns
        ],
    }
    if drawn_layout not in (None, found["layout"]):
        figures = {
            f"memory-{index}": charts.memory(trace, device["capacity_bytes"], device["backend"])
            for index, (device, trace) in enumerate(zip(devices, traces, strict=True))
        }
        charts.zoom_together(list(figures.values()))
        html = render("memory.html", snapshot=snapshot, charted=devices, colours=charts.COLOURS)
        found["charts"] = {"html": html, "figures": charts.as_json(figures)}
    return found


def _trace(device: Row, samples: Sequence[Row], now_s: float, elapsed_s: float) -> MemoryTrace:
    """It ends with the device as it is now, so that the chart moves on while nothing is sampled."""
    own = [sample for sample in samples if sample["device_id"] == device["device_id"]]
    own = [*(own or [device | {"time": now_s - min(elapsed_s, 1)}]), device | {"time": now_s}]
    columns = {name: np.array([sample.get(name) for sample in own], dtype=float) for name in MEMORY_SAMPLES}
    times_s = np.array([sample["time"] for sample in own], dtype=float) - (now_s - elapsed_s)
    return MemoryTrace.from_samples(times_s, columns, most_points=_MOST_POINTS)


def _layout(run_id: str, devices: Sequence[Row]) -> str:
    """Stands for what the charts are built for."""
    axes = [(device["device_id"], charts.size_unit(device["capacity_bytes"]).name) for device in devices]
    return hashlib.blake2b(ascii([run_id, axes]).encode(), digest_size=8).hexdigest()
