"""A task's kind, from the functions that it calls: who each is, in terms that hold across runs, and a hash of its code.

Kinds are stored, and history is found by them: a change to what goes into a digest here loses every user's history.

A function pickled by value is a new object for every submit. Its code object is new too, but compares equal, so the
costly work is cached by code, and no cache keeps a function and the data that it closes over alive.
"""

import dis
import hashlib
import os
import re
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

#: Bounds the code that is read for one function, which happens on the scheduler's loop.
MAX_HELPERS = 64
#: Of each cache. A graph that takes turns among more functions reads each again for every task.
_MAX_FUNCTIONS = 16_384
#: Keeps the name of a fused task readable.
_MAX_NAMED_FUNCTIONS = 3
#: Packages whose tasks are the ranks of one NCCL job.
_COLLECTIVE = re.compile(r"(xgboost\.dask|lightgbm\.dask|cuml\.dask|cugraph\.dask|raft_dask)[.:]")
#: Steps that come and go with a chunk's position, and so are no part of a kind unless they are all of it.
_INCIDENTAL = frozenset(
    {"_operator:getitem", "dask.array.chunk:getitem", "builtins:dict", "builtins:list", "builtins:tuple"}
    | {"toolz.functoolz:identity", "cytoolz.functoolz:identity"}
)
#: Functions that only gather or trim chunks, which a readable name leaves out where it can.
_PLUMBING = ("_concatenate2", "_trim", "concatenate_shaped", "finalize", "_finalize")
#: Packages whose functions surround the user's in a graph.
_FRAMEWORKS = frozenset(
    {"cupy", "cytoolz", "dask", "distributed", "numpy", "pandas", "tlz", "toolz", "xarray", *sys.stdlib_module_names}
)


@dataclass(frozen=True, slots=True)
class Kind:
    """The columns `kind`, `kind_version`, `function` and `code_hash` of `attempts`."""

    name: str
    version: str | None
    function: str
    code_hash: str | None
    #: False if `function` is only what a framework calls its steps, and the script's line would say more.
    is_named: bool = True


@dataclass(frozen=True, eq=False, slots=True)
class Identity:
    name: str
    #: Module and qualified name: what stays the same when the code is edited.
    path: str
    #: Whether it belongs to Dask, NumPy or the like, rather than to the user or the user's field.
    is_framework: bool
    code_hash: str | None = None
    #: The package that supplies it, and its version.
    library: str | None = None
    positional: tuple[str, ...] = ()
    #: The global variables that it reads and that held a number.
    global_numbers: tuple[str, ...] = ()
    #: For a lambda of the user's, which has no name: its file and line.
    place: str | None = None


@lru_cache(maxsize=_MAX_FUNCTIONS)
def kind_of(functions: tuple[Identity, ...], declared_name: str | None = None) -> Kind:
    """`functions` are distinct and in the order of their calls: how often one is called is a matter of size."""
    essential = [function for function in functions if function.path not in _INCIDENTAL] or list(functions)
    readable = _readable_name(essential)
    name = declared_name or f"{readable}-{digest(list(dict.fromkeys(f.path for f in essential)), size=3)}"
    code_hashes = [function.code_hash for function in essential if function.code_hash]
    users_hashes = [function.code_hash for function in essential if function.code_hash and not function.is_framework]
    libraries = sorted({function.library for function in essential if function.library})
    own_hashes = users_hashes or code_hashes
    code_hash = digest(own_hashes) if own_hashes else None
    # The kind's name must not follow a lambda from line to line, so only `function` has its place.
    own = [f"{each.name}@{each.place}" if each.place else each.name for each in essential if not each.is_framework]
    function = _joined(own) if own else readable
    return Kind(name, digest(code_hash, libraries), function, code_hash, is_named=bool(own))


@lru_cache(maxsize=_MAX_FUNCTIONS)
def is_collective(functions: tuple[Identity, ...]) -> bool:
    """Ranks cannot share a GPU, and restarting one hangs the others."""
    return any(_COLLECTIVE.match(function.path) for function in functions)


def _readable_name(functions: list[Identity]) -> str:
    names = (
        [function.name for function in functions if not function.is_framework]
        or [function.name.strip("_") for function in functions if not function.name.startswith(_PLUMBING)]
        or [function.name.strip("_") for function in functions]
    )
    return _joined(names)


def _joined(names: list[str]) -> str:
    return "+".join(list(dict.fromkeys(names))[:_MAX_NAMED_FUNCTIONS])


def digest(*parts: object, size: int = 8) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).hexdigest()


def identify(target: Any) -> Identity:
    """The identity of a function, a class, a built-in or a callable object."""
    if type(target) is FunctionType or isinstance(target, type):
        return _identify_defined(weakref.ref(target), "__init__")
    cls = type(target)
    if _library_of(cls.__module__) is not None and isinstance(name := getattr(target, "__name__", None), str):
        return named(getattr(target, "__module__", None) or cls.__module__, name)
    return _identify_defined(weakref.ref(cls), "__call__")


@lru_cache(maxsize=_MAX_FUNCTIONS)
def named(module: str, name: str) -> Identity:
    """The identity of something that has no Python code to read."""
    return Identity(name, f"{module}:{name}", _package_of(module) in _FRAMEWORKS, library=_library_of(module))


def is_users_module(module: str) -> bool:
    return _library_of(module) is None


def _package_of(module: str) -> str:
    return module.partition(".")[0]


@lru_cache(maxsize=_MAX_FUNCTIONS)
def _library_of(module: str) -> str | None:
    """The name and version of an installed package, or None for the user's own code."""
    package = _package_of(module)
    if package in sys.stdlib_module_names:
        return f"python {sys.version_info.major}.{sys.version_info.minor}"
    loaded = None if package in ("__main__", "__mp_main__") else sys.modules.get(package)
    file = getattr(loaded, "__file__", None) or ""
    if package in _FRAMEWORKS or package == "gpuflow" or "site-packages" in file or "dist-packages" in file:
        return f"{package} {getattr(loaded, '__version__', '')}"
    return None


@lru_cache(maxsize=_MAX_FUNCTIONS)
def _identify_defined(reference: "weakref.ref[Any]", method: str) -> Identity:
    """`method` is what runs if the target is a class: making an object and calling one are different work."""
    target: Any = reference()
    module = "__main__" if target.__module__ in (None, "__mp_main__") else target.__module__
    entry: Any = target if type(target) is FunctionType else getattr(target, method, None)
    code = entry.__code__ if type(entry) is FunctionType else None
    if _library_of(module) is None:
        sources, global_numbers = _read_with_helpers(target)
    else:
        sources, global_numbers = (_read_code(code)[0],) if code else (), ()
    positional = code.co_varnames[entry is not target : code.co_argcount] if code else ()
    qualname = target.__qualname__ if entry is target else f"{target.__qualname__}.{method}"
    # Pickling erases the file name in its code, but not the one among its globals.
    file = entry.__globals__.get("__file__") if target.__name__ == "<lambda>" and is_users_module(module) else None
    place = f"{os.path.basename(file)}:{code.co_firstlineno}" if code and isinstance(file, str) else None
    return _intern(module, qualname, target.__name__, positional, sources, global_numbers, place)


@lru_cache(maxsize=_MAX_FUNCTIONS)
def _intern(
    module: str,
    qualname: str,
    name: str,
    positional: tuple[str, ...],
    sources: tuple[str, ...],
    global_numbers: tuple[str, ...],
    place: str | None,
) -> Identity:
    path = f"{module}:{qualname}"
    if name == "<lambda>":  # nothing but their code tells two lambdas apart
        name, path = "lambda", f"{path}:{sources[0]}"
    code_hash = digest(sources) if sources else None
    is_framework = _package_of(module) in _FRAMEWORKS
    return Identity(name, path, is_framework, code_hash, _library_of(module), positional, global_numbers, place)


def _read_with_helpers(root: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What makes up the code of `root` and of the user's functions and classes that it reaches; and its numbers."""
    sources: list[str] = []
    global_numbers: list[str] = []
    found = [root]
    for current in found:
        if isinstance(current, type):
            used = [*current.__bases__, *(member for _, member in sorted(vars(current).items()))]
        else:
            code_digest, global_names = _read_code(current.__code__)
            sources.append(code_digest)
            used = list(closed_over(current).values()) if current.__closure__ else []
            for name in global_names:
                value = current.__globals__.get(name)
                if type(value) is int or type(value) is float:
                    global_numbers.append(name)
                elif type(value) is str and "\n" in value:  # a kernel's source
                    sources.append(value)
                elif type(value).__name__ in ("RawKernel", "RawModule"):
                    sources.append(str(getattr(value, "code", "")))
                elif callable(value):
                    used.append(value)
        for value in used:
            helper = _users_code(value)
            if helper is not None and helper not in found and len(found) < MAX_HELPERS:
                found.append(helper)
    return tuple(sources), tuple(global_numbers)


def _users_code(value: Any) -> Any:
    """The user's own function or class behind a value, or None."""
    for _ in range(8):  # decorators may nest, but a proxy would unwrap for ever
        if not callable(value) or (inner := getattr(value, "__wrapped__", None)) is None:
            break
        value = inner
    if isinstance(value, classmethod):
        value = value.__func__
    is_code = type(value) is FunctionType or isinstance(value, type)
    return value if is_code and _library_of(value.__module__ or "__main__") is None else None


def closed_over(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


@lru_cache(maxsize=_MAX_FUNCTIONS)
def _read_code(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """A hash that leaves out file names and line numbers, and the global names that the code reads."""
    global_names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, inner_names = _read_code(constant)
            global_names += inner_names
        elif isinstance(constant, frozenset):  # its order differs between processes
            constant = sorted(map(repr, constant))
        constants.append(constant)
    return digest(code.co_code, code.co_names, code.co_varnames, constants), tuple(dict.fromkeys(global_names))
