"""Finding the arrays inside a task's result, without importing the libraries that they come from."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from operator import length_hint
from typing import Any, TypeAlias

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range})

#: The most objects that are looked at in one value.
MAX_OBJECTS = 50_000
#: Containers take turns, so that a long list does not use up the count before its neighbours are opened.
_PARTS_PER_TURN = 256

_Parts: TypeAlias = Callable[[Any], Iterable[object]]

#: Their objects lead to the whole process, not to a result's data.
_MACHINERY = frozenset({"asyncio", "builtins", "dask", "distributed", "gpuflow", "logging", "threading", "tornado"})

#: Types are named by their top-level package, which outlasts a library's reorganisations.
_ARRAYS = frozenset(
    {
        "numpy.ndarray",
        "cupy.ndarray",
        "torch.Tensor",
        "jax.Array",
        "jaxlib.ArrayImpl",
        "pyarrow.Array",
        "pyarrow.ChunkedArray",
        "pyarrow.RecordBatch",
        "pyarrow.Table",
        "polars.DataFrame",
        "polars.Series",
        "numba.DeviceNDArrayBase",
        "rmm.DeviceBuffer",
        "cudf.DataFrame",
        "cudf.Series",
        "cudf.Index",
    }
)

#: Whether one of a library's arrays is on a GPU.
_IS_ON_GPU: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("cudf", "cupy", "numba", "rmm"), lambda array: True),
    **dict.fromkeys(("jax", "jaxlib"), lambda array: any(device.platform == "gpu" for device in array.devices())),
    "torch": lambda tensor: tensor.is_cuda,
}


def _attributes(*names: str) -> _Parts:
    return lambda value: [getattr(value, name, None) for name in names]


def _captured_by(function: Any) -> Iterable[object]:
    """Its globals are the process's, not the result's."""
    return function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__


def _held_by_tensor(tensor: Any) -> Iterable[object]:
    held = [vars(tensor) or None, tensor.grad if tensor.is_leaf or tensor.retains_grad else None]
    layout = str(tensor.layout).removeprefix("torch.")
    return held + [getattr(tensor, name)() for name in _SPARSE_TENSOR_PARTS.get(layout, ())]


def _nothing(_: object) -> Iterable[object]:
    return ()


_SPARSE_TENSOR_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}

#: Arrays that hold further objects.
_HELD_BY_ARRAYS: dict[str, _Parts] = {
    "numpy.ndarray": lambda array: array.flat if array.dtype.kind == "O" else (),
    "torch.Tensor": _held_by_tensor,
}

#: Opened without a copy, however long they are. Their subclasses may have attributes too.
_CONTAINERS: dict[type, _Parts] = {dict: dict.values, list: iter, tuple: iter, set: iter, frozenset: iter, deque: iter}

_PARTS: dict[str, _Parts] = {
    **{f"builtins.{name}": gc.get_referents for name in ("cell", "mappingproxy", "method")},
    "builtins.function": _captured_by,
    "builtins.type": _nothing,
    "builtins.module": _nothing,
    "functools._lru_cache_wrapper": _nothing,
    "numpy.generic": _nothing,
    "numpy.MaskedArray": _attributes("data", "mask"),
    "pandas.NDFrame": lambda frame: [*(block.values for block in frame._mgr.blocks), *frame.axes],
    "pandas.RangeIndex": _nothing,
    "pandas.MultiIndex": lambda index: [*index.levels, *index.codes],
    "pandas.Index": _attributes("_data"),
    "pandas.Categorical": _attributes("_ndarray", "categories"),
    "pandas.ExtensionArray": _attributes("_ndarray", "_data", "_mask", "_pa_array", "_left", "_right", "sp_values"),
}


@lru_cache(maxsize=1024)
def _anatomy_of(kind: type) -> tuple[str | None, _Parts]:
    """The library whose array this type is, if it is one, and how to open a value of it."""
    if kind in _CONTAINERS:
        return None, _CONTAINERS[kind]
    for base in kind.__mro__:
        name = f"{library_of(base)}.{base.__name__}"
        if name in _ARRAYS:
            return library_of(base), _HELD_BY_ARRAYS.get(name, _nothing)
        if name in _PARTS:
            return None, _PARTS[name]
    # The garbage collector knows attributes, slots and the fields of compiled classes, and runs no code of theirs.
    return None, _nothing if library_of(kind) in _MACHINERY else gc.get_referents


def library_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def array_library_of(kind: type) -> str | None:
    """The library whose array this type is or derives from."""
    return _anatomy_of(kind)[0]


#: The `sys.getsizeof` of their objects is true, and runs no code of a user's.
_SIZED_LIBRARIES = frozenset({"builtins", "array", "collections", "_io"})
#: An object of these libraries that refers to nothing holds nothing either.
_OPEN_LIBRARIES = (sys.stdlib_module_names | _MACHINERY | {"numpy", "pandas"}) - {"ctypes"}
#: Long lists of these are sized without a loop in Python, since that holds up the worker's own.
_COMMON_TYPES = PLAIN_TYPES.union(_CONTAINERS)
#: An object of this size is told apart from the rest, since other values may hold it too.
LARGE_OBJECT_BYTES = 2**16


@dataclass(slots=True)
class Remainder:
    """What a value holds in RAM outside its arrays: text, bytes and Python's own objects."""

    #: By id.
    large_bytes: dict[int, int] = field(default_factory=dict)
    small_bytes: int = 0
    #: It has parts that could not be looked into, as a handle on a library's own memory.
    may_hide_more: bool = False
    _seen: dict[int, object] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        return self.small_bytes + sum(self.large_bytes.values())

    def add(self, parts: list[object]) -> None:
        fresh = {key: part for key, part in zip(map(id, parts), parts, strict=True) if key not in self._seen}
        self._seen.update(fresh)
        if _COMMON_TYPES.issuperset(map(type, fresh.values())):
            sizes_bytes = list(map(sys.getsizeof, fresh.values()))
            if max(sizes_bytes, default=0) < LARGE_OBJECT_BYTES:
                self.small_bytes += sum(sizes_bytes)
                return
        for part in fresh.values():
            kind = type(part)
            if kind in PLAIN_TYPES or library_of(kind) in _SIZED_LIBRARIES:
                size_bytes = _own_bytes(part)
                if size_bytes >= LARGE_OBJECT_BYTES:
                    self.large_bytes[id(part)] = size_bytes
                else:
                    self.small_bytes += size_bytes
            elif library_of(kind) not in _OPEN_LIBRARIES and not array_library_of(kind):
                self.may_hide_more |= all(each is kind for each in gc.get_referents(part))

    def extrapolate(self, unseen_count: int) -> None:
        self.may_hide_more = True
        self.small_bytes += self.small_bytes * unseen_count // MAX_OBJECTS


def _own_bytes(part: object) -> int:
    with suppress(Exception):  # a view that has been released
        if type(part) is memoryview and isinstance(part.obj, bytes | bytearray):
            return part.nbytes
        return sys.getsizeof(part)
    return 0


def arrays_in(value: object, remainder: Remainder | None = None) -> Iterator[Any]:
    """Each array once, the shallow ones first. A part that cannot be opened is passed over."""
    # The objects are kept as well as their ids, since some parts are made on demand.
    seen: dict[int, object] = {}
    pending: deque[Iterator[object]] = deque([iter([value])])
    objects_left = MAX_OBJECTS
    while pending and objects_left > 0:
        container, parts = pending.popleft(), []
        with suppress(Exception):
            parts = list(islice(container, _PARTS_PER_TURN))
        objects_left -= len(parts)
        if remainder:
            with suppress(Exception):
                remainder.add(parts)
        for part in () if PLAIN_TYPES.issuperset(map(type, parts)) else parts:
            kind: type = type(part)
            if kind in PLAIN_TYPES or id(part) in seen:
                continue
            seen[id(part)] = part
            with suppress(Exception):
                library, parts_of = _anatomy_of(kind)
                if library:
                    yield part
                if inner := parts_of(part):
                    pending.append(iter(inner))
        if len(parts) == _PARTS_PER_TURN:
            pending.append(container)
    if remainder and pending:
        remainder.extrapolate(sum(map(length_hint, pending)))


def gpu_arrays_in(value: object) -> Iterator[Any]:
    if sys.modules.keys().isdisjoint(_IS_ON_GPU):
        return
    for array in arrays_in(value):
        is_on_gpu = _IS_ON_GPU.get(array_library_of(type(array)) or "")
        with suppress(Exception):  # one that was deleted or donated
            if is_on_gpu and is_on_gpu(array):
                yield array


def holds_gpu_memory(value: object) -> bool:
    return any(True for _ in gpu_arrays_in(value))
