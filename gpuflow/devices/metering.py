"""What every meter does alike: deciding at the limit, and stopping a task."""

import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from itertools import takewhile
from types import CodeType
from typing import Protocol, TypeAlias

from gpuflow.devices.contract import Aborted, Gate, LimitAction, Measurement, T
from gpuflow.devices.stacks import stacks_of
from gpuflow.records import MemoryScope

#: Sums of it still fit the 64 bits of the meters in C.
UNLIMITED_BYTES = 2**62

#: An abort that an import holds up is tried again this often, which is soon enough and costs nothing.
_ABORT_RETRY_S = 0.05

_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
_NO_EXCEPTION: "ctypes.py_object[object]" = ctypes.py_object()


#: Given the bytes of an allocation that would pass the limit, and whether its caller survives a refusal.
AtLimit: TypeAlias = Callable[[int, bool], LimitAction]


class Account(Protocol):
    """One task's allocations, counted by an allocator."""

    @property
    def live_bytes(self) -> int: ...

    @property
    def overflow_bytes(self) -> int: ...

    @property
    def most_overflow_bytes(self) -> int: ...

    @property
    def peak_bytes(self) -> int: ...

    @property
    def limit_bytes(self) -> int: ...

    @property
    def overdrawn_bytes(self) -> int: ...

    def enter(self, at_limit: AtLimit, /) -> None:
        """Start counting. Only the calling thread will be held up by `at_limit`."""

    def leave(self) -> None: ...

    def set_limit(self, limit_bytes: int, /) -> int: ...

    def close(self) -> list[tuple[float, int]]:
        """Count what is live as resident from now on, and return the usage over time."""


class AccountMeter:
    """A `Meter` over an `Account`. With no `peak_method`, nothing feeds the account and the peak is unknown."""

    def __init__(self, account: Account, gate: Gate, peak_method: str | None) -> None:
        self._account = account
        self._gate = gate
        self._peak_method = peak_method
        self._thread = 0
        #: Held while an abort is being sent, so that the task's thread can wait for it and take it back.
        self._abort_lock = threading.Lock()
        self._is_interruptible = False
        self._is_aborted = False
        self._was_refused = False

    @property
    def live_bytes(self) -> int:
        return self._account.live_bytes

    @property
    def ram_bytes(self) -> int:
        return self.live_bytes

    @property
    def overflow_bytes(self) -> int:
        return self._account.overflow_bytes

    @property
    def peak_bytes(self) -> int:
        return self._account.peak_bytes

    @property
    def limit_bytes(self) -> int:
        return self._account.limit_bytes

    @property
    def scope(self) -> MemoryScope:
        return MemoryScope.THREAD

    @property
    def is_importing(self) -> bool:
        (stack,) = stacks_of([self._thread]).values()  # read once, since the task may start or end meanwhile
        return is_importing(stack)

    def set_limit(self, limit_bytes: int) -> int:
        return self._account.set_limit(limit_bytes)

    def run(self, call: Callable[[], T]) -> T:
        self._thread = threading.get_ident()
        self._account.enter(self._at_limit)
        try:
            self._is_interruptible = True
            if self._is_aborted:
                raise Aborted
            return call()
        finally:
            # CPython delivers an abort at calls and loops. There must be none before it is taken back.
            self._is_interruptible = False
            try:
                if self._is_aborted:
                    with self._abort_lock:
                        _raise_in_thread(self._thread, _NO_EXCEPTION)
            finally:
                self._account.leave()

    def abort(self) -> None:
        self._is_aborted = True
        with self._abort_lock:
            if not self._is_interruptible:
                return
            if self.is_importing:
                # A module left half imported would break the tasks that follow.
                retry = threading.Timer(_ABORT_RETRY_S, self.abort)
                retry.daemon = True
                retry.start()
            else:
                _raise_in_thread(self._thread, Aborted)

    def shielded(self, function: Callable[[int], T], argument: int) -> T:
        """Call an allocator's Python code in the task's thread. An abort waits until that has returned."""
        was_interruptible = self._is_interruptible
        try:
            with self._abort_lock:
                self._is_interruptible = False
            return function(argument)
        finally:
            self._is_interruptible = was_interruptible
            if self._is_aborted:
                self.abort()

    def close(self) -> Measurement:
        account = self._account
        usage = account.close()
        if self._peak_method is None:
            return Measurement(None, None)
        was_cut_short = self._is_aborted or self._was_refused
        measurement = Measurement(account.peak_bytes, self._peak_method, was_cut_short, account.overdrawn_bytes, usage)
        measurement.overflow_bytes = account.most_overflow_bytes
        return measurement

    def _at_limit(self, size_bytes: int, can_refuse: bool) -> LimitAction:
        # Whoever could grant the memory may need the module's import lock first.
        if is_importing(frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())):
            return LimitAction.OVERDRAW
        was_interruptible = self._is_interruptible
        try:
            # An abort that landed inside the gate could leave the gate's own state half changed.
            with self._abort_lock:
                self._is_interruptible = False
            action = LimitAction.REFUSE if self._is_aborted else self._make_room(size_bytes)
        finally:
            self._is_interruptible = was_interruptible
        if action is LimitAction.REFUSE:
            self._was_refused = True
            self._is_aborted |= not can_refuse
        if self._is_aborted:
            raise Aborted
        return action

    def _make_room(self, size_bytes: int) -> LimitAction:
        asked_bytes = self._account.live_bytes + size_bytes
        action = self._gate(asked_bytes)
        if action is not LimitAction.REFUSE or self._is_aborted:
            return action
        gc.collect()
        return LimitAction.RETRY if self._account.live_bytes + size_bytes < asked_bytes else action


def is_importing(stack: Iterable[CodeType]) -> bool:
    """Whether the task with this stack is inside an import."""
    own = takewhile(lambda code: code is not AccountMeter.run.__code__, stack)
    return any(code.co_filename == "<frozen importlib._bootstrap>" for code in own)
