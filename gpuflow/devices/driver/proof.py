"""Run in a child process with the meter loaded: does CUDA work behind it, and does it count what the driver gives?

It goes through CuPy's CUDA runtime, which finds the driver's functions as every other runtime does. It prints what it
measured as JSON, or ends with the cause.
"""

import ctypes
import json
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

from gpuflow.devices import nvml
from gpuflow.devices.contract import LimitAction
from gpuflow.devices.cuda.identity import identify
from gpuflow.devices.driver.accounts import DriverAccount, DriverMeter, loaded_meter

#: The unit by which a stream-ordered pool grows.
_BLOCK_BYTES = 32 * 2**20
#: The driver rounds blocks up, and takes page tables for them.
_TOLERANCE_BYTES = 4 * 2**20
#: Its figures are the whole card's, which other processes may change at any moment.
_TRIES = 5


def _context_bytes() -> int:
    """It is remembered for good, so this process's own figure goes before the card's, which others change too."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    sensors, sizes = nvml.Sensors(identify(0, lambda _: None), lambda _: None), []
    for _ in range(3):
        before_bytes = sensors.free_bytes() or 0
        if status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
            sys.exit(f"no CUDA context could be made, with error {status}")
        own_bytes = (sensors.processes() or {}).get(os.getpid())
        sizes.append(own_bytes or before_bytes - (sensors.free_bytes() or 0))
        driver.cuDevicePrimaryCtxRelease_v2(0)
    return max(int(statistics.median(sizes)), 0)


def _check(
    meter: DriverMeter, runtime: Any, name: str, allocate: Callable[[int], int], free: Callable[[int], object]
) -> None:
    account = DriverAccount.open(_BLOCK_BYTES, lambda _: LimitAction.REFUSE)
    meter.bind_thread(account.address)
    for _ in range(_TRIES):
        free_before_bytes, held_before_bytes = runtime.memGetInfo()[0], meter.held_bytes()
        address = allocate(_BLOCK_BYTES)
        runtime.memset(address, 0, _BLOCK_BYTES)
        runtime.deviceSynchronize()
        taken_bytes, held_bytes = free_before_bytes - runtime.memGetInfo()[0], meter.held_bytes() - held_before_bytes
        if account.used_bytes != _BLOCK_BYTES:
            sys.exit(f"{name} of {_BLOCK_BYTES} bytes was counted as {account.used_bytes}")
        try:
            allocate(_BLOCK_BYTES)
            sys.exit(f"{name} passed its limit")
        except runtime.CUDARuntimeError:
            pass
        free(address)
        runtime.deviceSynchronize()
        meter.trim_pools()
        if account.used_bytes:
            sys.exit(f"memory from {name} was still counted after it was freed")
        if abs(taken_bytes - held_bytes) <= _TOLERANCE_BYTES:
            return
    sys.exit(f"{name} took {taken_bytes} bytes by the driver's figure, and {held_bytes} by the meter's")


def main() -> None:
    from cupy.cuda import runtime

    if (meter := loaded_meter()) is None:
        sys.exit("the loader did not take the meter for the driver")
    context_bytes = _context_bytes()
    _check(meter, runtime, "cudaMalloc", runtime.malloc, runtime.free)
    if runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, 0):
        allocate, free = runtime.mallocAsync, runtime.freeAsync
        _check(meter, runtime, "cudaMallocAsync", lambda size: allocate(size, 0), lambda address: free(address, 0))
    print(json.dumps({"context_bytes": context_bytes}))
