"""The audit: what NVML shows for this process and no meter explains, as from CUDA graphs, or without a driver meter."""

import os

from cupy.cuda import runtime

from gpuflow.devices.cuda.context import Context
from gpuflow.devices.cuda.slot import Tenant
from gpuflow.devices.cuda.usage import ProcessUsage
from gpuflow.devices.driver import libraries
from gpuflow.devices.nvml import Sensors

#: Growth up to these sizes is taken for loaded code, which is the process's and lowers the capacity: where nothing else
#: in the process used the GPU meanwhile, and where something may have started cuBLAS, cuDNN or their like.
_CODE_BYTES = 64 * 2**20
_LIBRARIES_BYTES = 2**30
#: A reading that a block's coming or going has spoilt is repeated, but the worker's loop must not wait long for one.
_READINGS = 3


class Audit:
    """It charges what it finds to the task that has the slot."""

    def __init__(self, usage: ProcessUsage, sensors: Sensors, context: Context, context_bytes: int) -> None:
        self._usage, self._sensors, self._context, self._context_bytes = usage, sensors, context, context_bytes
        #: Whether a library that only the audit sees has kept memory, on which later tasks may draw unseen.
        self._has_kept_memory = False

    def begin(self, tenant: Tenant) -> None:
        if not self._context_bytes:
            runtime.free(0)  # makes the context, which would otherwise pass for the task's own memory
        tenant.unexplained_before_bytes = self.unexplained_bytes()

    def sample(self, tenant: Tenant) -> None:
        before_bytes, account = tenant.unexplained_before_bytes, tenant.account
        if before_bytes is None or (unexplained_bytes := self.unexplained_bytes()) is None:
            return
        growth_bytes = unexplained_bytes - before_bytes
        if tenant.had_co_tenants and not tenant.is_placed:  # nobody keeps other users of the process away
            tenant.is_uncertain |= growth_bytes > _CODE_BYTES and not account.block_count
            tenant.sampled_bytes = 0
            return
        may_be_libraries = tenant.had_co_tenants or account.block_count or account.used_driver_at_ns
        is_data = growth_bytes > (_LIBRARIES_BYTES if may_be_libraries else _CODE_BYTES)
        tenant.sampled_bytes = growth_bytes if is_data else 0
        tenant.most_sampled_bytes = max(tenant.most_sampled_bytes, tenant.sampled_bytes)

    def note_kept_memory(self, tenant: Tenant) -> None:
        """Once the task has ended and the caches have been emptied."""
        if tenant.most_sampled_bytes:
            self.sample(tenant)
            tenant.is_uncertain |= self._has_kept_memory
            self._has_kept_memory |= bool(tenant.sampled_bytes) and not libraries.is_any_loaded()

    def unexplained_bytes(self) -> int | None:
        """A context that is yet to be made is included. None, too, if known blocks keep coming and going."""
        if not self._context.exists:
            return self._context_bytes
        for _ in range(_READINGS):
            known_bytes = self._usage.held_bytes()
            own_bytes = (self._sensors.processes() or {}).get(os.getpid())
            if own_bytes is None:  # as in many containers
                break
            if abs(self._usage.held_bytes() - known_bytes) < _CODE_BYTES // 4:
                return own_bytes - known_bytes
        return None
