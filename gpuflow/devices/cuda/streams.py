"""A stream for each running task, so that neighbours' kernels overlap and each task waits only for its own."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import cupy

from gpuflow.devices.contract import T


class Streams:
    """They are *blocking* streams, which keep their order with the legacy stream that other libraries use.

    A block is freed on the stream that allocated it, so streams are reused and never destroyed.
    """

    def __init__(self) -> None:
        self.pointers: set[int] = set()
        self._idle: list[tuple[Any, Any]] = []
        self._lock = threading.Lock()
        #: CuPy keeps FFT plans for each thread. Those of the threads that are between tasks.
        self._idle_plans: weakref.WeakKeyDictionary[threading.Thread, Any] = weakref.WeakKeyDictionary()

    def run(self, call: Callable[[], T]) -> T:
        """When this returns or raises, the device has done the call's work, and its inputs may be freed."""
        thread = threading.current_thread()
        with self._lock:
            stream, event = self._idle.pop() if self._idle else self._create()
            self._idle_plans.pop(thread, None)
        try:
            with stream:
                try:
                    return call()
                finally:
                    if (chosen := cupy.cuda.get_current_stream()) != stream:  # by `Stream.use`
                        chosen.synchronize()
                    # Whatever is queued here follows the legacy stream's work. Waiting on that stream itself would
                    # wait for the neighbours too.
                    event.record(stream)
                    stream.synchronize()
        finally:
            with self._lock:
                self._idle.append((stream, event))
                if "cupy.cuda.cufft" in sys.modules:
                    self._idle_plans[thread] = cupy.fft.config.get_plan_cache()

    def release_caches(self) -> None:
        """Destroying a plan calls `cudaFree`, so plans stay, counted as resident, until memory is short."""
        with self._lock:
            for plans in list(self._idle_plans.values()):
                plans.clear()
            self._idle_plans.clear()  # CuPy collects garbage each time, even for an empty cache
            idle = list(self._idle)
        for stream, _ in idle:
            stream.synchronize()  # the driver gives back only what it has seen freed

    def _create(self) -> tuple[Any, Any]:
        stream = cupy.cuda.Stream(non_blocking=False)
        self.pointers.add(stream.ptr)
        return stream, cupy.cuda.Event(disable_timing=True)
