"""Observing the calls of a library from the moment it is imported, in a way that can be undone."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeAlias

from gpuflow.access.log import current_log

#: Takes the log, and then the arguments of the call. One that is called afterwards takes the result between them.
Observer: TypeAlias = Callable[..., None]
#: By the name of a module, what to do once it has been imported.
Hooks: TypeAlias = dict[str, Callable[[ModuleType, "Patches"], None]]


class Patches:
    """Attributes that have been replaced. A name that this version of a library lacks is passed over."""

    def __init__(self) -> None:
        self._replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        self._replaced[owner, name] = _attribute(owner, name), replacement
        setattr(owner, name, replacement)

    def wrap(self, owner: Any, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
        original = vars(owner).get(name)
        if (owner, name) in self._replaced:
            return
        if isinstance(original, staticmethod | classmethod):
            self.set(owner, name, type(original)(functools.wraps(original.__func__)(wrapper_of(original.__func__))))
        elif hasattr(type(original), "__code__"):  # a function of Python's or Cython's
            self.set(owner, name, functools.wraps(original)(wrapper_of(original)))

    def observe(self, owner: Any, name: str, *, before: Observer | None = None, after: Observer | None = None) -> None:
        """`after` hears only of calls that succeed."""
        original = vars(owner).get(name)
        if isinstance(original, BuiltinFunctionType) and before:
            # Else it is a stand-in already, which the module took when it was imported.
            if type(original) is BuiltinFunctionType:
                self.set(owner, name, _ObservedBuiltin(original, before, f"{owner.__name__}:{name}"))
        else:
            self.wrap(owner, name, lambda function: _observed(function, before, after))

    def undo(self) -> None:
        while self._replaced:
            (owner, name), (original, replacement) = self._replaced.popitem()
            if _attribute(owner, name) is replacement:  # else somebody has wrapped it in turn, and it stays, idle
                setattr(owner, name, original)


def _attribute(owner: Any, name: str) -> Any:
    """A class's own, and not bound."""
    return vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name, None)


class _ObservedBuiltin:
    """Passes for a built-in function: it equals that, is pickled by name, and becomes no method in a class."""

    def __init__(self, function: Any, before: Observer, address: str) -> None:
        self.__wrapped__, self._before, self._address = function, before, address
        self.__doc__, self.__module__ = function.__doc__, function.__module__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tell(self._before, args, kwargs)
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            _drop_own_frame(error)
            raise

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._address,)


def _observed(function: Any, before: Observer | None, after: Observer | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if before:
            tell(before, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            _drop_own_frame(error)
            raise
        if after:
            tell(after, (result, *args), kwargs)
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if before:
            tell(before, args, kwargs)
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            _drop_own_frame(error)
            raise
        if after:
            tell(after, (result, *args), kwargs)
        return result

    return call_async if inspect.iscoroutinefunction(function) else call


def _drop_own_frame(error: BaseException) -> None:
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def tell(observer: Observer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if log := current_log():
        try:  # noqa: SIM105 (`suppress` would triple the cost)
            observer(log, *args, **kwargs)
        except Exception:  # a bad argument is for the library to complain of
            pass


class ImportWatcher:
    """A finder for `sys.meta_path` that calls a module's hook once something else has imported that module."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._patches = hooks, Patches()

    def start(self) -> None:
        sys.meta_path = [self, *sys.meta_path]  # a new list, as another thread may be going through the old one
        for name in self._hooks:
            if module := sys.modules.get(name):
                self.imported(name, module)

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._patches.undo()

    def imported(self, name: str, module: ModuleType) -> None:
        with suppress(Exception):  # an unfamiliar version must still import
            if self in sys.meta_path:
                self._hooks[name](module, self._patches)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _ReportingLoader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _ReportingLoader:
    """Steps aside before the module runs, so that the module has its own loader."""

    def __init__(self, spec: ModuleSpec, watcher: ImportWatcher) -> None:
        self._spec, self._watcher = spec, watcher
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._watcher.imported(self._spec.name, module)
