"""The driver API through ctypes, for a process on a fake machine. Its calls release the GIL.

The driver is opened by name, so calls pass through a meter that stands before it. Any function can be reached with
`call` and `fetch`; the others are short for common ones.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

OUT_OF_MEMORY, DEVICE_UNAVAILABLE, NOT_READY, ILLEGAL_ADDRESS = 2, 46, 600, 700
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
RELEASE_THRESHOLD, RESERVED_BYTES, USED_BYTES = 4, 5, 7
#: Virtual memory comes in multiples of this.
GRANULE_BYTES = 2 * 2**20

_PINNED, _ON_DEVICE, _ON_HOST, _READ_AND_WRITE = 1, 1, 2, 3


class DriverError(RuntimeError):
    def __init__(self, code):
        super().__init__(code)
        self.code = code

    def __str__(self):
        name, text = c_char_p(), c_char_p()
        library().cuGetErrorName(self.code, byref(name))
        library().cuGetErrorString(self.code, byref(text))
        return f"{(name.value or b'?').decode()}: {text.value.decode()}"


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def entry_point(name, version=13000, *, per_thread=False):
    """A function as the runtime finds it: by its name without a suffix. None if there is none."""
    address = c_void_p()
    call("cuGetProcAddress_v2", name.encode(), byref(address), version, 2 if per_thread else 0, None)
    return address.value and ctypes.CFUNCTYPE(c_int)(address.value)


def call(function, *arguments):
    """`function` is an exported name or an `entry_point`. Integers are passed as 64 bits."""
    function = getattr(library(), function) if isinstance(function, str) else function
    if code := function(*(c_uint64(each) if isinstance(each, int) else each for each in arguments)):
        raise DriverError(code)


def fetch(function, *arguments):
    """Calls a function whose first parameter receives a handle, an address or a count, and returns that."""
    call(function, byref(result := c_uint64()), *arguments)
    return result.value


def use_device(ordinal=0):
    """Makes the device's primary context this thread's, and returns it."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", context := fetch("cuDevicePrimaryCtxRetain", ordinal))
    return context


def has_context(ordinal=0):
    """Whether the device's primary context is active. Asking does not make it."""
    call("cuInit", 0)
    call("cuDevicePrimaryCtxGetState", ordinal, byref(c_int()), byref(is_active := c_int()))
    return bool(is_active.value)


def free_bytes():
    return fetch("cuMemGetInfo_v2", byref(c_uint64()))


def allocate(size_bytes):
    return fetch("cuMemAlloc_v2", size_bytes)


def free(address):
    call("cuMemFree_v2", address)


def write(address, content):
    call("cuMemcpyHtoD_v2", address, content, len(content))


def read(address, size_bytes):
    call("cuMemcpyDtoH_v2", content := ctypes.create_string_buffer(size_bytes), address, size_bytes)
    return content.raw


def create_stream(*, non_blocking=False):
    return fetch("cuStreamCreate", int(non_blocking))


def synchronize(stream=None):
    """The stream, or else the whole context."""
    call("cuCtxSynchronize") if stream is None else call("cuStreamSynchronize", stream)


def allocate_async(size_bytes, stream=0, pool=None):
    if pool is None:
        return fetch("cuMemAllocAsync", size_bytes, stream)
    return fetch("cuMemAllocFromPoolAsync", size_bytes, pool, stream)


def free_async(address, stream=0):
    call("cuMemFreeAsync", address, stream)


def current_pool(ordinal=0):
    return fetch("cuDeviceGetMemPool", ordinal)


def create_pool(ordinal=0, *, on_host=False):
    return fetch("cuMemPoolCreate", (c_int * 22)(_PINNED, 0, _ON_HOST if on_host else _ON_DEVICE, ordinal))


def pool_attribute(pool, which):
    call("cuMemPoolGetAttribute", pool, which, byref(value := c_uint64()))
    return value.value


def set_release_threshold(pool, size_bytes):
    call("cuMemPoolSetAttribute", pool, RELEASE_THRESHOLD, byref(c_uint64(size_bytes)))


def create_physical(size_bytes, ordinal=0, *, on_host=False):
    """A handle of virtual memory, for `map_physical` and cuMemRelease."""
    return fetch("cuMemCreate", size_bytes, (c_int * 8)(_PINNED, 0, _ON_HOST if on_host else _ON_DEVICE, ordinal), 0)


def map_physical(handle, size_bytes):
    """Maps it at a new address, for cuMemUnmap."""
    address = fetch("cuMemAddressReserve", size_bytes, 0, 0, 0)
    call("cuMemMap", address, size_bytes, 0, handle, 0)
    call("cuMemSetAccess", address, size_bytes, (c_int * 3)(_ON_DEVICE, 0, _READ_AND_WRITE), 1)
    return address
