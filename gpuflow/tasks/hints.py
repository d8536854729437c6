"""`@gpuflow.task`: what a user may tell about a function, and how that is read back."""

import functools
import inspect
import math
import numbers
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np
from dask.base import is_dask_collection
from dask.utils import funcname

from gpuflow.errors import InputError
from gpuflow.records import Features
from gpuflow.settings import parse_size

P = ParamSpec("P")
R = TypeVar("R")

#: Names are stored with every attempt, and shown in tables.
MAX_NAME_LENGTH = 200
#: Each is a column of its kind's model.
MAX_DECLARED_FEATURES = 32

_ATTRIBUTE = "gpuflow_hints"
_NAME_RULE = f"1 to {MAX_NAME_LENGTH} printable characters"
_DEVICE_COUNTS = frozenset({"devices", "device_count", "gpus", "n_devices", "n_gpus", "ngpus", "num_gpus"})

_signatures: weakref.WeakKeyDictionary[FunctionType, inspect.Signature] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hints:
    kind: str | None
    peak_bytes: int | Callable[..., Any] | None
    features: Features | Callable[..., Any] | None
    exclusive: bool
    restartable: bool | None


@overload
def task(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def task(
    *,
    kind: str | None = None,
    peak_bytes: float | str | Callable[..., float | str] | None = None,
    features: Features | Callable[..., Features] | None = None,
    exclusive: bool = False,
    restartable: bool | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def task(
    function: Any = None,
    /,
    *,
    kind: Any = None,
    peak_bytes: Any = None,
    features: Any = None,
    exclusive: Any = False,
    restartable: Any = None,
    **unknown: Any,
) -> Any:
    """Give optional hints about every task that calls a function. Without gpuflow attached they do nothing.

    Put it directly on the function, below `@dask.delayed`.

    >>> @gpuflow.task(peak_bytes=lambda image: 6 * image.nbytes)
    ... def smooth(image): ...

    Parameters
    ----------
    kind
        The name under which these tasks are recorded and learned, so that history survives a renaming.
    peak_bytes
        The most that a task allocates, with its result but not its inputs: bytes, a size such as "200MB", or a
        function.
    features
        Numbers or labels, beyond its arguments, that its memory depends on: a mapping, or a function that returns one.
    exclusive
        Run with no other task on the device.
    restartable
        True if gpuflow may stop it and run it again on the same objects, to make room. False if it must not run again
        even after it has failed for want of memory.

    A function given as a hint runs on the scheduler, so it must be quick. It takes the task's arguments, or any of
    them by name. Another task's result arrives as its value if it is a scalar, and otherwise as a stand-in with
    `shape`, `dtype`, `nbytes`, `size` and `ndim`. A hint that fails warns once, and is ignored.
    """
    _refuse_unknown(unknown)
    if kind is not None and not _is_name(kind):
        raise InputError(f"kind must be a name of {_NAME_RULE}, not {kind!r:.60}")
    for name, flag in (("exclusive", exclusive), ("restartable", False if restartable is None else restartable)):
        if not isinstance(flag, bool):
            raise InputError(f"{name} must be True or False, not {flag!r:.60}")
    hints = Hints(
        kind,
        peak_bytes if peak_bytes is None or callable(peak_bytes) else parse_peak(peak_bytes),
        features if features is None or callable(features) else parse_features(features),
        exclusive,
        restartable,
    )
    return functools.partial(_wrap, hints=hints) if function is None else _wrap(function, hints)


def _refuse_unknown(unknown: Mapping[str, Any]) -> None:
    for name, value in unknown.items():
        if name in _DEVICE_COUNTS:
            raise InputError(
                f"gpuflow.task takes no {name}={value!r}: a Python task runs on one GPU. "
                "Run a program on several with gpuflow.command(argv, devices=N)"
            )
        raise InputError(f"gpuflow.task has no hint {name!r}; its hints are {', '.join(Hints.__annotations__)}")


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.isprintable() and len(value) <= MAX_NAME_LENGTH


def _is_finite(value: Any) -> bool:
    try:
        return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
    except OverflowError:
        return False


def parse_peak(value: object) -> int:
    return parse_size(value, "peak_bytes")


def parse_features(value: object) -> Features:
    if not isinstance(value, Mapping):
        raise InputError(f"features must be a mapping of names to numbers or labels, not {type(value).__name__}")
    if len(value) > MAX_DECLARED_FEATURES:
        raise InputError(f"features may have at most {MAX_DECLARED_FEATURES} entries, not {len(value)}")
    for name, item in value.items():
        if not _is_name(name):
            raise InputError(f"a feature's name must be a string of {_NAME_RULE}, not {name!r:.60}")
        if not (isinstance(item, str) or _is_finite(item)):
            raise InputError(f"feature {name!r} must be a finite number or a string, not {item!r:.60}")
    return {name: item if isinstance(item, str) else float(item) for name, item in value.items()}


def _wrap(function: Any, hints: Hints) -> Callable[..., Any]:
    """A new function that carries the hints, since an attribute of a function survives every way of pickling it."""
    if is_dask_collection(function):
        raise InputError("put @gpuflow.task below @dask.delayed, so that it decorates the function itself")
    if not callable(function):
        raise InputError(f"gpuflow.task decorates a function and takes its hints by name, but got {function!r:.60}")

    def gpuflow_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    async def gpuflow_call_async(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    wrapper: Callable[..., Any] = gpuflow_call_async if inspect.iscoroutinefunction(function) else gpuflow_call
    wrapper.__name__ = wrapper.__qualname__ = funcname(function)  # a partial has no name to copy
    functools.update_wrapper(wrapper, function, updated=("__dict__",) if inspect.isfunction(function) else ())
    wrapper.__dict__[_ATTRIBUTE] = hints
    return wrapper


def hints_of(function: Any) -> Hints | None:
    """`functools.wraps` copies hints outwards, but not the name of the code. They count once, where they were given."""
    is_ours = type(function) is FunctionType and function.__code__.co_name.startswith("gpuflow_call")
    return function.__dict__.get(_ATTRIBUTE) if is_ours else None


def _signature_of(function: Any) -> inspect.Signature:
    """Reading a signature takes longer than all the rest of describing a task."""
    if type(function) is not FunctionType:
        return inspect.signature(function)
    if (signature := _signatures.get(function)) is None:
        signature = _signatures[function] = inspect.signature(function)
    return signature


def evaluate(hint: Callable[..., Any], function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a hint with those of the function's arguments that it names, or else with the arguments as they are."""
    try:
        wanted = _signature_of(hint).parameters
        bound = _signature_of(function).bind(*args, **kwargs)
    except ValueError:  # a built-in without a signature
        return hint(*args, **kwargs)
    bound.apply_defaults()
    if all(
        name in bound.arguments and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for name, p in wanted.items()
    ):
        return hint(**{name: bound.arguments[name] for name in wanted})
    return hint(*args, **kwargs)
