"""Numba's device arrays, which cannot pickle themselves."""

from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from gpuflow.devices.pickling.blocks import Blocks, Reduction
from gpuflow.devices.pickling.views import HostBytes, View


def view_of(array: Any) -> View | None:
    """Mapped and managed arrays are NumPy's too, and are pickled as such."""
    if not isinstance(array, cuda.devicearray.DeviceNDArray):
        return None
    # A view does not know where its allocation starts, so its offset is its address.
    return View(id(array.gpu_data.owner), _address_of(array), array.shape, array.strides, array.dtype.itemsize)


def reduce(array: Any, blocks: Blocks) -> Reduction:
    if (view := view_of(array)) is None:
        return NotImplemented
    return _rebuild, (*blocks.place(view, partial(_read, array), _upload), array.shape, array.dtype)


def _address_of(array: Any) -> int:
    return int(array.__cuda_array_interface__["data"][0])


def _read(array: Any, start: int, stop: int) -> Any:
    memory = array.gpu_data.view(start - _address_of(array), stop - _address_of(array))
    content = cuda.devicearray.DeviceNDArray(stop - start, 1, np.uint8, array.stream, memory).copy_to_host()
    if array.stream:
        array.stream.synchronize()
    return content


def _upload(content: HostBytes) -> Any:
    block = cuda.to_device(content)
    cuda.default_stream().synchronize()  # a task may read it on any stream
    return block


def _rebuild(block: Any, offset_bytes: int, strides_bytes: tuple[int, ...], shape: tuple[int, ...], dtype: Any) -> Any:
    memory = block.gpu_data.view(offset_bytes) if offset_bytes else block.gpu_data
    return cuda.devicearray.DeviceNDArray(shape, strides_bytes, dtype, gpu_data=memory)
