"""What a simulation is given, and what it gives back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gpuflow.records import Features

#: A kind's run time over its time alone, given how many tasks of each kind run on its device, itself included.
Slowdown: TypeAlias = Callable[[str, Mapping[str, int]], float]


@dataclass(slots=True, eq=False)
class Work:
    """What one task really does."""

    key: str
    kind: str
    #: With the device to itself.
    duration_s: float
    #: (from this many seconds of its work, the bytes that it holds). The first step is at 0 s.
    usage: Sequence[tuple[float, int]]
    features: Features = field(default_factory=dict)
    version: str | None = None
    inputs: Sequence[Work] = ()
    output_bytes: int = 0
    #: Since the start of its phase.
    submitted_s: float = 0.0
    #: Lower goes first; tasks of equal rank go in the order of their phase.
    rank: int = 0
    declared_bytes: int | None = None
    is_per_process: bool = False
    #: As in placement: None is a share of one device.
    devices: int | None = None
    #: The model of the device on which `duration_s` holds.
    model: str | None = None
    #: What it takes of its node.
    threads: int = 0
    ram_bytes: int = 0
    #: What it leaves on its device for good, beside its result.
    kept_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        return max(size for _, size in self.usage)


@dataclass(frozen=True)
class Phase:
    """Tasks that a script submits once all earlier ones are done, after a pause of its own."""

    works: Sequence[Work]
    pause_s: float = 0.0


def no_slowdown(kind: str, tenants: Mapping[str, int]) -> float:
    return 1.0


@dataclass(frozen=True)
class Workload:
    phases: Sequence[Phase]
    slowdown: Slowdown = no_slowdown
    #: From a decision of the scheduler to its effect on a worker, with the report that prompted it.
    trip_s: float = 0.005

    @property
    def works(self) -> list[Work]:
        return [work for phase in self.phases for work in phase.works]


@dataclass(frozen=True)
class Machine:
    """One simulated device with its worker."""

    name: str
    capacity_bytes: int
    threads: int
    backend: str = "host"
    model: str | None = None
    host: str = ""
    #: Nothing is refused to a task alone.
    soft: bool = False
    #: A task's time alone here, over its `duration_s`.
    time_factor: Callable[[Work], float] | None = None
    #: The cores and RAM that it shares with the others on its host. None is no limit.
    node_limits: tuple[int, int] | None = None


@dataclass
class Result:
    makespan_s: float = 0.0
    finished: int = 0
    #: The tasks that got an error, with it, and the number that never ran because they depend on those.
    errors: dict[str, str] = field(default_factory=dict)
    skipped: int = 0
    #: Tasks that took their device past its capacity. Only a policy without leases lets that happen.
    overflows: int = 0
    #: Tasks that went on with memory from the next tier. They are timed as if it were as quick as the device.
    slowed: int = 0
    restarts: int = 0
    growths: int = 0
    spilled_bytes: int = 0
    #: On any one device: held by running tasks and their inputs, and the number of tasks.
    peak_bytes: int = 0
    most_running: int = 0
    wait_reasons: Counter[str] = field(default_factory=Counter)
