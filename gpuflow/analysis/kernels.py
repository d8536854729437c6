"""What sort of work a run's kernels do, and which of them gain from sharing a device. Unknown is None throughout."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.kernel_classes import KernelClasses, classify, describe_group, group_numbers
from gpuflow.analysis.kernel_pairs import SharingPair, pairs_by_model, pairs_by_rule
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.runs import RunIndex
from gpuflow.analysis.vocabulary import UNNAMED
from gpuflow.records import Row, json_object
from gpuflow.store import read
from gpuflow.store.layout import StorePath

#: A library can launch thousands of shapes, and the first of them take nearly all the time.
MAX_KERNELS = 200
#: As many numbers as fit a cell of the table of groups.
_MAX_LEADING = 5
_SUMMED = ("launches", "duration_s")


@dataclass(frozen=True)
class KernelSummary:
    """All the launches of one name and shape on one model of device."""

    #: Its place by time, from 1. Names repeat, so groups and pairs give this too.
    number: int
    name: str
    grid: list[int] | None
    block: list[int] | None
    device: str | None
    method: str | None
    #: The kinds of task that launched it.
    kinds: list[str]
    launches: int | None
    duration_s: float | None
    time_share: float | None
    classes: KernelClasses
    group: int | None


@dataclass(frozen=True)
class KernelGroup:
    number: int
    description: str
    kernel_count: int
    time_share: float | None
    #: The numbers of its longest-running kernels.
    leading_kernels: list[int]


@dataclass(frozen=True)
class Characterisation:
    run_id: str
    #: Longest-running first, and no more than `MAX_KERNELS` of the `kernel_count`. Groups cover them all.
    kernels: list[KernelSummary]
    kernel_count: int
    groups: list[KernelGroup]
    #: The most promising first.
    pairs: list[SharingPair]
    #: A sentence on where the pairs come from, or why there are none.
    pairs_basis: str


def run_with_kernels(store: StorePath, run: str | None = None) -> RecordedRun:
    """The run with that id, or its start. For None, the latest that has kernels, or else the latest."""
    if run is None:
        with_kernels = pc.unique(read(store, "kernels", columns=["run_id"])["run_id"]).drop_null().to_pylist()
        run = max(with_kernels, key=RunIndex(store).start_order, default=None)
    return RecordedRun.find(store, run)


def characterise(run: RecordedRun) -> Characterisation:
    """A run without kernels is no error. It may still have pairs, from the overlaps of its tasks."""
    attempts = run.read("attempts", ["attempt_id", "kind", "backend", "device_id", "duration_s"])
    rows = _merged_rows(run, attempts)
    kernels = _classified(rows)
    pairs, basis = pairs_by_model(run, attempts, rows) or pairs_by_rule(rows)
    return Characterisation(run.run_id, kernels[:MAX_KERNELS], len(kernels), _groups(kernels), pairs, basis)


def _classified(rows: Sequence[Row]) -> list[KernelSummary]:
    classes = [classify(row) for row in rows]
    total_s = sum(row["duration_s"] or 0 for row in rows)
    return [
        KernelSummary(
            number=number,
            name=row["name"],
            grid=row["grid"],
            block=row["block"],
            device=row["device"],
            method=row["method"],
            kinds=sorted(row["by_kind"]),
            launches=row["launches"],
            duration_s=row["duration_s"],
            time_share=row["duration_s"] / total_s if total_s and row["duration_s"] is not None else None,
            classes=its_classes,
            group=group,
        )
        for number, (row, its_classes, group) in enumerate(zip(rows, classes, group_numbers(classes), strict=True), 1)
    ]


def _groups(kernels: Sequence[KernelSummary]) -> list[KernelGroup]:
    members_of = defaultdict(list)
    for kernel in kernels:
        if kernel.group is not None:
            members_of[kernel.group].append(kernel)
    groups = []
    for number, members in members_of.items():
        shares = [member.time_share for member in members if member.time_share is not None]
        description = describe_group([member.classes for member in members])
        leading = [member.number for member in members[:_MAX_LEADING]]
        groups.append(KernelGroup(number, description, len(members), sum(shares) if shares else None, leading))
    return groups


def _merged_rows(run: RecordedRun, attempts: pa.Table) -> list[Row]:
    """Rows of `kernels`, longest-running first, with `device` (a model) and `by_kind` (launches and time)."""
    model_of = {device["device_id"]: device["model"] for device in run.read("devices").to_pylist()}
    merged: dict[object, Row] = {}
    for row in _summed_by_kind(run.read("kernels"), attempts):
        row["device"] = model_of.get(row["device_id"]) or json_object(row["extra"]).get("device_name")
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
