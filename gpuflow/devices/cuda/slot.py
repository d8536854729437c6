"""The tasks that run in this process, and which of them pays for what no task's own thread allocates."""

import os
import threading
from typing import TYPE_CHECKING

from gpuflow.devices.driver.accounts import ACCOUNT_VARIABLE, DriverMeter, path_of

if TYPE_CHECKING:
    from gpuflow.devices.cuda.meter import CudaMeter


class Slot:
    """It is with the task that was given it last, whose predecessor is then waiting, or else with the latest task."""

    def __init__(self, driver: DriverMeter | None) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self.running: tuple[CudaMeter, ...] = ()
        self.holder: CudaMeter | None = None
        if driver:
            # Changing the environment while other threads read it can crash, so it names a file that changes instead.
            self._nothing = os.open(os.devnull, os.O_RDONLY)
            self._file = os.dup(self._nothing)
            os.environ[ACCOUNT_VARIABLE] = path_of(self._file)
            self._hand_over()

    def enter(self, meter: "CudaMeter") -> None:
        with self._lock:
            for other in self.running:
                other.had_co_tenants = meter.had_co_tenants = True
            self.running += (meter,)
            self._hand_over()

    def leave(self, meter: "CudaMeter") -> None:
        with self._lock:
            self.running = tuple(each for each in self.running if each is not meter)
            for other in self.running:
                other.note_co_tenant(meter)
                meter.note_co_tenant(other)
            self._hand_over()

    def _hand_over(self) -> None:
        latest_first = self.running[::-1]
        holder = self.holder = next((each for each in latest_first if each.has_slot), None)
        if self._driver:
            payer = holder or next(iter(latest_first), None)
            account = payer and payer.driver_account
            self._driver.slot.value = account.address if account else self._driver.unattributed
            os.dup2(account.file if account else self._nothing, self._file, inheritable=False)
