"""One task's account on a GPU: its blocks by thread and its allocations from the driver, under one limit."""

from gpuflow.devices.account import AllocationTracker, PythonAccount, Tier
from gpuflow.devices.driver.accounts import DriverAccount


class CudaAccount(PythonAccount):
    """A block that the thread frees stays in a pool that the driver cannot use.

    So the driver's side counts the most that the thread's side has held, until the pools are emptied.
    """

    def __init__(self, limit_bytes: int, tracker: AllocationTracker, driver: DriverAccount | None) -> None:
        super().__init__(limit_bytes, tracker)
        #: None without the driver meter, and once it is closed.
        self.driver = driver

    @property
    def driver_bytes(self) -> int:
        return driver.used_bytes if (driver := self.driver) else 0

    @property
    def driver_peak_bytes(self) -> int:
        """The peak as of the driver's allocations, the thread's blocks included."""
        return self._read("peak_bytes")

    @property
    def driver_overflow_bytes(self) -> int:
        return driver.overflow_bytes if (driver := self.driver) else 0

    @property
    def was_refused(self) -> bool:
        """By the driver meter, or for want of pinned RAM."""
        return self.has_failed_to_overflow or bool(self._read("was_refused"))

    @property
    def used_driver_at_ns(self) -> int:
        """0 if it never did."""
        return self._read("allocated_at_ns")

    @property
    def has_helpers(self) -> bool:
        return bool(self._read("has_helpers"))

    @property
    def waits_in_driver(self) -> bool:
        return bool(self._read("request_bytes"))

    def held_elsewhere_bytes(self) -> int:
        """By the living processes that the task has started."""
        if not (driver := self.driver) or not driver.count_processes():
            return 0
        return driver.held_elsewhere_bytes()

    def set_limit(self, limit_bytes: int, /) -> int:
        with self.tracker:
            self.limit_driver(limit_bytes)  # first, so that nothing is allocated between the count and the limit
            self.limit_driver(super().set_limit(limit_bytes))
            return self.limit_bytes

    def limit_driver(self, limit_bytes: int) -> None:
        with self.tracker:
            if self.driver:
                self.driver.page.limit_bytes = limit_bytes

    def note_pools_emptied(self) -> None:
        with self.tracker:
            if self.driver:
                self.driver.page.other_bytes = self._live_bytes

    def close(self) -> list[tuple[float, int]]:
        with self.tracker:  # the driver's page goes to another task, so it is written only under this lock
            self.most_overflow_bytes = max(self.most_overflow_bytes, self._read("most_overflow_bytes"))
            driver, self.driver = self.driver, None
        if driver:
            driver.close()
        return super().close()

    def _read(self, field: str) -> int:
        return int(getattr(driver.page, field)) if (driver := self.driver) else 0

    def _total_bytes(self) -> int:
        return self._live_bytes + self.driver_bytes

    def _total_overflow_bytes(self) -> int:
        return self._overflow_bytes + self.driver_overflow_bytes

    def _add(self, size_bytes: int, tier: Tier) -> None:
        super()._add(size_bytes, tier)
        if self.driver and tier is Tier.PINNED_RAM:
            self.driver.page.other_overflow_bytes = self._overflow_bytes
        elif size_bytes > 0 and self.driver and self._live_bytes > self.driver.page.other_bytes:
            self.driver.page.other_bytes = self._live_bytes
