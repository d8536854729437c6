"""Dask's serialisation of the values that hold GPU memory.

Dask takes lists and dicts apart, which makes two objects of one, and its serialiser for PyTorch fails on a GPU. Such
values are pickled whole instead, under the header of Dask's own "pickle" family, so reading one needs no hook.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pickle import PickleBuffer
from types import FunctionType
from typing import Any

from dask.utils import Dispatch
from distributed.protocol import Serialize, Serialized, core, cuda_serialize, dask_serialize, deserialize, serialize

from gpuflow.cluster.compat import override
from gpuflow.devices.walking import gpu_arrays_in, holds_gpu_memory, library_of

#: Pickle does all that these serialisers of Dask's do, and reports an error where they would store one.
_SUPERSEDED = frozenset(f"distributed.protocol.{name}" for name in ("cupy", "numpy", "scipy", "serialize", "torch"))
#: Merely asking for their serialisers imports Numba.
_NOT_DISPATCHED = frozenset({"cupy", "cupyx", "numba", "rmm"})
_by_id: dict[int, object] = {}


def off_device(value: object, *, stays_in_process: bool = False) -> object:
    """What to give Dask's `serialize` in place of the value."""
    if not (stays_in_process or holds_gpu_memory(value)):
        return value
    from gpuflow.devices import pickling  # it imports NumPy

    pickled, buffers = pickling.dumps(value, _reduce_in_process if stays_in_process else _reduce_as_registered)
    header = {"serializer": "pickle", "writeable": tuple(not buffer.readonly for buffer in buffers)}
    return Serialized(header, [pickled, *buffers])


def _reduce_in_process(value: object) -> Any:
    """A script's classes, functions and sentinels stay themselves. Copies of them would have globals of their own."""
    is_code = isinstance(value, type | FunctionType)
    if type(value) is object or (is_code and (value.__module__ == "__main__" or "<" in value.__qualname__)):  # type: ignore[attr-defined]
        _by_id[id(value)] = value
        return _itself, (id(value),)
    return _reduce_as_registered(value)


def _itself(identity: int) -> object:
    return _by_id[identity]


def _reduce_as_registered(value: object) -> Any:
    """A class may have a serialiser with Dask because it cannot be pickled."""
    kind = type(value)
    if library_of(kind) not in _NOT_DISPATCHED:
        serializer = _registered(dask_serialize, kind)
        if serializer and serializer.__module__ not in _SUPERSEDED:
            header, frames = serialize(value, ("dask",), on_error="raise")
            return _load_as_registered, (header, [PickleBuffer(frame) for frame in frames])
    return NotImplemented


def _load_as_registered(header: dict[str, Any], frames: list[Any]) -> Any:
    return deserialize(header, [memoryview(frame) for frame in frames])


def _registered(family: Dispatch, kind: type) -> Any:
    with suppress(TypeError, ImportError):
        return family.dispatch(kind)
    return None


class _Sending:
    """One hook serves all of a process's workers and clients, which come and go in any order."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector can end a use
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._hook()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _hook(self) -> None:
        serialize_and_split: Any = core.serialize_and_split

        def hooked(marked: object, serializers: Sequence[str] | None = None, **options: Any) -> Any:
            value = marked.data if isinstance(marked, Serialize) else marked
            with suppress(Exception):  # Dask then tries, and reports a failure in its own way
                if _may_pickle(value, serializers) and (substitute := off_device(value)) is not value:
                    marked = substitute
            return serialize_and_split(marked, serializers, **options)

        override(self._undo, core, "serialize_and_split", hooked)


def _may_pickle(value: object, serializers: Sequence[str] | None) -> bool:
    if serializers is None:
        return True
    # UCX sends the arrays that it knows from device to device.
    is_direct = "cuda" in serializers and all(_registered(cuda_serialize, type(each)) for each in gpu_arrays_in(value))
    return "pickle" in serializers and not is_direct


#: While this context is open, the process's comms can send any value that holds GPU memory.
sending_gpu_values = _Sending()
