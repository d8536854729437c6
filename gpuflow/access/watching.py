"""Turning the watch on and off in a process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpuflow.access import arrays, filesystems, standard, tables
from gpuflow.access.patching import ImportWatcher

_lock = threading.Lock()
_watcher = ImportWatcher(standard.HOOKS | filesystems.HOOKS | arrays.HOOKS | tables.HOOKS)
#: A process may hold several workers.
_users = 0


@contextmanager
def watching() -> Iterator[None]:
    """Meanwhile, what runs within an `AccessLog` is noted there. Afterwards every library is as it was."""
    global _users
    with _lock:
        if not _users:
            _watcher.start()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _watcher.stop()
