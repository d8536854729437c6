"""What the scheduler is told of a result, so that the tasks that use it have features."""

import math
import os
import sys
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from dask.sizeof import sizeof

from gpuflow.tasks.redaction import redact_known

#: (bytes, shape, name of the dtype, item size, scalar value). A container's shape is its length, a table's is its rows
#: and columns. It is a plain tuple because it travels as msgpack.
ValueSummary: TypeAlias = tuple[int, tuple[int, ...] | None, str | None, int | None, float | str | None]

#: A longer string is data and not a label or a path.
MAX_TEXT_LENGTH = 1024

_CONTAINERS = (list, tuple, dict, set, frozenset, str, bytes, bytearray)


def summarize(value: Any, nbytes: int | None = None) -> ValueSummary | None:
    """Describe a value from its metadata alone, or return None. Device memory is never read, as that would wait.

    `nbytes` is Dask's `sizeof(value)`, for a caller that has it already.
    """
    try:
        cls = type(value)
        if cls is float or cls is bool or (cls is int and -(2**63) <= value < 2**63):
            return sys.getsizeof(value), None, None, None, value
        if value is None:
            return None
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        if isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH and _is_one_line(value):
            # The scheduler may not know what is secret in this worker's environment.
            return sys.getsizeof(value), None, None, None, redact_known(str.__str__(value))
        # Asking the class keeps proxies, which answer to every name, from doing any work.
        if hasattr(cls, "shape"):
            return _summarize_array(value, nbytes)
        if isinstance(value, _CONTAINERS):
            return int(sizeof(value) if nbytes is None else nbytes), (len(value),), None, None, None
    except Exception:
        pass
    return None


def _summarize_array(array: Any, nbytes: int | None) -> ValueSummary:
    cls = type(array)
    shape = tuple(map(int, array.shape))
    dtype, itemsize = _name_and_size(array.dtype) if hasattr(cls, "dtype") else (None, None)
    # An array's own figure comes first: temporaries follow its full size, even if it is a broadcast view.
    if hasattr(cls, "nbytes") and dtype != "object":
        nbytes = array.nbytes
    elif itemsize and dtype != "object" and is_lazy(array):
        nbytes = math.prod(shape) * itemsize
    elif nbytes is None:
        nbytes = _table_bytes(array) if _is_table(array) else sizeof(array)
    scalar = None
    if not shape and isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf":
        scalar = float(array) if array.dtype.kind == "f" else int(array)
    return int(nbytes), shape, dtype, itemsize, scalar


def _is_table(value: Any) -> bool:
    return (pandas := sys.modules.get("pandas")) is not None and isinstance(value, pandas.DataFrame)


def _table_bytes(table: Any) -> int:
    """Dask's `sizeof` makes a Series of each column. That is needed only where the dtype does not tell the size."""
    dtypes = table.dtypes.tolist()
    told = {each: each.itemsize for each in set(dtypes) if isinstance(each, np.dtype) and not each.hasobject}
    item_sizes = list(map(told.get, dtypes))
    others = [place for place, size in enumerate(item_sizes) if size is None]
    others_bytes = sizeof(table.iloc[:, others] if others else table.index)
    return int(len(table) * sum(filter(None, item_sizes)) + others_bytes)


def is_lazy(array: Any) -> bool:
    """Whether it holds no data until NumPy asks for them, as xarray's chunks do. A sparse matrix cannot be asked."""
    return hasattr(type(array), "__array__") and not hasattr(type(array), "nbytes") and hasattr(type(array), "dtype")


@lru_cache(maxsize=256)
def _name_and_size(dtype: Any) -> tuple[str, int | None]:
    # A structured dtype's `name` leaves out its fields, and PyTorch's dtypes have only a text.
    name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    itemsize = getattr(dtype, "itemsize", None)
    return str(name), itemsize if isinstance(itemsize, int) else None


class StandIn:
    """Another task's result, as far as it is known. Asking for anything else raises AttributeError."""

    __slots__ = ("summary",)

    def __init__(self, summary: ValueSummary | int | None) -> None:
        self.summary: ValueSummary | None = (summary, None, None, None, None) if isinstance(summary, int) else summary

    def _known(self, index: int, name: str) -> Any:
        if self.summary is None:
            raise AttributeError(f"the {name} of an argument is unknown: it is computed within the same fused task")
        if self.summary[index] is None:
            raise AttributeError(f"an argument has no known {name}")
        return self.summary[index]

    @property
    def nbytes(self) -> int:
        return int(self._known(0, "size"))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._known(1, "shape"))

    @property
    def dtype(self) -> np.dtype[Any]:
        name = self._known(2, "dtype")
        try:
            return np.dtype(str(name))
        except TypeError:  # bfloat16, for example: its size is still of use
            return np.dtype((np.void, self.itemsize))

    @property
    def itemsize(self) -> int:
        return int(self._known(3, "item size"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


#: A value that comes into being only while the task runs.
INTERMEDIATE = StandIn(None)


def stand_in_for(summary: ValueSummary | int | None) -> object:
    """A scalar stands for itself."""
    if summary is None or isinstance(summary, int) or summary[4] is None:
        return StandIn(summary)
    return summary[4]


def _is_one_line(text: str) -> bool:
    """The bytes of a file's name that are not UTF-8 count as printable."""
    return text.encode(errors="replace").decode().isprintable()
