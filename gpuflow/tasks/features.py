"""A task's features, from the arguments of its calls.

A number or a label is named after its parameter: `n`. Parts follow a dot: `shape.0`, `shape.product`, `image.bytes`,
`config.width`. A framework's function within a fused task puts its own name first: `ones.shape.0`.
"""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from gpuflow.tasks.graph import BOOKKEEPING, FRAMEWORK_BOOKKEEPING, Call, chunk_shape_in
from gpuflow.tasks.kinds import Identity, closed_over
from gpuflow.tasks.redaction import hash_text, is_label, redact_text
from gpuflow.tasks.secrets import is_secret_name, secrets_in
from gpuflow.tasks.summaries import MAX_TEXT_LENGTH, StandIn, ValueSummary, is_lazy, summarize

T = TypeVar("T")

#: Each is stored with every attempt, and is a column of its kind's model.
MAX_FEATURES = 48
#: Each costs a `stat` before the task can be placed.
MAX_PATHS = 256

#: A longer tuple of numbers is data and not a shape.
_MAX_DIMENSIONS = 6
#: A larger dict is data and not a set of options.
_MAX_FIELDS = 24
#: Objects may refer to each other in a circle.
_MAX_DEPTH = 3
#: A longer key is data and not a name.
_MAX_NAME_LENGTH = 64
#: Of the items in a task's lists and dicts, this many are looked at.
_MAX_ITEMS = 512
#: Sizes multiply, and the product must stay finite.
_MAX_MAGNITUDE = 1e40
#: Most arguments belong to one task only, and a graph may have millions.
_MAX_READINGS = 256
_NEVER_SECRET = frozenset({float, bool, type(None), slice, StandIn, np.ndarray, FunctionType})
_ATOMS = _NEVER_SECRET | {int, str}

#: A framework's keys and tokens name tasks.
_FRAMEWORK_NAMES = FRAMEWORK_BOOKKEEPING | {"key"}

#: Dask's functions that move one chunk out of or into an array that lies elsewhere, each with the parameter for that.
_CHUNK_READERS = dict.fromkeys(("getter", "getter_inline", "getter_nofancy"), "a")
_CHUNK_MOVERS = _CHUNK_READERS | {"load_store_chunk": "out"}

_PATH = re.compile(r"(?:[/~]|\.\.?/).*\w.*|.*\w\.[A-Za-z]\w{0,7}/?")
#: How Python gives the bytes of a file's name that are not UTF-8.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_PATH_PARAMETER = re.compile(r"(?:path|file|filename|fname|dir|directory|folder|store)s?$", re.IGNORECASE)


class SharedArguments:
    """What was read from the arguments of tasks that are described together, as a graph's first tasks are.

    An argument is known by its `id`, so clear this before any code can change one.
    """

    def __init__(self) -> None:
        #: Each with its argument, which keeps the `id` from being used again.
        self._readings: dict[Hashable, tuple[object, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._readings)

    def clear(self) -> None:
        self._readings.clear()

    def read(self, value: object, reader: Callable[..., T], *context: Hashable) -> T:
        """`reader(value, *context)`, which must depend on nothing else."""
        key = (id(value), reader, context)
        if (reading := self._readings.get(key)) is None:
            if len(self._readings) >= _MAX_READINGS:
                self._readings.clear()
            reading = self._readings[key] = value, reader(value, *context)
        return cast(T, reading[1])


class Collector:
    """Gathers features, paths, secrets and passed functions. The first value for a name stands."""

    __slots__ = (
        "error",
        "features",
        "functions",
        "in_framework",
        "items_left",
        "last_shape",
        "literal_bytes",
        "paths",
        "secrets",
        "shared",
    )

    def __init__(self, shared: SharedArguments | None = None) -> None:
        self.shared = shared
        self.features: dict[str, float | str] = {}
        self.paths: dict[str, None] = {}
        self.secrets: tuple[str, ...] = ()
        self.functions: list[Any] = []
        #: What the task takes in beyond the sizes of its dependencies. By `id`, as several calls may use one array.
        self.literal_bytes: dict[int, int] = {}
        self.items_left = _MAX_ITEMS
        self.in_framework = False
        #: Why an argument gave no features.
        self.error: Exception | None = None
        #: Of the call's latest array argument, which slices that follow it are taken to index.
        self.last_shape: tuple[int, ...] = ()

    def add_call(self, call: Call, prefix: str) -> None:
        identity, function = call.identity, call.function
        self.in_framework, self.last_shape = identity.is_framework, ()
        names = identity.positional
        arguments = dict(zip(names, call.args))  # noqa: B905 (a keyword would double the cost)
        if len(extra := call.args[len(names) :]) > _MAX_DIMENSIONS:
            arguments["args"] = list(extra)
        elif extra:
            arguments.update({f"arg{index}": value for index, value in enumerate(extra, len(names))})
        if call.kwargs:
            arguments.update(call.kwargs)
            if shape := chunk_shape_in(call.kwargs):
                arguments.setdefault("chunk_shape", shape)
        if type(function) is FunctionType:
            if function.__closure__ or not identity.is_framework:
                _add_implicit(arguments, call)
        elif not isinstance(function, type | Identity):
            arguments = _fields_of(function) | arguments
        self._add_secrets(call, arguments)
        self.add_fields(prefix, arguments.items(), 0)
        if self.in_framework and (parameter := _CHUNK_MOVERS.get(identity.name)):
            index = arguments.get("b") if identity.name in _CHUNK_READERS else None
            self._count_chunk_alone(arguments.get(parameter), index, prefix)

    def _count_chunk_alone(self, array: Any, index: Any, prefix: str) -> None:
        """Of an array that is read or written chunk by chunk, the input is the chunk that is read."""
        summary = array.summary if type(array) is StandIn else summarize(array)
        if summary is None or summary[1] is None or summary[3] is None:
            return
        if type(array) is StandIn:
            self.literal_bytes[id(summary)] = -summary[0]
        else:
            self.literal_bytes.pop(id(array), None)
        if type(index) is tuple:
            chunk_bytes = math.prod(_shape_of_selection(index, summary[1])) * summary[3]
            self.literal_bytes[-1] = self.literal_bytes.get(-1, 0) + chunk_bytes  # under no object's id
            self._add_number(prefix + "b.bytes", chunk_bytes)

    def _add_secrets(self, call: Call, arguments: Mapping[str, Any]) -> None:
        ignored = _FRAMEWORK_NAMES if self.in_framework else BOOKKEEPING
        named = [pair for pair in arguments.items() if pair[0] not in ignored and type(pair[1]) not in _NEVER_SECRET]
        if type(call.function) not in (Identity, FunctionType):
            named.append(("", call.function))  # its private attributes are not among the arguments
        if len(call.args) > len(call.identity.positional) + 1:
            named.append(("", call.args))  # they may be a command line
        if self.shared is not None and (large := [pair for pair in named if not _is_small(pair[1])]):
            named = [pair for pair in named if _is_small(pair[1])]
            for name, value in large:
                self.secrets += self.shared.read(value, _secrets_of_argument, name)
        if named:
            self.secrets += secrets_in(named)

    def add_fields(self, prefix: str, fields: Iterable[tuple[Any, Any]], depth: int) -> None:
        ignored = FRAMEWORK_BOOKKEEPING if self.in_framework else BOOKKEEPING
        for name, value in fields:
            if value is None or type(name) is not str or name in ignored:
                continue
            # `key` and `sig` are also what people call arrays, whose sizes give nothing away.
            if _is_plain_name(name) or (type(value) in (StandIn, np.ndarray) and _is_sized(name, value)):
                try:
                    if self.shared is None or _is_small(value):
                        self.add(prefix + name, value, depth)
                    else:
                        state = (self.in_framework, self.last_shape, self.items_left)
                        self._merge(self.shared.read(value, _collect_argument, prefix, name, depth, *state))
                except Exception as error:  # an argument may be any object, and may do anything when looked at
                    self.error = error.with_traceback(None)

    def _merge(self, part: "Collector") -> None:
        """As if this one had read the argument itself."""
        for name, feature in part.features.items():
            self.features.setdefault(name, feature)
        for path in part.paths:
            if len(self.paths) < MAX_PATHS:
                self.paths[path] = None
        self.functions += part.functions
        self.literal_bytes |= part.literal_bytes
        self.last_shape, self.items_left, self.error = part.last_shape, part.items_left, part.error or self.error

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        cls = type(value)
        if cls is int or cls is float or cls is bool:
            self._add_number(name, value)
        elif cls is StandIn:
            if value.summary is not None:
                self._add_summary(name, value.summary)
        elif cls is str:
            self._add_text(name, value)
        elif isinstance(value, tuple | list) and not hasattr(cls, "_fields"):
            self._add_sequence(name, value, depth)
        else:
            self._add_object(name, value, depth)

    def _add_number(self, name: str, value: float) -> None:
        if -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE:  # false for NaN too
            self.features.setdefault(name, float(value))

    def _add_summary(self, name: str, summary: ValueSummary) -> None:
        nbytes, shape, _, itemsize, scalar = summary
        if scalar is not None:
            self.add(name, scalar)
            return
        add = self.features.setdefault
        add(name + ".bytes", float(nbytes))
        if shape:
            self.last_shape = shape
            self._add_shape(name + ".shape", shape)
        if itemsize is not None:
            add(name + ".itemsize", float(itemsize))

    def _add_shape(self, name: str, shape: Collection[float]) -> None:
        for axis, extent in enumerate(islice(shape, _MAX_DIMENSIONS)):
            self._add_number(f"{name}.{axis}", extent)
        if len(shape) > 1:
            self._add_number(name + ".product", math.prod(shape))

    def _add_text(self, name: str, text: str, is_path: bool = False) -> None:
        if len(text) > MAX_TEXT_LENGTH:
            self._add_number(name + ".len", len(text))
            feature, path = hash_text(text), None
        else:
            feature, path = _read_text(text, is_path or _PATH_PARAMETER.search(name) is not None)
        if path is not None and len(self.paths) < MAX_PATHS:
            self.paths[path] = None
        # The long strings of a framework are tokens, which differ in every run.
        if not (self.in_framework and feature.startswith("#")):
            self.features.setdefault(name, feature)

    def _add_sequence(self, name: str, items: tuple[Any, ...] | list[Any], depth: int) -> None:
        # A framework gives shapes as tuples. Its lists of numbers are the user's data, such as partial sums.
        if 0 < len(items) <= _MAX_DIMENSIONS and not (self.in_framework and isinstance(items, list)):
            if all(type(item) is int or isinstance(item, float | np.integer) for item in items):
                self._add_shape(name, [item if type(item) is int else float(item) for item in items])
                return
            if any(type(item) is slice for item in items):
                self._add_shape(name, _shape_of_selection(items, self.last_shape))
                return
        self._add_number(name + ".len", len(items))
        if depth >= _MAX_DEPTH or not items or isinstance(items[0], int | float):
            return
        # Items have no names to be features under, but they may be arrays, files or functions.
        named_features, self.features = self.features, {}
        total_bytes = 0.0
        try:
            for item in items[: max(self.items_left, 0)]:
                self.items_left -= 1
                self.add(name, item, depth + 1)
                total_bytes += float(self.features.pop(name + ".bytes", 0.0))
        finally:
            self.features = named_features
        if total_bytes:
            self._add_number(name + ".bytes", total_bytes)

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, np.dtype):
            self._add_number(name + ".itemsize", value.itemsize)
        elif isinstance(value, type):
            if issubclass(value, np.number | np.bool_ | float | complex):
                self._add_number(name + ".itemsize", np.dtype(value).itemsize)
            elif not self.in_framework:
                self._add_text(name, value.__name__)
        elif callable(value):
            self.functions.append(value)
        elif isinstance(value, Enum):
            self._add_text(name, str(value.name))
        elif isinstance(value, os.PathLike):
            self._add_text(name, os.fsdecode(value), is_path=True)
        elif isinstance(value, range | slice):
            if (extent := _extent(value)) is not None:
                self._add_number(name + ".len", extent)
        elif isinstance(value, dict):
            self._add_record(name, value, depth)
        elif not isinstance(value, tuple) and (summary := summarize(value)) is not None:
            self._add_summary(name, summary)
            # An array with `chunks` (Zarr, HDF5) is a handle to data elsewhere, as is a lazy one that Dask passes on.
            if summary[4] is None and not (hasattr(type(value), "chunks") or (self.in_framework and is_lazy(value))):
                self.literal_bytes[id(value)] = summary[0]
        elif isinstance(value, numbers.Real):
            self._add_number(name, float(value))
        elif not self.in_framework:
            self._add_record(name, _fields_of(value), depth)

    def _add_record(self, name: str, fields: Mapping[Any, Any], depth: int) -> None:
        if len(fields) > _MAX_FIELDS:
            self._add_number(name + ".len", len(fields))
        elif depth < _MAX_DEPTH and self.items_left > 0:
            self.items_left -= len(fields)
            self.add_fields(name + ".", fields.items(), depth + 1)


def _is_small(value: Any) -> bool:
    """Whether reading it is quicker than looking for an earlier reading."""
    cls = type(value)
    return cls in _ATOMS or (cls is tuple and len(value) <= _MAX_DIMENSIONS and _ATOMS.issuperset(map(type, value)))


def _collect_argument(
    value: Any, prefix: str, name: str, depth: int, in_framework: bool, last_shape: tuple[int, ...], items_left: int
) -> Collector:
    part = Collector()
    part.in_framework, part.last_shape, part.items_left = in_framework, last_shape, items_left
    part.add_fields(prefix, [(name, value)], depth)
    return part


def _secrets_of_argument(value: Any, name: str) -> tuple[str, ...]:
    return secrets_in([(name, value)])


def _add_implicit(arguments: dict[str, Any], call: Call) -> None:
    """Add what a function gets without being passed it: defaults, closed-over values and global numbers."""
    function = call.function
    if function.__defaults__ and call.has_arguments:
        for name, value in zip(reversed(call.identity.positional), reversed(function.__defaults__), strict=False):
            arguments.setdefault(name, value)
    if function.__kwdefaults__ and call.has_arguments:
        for name, value in function.__kwdefaults__.items():
            arguments.setdefault(name, value)
    if function.__closure__:
        for name, value in closed_over(function).items():
            arguments.setdefault(name, value)
    for name in call.identity.global_numbers:
        arguments.setdefault(name, function.__globals__.get(name))


def _fields_of(value: Any) -> dict[str, Any]:
    """The public attributes of a named tuple, a dataclass or a plain object. No property is evaluated."""
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes = islice(getattr(value, "__dict__", {}).items(), 2 * _MAX_FIELDS)
    return {name: item for name, item in attributes if not name.startswith("_")}


def _shape_of_selection(index: Sequence[Any], shape: tuple[int, ...]) -> list[int]:
    if len(index) == len(shape) and all(type(item) in (slice, int) for item in index):
        with suppress(TypeError, ValueError):  # slices of labels
            return [len(range(length)[item]) for item, length in zip(index, shape, strict=True) if type(item) is slice]
    return [extent for item in index if (extent := _extent(item)) is not None]


def _extent(index: Any) -> int | None:
    if not isinstance(index, slice | range):
        return None
    start, stop, step = index.start or 0, index.stop, index.step or 1
    is_counted = all(isinstance(bound, int) for bound in (start, stop, step)) and stop >= start >= 0
    return -(-(stop - start) // abs(step)) if is_counted else None


def _is_sized(name: str, array: Any) -> bool:
    return name.isidentifier() and len(name) <= _MAX_NAME_LENGTH and (type(array) is StandIn or array.ndim > 0)


@lru_cache(maxsize=4096)
def _is_plain_name(name: str) -> bool:
    """A dict's key becomes part of a feature's name, so it must be fit to store, as must what it names."""
    return (is_label(name) or (name.isidentifier() and len(name) <= _MAX_NAME_LENGTH)) and not is_secret_name(name)


@lru_cache(maxsize=4096)
def _read_text(text: str, is_path: bool) -> tuple[str, str | None]:
    """A string as a feature, and as the path that it may be."""
    if _UNDECODED_BYTE.search(text):
        path = _read_text(_UNDECODED_BYTE.sub("_", text), is_path)[1]
        return hash_text(text), text.removeprefix("file://") if path else None
    if not text.isprintable():
        return hash_text(text), text if is_path else None
    text = text.removeprefix("file://")
    if "://" in text:
        return hash_text(text) if " " in text else redact_text(text), None
    if text and (is_path or _PATH.fullmatch(text)):
        return redact_text(text), text
    # "runs/a1" may be a folder or a piece of base64: it is recorded as a path only if it turns out to exist.
    return text if is_label(text) else hash_text(text), text if "/" in text.strip("/") else None
