"""One case under every policy, in interleaved rounds."""

import random
import shutil
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gpuflow
from benchmarks.side_by_side import cases
from benchmarks.side_by_side.rig import Outcome, Rig, Shape
from gpuflow.errors import ClusterError

ALONE, DECLARED, COLD, WARM, PROCESSES = "1 thread", "`resources=`", "gpuflow cold", "gpuflow warm", "warm, processes"

#: A host device's capacity, as a multiple of what the case needs with one task at a time.
_ROOM = 1.5
#: Resident memory also counts Python's objects and libraries' scratch space, which are no part of a host device.
_ALLOWANCE = 1.1
_LEAST_CAPACITY_BYTES = 10_000_000
WARM_UP_SCALE = 0.05


@dataclass
class Result:
    name: str
    scale: float
    #: None where only the device itself sets a limit.
    capacity_bytes: int | None
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)

    def median(self, policy: str, figure: str = "makespan_s") -> float | None:
        known = [value for outcome in self.outcomes[policy] if (value := getattr(outcome, figure)) is not None]
        return statistics.median(known) if known else None

    def failures(self, policy: str) -> int:
        return sum(outcome.failure is not None for outcome in self.outcomes[policy])

    def fastest_safe(self, policies: Sequence[str]) -> str | None:
        safe = [policy for policy in policies if not self.failures(policy)]
        return min(safe, key=lambda policy: self.median(policy) or 0.0, default=None)

    @property
    def fixed_policies(self) -> list[str]:
        return [policy for policy in self.outcomes if policy not in (DECLARED, COLD, WARM, PROCESSES)]


def contest(
    rig: Rig, shapes: Sequence[Shape], name: str, scale: float, repeats: int, deadline: float, folder: Path
) -> Result:
    """Runs one round at least, and no further one that would end after `deadline` on the monotonic clock."""
    case = cases.load(name)
    rig.warm_up(case.graph(min(scale, WARM_UP_SCALE), 2, folder / "warm-up"))
    graph = case.graph(scale, 1, folder / "input")
    threaded = [shape for shape in shapes if shape.processes == 1]
    widest = max(threaded)

    measured = rig.run_attached(case, graph, Shape(1), folder / "sizes", None, mode="record")
    if measured.failure:
        raise ClusterError(f"{name} fails even with one task at a time: {measured.failure}")
    sizes = _exact_sizes(graph, folder / "sizes")
    capacity_bytes = host_capacity_bytes(rig, name, graph, measured, folder / "sizes")
    offered_bytes = capacity_bytes or gpuflow.read(folder / "sizes", "devices")["capacity_bytes"][0].as_py()

    # The warm store has seen one run with other sizes, never the graph that is timed.
    rig.run_attached(case, case.graph(scale, 0, folder / "lesson"), widest, folder / "learned", capacity_bytes)

    def attached(shape: Shape, is_warm: bool) -> Outcome:
        store = folder / f"{'warm' if is_warm else 'cold'}-{shape.processes}"
        shutil.rmtree(store, ignore_errors=True)
        if is_warm:
            shutil.copytree(folder / "learned", store)
        return rig.run_attached(case, graph, shape, store, capacity_bytes)

    policies: dict[str, Callable[[], Outcome]] = {
        ALONE if shape.threads == 1 else f"{shape.threads} threads": partial(rig.run_stock, case, graph, shape)
        for shape in threaded
    }
    policies[DECLARED] = partial(rig.run_declared, case, graph, widest, sizes, offered_bytes)
    policies[COLD], policies[WARM] = partial(attached, widest, False), partial(attached, widest, True)
    if spread := [shape for shape in shapes if shape.processes > 1]:
        policies[PROCESSES] = partial(attached, spread[0], True)

    result = Result(name, scale, capacity_bytes, {policy: [] for policy in policies})
    for index in range(repeats):
        started_s = time.monotonic()
        for policy in random.Random(index).sample(list(policies), len(policies)):
            if policy in (ALONE, COLD, WARM, PROCESSES) or not result.failures(policy):
                result.outcomes[policy].append(judge(policies[policy](), capacity_bytes))
        if 2 * time.monotonic() - started_s > deadline:
            break
    return result


def host_capacity_bytes(rig: Rig, name: str, graph: cases.Graph, alone: Outcome, store: Path) -> int | None:
    """From a run with one task at a time, and its store."""
    if rig.backend != "host" or name in cases.UNLIMITED_ON_HOST:
        return None
    return max(int(_ROOM * max(alone.peak_bytes or 0, *_exact_sizes(graph, store).values())), _LEAST_CAPACITY_BYTES)


def judge(outcome: Outcome, capacity_bytes: int | None) -> Outcome:
    """The host has memory to spare where a device of that capacity would have run out."""
    if not outcome.failure and capacity_bytes and (outcome.peak_bytes or 0) > _ALLOWANCE * capacity_bytes:
        outcome.failure = "passed the capacity"
    return outcome


def _exact_sizes(graph: cases.Graph, store: Path) -> dict[Hashable, int]:
    """Each task's measured peak and its inputs, which Dask's resources would otherwise leave out."""
    rows = gpuflow.read(store).select(["key", "peak_bytes", "input_bytes"]).to_pylist()
    sizes = {row["key"]: (row["peak_bytes"] or 0) + (row["input_bytes"] or 0) for row in rows}
    return {key: sizes.get(str(key), 0) for key in graph.tasks}
