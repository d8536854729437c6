"""CuPy's FFT plans, which each thread caches with their work areas beyond the end of its task."""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy


class Plans:
    """Making a plan is slow, so they stay, counted as resident, until memory is short.

    A cache is not thread-safe, so it is emptied only while its thread is *parked*: between tasks, or waiting for room.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: weakref.WeakKeyDictionary[threading.Thread, Any] = weakref.WeakKeyDictionary()

    def park(self) -> None:
        if "cupy.cuda.cufft" in sys.modules:
            with self._lock:
                self._parked[threading.current_thread()] = cupy.fft.config.get_plan_cache()

    def unpark(self) -> None:
        if "cupy.cuda.cufft" in sys.modules:
            with self._lock:
                self._parked.pop(threading.current_thread(), None)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """A plan that is in use survives, since its caller holds it."""
        self.park()
        try:
            yield
        finally:
            self.unpark()

    def release(self) -> None:
        with self._lock:
            for plans in list(self._parked.values()):
                plans.clear()
            self._parked.clear()  # CuPy collects garbage each time, even for an empty cache
