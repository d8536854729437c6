"""Noticing that a task in another process has changed its copy of one of the script's objects."""

import dataclasses
import dis
import functools
import io
import os
import pickle
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpuflow.devices.walking import MAX_OBJECTS, PLAIN_TYPES, array_library_of, arrays_in, library_of

#: They lead to the whole process, or are made to be shared between processes.
_MACHINERY = frozenset({"asyncio", "builtins", "dask", "distributed", "gpuflow", "logging", "threading", "tornado"})
#: Reading one of their objects rearranges it, so only its arrays count.
_LAZY_LIBRARIES = frozenset({"pandas", "xarray"})
_SEQUENCES = (list, tuple, set, frozenset, deque)
#: All of their state shows in their pickle.
_STATEFUL = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, io.BytesIO, io.StringIO)
_PAGE_BYTES = 4096


def is_installed(source: str) -> bool:
    """Whether this file is Python's or a library's, and not the user's."""
    return not source or source.startswith((sysconfig.get_path("stdlib"), "<frozen")) or "-packages" in source


class ScriptObjects:
    """What the script can still read: whatever its globals and its running functions' variables lead to."""

    def __init__(self, frame: FrameType | None) -> None:
        variables = list(vars(sys.modules["__main__"]).items())
        while frame:
            module = frame.f_globals.get("__name__", "")
            if module.partition(".")[0] not in _MACHINERY and not is_installed(frame.f_code.co_filename):
                variables += frame.f_locals.items()
            frame = frame.f_back
        #: By id, a variable that leads to the object, and the object, which keeps that id taken.
        self._named: dict[int, tuple[str, object]] = {}
        for name, value in sorted(variables, key=lambda variable: isinstance(variable[1], FunctionType)):
            for part in () if name.startswith("__") else _reachable(value, lambda part: id(part) in self._named):
                self._named[id(part)] = name, part
                if (owner := _owner_of(part)) is not part:
                    self._named.setdefault(id(owner), (name, owner))
        self._found: dict[int, tuple[object, list[tuple[str, object]]]] = {}

    def within(self, literal: object) -> list[tuple[str, object]]:
        """The script's objects that one of a task's functions or arguments is or holds, each with its name."""
        if type(literal) in PLAIN_TYPES:
            return []
        if id(literal) not in self._found:
            found: list[tuple[str, object]] = []

            def note(part: object) -> bool:
                if name := self._name_of(part):
                    found.append((name, part))
                return bool(name) and not isinstance(part, FunctionType)

            deque(_reachable(literal, note), maxlen=0)
            self._found[id(literal)] = literal, found
        return self._found[id(literal)][1]

    def _name_of(self, part: object) -> str | None:
        if isinstance(part, FunctionType):
            return f"a variable that {part.__name__} shares with it" if part.__module__ == "__main__" else None
        if named := self._named.get(id(part)) or self._named.get(id(_owner_of(part))):
            return f"`{named[0]}`"
        return f"the memory map of {os.path.basename(part.filename or '')}" if isinstance(part, np.memmap) else None


class Fingerprint:
    """A value's state now. Of an array above `most_bytes`, that many bytes are read, spread evenly over it."""

    def __init__(self, value: object, most_bytes: int | None = None) -> None:
        self._most_bytes = most_bytes
        parts = [value] if isinstance(value, FunctionType) else _reachable(value)
        self._states = [(part, self._state_of(part)) for part in parts]

    def has_changed(self) -> bool:
        return any(not _are_same(before, self._state_of(part)) for part, before in self._states)

    def _state_of(self, part: Any) -> list[object]:
        with suppress(Exception):  # one that was deleted or closed
            if isinstance(part, np.ndarray) and not part.dtype.hasobject:
                return [str(part.shape), self._checksum(np.asarray(part)), *_contents(part)]
            if isinstance(part, (*_STATEFUL, bytearray)) or array_library_of(type(part)) in ("torch", "cupy"):
                return [zlib.crc32(pickle.dumps(part))]
            return _contents(part, only_state=True)
        return []

    def _checksum(self, array: np.ndarray[Any, Any]) -> int:
        flat = array.ravel("K").view(np.uint8)
        if self._most_bytes and flat.size > self._most_bytes:
            pages = flat[: flat.size - flat.size % _PAGE_BYTES].reshape(-1, _PAGE_BYTES)
            flat = pages[:: flat.size // self._most_bytes].ravel()
        return zlib.crc32(flat.data)


def _are_same(before: list[object], after: list[object]) -> bool:
    return len(before) == len(after) and all(
        a is b or (type(a) is type(b) and type(a) in PLAIN_TYPES and a == b) for a, b in zip(before, after, strict=True)
    )


def _reachable(value: object, stops_at: Callable[[object], bool] = lambda part: False) -> Iterator[object]:
    seen: dict[int, object] = {}
    pending = deque([(value, False)])
    while pending and len(seen) < MAX_OBJECTS:
        part, is_in_store = pending.popleft()
        if type(part) in PLAIN_TYPES or id(part) in seen or isinstance(part, type | ModuleType):
            continue
        seen[id(part)] = part
        if not stops_at(part):
            yield part
            # What is written to one, such as a Zarr array in memory, ends up among its private parts.
            is_in_store |= hasattr(type(part), "__setitem__") and not isinstance(part, (dict, np.ndarray, *_SEQUENCES))
            with suppress(Exception):
                if not PLAIN_TYPES.issuperset(map(type, contents := _contents(part, with_private=is_in_store))):
                    pending.extend((each, is_in_store) for each in contents)


def _contents(value: Any, *, only_state: bool = False, with_private: bool = False) -> list[object]:
    """What is copied with it. With `only_state`, less the parts that a library makes anew as the value is read."""
    kind = type(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, _SEQUENCES):
        return list(value)
    if isinstance(value, np.ma.MaskedArray):
        return [] if only_state else [value.mask]
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.kind == "O" else []
    if isinstance(value, FunctionType):
        return list(_captured_by(value))
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if library_of(kind) in _MACHINERY:
        return [getattr(value, "__self__", None)] if kind is type(len) else []  # such as a list's `append`
    is_scripts = kind.__module__ == "__main__"
    # A library's callable may compile itself when it is first called.
    if library_of(kind) in _LAZY_LIBRARIES or (callable(value) and not is_scripts):
        return [] if only_state else list(arrays_in(value))
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return [
        getattr(value, name)
        for name in dict.fromkeys([*getattr(value, "__dict__", ()), *names])
        if not isinstance(getattr(kind, name, None), functools.cached_property | property)
        and (is_scripts or not ("cache" in name or (name.startswith("_") and not with_private)))
    ]


def _captured_by(function: FunctionType) -> Iterable[object]:
    """One that can be imported is sent by its name, and takes nothing along."""
    if function.__module__ == "__main__" or "<" in function.__qualname__:
        yield from (function.__globals__.get(name) for name in _names_in(function.__code__))
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Its globals. Assigning one that the function never reads counts too."""
    named = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return tuple(name for name in dict.fromkeys([*named, *inner]) if not name.startswith("__"))


def _owner_of(value: object) -> object:
    """NumPy gives a view of a view the first array as its base."""
    return value.base if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray) else value
