"""The meters of external programs: sampled, or limited by the driver meter."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from gpuflow.devices.account import UsageCurve
from gpuflow.devices.contract import Gate, LimitAction, Measurement, ProgramMeter, T
from gpuflow.devices.discovery import process_memory_bytes
from gpuflow.devices.driver.accounts import ACCOUNT_VARIABLE, PEAK_METHOD, DriverAccount
from gpuflow.devices.driver.installation import Installation
from gpuflow.devices.metering import UNLIMITED_BYTES
from gpuflow.records import MemoryScope

__all__ = ["SAMPLED_METHOD", "MeteredGpuProgramMeter", "ProgramMeter", "SampledGpuProgramMeter", "SampledProgramMeter"]

SAMPLED_METHOD = "nvml_process"


class SampledProgramMeter:
    """It samples the program's RAM, where that is the device's memory. It can refuse nothing."""

    _method = "process_tree_pss"

    def __init__(self, limit_bytes: int | None) -> None:
        self._first_limit_bytes = self.limit_bytes = UNLIMITED_BYTES if limit_bytes is None else limit_bytes
        self.aborted = threading.Event()
        self.ram_bytes = self._sampled_bytes = 0
        self._most_sampled_bytes: int | None = None
        self._curve = UsageCurve()
        self._began_s = time.monotonic()

    @property
    def live_bytes(self) -> int:
        return self._sampled_bytes

    @property
    def overflow_bytes(self) -> int:
        return 0

    @property
    def peak_bytes(self) -> int:
        return self._most_sampled_bytes or 0

    @property
    def scope(self) -> MemoryScope:
        return MemoryScope.UNKNOWN

    def environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The worker's own account would charge the program to whichever task runs there, and hold it at that limit."""
        return {name: value for name, value in environment.items() if name != ACCOUNT_VARIABLE}

    def sample(self, pids: Collection[int], ram_bytes: int | None) -> None:
        self.ram_bytes = ram_bytes or 0
        self._note(ram_bytes)

    def run(self, call: Callable[[], T]) -> T:
        self._began_s = time.monotonic()
        return call()

    def set_limit(self, limit_bytes: int) -> int:
        self.limit_bytes = max(limit_bytes, self.live_bytes)
        return self.limit_bytes

    def abort(self) -> None:
        self.aborted.set()

    def close(self) -> Measurement:
        if (peak_bytes := self._most_sampled_bytes) is None:
            return Measurement(None, None, is_per_process=True)
        over_bytes = max(peak_bytes - self._first_limit_bytes, 0)
        return Measurement(peak_bytes, self._method, False, over_bytes, self._curve.points(), is_per_process=True)

    def _note(self, size_bytes: int | None) -> None:
        if size_bytes is not None:
            self._sampled_bytes, self._most_sampled_bytes = size_bytes, max(self._most_sampled_bytes or 0, size_bytes)
            self._curve.move(time.monotonic() - self._began_s, size_bytes)


class SampledGpuProgramMeter(SampledProgramMeter):
    _method = SAMPLED_METHOD

    def __init__(self, limit_bytes: int | None, device_ids: Sequence[str]) -> None:
        super().__init__(limit_bytes)
        self._device_ids = device_ids
        self._has_ended = False

    def held_bytes(self) -> int:
        """The least that it is known to take from the device now."""
        return 0 if self._has_ended else self._sampled_bytes

    def sample(self, pids: Collection[int], ram_bytes: int | None) -> None:
        self.ram_bytes = ram_bytes or 0
        self._note(process_memory_bytes(self._device_ids, pids) if self._device_ids else None)

    def run(self, call: Callable[[], T]) -> T:
        try:
            return super().run(call)
        finally:
            self._has_ended = True


class MeteredGpuProgramMeter(SampledGpuProgramMeter):
    """Its lease covers what it allocates and its contexts, which are limited, and its code, which the audit finds.

    A program that escapes the driver meter, as in a container, is left with the audit alone.
    """

    def __init__(
        self,
        limit_bytes: int | None,
        device_id: str,
        installation: Installation,
        gate: Gate,
        release_caches: Callable[[], None],
    ) -> None:
        super().__init__(limit_bytes, [device_id])
        self._installation, self._gate, self._release_caches = installation, gate, release_caches
        self._lock = threading.RLock()
        self._is_closed = False
        #: The most that the audit has found beyond the allocations, and beyond the contexts too.
        self._audited_bytes = self._code_bytes = 0
        self._account = DriverAccount.open(0, self._make_room, context_bytes=installation.context_bytes)
        self._share_limit()

    @property
    def live_bytes(self) -> int:
        return self._account.used_bytes + self._unmetered_bytes() if self._is_metered else super().live_bytes

    @property
    def overflow_bytes(self) -> int:
        return self._account.overflow_bytes

    @property
    def peak_bytes(self) -> int:
        return int(self._account.page.peak_bytes) if self._is_metered else super().peak_bytes

    @property
    def scope(self) -> MemoryScope:
        return MemoryScope.PROCESS if self._is_metered else MemoryScope.UNKNOWN

    def held_bytes(self) -> int:
        if self._has_ended or not self._is_metered:
            return super().held_bytes()
        is_alive = self._account.count_processes()
        return self._account.held_elsewhere_bytes() + (self._unmetered_bytes() if is_alive else 0)

    def environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {**environment, **self._installation.variables(environment), ACCOUNT_VARIABLE: self._account.path}

    def sample(self, pids: Collection[int], ram_bytes: int | None) -> None:
        self.ram_bytes = ram_bytes or 0
        listed_bytes = process_memory_bytes(self._device_ids, pids) if pids else None
        if not self._is_metered:
            self._note(listed_bytes)
            return
        # Blocks and processes come and go between the two readings, but the peaks only rise.
        page = self._account.page
        metered_bytes = max(page.device_peak_bytes, self._account.used_bytes)
        self._audited_bytes = max(self._audited_bytes, (listed_bytes or 0) - metered_bytes)
        self._code_bytes = max(self._audited_bytes - page.most_context_bytes, 0)
        self._account.count_processes()
        self._share_limit()

    def set_limit(self, limit_bytes: int) -> int:
        with self._lock:
            self.limit_bytes = limit_bytes
            self._share_limit()  # first, so that nothing is allocated between the count and the limit
            super().set_limit(limit_bytes)
            self._share_limit()
            return self.limit_bytes

    def close(self) -> Measurement:
        if self._is_metered:
            page = self._account.page
            measurement = Measurement(self.peak_bytes, PEAK_METHOD, bool(page.was_refused), is_per_process=True)
            measurement.unmetered_bytes = max(self._audited_bytes, page.most_context_bytes) or None
            measurement.overflow_bytes = page.most_overflow_bytes
        elif not self._first_limit_bytes and self._most_sampled_bytes is None:
            # Nobody expected it to use the GPU, and neither the meter nor the audit has seen a context.
            measurement = Measurement(0, PEAK_METHOD, is_per_process=True)
        else:
            measurement = super().close()
        with self._lock:
            self._is_closed = self._has_ended = True
            self._account.close()
        return measurement

    @property
    def _is_metered(self) -> bool:
        return bool(self._account.page.share_count > 1)

    def _unmetered_bytes(self) -> int:
        return self._account.context_bytes + self._code_bytes

    def _share_limit(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._account.page.limit_bytes = self.limit_bytes - self._code_bytes

    def _make_room(self, size_bytes: int) -> LimitAction:
        self._release_caches()
        self._account.count_processes()
        total_bytes = self.live_bytes + size_bytes
        return LimitAction.RETRY if total_bytes <= self.limit_bytes else self._gate(total_bytes)
