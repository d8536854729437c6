"""Sending a script's `functools.cache` functions to workers that have not imported the script.

Pickle sends them by name, which such a worker cannot look up. They go by value instead, and a worker keeps one cache
for each, so that a model which a task loads is there for the next.
"""

import copyreg
import functools
import threading
import uuid
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()
#: By name, so that a worker which outlives a script lets go of its cache when the script runs again.
_copies: dict[str, Any] = {}


def send_cached_functions_by_value() -> None:
    copyreg.pickle(type(functools.cache(int)), _reduce)


def _reduce(cached: Any) -> Any:
    if cached.__module__ != "__main__":
        return cached.__qualname__
    token = vars(cached).setdefault("gpuflow_token", uuid.uuid4().hex)
    return _copy, (cached.__qualname__, token, cached.__wrapped__, cached.cache_parameters())


def _copy(name: str, token: str, function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    send_cached_functions_by_value()  # a scheduler sends it on
    with _lock:
        cached: Any = _copies.get(name)
        if cached is None or cached.gpuflow_token != token:
            cached = _copies[name] = functools.lru_cache(**parameters)(
                lambda *args, **kwargs: cached.__wrapped__(*args, **kwargs)
            )
            cached.__module__, cached.__qualname__, cached.__name__ = "__main__", name, function.__name__
            cached.gpuflow_token = token
        cached.__wrapped__ = function  # it brings the script's variables as they are now
    return cached
