"""One task on the GPU: its stream, its CuPy account, its opaque memory, its RAM and its kernels."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from cupy.cuda import runtime

from gpuflow.devices import faults, host
from gpuflow.devices.account import PythonAccount
from gpuflow.devices.contract import Gate, Measurement, T
from gpuflow.devices.cuda.generators import run_with_own_generator
from gpuflow.devices.cuda.opaque import Window
from gpuflow.devices.metering import UNLIMITED_BYTES, AccountMeter, Verdict

if TYPE_CHECKING:
    from gpuflow.devices.cuda.backend import CudaBackend

PEAK_METHOD = "cupy_allocator"


class CudaMeter:
    def __init__(self, backend: "CudaBackend", limit_bytes: int | None, gate: Gate, watch_opaque: bool) -> None:
        self._backend, self._watch_opaque = backend, watch_opaque
        self._account = PythonAccount(UNLIMITED_BYTES if limit_bytes is None else limit_bytes, backend.allocator.books)
        self._meter = AccountMeter(self._account, gate, PEAK_METHOD)
        # Without a limit the task is only being recorded, and nobody keeps other tasks away from it.
        self._window = Window(self._account, is_protected=watch_opaque and limit_bytes is not None)
        self._capture = backend.kernels and backend.kernels.capture()
        self._host_peak_bytes: int | None = None
        self._was_refused_by_device = False

    @property
    def live_bytes(self) -> int:
        return self._account.live_bytes + self._backend.opaque.held_by(self._window)

    @property
    def peak_bytes(self) -> int:
        return self._account.peak_bytes + max(self._window.most_counted_bytes, self._window.most_hidden_bytes)

    @property
    def limit_bytes(self) -> int:
        return self._account.limit_bytes

    def set_limit(self, limit_bytes: int) -> int:
        return self._account.set_limit(max(limit_bytes, self.live_bytes))

    def abort(self) -> None:
        self._meter.abort()

    def run(self, call: Callable[[], T]) -> T:
        backend = self._backend
        runtime.setDevice(backend.ordinal)
        backend.follow_allocators()
        if self._window.is_protected:
            backend.make_room_for_libraries(self.limit_bytes)
        call = partial(backend.allocator.charging, self._account, self._meter, call)
        for layer in (self._counting_ram, self._waiting_for_jax, backend.streams.run, run_with_own_generator):
            call = partial(layer, call)
        if backend.kernels and self._capture:
            call = partial(backend.kernels.run, self._capture, call)
        backend.opaque.begin(self._window, watch=self._watch_opaque)
        try:
            return call()
        except Exception as error:
            self._was_refused_by_device = faults.is_out_of_memory(error)
            raise
        finally:
            backend.opaque.end(self._window)
            # A task that sets CuPy's allocator takes the meter away until the next task starts.
            self._window.is_uncertain |= backend.allocator.is_open and not backend.allocator.is_installed()

    def close(self) -> Measurement:
        backend = self._backend
        measurement = self._window.amend(self._meter.close())
        backend.opaque.close(self._window)
        measurement.host_peak_bytes = self._host_peak_bytes
        if backend.kernels and self._capture:
            measurement.kernels = backend.kernels.rows(self._capture)
        if self._was_refused_by_device:
            # Only CuPy has the other libraries' caches emptied before it fails. The next attempt must find that room.
            backend.release_caches()
        return measurement

    def _counting_ram(self, call: Callable[[], T]) -> T:
        if (account := host.unlimited_account()) is None:
            return call()
        account.enter(lambda *_: Verdict.OVERDRAW)
        try:
            return call()
        finally:
            account.leave()
            self._host_peak_bytes = account.peak_bytes

    def _waiting_for_jax(self, call: Callable[[], T]) -> T:
        """JAX computes on streams of its own, after its calls have returned."""
        result = call()
        if self._watch_opaque and hasattr(jax := sys.modules.get("jax"), "block_until_ready"):
            with suppress(Exception):  # a failed computation raises again where its result is used, as without gpuflow
                jax.block_until_ready(result)  # type: ignore[union-attr]
        return result
