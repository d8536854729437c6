"""The tasks of this process, which of them pays for what no task's own thread allocates, and when that is in doubt."""

import os
import threading
import time
from dataclasses import dataclass

from gpuflow.devices.cuda.account import CudaAccount
from gpuflow.devices.driver.accounts import ACCOUNT_VARIABLE, DriverMeter, path_of


@dataclass(eq=False)
class Tenant:
    """What is known of one task's share of the process."""

    account: CudaAccount
    has_slot: bool
    #: Whether it has a lease, so that the ledger keeps other users of the slot away.
    is_placed: bool
    began_ns: int = 0
    had_co_tenants: bool = False
    #: It has used a cache or a random generator that is the whole process's.
    used_process_state: bool = False
    #: Some of its memory may have been charged to another task, or to none.
    is_uncertain: bool = False
    #: What the audit found when it began, and has found beyond that: now, and at most.
    unexplained_before_bytes: int | None = None
    sampled_bytes: int = 0
    most_sampled_bytes: int = 0

    @property
    def is_per_process(self) -> bool:
        """A CuPy task takes a little from the driver too, for cuBLAS and its like, but only in its own thread."""
        is_another_library = self.account.used_driver_at_ns and not self.account.block_count
        return bool(
            is_another_library or self.used_process_state or self.account.has_helpers or self.most_sampled_bytes
        )

    def note_co_tenant(self, other: "Tenant") -> None:
        """One of the two is ending. A task that the ledger has kept from the slot is known to need none."""
        if other.is_per_process and other.account.used_driver_at_ns >= self.began_ns:
            may_share_cache = (self.has_slot or not self.is_placed) and not self.account.block_count
            may_own_helpers = not other.has_slot and other.account.has_helpers
            self.is_uncertain |= self.is_per_process or may_share_cache or may_own_helpers


class Slot:
    """It is with the task that was given it last, whose predecessor is then waiting, or else with the latest task."""

    def __init__(self, driver: DriverMeter | None) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self.running: tuple[Tenant, ...] = ()
        self.holder: Tenant | None = None
        if driver:
            # Changing the environment while other threads read it can crash, so it names a file that changes instead.
            self._nothing = os.open(os.devnull, os.O_RDONLY)
            self._file = os.dup(self._nothing)
            os.environ[ACCOUNT_VARIABLE] = path_of(self._file)
            self._hand_over()

    def enter(self, tenant: Tenant) -> None:
        with self._lock:
            tenant.began_ns = time.monotonic_ns()
            for other in self.running:
                other.had_co_tenants = tenant.had_co_tenants = True
            self.running += (tenant,)
            self._hand_over()

    def leave(self, tenant: Tenant) -> None:
        with self._lock:
            self.running = tuple(each for each in self.running if each is not tenant)
            for other in self.running:
                other.note_co_tenant(tenant)
                tenant.note_co_tenant(other)
            self._hand_over()

    def _hand_over(self) -> None:
        latest_first = self.running[::-1]
        holder = self.holder = next((each for each in latest_first if each.has_slot), None)
        if self._driver:
            payer = holder or next(iter(latest_first), None)
            account = payer and payer.account.driver
            self._driver.slot.value = account.address if account else self._driver.unattributed
            os.dup2(account.file if account else self._nothing, self._file, inheritable=False)
