"""The audit: what NVML shows for this process and no meter explains, as from CUDA graphs, or without a driver meter."""

import os

from gpuflow.devices.cuda.context import Context
from gpuflow.devices.cuda.holdings import Holdings
from gpuflow.devices.nvml import Sensors

#: Growth up to these sizes is taken for loaded code, which is the process's and lowers the capacity: where nothing else
#: in the process used the GPU meanwhile, and where something may have started cuBLAS, cuDNN or their like.
CODE_BYTES = 64 * 2**20
LIBRARIES_BYTES = 2**30
_READINGS = 3


class Audit:
    def __init__(self, holdings: Holdings, sensors: Sensors, context: Context, context_bytes: int) -> None:
        self._holdings, self._sensors, self._context, self._context_bytes = holdings, sensors, context, context_bytes
        #: Whether NVML had no figure for this process's context, as in many containers.
        self.is_blind = False

    def unexplained_bytes(self) -> int | None:
        """A context that is yet to be made is included. None, too, if known blocks keep coming and going."""
        if not self._context.exists:
            return self._context_bytes
        for _ in range(_READINGS):
            known_bytes = self._holdings.held_bytes()
            own_bytes = (self._sensors.processes() or {}).get(os.getpid())
            self.is_blind = own_bytes is None
            if own_bytes is None:
                break
            if abs(self._holdings.held_bytes() - known_bytes) < CODE_BYTES // 4:
                return own_bytes - known_bytes
        return None
