"""Telling a task that works from one that sleeps or waits, so that the ledger knows what will end by itself."""

import os
import time
from dataclasses import dataclass
from types import FrameType

from gpuflow.cluster.running import Attempt
from gpuflow.placement import Activity

#: A thread that uses less of a processor than this is quiet.
_QUIET_CPU_SHARE = 0.02

_DASK_FOLDER = f"{os.sep}distributed{os.sep}"
_LOCK_FILES = ("lock.py", "multi_lock.py", "semaphore.py")
#: A thread inside these is quiet because others work for it.
_DELEGATING = tuple(f"{os.sep}{name}" for name in ("subprocess.py", "concurrent", "multiprocessing", "joblib"))


@dataclass(slots=True)
class Watch:
    """Follows one attempt from look to look."""

    #: The activity, the peak and the scope that the scheduler last heard of.
    reported: tuple[int, int, int] | None = None
    _looked_at_s: float | None = None
    _cpu_s: float = 0.0
    _quiet_s: float = 0.0

    def look(self, attempt: Attempt, frames: dict[int, FrameType], patience_s: float) -> Activity:
        """`frames` has the innermost frame of each thread."""
        if attempt.started_at is None:
            # A coroutine has no thread to look at, and may be waiting for anything.
            return Activity.IDLE if self._lasts(patience_s, 0.0, quiet=True) else Activity.BUSY
        if attempt.terms.external or attempt.cpu_clock is None:
            return Activity.BUSY
        try:
            cpu_s = time.clock_gettime(attempt.cpu_clock)
        except OSError:  # its thread has just ended
            return Activity.BUSY
        doing = _doing(frames.get(attempt.thread_id))
        quiet = None if doing is Activity.IDLE else doing is not Activity.BUSY
        is_lasting = self._lasts(patience_s, cpu_s, quiet=False if attempt.is_blocked else quiet)
        return doing if is_lasting else Activity.BUSY

    def _lasts(self, patience_s: float, cpu_s: float, *, quiet: bool | None) -> bool:
        """Whether it has been quiet for that long. With `quiet` None, its processor time decides."""
        now_s = time.monotonic()
        if self._looked_at_s is not None:
            elapsed_s = now_s - self._looked_at_s
            if quiet is None:
                quiet = cpu_s - self._cpu_s <= _QUIET_CPU_SHARE * elapsed_s
            self._quiet_s = self._quiet_s + elapsed_s if quiet else 0.0
        self._looked_at_s, self._cpu_s = now_s, cpu_s
        return self._quiet_s >= patience_s


def _doing(frame: FrameType | None) -> Activity:
    """What the thread is doing if it is quiet, by the calls that it is inside."""
    doing = Activity.IDLE
    while frame is not None and frame.f_code is not Attempt.__call__.__code__:
        path = frame.f_code.co_filename
        if _DASK_FOLDER in path and frame.f_code.co_name == "acquire" and path.endswith(_LOCK_FILES):
            return Activity.LOCKED
        if _DASK_FOLDER in path and frame.f_code.co_name in ("sync", "result", "__next__"):
            doing = Activity.WAITING
        elif doing is Activity.IDLE and any(part in path for part in _DELEGATING):
            doing = Activity.BUSY
        frame = frame.f_back
    return doing
