"""What a run's records say, in plain words: what failed, what was wasted, and what to ask for next time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuflow.analysis import allocation
from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import Labels, highest, ratio, total
from gpuflow.analysis.failures import Failures
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.summary import RunSummary
from gpuflow.analysis.vocabulary import (
    capitalised,
    counted,
    listed,
    memory_words,
    percent,
    shortened,
    state_words,
    wait_words,
)
from gpuflow.records import json_object
from gpuflow.units import format_energy, format_seconds, format_size

#: What `findings` needs beside the usual columns of `attempts`.
COLUMNS = (*allocation.COLUMNS, "error")
#: The findings share the report's first screen.
_MOST_FAILURES = 4
_LONGEST_QUOTE = 240
#: Waste below this share is told, but not marked.
_NOTABLE_SHARE = 0.25
#: Below this share it is not told.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Finding:
    headline: str
    detail: str = ""
    #: Text from the run itself, or a command.
    quote: str | None = None
    needs_attention: bool = False


@dataclass(frozen=True)
class Findings:
    failed: list[Finding]
    wasted: list[Finding]
    next_time: list[Finding]


def findings(run: RecordedRun, summary: RunSummary, failures: Failures) -> Findings:
    failed = [
        *_ending(run, failures),
        *_failures(run.attempts, failures),
        *_restarts(run.attempts),
        *_low_predictions(summary),
    ]
    wasted = [
        *_overflows(run.attempts),
        *_idleness(summary),
        *_unused_leases(summary),
        *_lost_work(run),
        *_waiting(summary),
    ]
    return Findings(
        failed,
        wasted or [Finding("Unknown.", "The records do not show how the devices were used.")],
        list(_next_time(run)),
    )


def _ending(run: RecordedRun, failures: Failures) -> Iterator[Finding]:
    if error := failures.script_error:
        last_line = shortened(error.strip().rpartition("\n")[2], _LONGEST_QUOTE)
        yield Finding("The script ended with an error.", quote=last_line, needs_attention=True)
    elif not run.info.is_whole and run.info.state != "running":
        yield Finding(f"The run did not finish: {state_words(run.info.state)}.", needs_attention=True)


def _failures(attempts: Attempts, failures: Failures) -> Iterator[Finding]:
    if not failures.causes:
        statuses = attempts.status.counts()
        cancelled = f" {statuses['cancelled']:,} were cancelled." if "cancelled" in statuses else ""
        finished = f"{statuses.get('ok', 0):,} of {counted(len(attempts), 'attempt')} finished.{cancelled}"
        yield Finding("No task failed.", finished) if len(attempts) else Finding("No attempt has been recorded.")
    for cause in failures.causes[:_MOST_FAILURES]:
        quote = (error := cause.examples[0].error) and shortened(error, _LONGEST_QUOTE)
        yield Finding(cause.headline, cause.recovery, quote, needs_attention=cause.recovered < cause.attempts)
    if others := failures.causes[_MOST_FAILURES:]:
        count = sum(cause.attempts for cause in others)
        yield Finding(f"{count:,} more failed, of {counted(len(others), 'other cause')}.", needs_attention=True)


def _restarts(attempts: Attempts) -> Iterator[Finding]:
    if count := len(restarted := attempts[attempts.status.is_in("restarted")]):
        functions = listed([str(name) for name in restarted.function.counts()])
        yield Finding(
            f"{counted(count, 'attempt')} of {functions} {_were(count, 'restarted')}.",
            quote=_commonest_error(restarted),
        )


def _overflows(attempts: Attempts) -> Iterator[Finding]:
    if count := len(slowed := attempts[attempts.overflow_bytes > 0]):
        functions = listed([str(name) for name in slowed.function.counts()])
        most = format_size(slowed.overflow_bytes.max())
        yield Finding(
            f"{counted(count, 'attempt')} of {functions} overflowed, by up to {most}.",
            "No room could be made on the device, so slower memory was used. Later runs start with larger leases.",
        )


def _low_predictions(summary: RunSummary) -> Iterator[Finding]:
    """A lease grows in one round trip, so most cost nothing."""
    if not (costly := [function for function in summary.functions if function.has_costly_predictions]):
        return
    cost_s = sum(function.low_prediction_cost_s for function in costly)
    if (share := cost_s / (sum(function.total_s or 0 for function in summary.functions) or cost_s)) < _LEAST_SHARE:
        return
    worst = max(costly, key=lambda function: function.low_prediction_cost_s)
    yield Finding(
        f"Low memory predictions cost {format_seconds(cost_s)} of task time.",
        f"Most went to {worst.function}, for which {worst.too_low:,} of {worst.predicted:,} "
        f"{_were(worst.too_low, 'too low')}, by up to {format_size(worst.worst_shortfall_bytes)}.",
        needs_attention=share >= _NOTABLE_SHARE,
    )


def _idleness(summary: RunSummary) -> Iterator[Finding]:
    for backend in sorted({device.backend or "" for device in summary.devices}):
        devices = [each for each in summary.devices if (each.backend or "") == backend and each.idle_s is not None]
        idle_s = sum(device.idle_s or 0 for device in devices)
        allocated_s = sum(device.allocated_s or 0 for device in devices)
        if (share := ratio(idle_s, allocated_s)) is None:
            continue
        noun = "GPU" if backend == "cuda" else "host device"
        detail = (
            f"That is {format_seconds(idle_s)} of {format_seconds(allocated_s)}, over {counted(len(devices), noun)}."
        )
        if unused := sum(not device.attempts for device in devices):
            detail += f" {unused:,} ran no task at all."
        if idle_j := sum(device.idle_energy_j or 0 for device in devices):
            detail += f" {format_energy(idle_j)} went to no task."
        headline = f"{capitalised(noun)}s were idle {percent(share)} of the time."
        yield Finding(headline, detail, needs_attention=share >= _NOTABLE_SHARE)


def _unused_leases(summary: RunSummary) -> Iterator[Finding]:
    devices = summary.devices
    unused = sum(device.unused_byte_s or 0 for device in devices)
    share = ratio(unused, sum(device.leased_byte_s or 0 for device in devices))
    if share is not None and summary.was_short_of_memory:
        whose = memory_words(device.backend for device in devices)
        allocated_s = sum(device.allocated_s or 0 for device in devices)
        yield Finding(
            f"{percent(share)} of the {whose} leased to tasks went unused.",
            f"On average {format_size(ratio(unused, allocated_s))} of each device, while tasks waited for memory.",
            needs_attention=share >= 2 * _NOTABLE_SHARE,
        )


def _lost_work(run: RecordedRun) -> Iterator[Finding]:
    attempts = run.attempts
    all_s = total(attempts.duration_s)
    if lost_s := total(attempts.duration_s[attempts.has_failed | attempts.status.is_in("restarted", "cancelled")]):
        share = lost_s / (all_s or lost_s)
        yield Finding(
            f"{format_seconds(lost_s)} of work gave no result.",
            f"That is {percent(share)} of all task time, in attempts that failed, restarted or were cancelled.",
            needs_attention=share >= _NOTABLE_SHARE,
        )
    if (stalled_s := total(attempts.stalled_s)) and stalled_s >= _LEAST_SHARE * (all_s or 0):
        yield Finding(
            f"Running tasks stalled {format_seconds(stalled_s)} for more memory.",
            f"{counted(int((attempts.stalled_s > 0).sum()), 'attempt')} waited for a lease to grow, "
            f"the longest for {format_seconds(highest(attempts.stalled_s))}.",
            needs_attention=stalled_s >= _NOTABLE_SHARE * (all_s or 0),
        )
    if spills := run.events_named("spill"):
        spilled_bytes = total(np.array([json_object(spill["extra"]).get("bytes") for spill in spills], dtype=float))
        yield Finding(f"{format_size(spilled_bytes)} of stored results were spilled to make room.")


def _waiting(summary: RunSummary) -> Iterator[Finding]:
    # Waiting for a thread wastes nothing: the workers are then fully in use.
    if wait := next((wait for wait in summary.waits if wait.reason != "threads"), None):
        mean_s = ratio(wait.total_s, wait.attempts)
        yield Finding(
            f"{counted(wait.attempts, 'attempt')} waited, {format_seconds(mean_s)} on average,",
            f"because {wait_words(wait.reason)}.",
        )


def _next_time(run: RecordedRun) -> Iterator[Finding]:
    if not len(run.attempts):
        yield Finding("Unknown.", "There are no attempts to size an allocation by.")
        return
    for label, text in allocation.allocation_for(run).lines():
        if label == "Slurm":
            yield Finding("", quote=text)
        else:
            yield Finding("", text) if label == "Note" else Finding(f"{label}:", text)


def _commonest_error(attempts: Attempts) -> str | None:
    error = next(filter(None, Labels.of(attempts.column("error")).counts()), None)
    return error and shortened(error, _LONGEST_QUOTE)


def _were(count: int, state: str) -> str:
    return f"{'was' if count == 1 else 'were'} {state}"
