"""The page that follows a run, and the state that it polls for."""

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


def page_html(snapshot: Mapping[str, Any]) -> str:
    devices = snapshot["devices"][:_MOST_CHARTS]
    figures = {
        f"memory-{index}": charts.memory(
            _trace(device, [], 0, snapshot["elapsed_s"]), device["capacity_bytes"], device["backend"]
        )
        for index, device in enumerate(devices)
    }
    return render("live.html", snapshot=snapshot, charted=devices, layout=_layout(snapshot), **charts.embed(figures))


def state(snapshot: Mapping[str, Any], samples: Sequence[Row], now_s: float) -> dict[str, Any]:
    """What the page replaces each second, as JSON. The snapshot was taken at `now_s`, since the epoch."""
    series = []
    for device in snapshot["devices"][:_MOST_CHARTS]:
        trace = _trace(device, samples, now_s, snapshot["elapsed_s"])
        columns = charts.memory_columns(trace, device["capacity_bytes"])
        series.append({name: list(map(known, values.tolist())) for name, values in columns.items()})
    return {
        "layout": _layout(snapshot),
        "overview": render("overview.html", snapshot=snapshot),
        "details": render("details.html", snapshot=snapshot),
        "series": series,
    }


def _trace(device: Row, samples: Sequence[Row], now_s: float, elapsed_s: float) -> MemoryTrace:
    """It ends with the device as it is now, so that the chart moves on while nothing is sampled."""
    own = [sample for sample in samples if sample["device_id"] == device["device_id"]]
    own = [*(own or [device | {"time": now_s - min(elapsed_s, 1)}]), device | {"time": now_s}]
    columns = {name: np.array([sample.get(name) for sample in own], dtype=float) for name in MEMORY_SAMPLES}
    times_s = np.array([sample["time"] for sample in own], dtype=float) - (now_s - elapsed_s)
    return MemoryTrace.from_samples(times_s, columns, most_points=_MOST_POINTS)


def _layout(snapshot: Mapping[str, Any]) -> list[str]:
    """What the charts were built for. The page reloads when this changes."""
    devices = snapshot["devices"][:_MOST_CHARTS]
    return [snapshot["run_id"], *(f"{d['device_id']} {charts.size_unit(d['capacity_bytes']).name}" for d in devices)]
