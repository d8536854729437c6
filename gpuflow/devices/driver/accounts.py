"""The worker's side of the driver meter: its accounts, and answering the allocations that wait at their limits."""

import ctypes
import fcntl
import mmap
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Self, TypeAlias

from gpuflow.devices.account import Tier
from gpuflow.devices.contract import LimitAction
from gpuflow.devices.metering import UNLIMITED_BYTES

PEAK_METHOD = "driver_meter"
#: Names the account of a process that is no worker.
ACCOUNT_VARIABLE = "GPUFLOW_ACCOUNT"

# As in meter.h.
PAGE_FORMAT = int.from_bytes(b"gpuflow3", "little")
_MAX_SHARES = 240
_NUMBERS = (
    "format limit_bytes other_bytes other_overflow_bytes context_bytes answers refused_bytes may_overflow_bytes "
    "always_overflows is_closed peak_bytes device_peak_bytes most_overflow_bytes most_context_bytes was_refused "
    "request_bytes allocated_at_ns has_helpers share_count"
)
#: They outlast an attempt.
_LASTING_NUMBERS = ("format", "answers", "share_count")

#: Called in a thread of its own with the size of an allocation that waits. It never answers with an overdraft.
MakeRoom: TypeAlias = Callable[[int], LimitAction]


class _Share(ctypes.Structure):
    _fields_ = tuple((f"{name}_bytes", ctypes.c_int64) for name in ("reserved", "held", "overflow", "context"))


class Page(ctypes.Structure):
    """`struct account` of meter.h, which explains each field."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS.split()),
        ("bell", ctypes.c_char * 64),
        ("shares", _Share * _MAX_SHARES),
    )


class DriverAccount:
    """One attempt's allocations, in this process and in any that is given `path`.

    A call into the meter may still hold a closed account's address, so its page is never unmapped, only used again.
    """

    def __init__(self) -> None:
        self.file = os.memfd_create("gpuflow-account")
        os.ftruncate(self.file, ctypes.sizeof(Page))
        self.page = Page.from_buffer(mmap.mmap(self.file, ctypes.sizeof(Page)))
        self.page.format, self.page.bell, self.page.share_count = PAGE_FORMAT, _bell(os.getpid()).encode(), 1
        self.address = _lasting_address(self.page)
        self.path = path_of(self.file)
        self._own = self.page.shares[0]
        self._make_room: MakeRoom = lambda _: LimitAction.RETRY
        self._answering = threading.Lock()
        #: A record lock is the process's, so it does not keep this one's threads apart.
        self._counting = threading.Lock()

    @classmethod
    def open(cls, limit_bytes: int, make_room: MakeRoom, *, context_bytes: int = 0) -> Self:
        """Any other process than this must find room for `context_bytes` before it makes a CUDA context."""
        with _lock:
            account = next((each for each in _closed if each._is_idle()), None) or cls()
            _closed.discard(account)
            page = account.page
            for name in _NUMBERS.split():
                if name not in _LASTING_NUMBERS:
                    setattr(page, name, 0)
            page.limit_bytes, page.context_bytes, page.share_count = limit_bytes, context_bytes, 1
            account._make_room = make_room
            _open.add(account)
        return account  # type: ignore[return-value]

    def close(self) -> None:
        """What this process holds for it becomes unattributed, and whatever still allocates has no limit."""
        self.page.limit_bytes, self.page.refused_bytes, self.page.is_closed = UNLIMITED_BYTES, 0, True
        self.page.answers += 1
        self._make_room = lambda _: LimitAction.RETRY
        if self._holds_memory() and (meter := loaded_meter()):
            meter.disown(self.address)
        with _lock:
            _open.discard(self)
            _closed.add(self)

    @property
    def used_bytes(self) -> int:
        """On the device, without contexts."""
        return self._sum("reserved_bytes")

    @property
    def overflow_bytes(self) -> int:
        return self._sum("overflow_bytes")

    @property
    def context_bytes(self) -> int:
        return self._sum("context_bytes")

    def held_elsewhere_bytes(self) -> int:
        """By other processes than this."""
        return sum(share.held_bytes for share in self.page.shares[1 : self.page.share_count])

    def count_processes(self) -> int:
        """How many other processes are alive on it. What the dead held is written off."""
        alive = 0
        for index in range(1, self.page.share_count):
            with self._counting:
                try:
                    fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
                except OSError:
                    alive += 1
                    continue
                self.page.shares[index] = _Share()
                fcntl.lockf(self.file, fcntl.LOCK_UN, 1, index)
        return alive

    def _sum(self, field: str) -> int:
        if (count := self.page.share_count) == 1:
            return int(getattr(self._own, field))
        return sum(getattr(share, field) for share in self.page.shares[:count])

    def _holds_memory(self) -> bool:
        return bool(self._own.reserved_bytes or self._own.overflow_bytes)

    def _is_idle(self) -> bool:
        return not (self._answering.locked() or self.count_processes() or self._holds_memory())

    def _answer(self) -> None:
        page = self.page
        while page.request_bytes and not page.is_closed and self._answering.acquire(blocking=False):
            size_bytes, action = page.request_bytes, LimitAction.REFUSE
            try:
                self.count_processes()
                action = self._make_room(size_bytes) if size_bytes else LimitAction.RETRY
            finally:
                if page.is_closed:
                    action = LimitAction.RETRY
                page.refused_bytes = size_bytes if action is LimitAction.REFUSE else 0
                page.may_overflow_bytes = size_bytes if action is LimitAction.OVERFLOW else 0
                page.answers += 1  # first, or those who wait would take the request for lost and make it again
                page.request_bytes = 0
                self._answering.release()


_lock = threading.Lock()
_open: set[DriverAccount] = set()
_closed: set[DriverAccount] = set()
# A fork shares the pages with its parent, and must not use them as its own.
os.register_at_fork(after_in_child=_closed.clear)


def _lasting_address(page: Page) -> int:
    """Libraries free their blocks after the interpreter has freed its objects."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))
    return ctypes.addressof(page)


def path_of(file: int) -> str:
    """Only this user's processes can open it, and it is gone when this process is."""
    return f"/proc/{os.getpid()}/fd/{file}"


@cache
def _bell(_pid: int) -> str:
    ear, mouth = os.pipe()

    def listen() -> None:
        while os.read(ear, 4096):
            with _lock:
                waiting = [each for each in _open if each.page.request_bytes and not each._answering.locked()]
            for account in waiting:
                threading.Thread(target=account._answer, name="gpuflow-request", daemon=True).start()

    threading.Thread(target=listen, name="gpuflow-bell", daemon=True).start()
    return path_of(mouth)


class DriverMeter:
    """The meter that this process has loaded in place of the driver."""

    def __init__(self, library: ctypes.CDLL) -> None:
        def function(name: str, result: type | None, *arguments: type) -> Callable[..., int]:
            return ctypes.CFUNCTYPE(result, *arguments)((f"gpuflow_{name}", library))

        address, number = ctypes.c_void_p, ctypes.c_int64
        #: Charges the calling thread's allocations to the account at an address, or with None to the slot. Returns
        #: the previous one. It keeps the GIL, which would take longer to win back than the call takes.
        self.bind_thread = ctypes.PYFUNCTYPE(address, address)(("gpuflow_bind_thread", library))
        self.disown = function("disown", None, address)
        self._charge = function("charge", ctypes.c_int, number, number)
        self.credit = function("credit", None, number)
        self.held_bytes = function("held_bytes", number)
        self.trim_pools = function("trim_pools", None)
        self.slot = address.in_dll(library, "gpuflow_slot")
        self.device = ctypes.c_int.in_dll(library, "gpuflow_device")
        self.silence_ns = number.in_dll(library, "gpuflow_silence_ns")
        #: Called by the worker's event loop, with whether it is for the last time.
        self.beat = ctypes.PYFUNCTYPE(None, ctypes.c_bool)(("gpuflow_beat", library))
        self._unattributed = Page.in_dll(library, "gpuflow_unattributed")
        #: For what belongs to no running task.
        self.unattributed = ctypes.addressof(self._unattributed)
        #: For the pools from which the meter by thread draws, which charges their blocks itself.
        self.upstream = _lasting_address(Page(limit_bytes=UNLIMITED_BYTES, share_count=1))
        #: For the pinned RAM that it draws on, so that this too passes for device memory.
        self.pinned_upstream = _lasting_address(Page(always_overflows=True, share_count=1))

    def charge(self, key: int, size_bytes: int) -> Tier:
        """Charge a block to whoever pays for the calling thread, until `credit`. It may wait at their limit."""
        return Tier(self._charge(key, size_bytes))

    def charge_contexts(self, size_bytes: int) -> None:
        """Count each context that this process makes, other than the primary one, as a block of this size."""
        self._unattributed.context_bytes = size_bytes

    def unattributed_overflow_bytes(self) -> int:
        return int(self._unattributed.shares[0].overflow_bytes)

    def unattributed_bytes(self) -> int:
        return int(self._unattributed.shares[0].held_bytes)


@cache
def loaded_meter() -> DriverMeter | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return DriverMeter(library) if hasattr(library, "gpuflow_slot") else None
