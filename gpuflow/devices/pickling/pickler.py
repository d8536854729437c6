"""One pickle of a whole value, in which each array library's module reduces that library's arrays."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pickle import PickleBuffer
from types import ModuleType
from typing import Any

import cloudpickle

from gpuflow.devices.pickling.blocks import Blocks, Reduction
from gpuflow.devices.pickling.views import View
from gpuflow.devices.walking import array_library_of, arrays_in, library_of

#: Each has `view_of(array)` and `reduce(array, blocks)`. RMM's and cuDF's own pickles need no help.
_MODULES = {
    "cupy": "cupy_arrays",
    "jax": "jax_arrays",
    "jaxlib": "jax_arrays",
    "numba": "numba_arrays",
    "torch": "torch_tensors",
}


def dumps(value: object, reduce_other: Callable[[Any], Reduction]) -> tuple[bytes, list[memoryview]]:
    """A pickle and its out-of-band buffers. `reduce_other` may reduce what is no array, or return NotImplemented."""
    file = io.BytesIO()
    buffers: list[PickleBuffer] = []
    _Pickler(file, buffers.append, Blocks(_views_in(value)), reduce_other).dump(value)
    return file.getvalue(), [buffer.raw() for buffer in buffers]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        take_buffer: Callable[[PickleBuffer], None],
        blocks: Blocks,
        reduce_other: Callable[[Any], Reduction],
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=take_buffer)
        self._blocks, self._reduce_other = blocks, reduce_other

    def reducer_override(self, value: object) -> Reduction:
        module = _module_for(type(value))
        reduction = module.reduce(value, self._blocks) if module else self._reduce_other(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction


def _module_for(kind: type) -> ModuleType | None:
    is_storage = library_of(kind) == "torch" and kind.__name__.endswith("Storage")
    name = _MODULES.get("torch" if is_storage else array_library_of(kind) or "")
    return import_module(f"{__package__}.{name}") if name else None


def _views_in(value: object) -> Iterator[View]:
    for array in arrays_in(value):
        with suppress(Exception):  # it may be one that its holder leaves out of pickles
            if (module := _module_for(type(array))) and (view := module.view_of(array)):
                yield view
