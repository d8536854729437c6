"""What the two plugins say to each other, on Dask's own ordered stream between a worker and the scheduler.

The scheduler sends *orders* and a worker sends *events*: lists of tuples, each the name of a method of the other side
followed by its arguments. Every report of events also carries the worker's resident bytes, so that a lease's end and
its result's arrival are one step in the ledger. A worker sends times on its own clock, and `Reports` converts them.
"""

from typing import Any, NamedTuple

from gpuflow.records import Status
from gpuflow.tasks import ValueSummary

PLUGIN_NAME = "gpuflow"
OP = "gpuflow"
#: The Dask event in which clients get a run's last figures, whoever ended it.
FINAL_SNAPSHOT_TOPIC = "gpuflow-run-ended"


class Terms(NamedTuple):
    """What a task may do. A task that is only recorded has no lease and no limit."""

    lease_id: int | None
    limit_bytes: int | None
    paths: tuple[str, ...] = ()
    device_ids: tuple[str, ...] = ()
    has_slot: bool = False
    external: bool = False
    restartable: bool = True
    #: It has the device to itself, so no error of its can be put down to sharing.
    is_exclusive: bool = False


class Outcome(NamedTuple):
    """How an attempt ended."""

    status: Status
    error: str | None
    started_at: float
    ended_at: float
    stalled_s: float
    peak_bytes: int | None
    peak_method: str | None
    peak_is_lower_bound: bool
    overdrawn_bytes: int
    usage: list[tuple[float, int]] | None
    is_per_process: bool
    host_peak_bytes: int | None
    output_bytes: int | None
    output_device_bytes: int
    summary: ValueSummary | None
    #: What few attempts have: input_files, output_files, kernels, extra, and the flags device_refused and size_guessed.
    rare: dict[str, Any] | None


class Sample(NamedTuple):
    at: float
    #: By running tasks and stored results.
    used_bytes: int
    free_bytes: int | None
    held_bytes: int | None
    host_room_bytes: int | None
    power_w: float | None
    utilisation: float | None
    energy_j: float | None
    extra: dict[str, float]


def sendable(text: str) -> str:
    """A lone surrogate, as in an undecodable file name, would fail the stream and take the worker with it."""
    return text.encode(errors="backslashreplace").decode()
