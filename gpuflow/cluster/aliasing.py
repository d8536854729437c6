"""Telling whether a result is the worker's alone, where tasks run on a script's own objects.

Spilling replaces a result with a copy. That goes unnoticed only if nothing else refers to it or to a part of it, which
reference counts show however the task came by the object: as an argument, from a global, or out of a library's cache.
"""

import dataclasses
import gc
import sys
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from types import EllipsisType, FunctionType, ModuleType
from typing import Any

from gpuflow.devices.walking import PLAIN_TYPES, array_library_of, library_of

#: A result with more parts than this stays where it is.
_MOST_PARTS = 10_000
#: Nobody can tell these from their copies.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "pyarrow")
_CONTAINERS = (list, dict, set, tuple, frozenset)


def is_held_elsewhere(holder: list[object], own_inputs: Iterable[object]) -> bool:
    """`holder` has the caller's only reference to the result. It may share parts with inputs that are the worker's."""
    parts, references = _parts_from(holder)
    # One reference is in `parts`, and one is the argument.
    shared = [at for at in parts if sys.getrefcount(parts[at]) - 2 > references[at]]
    # Constants such as a shape are shared too, and hold nothing that can change.
    shared = [at for at in shared if not isinstance(parts[at], tuple | frozenset) or _changeable_in(parts[at])]
    if len(parts) > _MOST_PARTS:
        return True
    for value in own_inputs:
        if shared:
            inherited = _parts_from([value])[0]
            shared = [at for at in shared if at not in inherited]
    return bool(shared)


def _parts_from(holder: list[object]) -> tuple[dict[int, object], Counter[int]]:
    """By id, each part that can change or hold one that can, and how often the others refer to it."""
    parts: dict[int, object] = {}
    references: Counter[int] = Counter()
    pending: list[object] = [holder]
    while pending and len(parts) <= _MOST_PARTS:
        whole = pending.pop()
        for part in _changeable_in(whole):
            # A PyTorch view holds its base in C++.
            references[id(part)] += array_library_of(type(whole)) != "torch"
            if id(part) not in parts:
                parts[id(part)] = part
                pending.append(part)
    return parts, references


def _changeable_in(value: Any) -> list[object]:
    if library := array_library_of(type(value)):
        inner = [getattr(value, "_base" if library == "torch" else "base", None)]
    elif type(value) is memoryview:
        inner = [value.obj]
    elif isinstance(value, _CONTAINERS) or library_of(type(value)) != "builtins":
        inner = gc.get_referents(value)
    else:
        return []
    kinds: list[type] = list(map(type, inner))
    if PLAIN_TYPES.issuperset(kinds):
        return []
    return [part for part, kind in zip(inner, kinds, strict=True) if _may_change(kind)]


@lru_cache(maxsize=1024)
def _may_change(kind: type) -> bool:
    if kind in PLAIN_TYPES or kind in (object, EllipsisType) or issubclass(kind, type | ModuleType | FunctionType):
        return False
    if library_of(kind) in _IMMUTABLE_LIBRARIES:
        return False
    if library_of(kind) == "pandas" and any(base.__name__ == "Index" for base in kind.__mro__):
        return False
    is_hashed_by_value = kind.__hash__ not in (None, object.__hash__)
    holds_others = issubclass(kind, tuple | frozenset | memoryview) or dataclasses.is_dataclass(kind)
    return holds_others or not is_hashed_by_value or array_library_of(kind) is not None
