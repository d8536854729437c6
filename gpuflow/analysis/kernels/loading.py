"""A run's kernels, summed over the attempts that launched them."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.vocabulary import UNNAMED
from gpuflow.records import Row, json_object
from gpuflow.store import read
from gpuflow.store.layout import StorePath

_SUMMED = ("launches", "duration_s")


class Hardware(NamedTuple):
    """Slowdowns carry over between devices that agree in this."""

    backend: str
    model: str | None


@dataclass(frozen=True)
class RunRecords:
    #: Rows of `kernels`, longest-running first, with `device` (a model) and `by_kind` (launches and time).
    kernels: list[Row]
    #: The kinds that ran on `main_hardware`, where the run spent the most time; longest-running first.
    kinds: list[str]
    main_hardware: Hardware | None
    #: By run and device, for the whole store.
    hardware_of: dict[tuple[str, str], Hardware]


def latest_run_with_kernels(store: StorePath) -> str | None:
    with_kernels = pc.unique(read(store, "kernels", columns=["run_id"])["run_id"]).drop_null().to_pylist()
    runs = read(store, "runs", columns=["run_id", "started_at"]).drop_null().to_pylist()
    started_s = {run["run_id"]: run["started_at"].timestamp() for run in runs}
    return max(with_kernels, key=lambda run_id: (started_s.get(run_id, 0), run_id), default=None)


def load_run(store: StorePath, run_id: str) -> RunRecords:
    devices = read(store, "devices").to_pylist()
    hardware_of = {(row["run_id"], row["device_id"]): Hardware(row["backend"], row["model"]) for row in devices}
    attempts = read(store, run=run_id, columns=["attempt_id", "kind", "backend", "device_id", "duration_s"])
    busy_s: dict[Hardware, Counter[str]] = {}
    for row in attempts.group_by(["kind", "backend", "device_id"]).aggregate([("duration_s", "sum")]).to_pylist():
        if row["kind"] and row["backend"] and row["device_id"]:
            hardware = hardware_of.get((run_id, row["device_id"]), Hardware(row["backend"], None))
            busy_s.setdefault(hardware, Counter())[row["kind"]] += row["duration_s_sum"] or 0
    main = max(busy_s, key=lambda hardware: busy_s[hardware].total(), default=None)
    kinds = sorted(busy_s[main], key=lambda kind: (-busy_s[main][kind], kind)) if main else []
    own_devices = {row["device_id"]: row for row in devices if row["run_id"] == run_id}
    return RunRecords(_kernels(read(store, "kernels", run=run_id), attempts, own_devices), kinds, main, hardware_of)


def _kernels(table: pa.Table, attempts: pa.Table, devices: dict[str, Row]) -> list[Row]:
    merged: dict[object, Row] = {}
    for row in _summed_by_kind(table, attempts):
        device, extra = devices.get(row["device_id"], {}), json_object(row["extra"])
        row["device"] = device.get("model") or extra.get("device_name")
        key = (row["name"], str(row["grid"]), str(row["block"]), row["device"])
        if key not in merged:
            counters = json_object(row["counters"]).items()
            merged[key] = row | dict.fromkeys(_SUMMED) | {"name": row["name"] or UNNAMED, "by_kind": {}}
            merged[key]["counters"] = {name: value for name, value in counters if isinstance(value, int | float)}
        _add(merged[key], row)
        if row["kind"]:
            _add(merged[key]["by_kind"].setdefault(row["kind"], dict.fromkeys(_SUMMED)), row)
    return sorted(merged.values(), key=lambda row: (-(row["duration_s"] or 0), -(row["launches"] or 0), row["name"]))


def _summed_by_kind(table: pa.Table, attempts: pa.Table) -> list[Row]:
    """A live run has a row for each kernel of each attempt, which can be millions. Arrow makes few of them first."""
    of_attempt = pc.index_in(table["attempt_id"], value_set=attempts["attempt_id"].combine_chunks())
    table = table.append_column("kind", attempts["kind"].take(of_attempt))
    keys = {
        **{name: table[name] for name in ("name", "kind", "device_id")},
        **{name: pc.binary_join(table[name].cast(pa.list_(pa.string())), " ") for name in ("grid", "block")},
        # An imported kernel names its device here.
        "origin": pc.if_else(pc.is_null(table["attempt_id"]), table["extra"], ""),
    }
    values = {"row": pa.array(range(len(table)), pa.int64()), **{name: table[name] for name in _SUMMED}}
    groups = pa.table(keys | values).group_by(list(keys), use_threads=False)
    sums = groups.aggregate([("row", "min"), *((name, "sum") for name in _SUMMED)])
    firsts = table.drop_columns(list(_SUMMED)).take(sums["row_min"])
    for name in _SUMMED:
        firsts = firsts.append_column(name, sums[f"{name}_sum"])
    return list(firsts.to_pylist())


def _add(total: Row, part: Row) -> None:
    for name in _SUMMED:
        if part[name] is not None:
            total[name] = (total[name] or 0) + part[name]
