"""Stands in for RMM, which links a CUDA runtime of its own. A test compares its names with the real one's."""

import numpy as np

from rmm import mr, pylibrmm
from rmm.pylibrmm.stream import DEFAULT_STREAM
from tests.fake_gpu import runtime

__all__ = ["DeviceBuffer", "mr", "pylibrmm", "register_reinitialize_hook", "reinitialize"]

_ANY_DIRECTION = 4
_hooks = []


class DeviceBuffer:
    def __init__(self, *, ptr=0, size=0, stream=DEFAULT_STREAM, mr=None):
        self.ptr, self.size, self.nbytes, self.stream, self.mr = 0, size, size, stream, mr or _current()
        if size:
            self.ptr = self.mr.allocate(size, stream)
            if ptr:
                runtime.call("cudaMemcpyAsync", self.ptr, ptr, size, _ANY_DIRECTION, stream.handle)

    def __del__(self):
        if self.ptr:
            self.mr.deallocate(self.ptr, self.size, self.stream)

    def __len__(self):
        return self.size

    def __reduce__(self):
        return DeviceBuffer.to_device, (self.tobytes(),)

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.ptr, False), "shape": (self.size,), "strides": None, "typestr": "|u1", "version": 0}

    @staticmethod
    def to_device(b, stream=DEFAULT_STREAM):
        source = np.frombuffer(b, "u1")
        return DeviceBuffer(ptr=source.ctypes.data, size=source.size, stream=stream)

    def copy_to_host(self, ary=None, stream=DEFAULT_STREAM):
        ary = np.empty(self.size, "u1") if ary is None else ary
        address = np.frombuffer(ary, "u1", self.size).ctypes.data
        runtime.call("cudaMemcpyAsync", address, self.ptr, self.size, _ANY_DIRECTION, stream.handle)
        return ary

    def tobytes(self, stream=DEFAULT_STREAM):
        return self.copy_to_host(stream=stream).tobytes()


def _current():
    return mr.get_current_device_resource()


def register_reinitialize_hook(func):
    _hooks.append(func)


def reinitialize(pool_allocator=False, managed_memory=False, initial_pool_size=None, maximum_pool_size=None, **_):
    for hook in _hooks:
        hook()
    resource = mr.ManagedMemoryResource() if managed_memory else mr.CudaMemoryResource()
    if pool_allocator:
        resource = mr.PoolMemoryResource(resource, initial_pool_size, maximum_pool_size)
    mr.set_current_device_resource(resource)
