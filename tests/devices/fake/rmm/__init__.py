"""Stands in for RMM, which links a CUDA runtime of its own. A test compares its names with the real one's."""

import ctypes
from types import SimpleNamespace

from rmm import mr

pylibrmm = SimpleNamespace(stream=SimpleNamespace(Stream=lambda obj: obj))
_hooks = []


class DeviceBuffer:
    def __init__(self, *, ptr=0, size=0, stream=None, mr=None):
        self.ptr, self.size, self.mr = 0, size, mr or _current()
        if size:
            self.ptr = self.mr.allocate(size)
            if ptr:
                ctypes.memmove(self.ptr, ptr, size)

    def __del__(self):
        if self.ptr:
            self.mr.deallocate(self.ptr, self.size)

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.ptr, False), "shape": (self.size,), "strides": None, "typestr": "|u1", "version": 0}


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
