"""One task's account in Python, for allocators that are called from Python. `_numpy_account.c` is NumPy's."""

import itertools
import threading
import time
import weakref
from collections import deque
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from gpuflow.devices.contract import LimitAction
from gpuflow.devices.metering import AtLimit

#: With the open step, `records.MAX_USAGE_POINTS`.
_MAX_STEPS = 63
#: Changes closer together than this make one step, which keeps most allocations off the slow path.
_RESOLUTION_S = 1e-3
_CLOCK = iter(time.monotonic, None)


class Tier(IntEnum):
    """Where a block is to come from."""

    NOWHERE = 0
    DEVICE = 1
    PINNED_RAM = 2


class _Step(NamedTuple):
    start_s: float
    length_s: float
    #: Byte-seconds by which the step overstates what was held.
    waste: float
    held_bytes: int


class UsageCurve:
    """Bytes held over time, as a bounded number of steps that never understate.

    Steps are joined where that overstates the least, so a tall spike stays narrow however long the task runs.
    """

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._tolerance = 0.0
        self._open_since_s = 0.0
        self._open_bytes = 0
        self._latest = (0.0, 0)

    def move(self, at_s: float, held_bytes: int) -> None:
        if at_s - self._open_since_s < _RESOLUTION_S:
            self._open_bytes = max(self._open_bytes, held_bytes)
        else:
            self._open_step(*self._latest)
            self._open_step(at_s, held_bytes)
        self._latest = (at_s, held_bytes)

    def points(self) -> list[tuple[float, int]]:
        self._open_step(*self._latest)
        return [*((step.start_s, step.held_bytes) for step in self._steps), (self._open_since_s, self._open_bytes)]

    def _open_step(self, at_s: float, held_bytes: int) -> None:
        if held_bytes == self._open_bytes:
            return
        while len(self._steps) == _MAX_STEPS:
            self._tolerance = 2 * self._tolerance + 1e-3
            steps, self._steps = self._steps, []
            for step in steps:
                self._append(step)
        length_s = max(at_s - self._open_since_s, 0.0)
        self._append(_Step(self._open_since_s, length_s, 0.0, self._open_bytes))
        self._open_since_s += length_s
        self._open_bytes = held_bytes

    def _append(self, step: _Step) -> None:
        if self._steps:
            last = self._steps[-1]
            low, high = (last, step) if last.held_bytes < step.held_bytes else (step, last)
            waste = last.waste + step.waste + (high.held_bytes - low.held_bytes) * low.length_s
            if waste <= self._tolerance:
                self._steps[-1] = _Step(last.start_s, last.length_s + step.length_s, waste, high.held_bytes)
                return
        self._steps.append(step)


class AllocationTracker:
    """What the accounts of one back end share. Entering it takes its lock and brings it up to date.

    A block can die inside any allocation of any thread, so its finaliser takes no lock: it leaves a note, and whoever
    next takes the lock reads the notes first.
    """

    def __init__(self) -> None:
        #: On the device, in the blocks of all accounts, and of the closed ones.
        self.allocated_bytes = 0
        self.resident_bytes = 0
        self._blocks: dict[int, tuple[PythonAccount, int, Tier, weakref.ref[object]]] = {}
        self._freed: deque[tuple[int, float]] = deque()
        self._serials = itertools.count()
        self._lock = threading.RLock()

    def __enter__(self) -> "AllocationTracker":
        self._lock.acquire()
        try:
            while self._freed:
                serial, at_s = self._freed.popleft()
                account, size_bytes, tier, _ = self._blocks.pop(serial)
                self.allocated_bytes -= size_bytes if tier is Tier.DEVICE else 0
                account._add(-size_bytes, tier)
                account._note(at_s)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _watch(self, block: object, account: "PythonAccount", size_bytes: int, tier: Tier) -> None:
        serial = next(self._serials)
        # Built-ins alone leave the note. Python code in a finaliser could be hit by a task's abort, and lose both.
        leave_note = partial(next, map(self._freed.append, zip((serial,), _CLOCK, strict=False)))
        self._blocks[serial] = (account, size_bytes, tier, weakref.ref(block, leave_note))
        self.allocated_bytes += size_bytes if tier is Tier.DEVICE else 0


class PythonAccount:
    """An `Account` that an allocator feeds: `reserve`, and then `confirm` or `cancel`."""

    def __init__(self, limit_bytes: int, tracker: AllocationTracker) -> None:
        self.limit_bytes = limit_bytes
        self.peak_bytes = 0
        self.overdrawn_bytes = 0
        self.most_overflow_bytes = 0
        #: Pinned RAM could not be had.
        self.has_failed_to_overflow = False
        self.block_count = 0
        self.tracker = tracker
        self._live_bytes = self._overflow_bytes = 0
        self._curve = UsageCurve()
        self._at_limit: AtLimit | None = None
        self._origin_s = 0.0
        self._asked_at_s: float | None = None
        self._is_closed = False

    @property
    def live_bytes(self) -> int:
        with self.tracker:
            return self._total_bytes()

    @property
    def overflow_bytes(self) -> int:
        with self.tracker:
            return self._total_overflow_bytes()

    def enter(self, at_limit: AtLimit, /) -> None:
        self._origin_s = time.monotonic()
        self._at_limit = at_limit

    def leave(self) -> None:
        with self.tracker:
            self._at_limit = None

    def set_limit(self, limit_bytes: int, /) -> int:
        with self.tracker:
            self.limit_bytes = max(limit_bytes, self._total_bytes())
            return self.limit_bytes

    def close(self) -> list[tuple[float, int]]:
        with self.tracker:
            if not self._is_closed:
                self.tracker.resident_bytes += self._live_bytes
            self._is_closed = True
            return self._curve.points()

    def reserve(self, size_bytes: int) -> Tier:
        """Between `enter` and `leave`, only the task's thread calls this."""
        action = None
        while action != LimitAction.REFUSE:
            with self.tracker:
                if action == LimitAction.OVERFLOW:
                    self._add(size_bytes, Tier.PINNED_RAM)
                    return Tier.PINNED_RAM
                at_limit = self._at_limit if self._asked_at_s is None else None
                if (
                    self._total_bytes() + size_bytes <= self.limit_bytes
                    or not at_limit
                    or action == LimitAction.OVERDRAW
                ):
                    self._add(size_bytes, Tier.DEVICE)
                    return Tier.DEVICE
                asked_at_s = self._asked_at_s = time.monotonic()
            try:
                action = at_limit(size_bytes, True)
            finally:
                with self.tracker:
                    self._origin_s += time.monotonic() - asked_at_s
                    self._asked_at_s = None
        return Tier.NOWHERE

    def confirm(self, block: object, size_bytes: int, tier: Tier) -> None:
        """The reserved bytes are held until `block` dies."""
        with self.tracker:
            self.tracker._watch(block, self, size_bytes, tier)
            self.block_count += 1
            total_bytes, overflow_bytes = self._total_bytes(), self._total_overflow_bytes()
            if total_bytes + overflow_bytes > self.peak_bytes:
                self.peak_bytes = total_bytes + overflow_bytes
            if overflow_bytes > self.most_overflow_bytes:
                self.most_overflow_bytes = overflow_bytes
            if total_bytes - self.limit_bytes > self.overdrawn_bytes:
                self.overdrawn_bytes = total_bytes - self.limit_bytes
            self._note(time.monotonic())

    def cancel(self, size_bytes: int, tier: Tier) -> None:
        with self.tracker:
            self._add(-size_bytes, tier)
            self.has_failed_to_overflow |= tier is Tier.PINNED_RAM

    def _total_bytes(self) -> int:
        """All that counts against the limit."""
        return self._live_bytes

    def _total_overflow_bytes(self) -> int:
        return self._overflow_bytes

    def _add(self, size_bytes: int, tier: Tier) -> None:
        if tier is Tier.PINNED_RAM:
            self._overflow_bytes += size_bytes
            return
        self._live_bytes += size_bytes
        if self._is_closed:
            self.tracker.resident_bytes += size_bytes

    def _note(self, at_s: float) -> None:
        if self._at_limit is not None:
            held_bytes = self._total_bytes() + self._total_overflow_bytes()
            self._curve.move((self._asked_at_s or at_s) - self._origin_s, held_bytes)
