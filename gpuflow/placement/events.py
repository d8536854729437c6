"""What placement asks for. The ledger already reflects a decision when it is returned.

The events that go in are the methods of `Placement`.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

from gpuflow.errors import GpuflowError
from gpuflow.placement.state import Lease, Task, Worker


@dataclass(slots=True)
class Grant:
    """Run the lease's task on its worker. If it stands by, answer with `promoted` once it may start."""

    lease: Lease


@dataclass(slots=True)
class Promote:
    """Let a task that stands by start, unless its worker already has."""

    lease: Lease


@dataclass(slots=True)
class Grow:
    """Let a blocked task go on, under the lease's new size."""

    lease: Lease


@dataclass(slots=True)
class Overflow:
    """Let a blocked task go on, with up to this much in the next tier. It soon asks again, in case there is room."""

    lease: Lease
    limit_bytes: int


@dataclass(slots=True)
class Restore:
    """Unless the task is blocked, raise its limit to this, so that a library can move back what has overflowed."""

    lease: Lease
    limit_bytes: int


@dataclass(slots=True)
class Trim:
    """Lower the limit to this or to what the task holds. Answer with `trimmed`."""

    lease: Lease
    floor_bytes: int


@dataclass(slots=True)
class Spill:
    """Move stored results off the device until this much is resident. Answer with `spilled`.

    The inputs of leased tasks stay, and so does `keep`. If `thorough`, also collect garbage and empty caches.
    """

    worker: Worker
    target_bytes: int
    keep: tuple[Hashable, ...]
    thorough: bool


@dataclass(slots=True)
class Revoke:
    """Unless the task has started, close its lease and submit it again."""

    lease: Lease


@dataclass(slots=True)
class Restart:
    """Stop a blocked task, discard its outcome, close its lease and submit it again."""

    lease: Lease
    reason: str


@dataclass(slots=True)
class Refuse:
    """Fail a blocked task's allocation. Unless the task recovers, this is its error."""

    lease: Lease
    error: GpuflowError


@dataclass(slots=True)
class Fail:
    """Fail a pending task with this error."""

    task: Task
    error: GpuflowError


@dataclass(slots=True)
class Warn:
    device_id: str
    message: str


Decision: TypeAlias = (
    Grant | Promote | Grow | Overflow | Restore | Trim | Spill | Revoke | Restart | Refuse | Fail | Warn
)
