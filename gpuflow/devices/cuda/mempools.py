"""The driver's own memory pools, which `cudaMallocAsync` draws on."""

from cupy.cuda import runtime


def are_supported(ordinal: int) -> bool:
    return bool(runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, ordinal))


def reserved_bytes(mempool: int | None) -> int:
    return _size_bytes(mempool, runtime.cudaMemPoolAttrReservedMemCurrent)


def idle_bytes(mempool: int | None) -> int:
    return max(reserved_bytes(mempool) - _size_bytes(mempool, runtime.cudaMemPoolAttrUsedMemCurrent), 0)


def trim(mempool: int | None) -> None:
    if mempool is not None:
        runtime.memPoolTrimTo(mempool, 0)


def keep_up_to(mempool: int, size_bytes: int) -> int:
    """Set how much a pool keeps across a synchronisation, which by default is nothing. Returns the old setting."""
    previous_bytes = int(runtime.memPoolGetAttribute(mempool, runtime.cudaMemPoolAttrReleaseThreshold))
    runtime.memPoolSetAttribute(mempool, runtime.cudaMemPoolAttrReleaseThreshold, size_bytes)
    return previous_bytes


def _size_bytes(mempool: int | None, attribute: int) -> int:
    try:
        return 0 if mempool is None else int(runtime.memPoolGetAttribute(mempool, attribute))
    except RuntimeError:  # a poisoned process can use none of it
        return 0
