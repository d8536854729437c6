"""CuPy's arrays."""

from functools import partial
from typing import Any

import cupy

from gpuflow.devices.pickling.blocks import Blocks, Reduction
from gpuflow.devices.pickling.views import HostBytes, View


def view_of(array: Any) -> View:
    memory = array.data.mem
    return View(id(memory), array.data.ptr - memory.ptr, array.shape, array.strides, array.itemsize)


def reduce(array: Any, blocks: Blocks) -> Reduction:
    kind = type(array)
    if _pickles_itself(kind):
        return NotImplemented
    place = blocks.place(view_of(array), partial(_read, array.data.mem), _upload)
    return _rebuild, (*place, array.shape, array.dtype, kind), getattr(array, "__dict__", None) or None


def _pickles_itself(kind: Any) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    return any(name in vars(base) for base in kind.__mro__[: kind.__mro__.index(cupy.ndarray)] for name in hooks)


def _read(memory: Any, start: int, stop: int) -> Any:
    return cupy.ndarray(stop - start, "u1", cupy.cuda.MemoryPointer(memory, start)).get()


def _upload(content: HostBytes) -> Any:
    # `cupy.asarray` would stage the bytes in pinned RAM, which its pool then keeps.
    block = cupy.empty(content.size, "u1")
    if content.size:
        block.set(content)
        cupy.cuda.get_current_stream().synchronize()  # a task may read it on any stream
    return block.data


def _rebuild(
    pointer: Any, offset_bytes: int, strides_bytes: tuple[int, ...], shape: tuple[int, ...], dtype: Any, kind: type
) -> Any:
    array = cupy.ndarray(shape, dtype, pointer + offset_bytes if offset_bytes else pointer, strides_bytes)
    return array if kind is cupy.ndarray else array.view(type=kind)
