"""What placement is told: tasks, estimates and the policy's few settings."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gpuflow.placement.ledger import Device


@dataclass(frozen=True, slots=True)
class Policy:
    #: How long a task that has gone quiet may hold others up. The other short waits are multiples of it.
    patience_s: float = 1.0
    stall_timeout_s: float = 300.0
    #: Keep a task that fits no device, in case a larger one joins.
    wait_for_capacity: bool = False
    #: Whether a kind's tasks share a device only while that raises its throughput, or whenever they fit.
    learn_sharing: bool = True


@dataclass(frozen=True, slots=True)
class Estimate:
    upper_bytes: int
    likely_bytes: int
    duration_s: float | None = None
    #: Steps (from t_s, bytes); the last holds to the end.
    pattern: tuple[tuple[float, int], ...] | None = None
    #: Its memory can be told from its co-tenants' only by process.
    is_per_process: bool = False
    host_bytes: int = 0
    basis: str | None = None
    #: The size of its result, or of the largest of its kind.
    output_bytes: int | None = None
    #: What a program holds beside its peak: its CUDA contexts and code.
    unmetered_bytes: int = 0
    #: Nothing can tell its size, and sharing has failed it.
    is_unmeasurable: bool = False


@dataclass(slots=True)
class Setback:
    """What failed attempts have shown about a task."""

    #: It is known to need this much.
    floor_bytes: int = 0
    #: What to ask for after running out of memory: a guess, unlike the floor.
    retry_bytes: int = 0
    #: It did not fit a device of this size.
    outgrew_bytes: int = 0
    alone: bool = False
    out_of_memory_count: int = 0
    restarted_for_lock: bool = False
    #: The workers on which no more room could be made for it.
    dead_ends: set[str] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class Task:
    """A task whose inputs exist."""

    key: Hashable
    kind: str
    #: Lower goes first.
    priority: tuple[Any, ...] = ()
    #: The device bytes of each input that has any.
    inputs: Mapping[Hashable, int] = field(default_factory=dict)
    #: By worker, the bytes of inputs that need not cross the network to reach it.
    nearby_bytes: Mapping[str, int] = field(default_factory=dict)
    #: The workers that it may run on; None is any.
    allowed: frozenset[str] | None = None
    resources: Mapping[str, float] | None = None
    declared_bytes: int | None = None
    #: Where that is a sum over fused functions, the part that the task certainly needs.
    least_bytes: int | None = None
    exclusive: bool = False
    restartable: bool = True
    #: None is a share of one device, 0 is no device, and more is that many whole devices of one allocation.
    devices: int | None = None
    #: An external program, whose memory belongs to a process of its own.
    external: bool = False
    #: Tasks with one identity share their setbacks. It defaults to the key.
    identity: Hashable = None
    #: Other tasks wait for its result.
    has_dependents: bool = False

    ready_s: float = field(init=False, default=0.0)
    wait_reason: str | None = field(init=False, default=None)
    setback: Setback | None = field(init=False, default=None)

    @property
    def input_bytes(self) -> int:
        return sum(self.inputs.values())

    @property
    def floor_bytes(self) -> int:
        """What it certainly needs: a declared size, or what an attempt really asked for."""
        return max(self.least_bytes or self.declared_bytes or 0, self.setback.floor_bytes if self.setback else 0)


class Advisor(Protocol):
    """The models' side. Both calls are made often, and must be cheap."""

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        """None for a kind that is unknown on this back end."""

    def transfer_s(self, size_bytes: int) -> float: ...
