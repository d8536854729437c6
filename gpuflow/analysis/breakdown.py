"""Where a run's wall time went.

Each moment is divided equally among the attempts that ran then, and each attempt's share by what it did. A moment in
which none ran goes to the next to start, by its reason to wait, and one in which none waited goes to the script. So
the parts add up to the whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import Floats, Mask, lowest, total
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.sheets import Sheet
from gpuflow.analysis.timeline import Timeline
from gpuflow.analysis.vocabulary import capitalised, counted, listed, percent
from gpuflow.records import json_object
from gpuflow.units import format_seconds

_LABELS = {
    "start_up": "start-up",
    "graph_building": "graph building and the script's own code",
    "computing": "computing",
    "core": "waiting for a core",
    "memory": "waiting for memory",
    "transfers": "waiting for transfers",
    "spilling": "spilling",
    "scheduling": "scheduling",
}
#: A wait for any other reason counts as scheduling.
_WAIT_REASONS = {
    "start_up": ("no_worker",),
    "core": ("cores",),
    "memory": ("memory", "host_memory", "larger_task", "growth", "read_ahead"),
    "spilling": ("spill",),
}
#: A smaller part is in the table only.
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class TimePart:
    #: start_up, graph_building, computing, core, memory, transfers, spilling or scheduling.
    name: str
    label: str
    #: None if the run did not record it. It then lies within computing or scheduling.
    wall_s: float | None
    #: Summed over the attempts, those that were held back included.
    task_s: float | None


@dataclass(frozen=True)
class Breakdown:
    #: From the start of `gpuflow run`, where that is known, and otherwise from attaching.
    wall_s: float
    parts: list[TimePart]
    #: The largest parts, and then each wait that is worth acting on.
    sentences: list[str]

    @property
    def sheet(self) -> Sheet:
        return Sheet.of(
            [
                {
                    "Spent on": capitalised(part.label),
                    "Wall time": format_seconds(part.wall_s),
                    "Share": None if part.wall_s is None else percent(part.wall_s / self.wall_s),
                    "Summed over tasks": format_seconds(part.task_s),
                }
                for part in self.parts
            ]
        )


class _Launch(NamedTuple):
    """What came before attaching."""

    start_up_s: float = 0.0
    script_s: float = 0.0


def breakdown(run: RecordedRun) -> Breakdown | None:
    """None for an import, and for a run that has no timed attempt or is still going."""
    timeline, attempts = Timeline(run), run.attempts
    if run.info.is_imported or run.info.state == "running" or not run.info.elapsed_s or not timeline.running_s:
        return None
    launch = _launch(run)
    joined_s = min((events[0]["time"].timestamp() for events in run.worker_events.values()), default=run.start_s)
    workerless_s = timeline.empty_s(until_s=joined_s)
    wall_s = dict.fromkeys(_LABELS, 0.0)
    wall_s["start_up"] = launch.start_up_s + workerless_s
    wall_s["graph_building"] = launch.script_s + timeline.empty_s() - workerless_s
    task_s = dict.fromkeys(("computing", "core", "memory", "transfers", "spilling"), 0.0)
    for (spans_s, shares_s), pieces in (
        (timeline.shares_of_running(), _while_running),
        (timeline.shares_of_waiting(), _while_waiting),
    ):
        weights = np.divide(shares_s, spans_s, out=np.zeros(len(attempts)), where=spans_s > 0)
        for name, piece_s in pieces(attempts, spans_s):
            wall_s[name] += float(piece_s @ weights)
            if name in task_s:
                task_s[name] += float(piece_s.sum())

    unknown = _unrecorded(run)
    parts = [
        TimePart(name, label, None, None)
        if name in unknown and not wall_s[name]
        else TimePart(name, label, wall_s[name], task_s.get(name))
        for name, label in _LABELS.items()
    ]
    whole_s = sum(wall_s.values())
    sentences = [_largest_parts(parts, whole_s), *_lack_of_cores(run), *_lack_of_memory(attempts, timeline, whole_s)]
    return Breakdown(whole_s, parts, sentences)


def _launch(run: RecordedRun) -> _Launch:
    for event in run.events_named("launched"):
        if event["time"] and (before_s := run.start_s - event["time"].timestamp()) > 0:
            script_s = json_object(event["extra"]).get("script_s")
            script_s = min(script_s, before_s) if isinstance(script_s, int | float) else 0.0
            return _Launch(before_s - script_s, script_s)
    return _Launch()


def _while_running(attempts: Attempts, spans_s: Floats) -> Iterator[tuple[str, Floats]]:
    for name, recorded_s in (("memory", attempts.stalled_s), ("core", attempts.cpu_wait_s)):
        yield name, (piece_s := np.clip(np.nan_to_num(recorded_s), 0, spans_s))
        spans_s = spans_s - piece_s
    yield "computing", spans_s


def _while_waiting(attempts: Attempts, spans_s: Floats) -> Iterator[tuple[str, Floats]]:
    for name, recorded_s in (("spilling", attempts.unspill_s), ("transfers", attempts.fetch_s)):
        yield name, (piece_s := np.clip(np.nan_to_num(recorded_s), 0, spans_s))
        spans_s = spans_s - piece_s
    for name, reasons in _WAIT_REASONS.items():
        yield name, (piece_s := spans_s * attempts.wait_reason.is_in(*reasons))
        spans_s = spans_s - piece_s
    # A worker imports a task's libraries as it receives the task, which takes seconds for PyTorch.
    is_first = (attempts.started_at == lowest(attempts.started_at)) & attempts.wait_reason.is_in(None)
    yield "start_up", spans_s * is_first
    yield "scheduling", spans_s * ~is_first


def _unrecorded(run: RecordedRun) -> set[str]:
    workers = {event["worker"] for events in run.worker_events.values() for event in events}
    is_unknown = {
        "core": total(run.attempts.cpu_s) is None,
        "transfers": len(workers) > 1 and total(run.attempts.fetch_s) is None,
        "spilling": not run.info.was_placed,
    }
    return {name for name, is_so in is_unknown.items() if is_so}


def _largest_parts(parts: list[TimePart], whole_s: float) -> str:
    shares = sorted((((part.wall_s or 0) / whole_s, part.label) for part in parts), reverse=True)
    named = [f"{percent(share)} to {label}" for share, label in shares if share >= _NOTABLE_SHARE]
    spent = listed(named, len(named)).replace(" to ", " went to ", 1)
    return f"Of {format_seconds(whole_s)} including start-up, {spent}."


def _lack_of_cores(run: RecordedRun) -> Iterator[str]:
    attempts = run.attempts
    waited_s, ran_s = total(attempts.cpu_wait_s) or 0, total(attempts.duration_s) or 0
    if not waited_s or waited_s < _NOTABLE_SHARE * ran_s:
        return
    sentence = f"Running tasks spent {format_seconds(waited_s)} of their {format_seconds(ran_s)} waiting for a core"
    cores = {json_object(device["extra"]).get("node_cores") for device in run.devices.values()}
    if len(cores) == 1 and isinstance(count := cores.pop(), int):
        sentence += f", on a node with {counted(count, 'core')}"
    yield f"{sentence}. More cores, or fewer other programs on them, would help."


def _lack_of_memory(attempts: Attempts, timeline: Timeline, whole_s: float) -> Iterator[str]:
    """The device may have been busy meanwhile, so this is no part of the wall time."""
    is_held: Mask = attempts.wait_reason.is_in(*_WAIT_REASONS["memory"], *_WAIT_REASONS["spilling"])
    if (held_s := timeline.waiting_s(is_held)) >= _NOTABLE_SHARE * whole_s:
        yield f"For {format_seconds(held_s)}, tasks were ready but waited for memory."
