"""All use of Dask's private names. Each module lists those that it uses, and attaching names what a version lacks."""

import inspect
import pkgutil
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import reduce
from typing import Any

import distributed

from gpuflow.cluster.protocol import OP
from gpuflow.errors import ClusterError


def missing_from(owner: object, names: Iterable[str]) -> list[str]:
    """A name is a dotted attribute, followed by the arguments that are passed to it by name: "a.b(key, worker)".

    Without an owner it starts with its module: "distributed.utils:sync".
    """
    missing = []
    for name in names:
        path, _, arguments = name.removesuffix(")").partition("(")
        title = path if owner is None else f"{getattr(owner, '__name__', type(owner).__name__)}.{path}"
        try:
            found: Any = pkgutil.resolve_name(path) if owner is None else reduce(getattr, path.split("."), owner)
            parameters = inspect.signature(found).parameters if arguments else {}
            missing += [f"{title}({each}=)" for each in arguments.split(", ") if each and each not in parameters]
        except (AttributeError, ImportError, TypeError):
            missing.append(title)
    return missing


def require(missing: list[str]) -> None:
    if missing:
        raise ClusterError(
            f"gpuflow cannot work with distributed {distributed.__version__}, which lacks {', '.join(missing)}; "
            "upgrade gpuflow, or use Dask 2026.7.1"
        )


def override(undo: ExitStack, target: object, name: str, replacement: object) -> None:
    """Until `undo` closes. Setting a name that Dask has dropped would change nothing, in silence, so that raises."""
    require(missing_from(target, [name]))
    if name in vars(target):
        undo.callback(setattr, target, name, vars(target)[name])
    else:
        undo.callback(delattr, target, name)
    setattr(target, name, replacement)


def listen(server: distributed.Scheduler | distributed.Worker, handler: Callable[..., None] | None) -> None:
    """An unknown op would close the stream, so a handler is only ever replaced, never removed."""
    server.stream_handlers[OP] = handler or (lambda **message: None)


def stimulus_id() -> str:
    return f"gpuflow-{time.time()}"
