"""This process's CUDA context. gpuflow makes none: it takes memory, and some cards admit only one process's."""

import ctypes
from collections.abc import Callable

import cupy
from cupy.cuda import runtime

from gpuflow.devices.contract import T
from gpuflow.devices.driver.libraries import spare_graph_captures


class Context:
    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._get_state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
        self._exists = False

    @property
    def exists(self) -> bool:
        if not self._exists:
            flags, is_active = ctypes.c_uint(), ctypes.c_int()
            self._get_state(self._ordinal, ctypes.byref(flags), ctypes.byref(is_active))
            self._exists = bool(is_active.value)
        return self._exists

    def prepare_thread(self) -> None:
        if runtime.getDevice() != self._ordinal:
            runtime.setDevice(self._ordinal)
        spare_graph_captures()

    def run(self, call: Callable[[], T]) -> T:
        """When this returns or raises, the device has done what the call queued, and a failure there has been raised.

        Tasks share CuPy's default stream, as on stock Dask. Any of them may reach an array through a global or a
        cache, and no other order keeps such an array from being read too early or reused too soon.
        """
        default = cupy.cuda.get_current_stream()
        try:
            return call()
        finally:
            if (chosen := cupy.cuda.get_current_stream()) != default:  # by `Stream.use`
                default.use()
                chosen.synchronize()
            if self.exists:
                default.synchronize()

    def is_poisoned(self) -> bool:
        try:
            self.run(lambda: None)
        except RuntimeError:
            return True
        return False
