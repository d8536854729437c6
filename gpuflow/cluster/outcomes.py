"""From a finished attempt to the `Outcome` that the scheduler is told."""

from typing import Any

from gpuflow.cluster.dask_internals import WorkerTap
from gpuflow.cluster.messages import Outcome, sendable
from gpuflow.cluster.running import Attempt
from gpuflow.cluster.stored import StoredResults
from gpuflow.records import Status
from gpuflow.tasks import scrub_text, summarize

_LONGEST_ERROR = 2000


def outcome_of(
    attempt: Attempt, event: Any, stored: StoredResults, *, cancelled: bool, span: tuple[float, float]
) -> Outcome:
    """Closes the attempt's meter. `span` is the worker's own timing, for a task that ran outside a thread."""
    retained_bytes = attempt.live_bytes
    measured = attempt.close()
    if measured.unmetered_bytes:
        attempt.extra["unmetered_bytes"] = measured.unmetered_bytes
    status = _status(attempt, event, cancelled)
    error = output_bytes = summary = None
    device_bytes, is_guess = 0, False
    peak_bytes, is_lower_bound = measured.peak_bytes, measured.peak_is_lower_bound
    if status == "ok":
        device_bytes, is_guess = stored.note_result(attempt.key, event.value, retained_bytes)
        summary = summarize(event.value, event.nbytes)
        output_bytes = event.nbytes
    elif not WorkerTap.succeeded(event):
        error = attempt.restart_reason or attempt.error_text or getattr(event, "exception_text", None)
        error = error and sendable(scrub_text(error[: 2 * _LONGEST_ERROR])[:_LONGEST_ERROR])
        if peak_bytes is not None:
            peak_bytes, is_lower_bound = max(peak_bytes, attempt.refused_bytes), True
    rare = None
    if attempt.input_files or attempt.output_files or measured.kernels or attempt.extra or is_guess or status != "ok":
        rare = {
            "input_files": attempt.input_files,
            "output_files": attempt.output_files,
            "kernels": measured.kernels,
            "extra": attempt.extra,
            "size_guessed": is_guess,
            "device_refused": attempt.out_of_memory and (attempt.terms.external or attempt.backend == "cuda"),
        }
    return Outcome(
        status,
        error,
        attempt.started_at or span[0],
        attempt.ended_at or span[1],
        attempt.stalled_s,
        peak_bytes,
        measured.peak_method,
        is_lower_bound,
        measured.overdrawn_bytes,
        measured.usage or None,
        measured.is_per_process,
        measured.host_peak_bytes,
        output_bytes,
        device_bytes,
        summary,
        rare,
    )


def _status(attempt: Attempt, event: Any, cancelled: bool) -> Status:
    if cancelled:
        return "cancelled"
    if WorkerTap.succeeded(event):
        return "ok"
    if attempt.out_of_memory or (attempt.was_refused and attempt.restart_reason is None):
        return "oom"
    return "restarted" if attempt.restart_reason or WorkerTap.was_rescheduled(event) else "error"
