"""Which pairs gain from sharing a device: kinds by what the store has seen of them, or else kernels by a rule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Literal, NamedTuple

import pyarrow as pa

from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.vocabulary import counted, percent
from gpuflow.models.interference import InterferenceModel, kind_profile, observed_slowdowns
from gpuflow.records import Features, Row
from gpuflow.store import read, recent_attempts
from gpuflow.store.layout import StorePath

#: Pairs grow as the square, so they are formed among this many of the longest-running kernels or kinds.
_MAX_PAIRED = 12
#: Further kinds inform the model of those, up to a number that keeps the fit brief.
_KINDS_LEARNED = 100
#: A smaller gain is within the noise of timing.
_GAINS_FROM = 1.05
#: Two names and a reason fit one line of a terminal.
_NAME_LENGTH = 40

_BY_RULE = (
    "A rule, not a measurement: two kernels are expected to gain if, by their counters when alone, "
    "together they need no more than the device has."
)
_NO_BASIS = (
    "No task was timed both alone and beside another, and no kernel has counters that show its use of the device."
)


@dataclass(frozen=True)
class SharingPair:
    """Two kinds of task, or where the basis is `rule`, two kernels."""

    first: str
    second: str
    gains: bool
    #: `measured`: both ran beside each other. `predicted`: from other pairs. `rule`: from counters of each alone.
    basis: Literal["measured", "predicted", "rule"]
    reason: str
    #: Work done side by side over work done in turn, and each one's time together over its time alone.
    #: The rule gives neither.
    throughput: float | None = None
    slowdowns: tuple[float, float] | None = None


class _DeviceType(NamedTuple):
    """Slowdowns carry over between devices that agree in this."""

    backend: str
    model: str | None


def pairs_by_model(
    run: RecordedRun, attempts: pa.Table, kernels: Sequence[Row]
) -> tuple[list[SharingPair], str] | None:
    """The pairs of kinds, best first, and their basis. None if no overlap was measured on the run's main hardware."""
    devices = read(run.store, "devices").to_pylist()
    hardware_of = {(row["run_id"], row["device_id"]): _DeviceType(row["backend"], row["model"]) for row in devices}
    busy_s: dict[_DeviceType, Counter[str]] = {}
    for row in attempts.group_by(["kind", "backend", "device_id"]).aggregate([("duration_s", "sum")]).to_pylist():
        if row["kind"] and row["backend"] and row["device_id"]:
            hardware = hardware_of.get((run.run_id, row["device_id"]), _DeviceType(row["backend"], None))
            busy_s.setdefault(hardware, Counter())[row["kind"]] += row["duration_s_sum"] or 0
    if not busy_s:
        return None
    hardware = max(busy_s, key=lambda hardware: busy_s[hardware].total())
    kinds = sorted(busy_s[hardware], key=lambda kind: (-busy_s[hardware][kind], kind))[:_KINDS_LEARNED]
    observed = observed_slowdowns(_attempts(run.store, kinds, hardware, hardware_of))
    if not observed.pairs:
        return None
    profiles = _profiles(kernels, kinds)
    model = InterferenceModel().fit(observed.pairs, observed.slowdowns, profiles, weights=observed.weights)
    counts = Counter(observed.pairs)
    known = {kind for kind, _ in counts} | profiles.keys()
    wanted = list(combinations_with_replacement([kind for kind in kinds if kind in known][:_MAX_PAIRED], 2))
    forwards, backwards = model.predict(wanted), model.predict([pair[::-1] for pair in wanted])
    pairs = [
        _pair(first, second, (float(forward), float(backward)), counts)
        for (first, second), forward, backward in zip(wanted, forwards, backwards, strict=True)
    ]
    where = "the host's processors, not a GPU" if hardware.backend == "host" else hardware.model or "a GPU"
    basis = f"Learned from {counted(len(observed.pairs), 'overlap')} of tasks in this store, measured on {where}."
    return sorted(pairs, key=lambda pair: -(pair.throughput or 0)), basis


def _attempts(
    store: StorePath, kinds: Sequence[str], hardware: _DeviceType, hardware_of: Mapping[tuple[str, str], _DeviceType]
) -> list[Row]:
    history = recent_attempts(store)
    return [
        {**row, "kind": kind}
        for kind in kinds
        for row in history.rows(hardware.backend, kind)
        if hardware_of.get((row["run_id"], row["device_id"]), _DeviceType(hardware.backend, None)) == hardware
    ]


def _profiles(kernels: Sequence[Row], kinds: Sequence[str]) -> dict[str, Features]:
    launched: dict[str, list[Row]] = {kind: [] for kind in kinds}
    for kernel in kernels:
        for kind, part in kernel["by_kind"].items():
            if kind in launched:
                launched[kind].append(kernel | part)
    return {kind: kind_profile(its) for kind, its in launched.items() if its}


def _pair(first: str, second: str, slowdowns: tuple[float, float], counts: Counter[tuple[str, str]]) -> SharingPair:
    throughput = sum(1 / slowdown for slowdown in slowdowns)
    seen = [counts[pair] for pair in {(first, second), (second, first)}]
    if all(seen):
        reason = counted(sum(seen), "overlap")
    else:
        reason = "only one of the two was measured beside the other" if any(seen) else "from other pairs"
    basis: Literal["measured", "predicted"] = "measured" if all(seen) else "predicted"
    return SharingPair(first, second, throughput >= _GAINS_FROM, basis, reason, throughput, slowdowns)


def pairs_by_rule(kernels: Sequence[Row]) -> tuple[list[SharingPair], str]:
    """Pairs on the same model of device, best first, and their basis. Kernels that lack the counters are left out."""
    judged = []
    for (i, first), (j, second) in combinations_with_replacement(enumerate(kernels[:_MAX_PAIRED], 1), 2):
        if first["device"] == second["device"] and (loads := _loads(_demands(first), _demands(second))):
            reason = "together they use " + " and ".join(f"{percent(load)} of {what}" for what, load in loads.items())
            load = max(loads.values())
            judged.append((load, SharingPair(_title(i, first), _title(j, second), load <= 1, "rule", reason)))
    return [pair for _, pair in sorted(judged, key=lambda entry: entry[0])], _BY_RULE if judged else _NO_BASIS


def short_name(name: str) -> str:
    """A kernel's name without its return type and parameters, cut to fit a table."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = name.partition("(")[0] or name
    return name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"


def _title(number: int, kernel: Row) -> str:
    return f"#{number} {short_name(kernel['name'])}"


def _loads(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    for resources in (("peak compute", "peak memory throughput"), ("the room for blocks",)):
        if all(name in first and name in second for name in resources):
            return {name: first[name] + second[name] for name in resources}
    return {}


def _demands(kernel: Row) -> dict[str, float]:
    """The share of the device that a kernel uses when alone, for each resource that was measured."""
    counters = kernel["counters"]

    def busiest(*parts: str) -> float | None:
        return max((counters[key] for part in parts if (key := f"{part}_utilisation") in counters), default=None)

    demands = {
        "peak compute": counters.get("sm_utilisation", busiest("issue", "integer", "fp16", "fp32", "fp64", "tensor")),
        "peak memory throughput": counters.get("memory_utilisation", busiest("dram", "l2")),
        "the room for blocks": _room(kernel),
    }
    return {name: demand for name, demand in demands.items() if demand is not None}


def _room(kernel: Row) -> float | None:
    counters = kernel["counters"]
    if "waves" in counters:
        return float(min(counters["waves"], 1))
    if {"sm_activity", "achieved_occupancy"} <= counters.keys():
        # A multiprocessor is full at the kernel's theoretical occupancy, however low that is.
        filled = counters["achieved_occupancy"] / (kernel["theoretical_occupancy"] or 1)
        return float(counters["sm_activity"] * min(filled, 1))
    return None
