"""The meter of a task's RAM: NumPy's blocks, which are counted and limited, and the rest, which the audit samples."""

from collections.abc import Callable

from gpuflow.devices._numpy_account import NumpyAccount
from gpuflow.devices.contract import Gate, Measurement, T
from gpuflow.devices.metering import AccountMeter
from gpuflow.devices.ram.audit import RESOLUTION_BYTES, Tenant, process_audit
from gpuflow.records import MemoryScope

EXACT_METHOD, SAMPLED_METHOD = "numpy_allocator", "process_rss"

#: Samples of a process that fills and frees arrays are off by a share of those.
_NOISE_SHARE = 1 / 32
#: What a task leaves behind, up to this share of its arrays, is a work area such as BLAS's, which later tasks reuse.
_WORK_AREA_SHARE = 1 / 2


class RamMeter(AccountMeter):
    """Only NumPy's blocks are held to the limit, so that no task is ever refused on the word of a sample."""

    def __init__(
        self, account: NumpyAccount, gate: Gate, kind: str, unmetered_bytes_in: Callable[[object], tuple[int, bool]]
    ) -> None:
        """`unmetered_bytes_in` tells what a result holds outside NumPy's blocks, and whether it may hide more."""
        super().__init__(account, gate, EXACT_METHOD)
        self._audit, self._unmetered_bytes_in = process_audit(), unmetered_bytes_in
        self._tenant = Tenant(kind, account.take_recent_peak_bytes)
        self._has_ended = False
        self._most_limit_bytes = account.limit_bytes
        self._work_area_bytes = self._hidden_result_bytes = 0

    @property
    def live_bytes(self) -> int:
        held_bytes = 0 if self._has_ended else self._tenant.holder.held_bytes + self._tenant.children_bytes
        return self._account.live_bytes + self._beyond_noise(held_bytes)

    @property
    def peak_bytes(self) -> int:
        metered_bytes = self._account.peak_bytes
        return metered_bytes + self._beyond_noise(self._tenant.peak_bytes - self._work_area_bytes - metered_bytes)

    @property
    def scope(self) -> MemoryScope:
        """Nothing holds up what it takes outside NumPy, as it may be about to if all that it has done is import."""
        tenant = self._tenant
        is_starting = (tenant.has_imported or self.is_importing) and self._account.peak_bytes < RESOLUTION_BYTES
        return MemoryScope.UNKNOWN if is_starting or self._beyond_noise(tenant.most_bytes) else MemoryScope.THREAD

    def set_limit(self, limit_bytes: int) -> int:
        self._most_limit_bytes = max(self._most_limit_bytes, limit_bytes)
        return self._account.set_limit(max(limit_bytes, self.live_bytes))

    def run(self, call: Callable[[], T]) -> T:
        self._audit.begin(self._tenant)
        result = None
        try:
            result = super().run(call)
            return result
        finally:
            self._audit.end(self._tenant)
            self._account_for(result)

    def close(self) -> Measurement:
        measurement, peak_bytes = super().close(), self.peak_bytes
        if not self._audit.is_working:
            return measurement
        measurement.audited_bytes, measurement.hidden_result_bytes = 0, self._hidden_result_bytes
        if peak_bytes > self._account.peak_bytes:
            measurement.peak_bytes, measurement.peak_method, measurement.usage = peak_bytes, SAMPLED_METHOD, []
            measurement.audited_bytes = self._tenant.most_bytes - self._work_area_bytes
            on_device_bytes = peak_bytes - measurement.overflow_bytes
            measurement.overdrawn_bytes = max(measurement.overdrawn_bytes, on_device_bytes - self._most_limit_bytes)
        return measurement

    def _account_for(self, result: object) -> None:
        leftover_bytes = self._tenant.holder.held_bytes
        if leftover_bytes >= RESOLUTION_BYTES / 2:
            result_bytes, may_hide_more = self._unmetered_bytes_in(result)
            leftover_bytes = self._audit.leftover_bytes(self._tenant, result_bytes)
            if may_hide_more:
                self._hidden_result_bytes, leftover_bytes = self._beyond_noise(leftover_bytes), 0
            elif leftover_bytes <= _WORK_AREA_SHARE * self._account.peak_bytes:
                self._work_area_bytes, leftover_bytes = leftover_bytes, 0
        self._has_ended = True
        self._audit.account_for(self._tenant, leftover_bytes, is_charged=self.peak_bytes > self._account.peak_bytes)

    def _beyond_noise(self, size_bytes: int) -> int:
        return size_bytes if size_bytes >= RESOLUTION_BYTES + _NOISE_SHARE * self._account.peak_bytes else 0
