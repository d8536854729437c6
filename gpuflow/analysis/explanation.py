"""Why a task waited, restarted or failed, and what shared its device."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.attempts import named, run_with
from gpuflow.analysis.columns import Floats, Positions, flags, known, moment, whole
from gpuflow.analysis.loader import MEMORY_SAMPLES, RecordedRun
from gpuflow.analysis.particulars import Particulars, particulars_of
from gpuflow.analysis.runs import RunInfo
from gpuflow.analysis.vocabulary import energy_method_words, memory_words, peak_method_words, status_words, wait_words
from gpuflow.records import ATTEMPTS, Row, json_object
from gpuflow.store.layout import StorePath
from gpuflow.units import format_energy, format_seconds, format_size

#: An answer is read by a person: a few tasks, the last attempts of each, and their largest co-tenants.
MAX_TASKS = 3
MAX_ATTEMPTS_OF_TASK = 20
MAX_CO_TENANTS = 64
#: An older sample says little about the moment.
_STALE_SAMPLE_S = 5.0
_COLUMNS = [field.name for field in ATTEMPTS if not pa.types.is_list(field.type) and field.name != "features"]
#: A wait as short as this is only the message to the worker.
_PROMPT_S = 0.05
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class RecordedCoTenant:
    """Another attempt on the same device."""

    attempt_id: str | None
    key: str | None
    function: str
    status: str | None
    overlap_s: float
    final_lease_bytes: int | None
    peak_bytes: int | None
    peak_is_lower_bound: bool | None


@dataclass(frozen=True)
class RecordedCoTenants:
    count: int
    #: The largest of them.
    attempts: list[RecordedCoTenant]


@dataclass(frozen=True)
class SampleAtEnd:
    time: datetime | None
    used_bytes: int | None
    leased_bytes: int | None
    resident_bytes: int | None
    capacity_bytes: int | None


@dataclass(frozen=True)
class ExplainedAttempt:
    #: Its row of `attempts`, without the features and the lists.
    attempt: Row
    waited_s: float | None
    #: In plain words.
    story: list[str]
    #: What ran on its device while it ran, and while it waited. None where its device or its times are unknown.
    beside: RecordedCoTenants | None
    ahead: RecordedCoTenants | None
    #: The last sample of the device before the attempt ended.
    device_at_end: SampleAtEnd | None


@dataclass(frozen=True)
class ExplainedTask:
    key: str | None
    function: str
    attempts: list[ExplainedAttempt]
    particulars: Particulars | None


@dataclass(frozen=True)
class Explanation:
    run: RunInfo
    matching_attempts: int
    #: Of those that match: the failed first, then the restarted, then those that waited longest.
    tasks: list[ExplainedTask]


def explain(store: StorePath, run: str | None, name: str | None) -> Explanation:
    """`name` is an attempt's id, a function, a kind, a key or part of one. None stands for every task."""
    run = run if name is None else run_with(store, run, name)
    recorded = RecordedRun.find(store, run, also=_COLUMNS)
    attempts = recorded.attempts
    matching = attempts if name is None else attempts[named(attempts.table, name)]
    held_up_s = np.nan_to_num(matching.waited_s) + np.nan_to_num(matching.stalled_s)
    # A task's failure ends its script, and the tasks beside it are then lost. The cause comes before them.
    status = matching.status
    order = np.lexsort((-held_up_s, ~status.is_in("restarted"), status.is_in("lost"), ~matching.has_failed))
    tasks: dict[str | None, ExplainedTask] = {}
    for row in matching[order[: MAX_TASKS * MAX_ATTEMPTS_OF_TASK]].rows():
        if len(tasks) < MAX_TASKS and (identity := row["key"] or row["attempt_id"]) not in tasks:
            tasks[identity] = _task(recorded, row)
    return Explanation(recorded.info, len(matching), list(tasks.values()))


def _task(run: RecordedRun, row: Row) -> ExplainedTask:
    column = "key" if row["key"] else "attempt_id"
    own = run.attempts[flags(pc.equal(run.attempts.table[column], row[column] or ""))]
    own = own[np.argsort(np.fmax(own.started_at, own.ready_at), kind="stable")[-MAX_ATTEMPTS_OF_TASK:]]
    explained = [_explained(run, *attempt) for attempt in zip(own.positions.tolist(), own.rows(), strict=True)]
    return ExplainedTask(
        row["key"], row["function"], explained, particulars_of(run, explained[-1].attempt if explained else row)
    )


def _explained(run: RecordedRun, position: int, row: Row) -> ExplainedAttempt:
    attempts, device_id = run.attempts, row["device_id"]
    row["extra"] = json_object(row["extra"])
    ready_s, start_s, end_s = attempts.ready_at[position], attempts.started_at[position], run.held_until_s[position]
    waited_s = known(attempts.waited_s[position])
    story = _story(row, waited_s, was_placed=run.info.was_placed)
    if device_id is None:
        return ExplainedAttempt(row, waited_s, story, None, None, None)
    others = run.positions_on(device_id)
    others = others[others != position]
    beside = _co_tenants(run, others, start_s, end_s)
    ahead = _co_tenants(run, others, ready_s, start_s) if row["wait_reason"] else None
    return ExplainedAttempt(row, waited_s, story, beside, ahead, _sample_before(run.samples_of(device_id), end_s))


def _co_tenants(run: RecordedRun, others: Positions, from_s: float, until_s: float) -> RecordedCoTenants | None:
    if np.isnan(until_s - from_s):
        return None
    attempts = run.attempts
    overlaps_s = np.minimum(run.held_until_s[others], until_s) - np.maximum(attempts.started_at[others], from_s)
    others, overlaps_s = others[overlaps_s > 0], overlaps_s[overlaps_s > 0]
    sizes_bytes = np.nan_to_num(np.fmax(attempts.final_lease_bytes[others], attempts.peak_bytes[others]))
    largest = np.lexsort((-overlaps_s, -sizes_bytes))[:MAX_CO_TENANTS]
    copied = ("attempt_id", "key", "function", "status", "final_lease_bytes", "peak_bytes", "peak_is_lower_bound")
    listed = [
        RecordedCoTenant(overlap_s=overlap_s, **{name: row[name] for name in copied})
        for row, overlap_s in zip(attempts[others[largest]].rows(), overlaps_s[largest].tolist(), strict=True)
    ]
    return RecordedCoTenants(len(others), listed)


def _sample_before(samples: dict[str, Floats], at_s: float) -> SampleAtEnd | None:
    index = int(np.searchsorted(samples["time"], at_s, side="right")) - 1
    if index < 0 or not at_s - samples["time"][index] <= _STALE_SAMPLE_S:
        return None
    return SampleAtEnd(moment(samples["time"][index]), **{name: whole(samples[name][index]) for name in MEMORY_SAMPLES})


def _story(attempt: Row, waited_s: float | None, *, was_placed: bool) -> list[str]:
    """`attempt` is a row of the store, whose `extra` is a dict."""
    sentences = (
        _outcome(attempt, was_placed),
        *_logs(attempt),
        _wait(attempt, waited_s, was_placed),
        _lease(attempt),
        _growth(attempt),
        _cores(attempt),
        _peak(attempt),
        _energy(attempt),
    )
    return [sentence for sentence in sentences if sentence]


def _outcome(attempt: Row, was_placed: bool) -> str:
    sentence = f"It {status_words(attempt['status'])}"
    if attempt["duration_s"] is not None:
        sentence += f" after {format_seconds(attempt['duration_s'])}"
    elif was_placed and attempt["error"] and not attempt["started_at"]:
        sentence = "It was refused before it started"
    if attempt["device_id"]:
        sentence += f" on device {attempt['device_id']}"
    elif attempt["worker"]:
        sentence += f" on worker {attempt['worker']}"
    return f"{sentence}: {attempt['error']}" if attempt["error"] else f"{sentence}."


def _logs(attempt: Row) -> Iterator[str]:
    logs = attempt["extra"].get("logs")
    for path, tail in logs.items() if isinstance(logs, dict) else ():
        yield f"Its log {path} ended:\n{tail}" if tail else f"Its log {path} was empty."


def _wait(attempt: Row, waited_s: float | None, was_placed: bool) -> str | None:
    waited = "It waited" if waited_s is None else f"It waited {format_seconds(waited_s)} to start"
    if (reason := attempt["wait_reason"]) == "interference":
        return (
            f"{waited}, held back because {wait_words(reason)}. `gpuflow kernels` lists the pairs that "
            "gain from sharing; the setting gpuflow.sharing=memory runs every task that fits."
        )
    if reason:
        return f"{waited}, held back because {wait_words(reason)}."
    if waited_s is None:
        return None
    if waited_s < _PROMPT_S:
        return f"It started {format_seconds(waited_s)} after it was ready."
    if was_placed:
        return f"{waited}. gpuflow did not hold it back; that time includes fetching its inputs."
    return f"{waited}. gpuflow only measured this run, so no cause was recorded."


def _lease(attempt: Row) -> str | None:
    if attempt["first_lease_bytes"] is None:
        return None
    extra, lease = attempt["extra"], format_size(attempt["first_lease_bytes"])
    if isinstance(declared_bytes := extra.get("declared_bytes"), int | float):
        return f"It declared {format_size(declared_bytes)}, and began with a lease of {lease}."
    if attempt["predicted_bytes"] is not None:
        predicted = format_size(attempt["predicted_bytes"])
        return f"It was predicted to need at most {predicted}, and began with a lease of {lease}."
    probe = ", as the first task of a new kind" if extra.get("probe") else ""
    return f"There was no prediction for it. It began with a lease of {lease}{probe}."


def _growth(attempt: Row) -> str | None:
    clauses = []
    if (attempt["final_lease_bytes"] or 0) > (attempt["first_lease_bytes"] or 0):
        clauses.append(f"its lease grew to {format_size(attempt['final_lease_bytes'])}")
    if attempt["stalled_s"]:
        clauses.append(f"it stalled for {format_seconds(attempt['stalled_s'])} while it waited for more memory")
    if isinstance(overflow_bytes := attempt["extra"].get("overflow_bytes"), int):
        tier = "RAM" if attempt["backend"] == "cuda" else "a file"
        clauses.append(f"{format_size(overflow_bytes)} overflowed to {tier}, since no room could be made")
    if attempt["overdrawn_bytes"]:
        clauses.append(f"it took {format_size(attempt['overdrawn_bytes'])} beyond its lease that could not be refused")
    return f"As it ran, {', and '.join(clauses)}." if clauses else None


def _cores(attempt: Row) -> str | None:
    waited_s = attempt["extra"].get("cpu_wait_s")
    if not isinstance(waited_s, float) or waited_s < max(_PROMPT_S, _NOTABLE_SHARE * (attempt["duration_s"] or 0)):
        return None
    return f"Of its run time, it spent {format_seconds(waited_s)} waiting for a core."


def _peak(attempt: Row) -> str | None:
    if (peak_bytes := attempt["peak_bytes"]) is None:
        return "Its peak memory is unknown."
    verb = "needed at least" if attempt["peak_is_lower_bound"] else "peaked at"
    whose, method = memory_words([attempt["backend"]]), peak_method_words(attempt["peak_method"])
    sentence = f"It {verb} {format_size(peak_bytes)} of {whose} ({method})"
    if attempt["predicted_bytes"] is not None and peak_bytes > attempt["predicted_bytes"]:
        sentence += f", {format_size(peak_bytes - attempt['predicted_bytes'])} above the prediction"
    return f"{sentence}."


def _energy(attempt: Row) -> str | None:
    if attempt["energy_j"] is None:
        return None
    return f"It used {format_energy(attempt['energy_j'])} ({energy_method_words(attempt['energy_method'])})."
