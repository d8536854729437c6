"""The callbacks of Dask's local schedulers, such as `dask.diagnostics.ProgressBar`, for tasks that a cluster runs."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dask.callbacks import local_callbacks, unpack_callbacks
from dask.local import start_state_from_dask


class LocalCallbacks:
    """They are called one at a time, as they expect. A task's are called in its own thread."""

    def __init__(self, tasks: dict[Any, Any]) -> None:
        self._tasks, self._lock = tasks, threading.Lock()
        self._before: Sequence[Any] = ()
        self._after: Sequence[Any] = ()
        self._state: dict[str, Any] = {}

    @contextmanager
    def active(self, keys: list[Any], given: Any) -> Iterator[None]:
        """A callback may change the tasks as the block begins."""
        with local_callbacks(given) as callbacks:
            starts, state_starts, self._before, self._after, finishes = unpack_callbacks(callbacks)
            has_failed = True
            try:
                for start in starts:
                    start(self._tasks)
                if callbacks:
                    self._state = start_state_from_dask(self._tasks, keys=set(keys))
                    self._state["ready"] = set(self._state["ready"])  # they start in another order than Dask's
                for start in state_starts:
                    start(self._tasks, self._state)
                yield
                has_failed = False
            finally:
                with self._lock:
                    self._before = self._after = ()
                    for finish in finishes:
                        finish(self._tasks, self._state, has_failed)

    def before(self, key: Hashable) -> None:
        if self._state and key not in self._state["cache"]:  # a literal is no task to them
            with self._lock:
                self._state["waiting"].pop(key, None)
                self._state["ready"].discard(key)
                self._state["running"].add(key)
                for callback in self._before:
                    callback(key, self._tasks, self._state)

    def after(self, key: Hashable, result: object) -> None:
        if self._state and key in self._state["running"]:
            with self._lock:
                self._state["running"].remove(key)
                self._state["finished"].add(key)
                for callback in self._after:
                    callback(key, result, self._tasks, self._state, threading.get_ident())
