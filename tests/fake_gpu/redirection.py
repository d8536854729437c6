"""Sends the calls of a library's own, statically linked CUDA runtime to the fake one."""

import ctypes
import mmap
import os
import platform
import struct

from tests.fake_gpu import elf
from tests.fake_gpu.process import runtime_library

#: x86-64 code that jumps to the address that follows it.
_JUMP = bytes.fromhex("ff2500000000")


def redirect_runtime(path):
    """Overwrites the start of each of the runtime's functions, in this process only. The library must have symbols."""
    assert platform.machine() == "x86_64", "CuPy runs on the fake GPU only on x86-64"
    offsets = elf.functions(path, elf.ALL, ["cuda"])
    assert "cudaMalloc" in offsets, f"{path} has no symbols of a CUDA runtime"
    # A handle points to the loader's `link_map`, which begins with the library's base address.
    base = ctypes.c_size_t.from_address(ctypes.CDLL(path, os.RTLD_LAZY)._handle).value
    start = (base + min(offsets.values())) // mmap.PAGESIZE * mmap.PAGESIZE
    size_bytes = base + max(offsets.values()) + 16 - start
    _protect(start, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    for name, offset in offsets.items():
        if function := getattr(runtime_library(), name, None):
            code = _JUMP + struct.pack("<Q", ctypes.cast(function, ctypes.c_void_p).value)
            ctypes.memmove(base + offset, code, len(code))
    _protect(start, size_bytes, mmap.PROT_READ | mmap.PROT_EXEC)


def _protect(start, size_bytes, protection):
    if ctypes.CDLL(None, use_errno=True).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size_bytes), protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")
