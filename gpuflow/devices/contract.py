"""What a back end gives a worker. `host` and `cuda` both keep this contract."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar

from gpuflow.records import MemoryScope

T = TypeVar("T")


class LimitAction(IntEnum):
    """What becomes of an allocation that would pass the limit."""

    #: The limit has been raised.
    RETRY = 0
    #: It passes the limit, since it can neither wait nor fail.
    OVERDRAW = 1
    REFUSE = 2
    #: This one block comes from the next tier: pinned RAM that is mapped into the GPU, or on the host a mapped file.
    OVERFLOW = 3


#: Called when an allocation would pass the limit, with the total that the task would then hold on the device. It may
#: block, and never overdraws. A meter makes one call at a time, from any thread, and only where blocking is safe;
#: elsewhere the allocation is an overdraft.
Gate: TypeAlias = Callable[[int], LimitAction]


class Aborted(BaseException):
    """Raised inside a task that must stop. It is no `Exception`, so that a retry loop cannot swallow it."""


class Effort(IntEnum):
    """How far to go in releasing caches. Each includes those before it."""

    #: Those of PyTorch and its like, which count as resident.
    LIBRARIES = 1
    #: The pools that the meter by thread draws on.
    POOLS = 2
    #: Garbage and FFT plans.
    EVERYTHING = 3


@dataclass(frozen=True)
class DeviceInfo:
    device_id: str
    backend: str
    host: str
    total_bytes: int | None
    uuid: str | None = None
    model: str | None = None
    driver: str | None = None
    compute_capability: str | None = None
    #: The most that this process can allocate, where an RMM pool bounds it.
    pool_limit_bytes: int | None = None
    #: The `peak_method` of metered tasks; None where no meter could be built, so that nothing is enforced.
    peak_method: str | None = None
    has_energy_counter: bool = False
    is_mig_instance: bool = False
    #: Whether the driver meter limits its worker's own tasks, and the programs that it starts.
    meters_tasks: bool = False
    meters_programs: bool = False
    #: What each process takes of it by using it at all; 0 where that is unknown.
    context_bytes: int = 0
    #: It admits one process at a time.
    is_exclusive_process: bool = False
    #: gpuflow added this worker to the device, and retires it when its context is in the way.
    is_added: bool = False
    #: Equal for the workers of a host whose programs may use one another's devices.
    allocation: str = ""
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Telemetry:
    """A device's telemetry at one moment. None is unknown."""

    #: Free on the whole device, whoever holds the rest.
    free_bytes: int | None = None
    #: The part of the device's used memory that this worker accounts for: running tasks, results and caches. Room for
    #: a CUDA context that it has yet to make is taken off, so this may be negative.
    held_bytes: int | None = None
    power_w: float | None = None
    utilisation: float | None = None
    #: The device's counter, which only ever rises.
    energy_j: float | None = None
    extra: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Measurement:
    """What one task held, on the device and in the next tier together. Inputs are not counted; the result is."""

    peak_bytes: int | None
    peak_method: str | None
    peak_is_lower_bound: bool = False
    #: The most by which it passed its limit.
    overdrawn_bytes: int = 0
    #: (seconds since the start with time in the gate left out, the most held until the next point); bounded.
    usage: list[tuple[float, int]] = field(default_factory=list)
    #: Whether its memory can be told from its co-tenants' only by process.
    is_per_process: bool = False
    #: What a program held beside its peak, as sampled: its CUDA contexts and code.
    unmetered_bytes: int | None = None
    host_peak_bytes: int | None = None
    #: The most RAM that the audit charged to it beyond what was metered. None where there is no audit.
    audited_bytes: int | None = None
    #: What its result holds in a library's own memory, as far as the audit can tell.
    hidden_result_bytes: int = 0
    #: The most that it held in the next tier.
    overflow_bytes: int = 0
    #: Rows of `kernels`, without the ids.
    kernels: list[dict[str, Any]] = field(default_factory=list)


@dataclass(eq=False)
class Entry:
    """Stands for a stored value while that is on the device."""

    #: What the value is known to hold where it cannot be looked into.
    hidden_bytes: int = 0


class Meter(Protocol):
    """Counts and limits one task's allocations. Only `run` belongs to the task's thread."""

    @property
    def live_bytes(self) -> int:
        """On the device. Only these count against the limit, and only these are resident once the meter is closed."""

    @property
    def ram_bytes(self) -> int:
        """What it holds of its node's RAM, overflow aside."""

    @property
    def overflow_bytes(self) -> int:
        """What it holds in the next tier now."""

    @property
    def peak_bytes(self) -> int:
        """Of both together."""

    @property
    def limit_bytes(self) -> int: ...

    @property
    def scope(self) -> MemoryScope: ...

    def run(self, call: Callable[[], T]) -> T:
        """Call the task. When this returns or raises, its device work is done and no abort is pending."""

    def set_limit(self, limit_bytes: int) -> int:
        """Set the limit to this or to what is live, whichever is more, in one step. Returns the new limit."""

    def abort(self) -> None:
        """Raise `Aborted` in the task at its next Python instruction, if it is still running."""

    def close(self) -> Measurement:
        """Move what is still live to the back end's resident bytes. Called once, after `run`, off the task's thread."""


class ProgramMeter(Meter, Protocol):
    """The meter of an external program and its whole process tree."""

    #: Set when the program must be stopped.
    aborted: threading.Event

    def environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The program's, given what it would have without the meter."""

    def sample(self, pids: Collection[int], ram_bytes: int | None) -> None: ...


class Backend(Protocol):
    """One worker's hold on its device."""

    @property
    def device(self) -> DeviceInfo: ...

    @property
    def arrays(self) -> ModuleType:
        """NumPy or CuPy."""

    def meter(self, limit_bytes: int | None, gate: Gate, *, has_slot: bool = False, kind: str = "") -> Meter:
        """The task that has the process's slot is charged for whatever no other task's own thread allocates.

        What earlier tasks of its `kind` did helps the audit of RAM to tell it from its co-tenants.
        """

    def program_meter(self, limit_bytes: int | None, gate: Gate, device_ids: Sequence[str]) -> ProgramMeter: ...

    def exempt_thread(self) -> None:
        """What the calling thread allocates from now on is the worker's, and no task's."""

    def beat(self) -> None:
        """Call this every second from the thread that answers the gates. A blocked allocation fails if it stops."""

    def adopt(self, value: object, entry: Entry | None = None) -> int:
        """Count a stored value's unmetered buffers as resident, each once, until they die.

        Bytes, text and hidden memory give no sign of their death, and count for as long as the entry lives.
        Returns the device bytes that a copy of the value would take on another worker.
        """

    def resident_bytes(self) -> int:
        """What this process holds for no running task, other than `cached_bytes`. Cheap."""

    def cached_bytes(self, *, is_shared: bool) -> int:
        """What only the meter by thread can use, until it is released. `is_shared` adds what can never be. Cheap."""

    def release_caches(self, effort: Effort = Effort.EVERYTHING) -> None:
        """Give back to the device what allocators and libraries hold but do not use. May be slow."""

    def read(self) -> Telemetry:
        """Never raises: a failing counter warns once and reads as None."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def is_poisoned_by(self, error: BaseException) -> bool:
        """Whether the error leaves this process unable to use its device, as an illegal access does."""

    def close(self) -> None: ...
