"""One attempt on a worker: what its thread does under the meter, and how the event loop steers it."""

import dis
import functools
import inspect
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from distributed import Reschedule

from gpuflow.access import AccessLog, digests_of, report_of
from gpuflow.cluster.compat.spill import loaded
from gpuflow.cluster.protocol import Blocked, GrantLease, Outcome
from gpuflow.devices import (
    Aborted,
    Backend,
    Effort,
    LimitAction,
    Measurement,
    Meter,
    may_be_out_of_memory,
    visible_gpus,
)
from gpuflow.devices.metering import UNLIMITED_BYTES
from gpuflow.records import MemoryScope, Row, Status
from gpuflow.settings import Settings
from gpuflow.tasks import redact_inputs, redact_text, stat_files

#: In characters. An error may quote a whole table.
_LONGEST_ERROR = 2000
#: A shorter task's processor time is not worth a record.
_SHORTEST_TIMED_S = 0.03

#: Leave to overflow lapses after this, so that blocks come from the device again as soon as it has room.
_OVERFLOW_LEAVE_S = 0.1

_thread = threading.local()
#: The back ends of this process's workers, for code that runs outside a task's own thread.
open_backends: list[Backend] = []


def current_attempt() -> "Attempt | None":
    return getattr(_thread, "attempt", None)


def array_module() -> ModuleType:
    """CuPy or NumPy, whichever suits the device that the calling task runs on.

    Outside gpuflow it is CuPy if this process has a usable GPU, unless the setting `backend` is `host`.
    """
    if attempt := current_attempt():
        return attempt.arrays
    return open_backends[-1].arrays if open_backends else _arrays_outside_gpuflow()


@functools.cache
def _arrays_outside_gpuflow() -> ModuleType:
    has_gpu = Settings.load().backend != "host" and visible_gpus()
    return import_module("cupy" if has_gpu and find_spec("cupy") else "numpy")


class Attempt:
    """Stands in for the task in Dask's thread pool. A task that runs a program finds its meter in `program`."""

    is_coro = False

    def __init__(
        self, serial: int, run_spec: Any, terms: GrantLease, backend: Backend, report: Callable[[Blocked], None]
    ) -> None:
        self.serial, self.terms, self._run_spec, self._backend, self._report = serial, terms, run_spec, backend, report
        self.queued_at = time.time()
        limit_bytes, gate = terms.limit_bytes, self._wait_for_room
        self.program = backend.program_meter(limit_bytes, gate, terms.device_ids) if terms.external else None
        self.meter: Meter = self.program or backend.meter(limit_bytes, gate, has_slot=terms.has_slot, kind=terms.kind)
        self.backend = backend.device.backend
        self.arrays = backend.arrays
        self.device_ids = tuple(terms.device_ids)
        self.started_at: float | None = None
        self.ended_at: float | None = None
        self.stalled_s = 0.0
        self.thread_id = 0
        self.cpu_clock: int | None = None
        #: Other tasks ran in its process meanwhile, or other workers use its device.
        self.had_co_tenants = self.shares_device = False

        #: Set if its outcome must be discarded, with the reason.
        self.restart_reason: str | None = None
        #: Its error, unless it recovers from the refused allocation.
        self.refusal: Exception | None = None
        self.refused_bytes = 0
        self.error_text: str | None = None
        #: The device itself, not the meter, refused it memory.
        self.refused_by_device = False
        self.poisoned = False
        self.refused_by_meter = False
        self.deserves_retry = False

        self.input_files: list[Row] | None = None
        self.output_files: list[Row] | None = None
        self.host_peak_bytes: int | None = None
        self.hidden_result_bytes = 0
        self.extra: dict[str, Any] = {}

        #: Guards the limit and `_answer` between the thread that waits for room and the loop.
        self._lock = threading.Lock()
        #: Held from the moment the thread blocks until it has woken. Releasing it wakes the thread.
        self._answer: threading.Lock | None = None
        self._action, self._is_unlimited = LimitAction.REFUSE, False
        self._overflow_limit_bytes, self._overflow_until_s = 0, 0.0
        self._asked_in_thread = False
        self._wanted_bytes, self._blocked_at = 0, 0.0
        self.cancelled = threading.Event() if terms.external else _NEVER

    def __repr__(self) -> str:
        return repr(self._run_spec)

    @property
    def is_blocked(self) -> bool:
        return self._answer is not None

    @property
    def live_bytes(self) -> int:
        return self.meter.live_bytes

    @property
    def needs_more_than_pools(self) -> bool:
        """Whether it may take memory from the driver, which CuPy's pools keep from it."""
        return bool(self.device_ids) and (self.terms.has_slot or self.meter.scope is not MemoryScope.THREAD)

    def lost_room_to_sharing(self) -> bool:
        """Whether gpuflow let other tasks, or their results, take much of its GPU."""
        if self.terms.lease_id is None or self.terms.is_exclusive or not self.device_ids:
            return False
        if self.had_co_tenants or self.shares_device:
            return True
        return self.backend == "cuda" and (self._backend.read().free_bytes or 0) < self._backend.resident_bytes()

    # In the task's thread

    def __call__(self, data: Any) -> Any:
        self.thread_id = threading.get_ident()
        self.cpu_clock = _cpu_clock_of(self.thread_id) if _cpu_clock_of else None
        if self.backend == "cuda" and self.terms.external and self.device_ids:
            self._backend.release_caches(Effort.POOLS)  # another process cannot use what this one has cached
        accesses = self._begin_files()
        _thread.attempt = self
        self.started_at, cpu_before_s, queued_before_s = time.time(), time.thread_time(), _queued_s()
        try:
            if self.terms.overflowing_inputs:
                data = self._load_inputs_off_device(data)
            result = self.meter.run(lambda: self._run_spec(data))
        except BaseException as error:
            self.ended_at = self._end()
            self._end_files(accesses)
            self._judge(error)
            if self.restart_reason is None or self.terms.is_retried_by_owner:
                if self.refusal and self.refused_by_meter:
                    raise self.refusal.with_traceback(error.__traceback__) from (error if self.program else None)
                raise
        else:
            self.ended_at = self._end()
            if self.restart_reason is None:
                if not self.terms.external and self.ended_at - self.started_at >= _SHORTEST_TIMED_S:
                    self.extra["cpu_s"] = round(time.thread_time() - cpu_before_s, 4)
                    if queued_s := _queued_s() - queued_before_s:
                        self.extra["cpu_wait_s"] = round(queued_s, 4)
                self._end_files(accesses, result)
                return result
            self._end_files(accesses)
            del result
        finally:
            _thread.attempt = None
            if self.error_text or (data and (self.input_files or self.output_files)):
                self._hide_secrets_of(data)
        raise Reschedule

    def _hide_secrets_of(self, data: Any) -> None:
        told: Row = {"error": self.error_text, "input_files": self.input_files, "output_files": self.output_files}
        told = redact_inputs(told, self._run_spec, data)
        self.error_text, self.input_files, self.output_files = told["error"], told["input_files"], told["output_files"]

    def _load_inputs_off_device(self, data: Any) -> Any:
        meter = self._backend.meter(0, lambda _: LimitAction.OVERFLOW, has_slot=self.terms.has_slot)
        try:
            return meter.run(lambda: {key: loaded(value) for key, value in data.items()})
        finally:
            if overflow_bytes := meter.close().overflow_bytes:
                self.extra["overflow_bytes"] = overflow_bytes

    def _end(self) -> float:
        """Returns the time. One of its other threads or processes may still wait for room."""
        with self._lock:
            self._is_unlimited = True
            self._wake(LimitAction.REFUSE)
        return time.time()

    def _judge(self, error: BaseException) -> None:
        self.error_text = f"{type(error).__name__}: {_text_of(error)}"
        is_memory_error = isinstance(error, Aborted) or self._backend.is_out_of_memory(error)
        may_be_memory_error = self.backend == "cuda" and may_be_out_of_memory(error)
        if self.refusal is not None and (is_memory_error or may_be_memory_error or self.program):
            # The driver's refusal is only a status, so the first error that anyone raises for it is no recovery.
            has_recovered = self._asked_in_thread or error.__context__ is not None
            if self.program or not (has_recovered and _is_tasks_own(error)):
                self.refused_by_meter, self.error_text = True, f"{type(self.refusal).__name__}: {self.refusal}"
        elif self.restart_reason is None:
            if not self.program:
                self.poisoned = self._backend.is_poisoned_by(error)
                self.refused_by_device |= is_memory_error or (may_be_memory_error and self.lost_room_to_sharing())
            more_room_helps = self.refused_by_device and (self.terms.external or self.backend == "cuda")
            self.deserves_retry = more_room_helps or (self.poisoned and self.had_co_tenants)
            if self.cancelled.is_set():  # a program that was stopped may have been asked for again
                self.restart_reason = self.error_text
        # Dask keeps the traceback, whose frames would keep the task's arrays.
        seen: BaseException | None = error
        for _ in range(_MAX_CAUSES):
            if seen is not None:
                _clear_frames(seen)
                seen = seen.__cause__ or seen.__context__

    def _begin_files(self) -> AccessLog | None:
        """A Python task is watched. A program's files are those that it declares."""
        if not self.terms.external:
            return AccessLog.begin(self.terms.paths, self.terms.waited_s)
        self.input_files = stat_files(self.terms.paths) or None
        if self.terms.is_retried_by_owner and self.input_files:
            self.extra["input_details"] = digests_of(self.input_files)
        return None

    def _end_files(self, accesses: AccessLog | None, result: object = None) -> None:
        if accesses:
            report = report_of(accesses, result)
            self.input_files, self.output_files = report.input_files, report.output_files
            self.extra.update(report.extra)
        elif self.terms.is_retried_by_owner and self.output_files:
            self.extra["output_details"] = digests_of(self.output_files)

    def _wait_for_room(self, wanted_bytes: int) -> LimitAction:
        with self._lock:
            if self.restart_reason is not None:
                self.meter.abort()  # it has caught its restart, and a retry loop would go on for ever
                return LimitAction.REFUSE
            if self._is_unlimited or wanted_bytes <= self.meter.limit_bytes:
                return LimitAction.RETRY
            overflow_bytes = self.meter.overflow_bytes
            has_leave = time.monotonic() < self._overflow_until_s
            if has_leave and overflow_bytes + wanted_bytes - self.live_bytes <= self._overflow_limit_bytes:
                return LimitAction.OVERFLOW
            self._asked_in_thread = threading.get_ident() == self.thread_id
            answer = self._answer = threading.Lock()
            answer.acquire()
            self._wanted_bytes, self._blocked_at = wanted_bytes + overflow_bytes, time.time()
            # What it does not hold is no use to it while it waits.
            self._report(Blocked(self.terms.lease_id, self.meter.set_limit(0), wanted_bytes, overflow_bytes))
        answer.acquire()
        with self._lock:
            self._answer = None
            return self._action

    # On the event loop

    def grow(self, limit_bytes: int) -> None:
        with self._lock:
            self.meter.set_limit(limit_bytes)
            self._overflow_until_s = 0.0
            if self.program:
                self.refusal = None  # it has recovered, and how it ends is its own doing
            self._wake(LimitAction.RETRY)

    def overflow(self, limit_bytes: int) -> None:
        with self._lock:
            self._overflow_limit_bytes, self._overflow_until_s = limit_bytes, time.monotonic() + _OVERFLOW_LEAVE_S
            self._wake(LimitAction.OVERFLOW)

    def restore(self, limit_bytes: int) -> None:
        with self._lock:
            if not self.is_blocked:
                self.meter.set_limit(limit_bytes)

    def lift_limit(self) -> None:
        self._is_unlimited = True
        self.grow(UNLIMITED_BYTES)

    def refuse(self, error: Exception) -> None:
        with self._lock:
            self.refusal = error
            self._wake(LimitAction.REFUSE)

    def restart(self, reason: str) -> None:
        with self._lock:
            self.restart_reason = reason
            if self.program:
                self.program.abort()  # told of a failed allocation, it might write its outputs another way
            else:
                self._wake(LimitAction.REFUSE)

    def cancel(self) -> None:
        if self.terms.external:
            self.cancelled.set()

    def abandon(self) -> None:
        """Its worker is closing, so nobody is left to answer it."""
        self.cancel()
        if self.is_blocked:
            self.restart("its worker closed")
        self.lift_limit()

    def trim(self, floor_bytes: int) -> int | None:
        with self._lock:
            return None if self.is_blocked else self.meter.set_limit(min(floor_bytes, self.meter.limit_bytes))

    def overdraft_bytes(self) -> int | None:
        """All that it holds, if that has passed its limit. The limit then follows, so that this is said once."""
        live_bytes = self.live_bytes
        with self._lock:
            return self.meter.set_limit(live_bytes) if live_bytes > self.meter.limit_bytes else None

    def close(self) -> Measurement:
        measurement = self.meter.close()
        if self.program:
            measurement.host_peak_bytes = self.host_peak_bytes
        return measurement if self.started_at is not None else Measurement(None, None)

    def outcome(self, status: Status, error: str | None = None, *, has_returned: bool) -> Outcome:
        """Closes its meter. A task that ran outside a thread is timed from the event loop."""
        measured = self.close()
        if measured.unmetered_bytes:
            self.extra["unmetered_bytes"] = measured.unmetered_bytes
        if measured.overflow_bytes:
            self.extra["overflow_bytes"] = self.extra.get("overflow_bytes", 0) + measured.overflow_bytes
        if measured.audited_bytes is not None:
            self.extra["audited_bytes"] = measured.audited_bytes
        self.hidden_result_bytes = measured.hidden_result_bytes
        if measured.is_per_process:
            self.extra["opaque"] = True
        was_cut_short = not has_returned and measured.peak_bytes is not None
        return Outcome(
            self.serial,
            status,
            started_at=self.started_at or self.queued_at,
            ended_at=self.ended_at or time.time(),
            stalled_s=self.stalled_s,
            error=error and redact_text(error[: 2 * _LONGEST_ERROR])[:_LONGEST_ERROR],
            peak_bytes=max(measured.peak_bytes or 0, self.refused_bytes) if was_cut_short else measured.peak_bytes,
            peak_method=measured.peak_method,
            peak_is_lower_bound=measured.peak_is_lower_bound or was_cut_short,
            overdrawn_bytes=measured.overdrawn_bytes,
            usage=measured.usage or None,
            host_peak_bytes=measured.host_peak_bytes,
            input_files=self.input_files,
            output_files=self.output_files,
            extra=self.extra,
            kernels=measured.kernels,
            refused_by_device=self.refused_by_device and (self.terms.external or self.backend == "cuda"),
            deserves_retry=self.deserves_retry,
        )

    def _wake(self, action: LimitAction) -> None:
        if self._answer is not None and self._answer.locked():
            self._action = action
            self.stalled_s += time.time() - self._blocked_at
            if action is LimitAction.REFUSE:
                self.refused_bytes = self._wanted_bytes
            self._answer.release()


_NEVER = threading.Event()
#: Errors can be each other's cause.
_MAX_CAUSES = 8
_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])
_ALLOCATING_PACKAGES = frozenset({"cuda", "cupy", "gpuflow", "jax", "numba", "numba_cuda", "rmm", "torch"})
_cpu_clock_of = getattr(time, "pthread_getcpuclockid", None)


def _is_tasks_own(error: BaseException) -> bool:
    """Whether a `raise` statement made it, other than an allocator's."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, Aborted):
        return False
    frame = last.tb_frame
    is_statement = frame.f_code.co_code[last.tb_lasti : last.tb_lasti + 1] == _RAISE
    return is_statement and str(frame.f_globals.get("__name__")).partition(".")[0] not in _ALLOCATING_PACKAGES


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _clear_frames(error: BaseException) -> None:
    """Clearing a generator's frame would close a generator that others may still use."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            with suppress(RuntimeError):  # it is still running
                frame.clear()


def _queued_s() -> float:
    """How long this thread has been ready to run without a processor. It stays 0 where the system does not say."""
    try:
        if not hasattr(_thread, "schedstat"):
            _thread.schedstat = descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(threading.current_thread(), os.close, descriptor)
        return int(os.pread(_thread.schedstat, 128, 0).split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0
