"""The size and the latest change of a folder that many tasks name, without a walk for each of them.

A walk serves a task if it began after the task became ready, so that it shows what the task's dependencies and its
script did, and if this process has written nothing since, so that it shows what the task did. Other changes leave no
sign, so it serves only for a moment: all but the briefest tasks get a walk of their own.
"""

import os
import resource
import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache

from gpuflow.records import Row
from gpuflow.tasks import stat_files

#: A walk serves for this many times as long as it took, which bounds the share of the time that goes on walks.
_LIFETIME = 20


@dataclass(slots=True)
class _Walk:
    #: Tasks that end together wait for one walk.
    lock: threading.Lock = field(default_factory=threading.Lock)
    began_s: float = float("-inf")
    expires_s: float = float("-inf")
    signs_of_change: object = None
    rows: list[Row] = field(default_factory=list)


def stat_folder(location: str, status: os.stat_result, ready_s: float) -> list[Row]:
    """As `stat_files`. `status` is the folder's own, and `ready_s` is by `time.monotonic`."""
    walk = _latest_walk(location)
    with walk.lock:
        writes = _count_writes()
        signs_of_change = (writes, status.st_ino, status.st_mtime_ns)
        began_s, began_cpu_s = time.monotonic(), time.thread_time()
        is_current = ready_s < walk.began_s and began_s < walk.expires_s and walk.signs_of_change == signs_of_change
        if writes is None or not is_current:
            walk.rows = stat_files([location])
            walk.expires_s = time.monotonic() + _LIFETIME * (time.thread_time() - began_cpu_s)
            walk.began_s, walk.signs_of_change = began_s, signs_of_change
        return walk.rows


@lru_cache(maxsize=256)
def _latest_walk(location: str) -> _Walk:
    return _Walk()


def _count_writes() -> tuple[int, int] | None:
    """Changes with each write by any library of this process, and each child that ends. None if it cannot be told."""
    try:
        descriptor = os.open("/proc/self/io", os.O_RDONLY)
        try:
            words = os.read(descriptor, 512).split()
        finally:
            os.close(descriptor)
        read_count, write_count = (int(words[words.index(name) + 1]) for name in (b"syscr:", b"syscw:"))
    except (OSError, ValueError, IndexError):
        return None
    # A sandbox may report zeros.
    return (write_count, resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt) if read_count else None
