"""Every message between the scheduler and a worker. They travel on Dask's own ordered stream between the two.

The scheduler sends *orders*, and a worker sends *events*, with times on its own clock. A batch is pickled, as Dask's
tasks are: the stream's own encoding refuses text that is not UTF-8, and takes the worker down with it.

Messages are named tuples, which are cheap to pickle. So tell them apart by `match`, never by `==`.
"""

import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpuflow.devices import DeviceInfo
from gpuflow.devices.node import NodeLimits
from gpuflow.errors import GpuflowError
from gpuflow.placement import Activity, Spillable, Standby
from gpuflow.records import MemoryScope, Row, Status
from gpuflow.tasks import ValueSummary

PLUGIN_NAME = "gpuflow"
OP = "gpuflow"
#: The Dask event in which clients get a run's last figures, pickled, whoever ended it.
FINAL_SNAPSHOT_TOPIC = "gpuflow-run-ended"
#: A lease's every step is a trip between worker and scheduler, so their messages are batched for less long than usual.
BATCH_S = 0.001


# Orders


class GrantLease(NamedTuple):
    """A task's lease, just ahead of Dask's order to run it. A task that is only recorded has no id and no limit."""

    key: Hashable
    lease_id: int | None
    limit_bytes: int | None
    paths: tuple[str, ...] = ()
    device_ids: tuple[str, ...] = ()
    has_slot: bool = False
    external: bool = False
    #: Once stopped it fails, and a workflow manager submits it again.
    is_retried_by_owner: bool = False
    #: It has the device to itself, so no error of its can be put down to sharing.
    is_exclusive: bool = False
    #: The device has no room for these, so it reads them from the next tier.
    overflowing_inputs: tuple[Hashable, ...] = ()
    kind: str = ""
    #: For how long the task had been ready.
    waited_s: float = 0.0
    #: It waits for this before it starts. Answered by `Promoted`, unless `PromoteLease` comes first.
    standby: Standby | None = None


class PromoteLease(NamedTuple):
    lease_id: int


class GrowLease(NamedTuple):
    lease_id: int
    limit_bytes: int


class OverflowLease(NamedTuple):
    """For a moment, serve what does not fit from the next tier, up to this much in all."""

    lease_id: int
    limit_bytes: int


class RestoreLease(NamedTuple):
    """Raise the limit of a task that has overflowed. One that is blocked is about to be answered, and ignores it."""

    lease_id: int
    limit_bytes: int


class TrimLease(NamedTuple):
    """Answered by `Trimmed`."""

    lease_id: int
    floor_bytes: int


class RestartTask(NamedTuple):
    lease_id: int
    reason: str


class RefuseMemory(NamedTuple):
    """Fail the blocked allocation. Unless the task recovers, this is its error."""

    lease_id: int
    error: GpuflowError


class CancelTask(NamedTuple):
    """Dask no longer wants it. Answered by `Returned` unless it has started."""

    key: Hashable
    lease_id: int


class RevokeLease(NamedTuple):
    """Answered by `Returned` unless its task has started."""

    key: Hashable
    lease_id: int


class SpillResults(NamedTuple):
    """Answered by `Spilled`."""

    target_bytes: int
    keep: tuple[Hashable, ...]
    thorough: bool


class ShareDevice(NamedTuple):
    """Whether other workers use this one's device."""

    is_shared: bool


class Detach(NamedTuple):
    """Lift every limit, and leave the worker as it was. Answered by `Detached`."""


LeaseOrder: TypeAlias = GrowLease | OverflowLease | RestoreLease | TrimLease | RestartTask | RefuseMemory
Order: TypeAlias = (
    GrantLease | PromoteLease | LeaseOrder | CancelTask | RevokeLease | SpillResults | ShareDevice | Detach
)


# Events


class Sample(NamedTuple):
    at: float
    #: By running tasks and stored results.
    used_bytes: int
    free_bytes: int | None = None
    held_bytes: int | None = None
    host_room_bytes: int | None = None
    power_w: float | None = None
    utilisation: float | None = None
    energy_j: float | None = None
    extra: dict[str, float] | None = None
    #: The worker's process's resident memory without mapped files: now, and at its most since the last sample.
    rss_bytes: int | None = None
    peak_rss_bytes: int | None = None


class Joined(NamedTuple):
    """A worker's first event, unless that is `Unusable`."""

    device: DeviceInfo
    sample: Sample
    node: NodeLimits


class UsedRam(NamedTuple):
    """Of the worker's node, and by lease what the worker's own tasks hold of that."""

    size_bytes: int
    held_bytes: dict[int, int]


class Unusable(NamedTuple):
    cause: str


class Resident(NamedTuple):
    """It leads its batch, so that a lease's end and its result's arrival are one step in the ledger."""

    size_bytes: int
    arrived: list[Hashable]
    left: list[Hashable]


class Started(NamedTuple):
    #: The worker's own number for the attempt.
    serial: int
    lease_id: int | None
    key: Hashable
    at: float


class Outcome(NamedTuple):
    """How an attempt ended. Its fields are those of the table `attempts`, unless they say otherwise."""

    serial: int
    status: Status
    started_at: float
    ended_at: float
    stalled_s: float = 0.0
    error: str | None = None
    peak_bytes: int | None = None
    peak_method: str | None = None
    peak_is_lower_bound: bool = False
    overdrawn_bytes: int = 0
    usage: list[tuple[float, int]] | None = None
    host_peak_bytes: int | None = None
    output_bytes: int | None = None
    input_files: list[Row] | None = None
    output_files: list[Row] | None = None
    extra: Row | None = None
    #: Rows of the table `kernels`.
    kernels: Sequence[Row] = ()
    #: For the tasks that need its result.
    result: "ResultSize | None" = None
    #: The device itself, not the meter, refused it memory.
    refused_by_device: bool = False
    #: Its error may be a co-tenant's doing, or go away with more room.
    deserves_retry: bool = False


class ResultSize(NamedTuple):
    device_bytes: int
    summary: ValueSummary | None
    #: No array was found in it, so `device_bytes` is what its task left allocated.
    is_guess: bool


class Returned(NamedTuple):
    """The lease's task never started."""

    lease_id: int | None
    #: Set if the worker has forgotten the task too, so that Dask must place it again.
    forgotten_key: Hashable | None = None


class Promoted(NamedTuple):
    """A task that stood by has taken over what the earlier events of this batch free."""

    lease_id: int


class Blocked(NamedTuple):
    """Answered by `GrowLease`, `OverflowLease`, `RestartTask` or `RefuseMemory`."""

    lease_id: int | None
    held_bytes: int
    wanted_bytes: int
    overflow_bytes: int = 0


class Trimmed(NamedTuple):
    lease_id: int
    #: None if the task was blocked meanwhile.
    size_bytes: int | None


class Overdrew(NamedTuple):
    lease_id: int
    held_bytes: int


class Observed(NamedTuple):
    lease_id: int
    activity: Activity
    peak_bytes: int | None
    scope: MemoryScope
    overflow_bytes: int = 0


class Seceded(NamedTuple):
    lease_id: int | None


class Spilled(NamedTuple):
    spillable: Spillable
    size_bytes: int


class Poisoned(NamedTuple):
    """An illegal access fails every task of its process, and nothing tells which of them made it."""

    #: The task that has just failed, unless it ran alone.
    suspect_key: Hashable | None


class Warned(NamedTuple):
    message: str


class Failed(NamedTuple):
    """A fault of gpuflow's own. The worker has lifted its limits, and the run must detach."""

    cause: str


class Detached(NamedTuple):
    """A worker's last event."""


LeaseEvent: TypeAlias = Returned | Promoted | Blocked | Trimmed | Overdrew | Observed | Seceded
RunEvent: TypeAlias = Joined | Unusable | Poisoned | Warned | Failed | Detached
WorkerEvent: TypeAlias = RunEvent | Started | Outcome | LeaseEvent | Resident | UsedRam | Sample | Spilled


def pack_orders(run_id: str, orders: Sequence[Order]) -> dict[str, Any]:
    return {"op": OP, "run": run_id, "orders": pickle.dumps(orders)}


def unpack_orders(packed: bytes) -> Sequence[Order]:
    orders: Sequence[Order] = pickle.loads(packed)
    return orders


def pack_events(run_id: str, events: Sequence[WorkerEvent], sent_at: float) -> dict[str, Any]:
    return {"op": OP, "run": run_id, "events": pickle.dumps(events), "sent_at": sent_at}


def unpack_events(packed: bytes) -> Sequence[WorkerEvent]:
    events: Sequence[WorkerEvent] = pickle.loads(packed)
    return events
