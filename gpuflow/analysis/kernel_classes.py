"""A kernel's class on each criterion, from the best counters that it has, and groups of kernels that are alike.

docs/reference/formats.md lists the thresholds.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuflow.analysis.vocabulary import percent
from gpuflow.records import Row

Counters = Mapping[str, float]

_FLOATS = ("fp16", "fp32", "fp64")
#: Floating point's share of the arithmetic. Addressing is integer work, so few kernels come near 1.
_MIXED_FROM, _FLOAT_FROM = 0.2, 0.5
#: Where medium and high begin.
_EFFICIENCY_STEPS = (0.5, 0.8)
_SHARE_OF_PEAK_STEPS = (0.3, 0.6)
#: A transaction reads or writes each of the 32 banks once at most.
_SHARED_TRANSACTION_BYTES = 128
#: More groups than this would be no summary.
MAX_GROUPS = 8
#: For the distance between two kernels: low is nearer to medium than to high.
_LEVELS = {"low": 0.0, "medium": 0.5, "high": 1.0}

_Labels = tuple[str | None, ...]


@dataclass(frozen=True)
class KernelClass:
    label: str | None
    #: The measurements that the label rests on, or those that are missing.
    basis: str


@dataclass(frozen=True)
class KernelClasses:
    """The four criteria of Carvalho et al. 2020."""

    #: integer, mixed, fp16, fp32, fp64 or tensor.
    computation: KernelClass
    #: The level that serves it most: shared, L1, L2, DRAM, or none.
    memory: KernelClass
    #: These two are low, medium or high.
    efficiency: KernelClass
    occupancy: KernelClass

    @property
    def by_criterion(self) -> dict[str, KernelClass]:
        return dict(vars(self))


def classify(kernel: Row) -> KernelClasses:
    counters = kernel["counters"]
    return KernelClasses(_computation(counters), _memory(counters), _efficiency(counters), _occupancy(kernel))


def _known(counters: Counters, suffix: str, *names: str) -> dict[str, float]:
    return {name: counters[key] for name in names if (key := f"{name.lower()}_{suffix}") in counters}


def _largest(amounts: Counters) -> str:
    return max(amounts, key=amounts.__getitem__)


def _listed(shares: Counters, total: float = 1.0) -> str:
    return ", ".join(f"{name} {percent(share / total)}" for name, share in shares.items())


def _computation(counters: Counters) -> KernelClass:
    pipes = _known(counters, "utilisation", "integer", *_FLOATS, "tensor")
    by_pipe = KernelClass(_largest(pipes), f"pipeline utilisation: {_listed(pipes)}") if any(pipes.values()) else None
    if by_pipe and by_pipe.label == "tensor":
        return by_pipe
    counts = _known(counters, "instructions", "integer", *_FLOATS)
    floats = _known(counters, "instructions", *_FLOATS)
    if "integer" in counts and floats and (total := sum(counts.values())):
        share, basis = sum(floats.values()) / total, f"instructions: {_listed(counts, total)}"
        if share >= _FLOAT_FROM:
            return KernelClass(_largest(floats), basis)
        # Little floating point says nothing while a precision goes uncounted.
        if {"fp32", "fp64"} <= floats.keys():
            return KernelClass("mixed" if share >= _MIXED_FROM else "integer", basis)
    if by_pipe and "integer" in pipes and len(pipes) > 1:
        return by_pipe
    for suffix in ("operations", "instructions", "utilisation"):
        floats = _known(counters, suffix, *_FLOATS)
        if any(floats.values()):
            basis = f"{' and '.join(floats)} {suffix} only; other arithmetic was not measured"
            return KernelClass(_largest(floats), basis)
        if {"fp32", "fp64"} <= floats.keys():
            return KernelClass("integer", f"no fp32 or fp64 {suffix}")
    return KernelClass(None, "needs instruction counts or pipeline utilisation")


def _memory(counters: Counters) -> KernelClass:
    traffic = _known(counters, "bytes", "L1", "L2", "DRAM")
    if {"L2", "DRAM"} <= traffic.keys():
        # A level serves what it does not pass on.
        served = {"DRAM": traffic["DRAM"], "L2": max(traffic["L2"] - traffic["DRAM"], 0)}
        if "L1" in traffic:
            served["L1"] = max(traffic["L1"] - traffic["L2"], 0)
        if "shared_transactions" in counters:
            served["shared"] = counters["shared_transactions"] * _SHARED_TRANSACTION_BYTES
        if total := sum(served.values()):
            missing = " and ".join(level for level in ("L1", "shared") if level not in served)
            caveat = f"; {missing} not measured" if missing else ""
            return KernelClass(_largest(served), f"bytes served: {_listed(served, total)}{caveat}")
        return KernelClass("none", "it moved no bytes")
    spaces = _known(counters, "instructions", "shared", "global")
    if spaces.get("shared", 0) > spaces.get("global", math.inf):
        return KernelClass("shared", f"loads and stores: {_listed(spaces, sum(spaces.values()))}")
    hits = _known(counters, "hit_rate", "L1", "L2")
    if len(hits) == 2:
        past_l1, l2_hits = 1 - min(hits["L1"], 1), min(hits["L2"], 1)
        served = {"DRAM": past_l1 * (1 - l2_hits), "L2": past_l1 * l2_hits, "L1": 1 - past_l1}
        return KernelClass(_largest(served), f"hit rates: {_listed(hits)}")
    busy = _known(counters, "utilisation", "DRAM", "L2", "L1")
    if len(busy) > 1 and any(busy.values()):
        return KernelClass(_largest(busy), f"utilisation: {_listed(busy)}")
    if busy.get("DRAM", 0) >= _SHARE_OF_PEAK_STEPS[0]:
        return KernelClass("DRAM", f"utilisation: {_listed(busy)}; the caches were not measured")
    return KernelClass(None, "needs bytes, hit rates or utilisation by level")


def _efficiency(counters: Counters) -> KernelClass:
    words = {"sm_activity": "multiprocessors active", "warp_efficiency": "threads active in a warp"}
    if shares := {words[name]: counters[name] for name in words if name in counters}:
        return KernelClass(_level(math.prod(shares.values()), _EFFICIENCY_STEPS), _listed(shares))
    peaks = _known(counters, "utilisation", "SM", "memory")
    if len(peaks) == 2:
        return KernelClass(_level(max(peaks.values()), _SHARE_OF_PEAK_STEPS), f"share of peak: {_listed(peaks)}")
    return KernelClass(None, "needs multiprocessor activity or warp efficiency")


def _occupancy(kernel: Row) -> KernelClass:
    counters, theoretical = kernel["counters"], kernel["theoretical_occupancy"]
    if (achieved := counters.get("achieved_occupancy")) is not None:
        return KernelClass(_level(achieved, _SHARE_OF_PEAK_STEPS), f"achieved {percent(achieved)}")
    if theoretical is None:
        return KernelClass(None, "needs achieved occupancy, or the launch's resources and the compute capability")
    basis = f"at most the theoretical {percent(theoretical)}"
    if (waves := counters.get("waves", 1)) < 1:
        basis += f", with blocks for {percent(waves)} of that"
    return KernelClass(_level(theoretical * min(waves, 1), _SHARE_OF_PEAK_STEPS), basis)


def _level(share: float, steps: tuple[float, float]) -> str:
    return "low" if share < steps[0] else "medium" if share < steps[1] else "high"


def group_numbers(classes: Sequence[KernelClasses]) -> list[int | None]:
    """Each kernel's group, numbered from 1 as they first appear. None where nothing is known of a kernel."""
    labels = [tuple(verdict.label for verdict in each.by_criterion.values()) for each in classes]
    # However many kernels there are, they have a few hundred combinations of classes at most.
    distinct = list(dict.fromkeys(filter(any, labels)))
    clusters = _clusters(distinct)
    numbers = {cluster: number for number, cluster in enumerate(dict.fromkeys(clusters), 1)}
    number_of = {each: numbers[cluster] for each, cluster in zip(distinct, clusters, strict=True)}
    return [number_of.get(each) for each in labels]


def describe_group(members: Sequence[KernelClasses]) -> str:
    parts = []
    for criterion in members[0].by_criterion:
        labels = Counter(getattr(member, criterion).label for member in members)
        if any(labels):
            parts.append(f"{'/'.join(label or 'unknown' for label, _ in labels.most_common())} {criterion}")
    return ", ".join(parts)


def _clusters(distinct: list[_Labels]) -> list[int]:
    if len(distinct) <= MAX_GROUPS:
        return list(range(len(distinct)))
    from scipy.cluster.hierarchy import cut_tree, linkage

    distances = [sum(map(_difference, one, other)) for i, one in enumerate(distinct) for other in distinct[i + 1 :]]
    tree = linkage(np.array(distances), method="complete")
    return [int(cluster) for cluster in cut_tree(tree, n_clusters=MAX_GROUPS).ravel()]


def _difference(one: str | None, other: str | None) -> float:
    if one in _LEVELS and other in _LEVELS:
        return abs(_LEVELS[one] - _LEVELS[other])
    return float(one != other)
