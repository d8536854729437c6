"""Telling a task that works from one that sleeps or waits, so that the ledger knows what will end by itself."""

import inspect
import pkgutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from types import CodeType

from gpuflow.cluster.attempt import Attempt
from gpuflow.cluster.compat.worker import DASK_WAITS
from gpuflow.cluster.protocol import Observed
from gpuflow.devices.stacks import stacks_of
from gpuflow.placement import Activity

#: A thread that uses less of a processor than this is quiet.
_QUIET_CPU_SHARE = 0.02

#: A thread inside one of these is quiet because other threads or processes work for it.
_DELEGATING = (
    "subprocess:Popen.wait",
    "subprocess:Popen.communicate",
    "concurrent.futures:Future.result",
    "concurrent.futures:Future.exception",
    "concurrent.futures:wait",
    "concurrent.futures:as_completed",
    "concurrent.futures:Executor.__exit__",
    "concurrent.futures.thread:ThreadPoolExecutor.shutdown",
    "concurrent.futures.process:ProcessPoolExecutor.shutdown",
    "multiprocessing.connection:Connection.recv",
    "multiprocessing.connection:Connection.recv_bytes",
    "multiprocessing.connection:wait",
    "multiprocessing.pool:ApplyResult.wait",
    "multiprocessing.pool:IMapIterator.next",
    "multiprocessing.pool:Pool.join",
    "multiprocessing.process:BaseProcess.join",
    "multiprocessing.queues:Queue.get",
    "multiprocessing.queues:SimpleQueue.get",
    "multiprocessing.queues:JoinableQueue.join",
    "multiprocessing.synchronize:Event.wait",
    "joblib:Parallel.__call__",
    "joblib:Parallel._get_outputs",
)
_WAITS = {
    **dict.fromkeys(_DELEGATING, Activity.BUSY),
    **dict.fromkeys(DASK_WAITS, Activity.WAITING),
}


@dataclass(slots=True)
class Watch:
    """Follows one attempt from look to look."""

    reported: Observed | None = None
    _looked_at_s: float | None = None
    _cpu_s: float = 0.0
    _quiet_s: float = 0.0

    def look(self, attempt: Attempt, patience_s: float) -> Activity:
        if attempt.started_at is None:
            # A coroutine has no thread to look at, and may be waiting for anything.
            return Activity.IDLE if self._lasts(patience_s, 0.0, quiet=True) else Activity.BUSY
        if attempt.terms.external or attempt.cpu_clock is None:
            return Activity.BUSY
        try:
            cpu_s = time.clock_gettime(attempt.cpu_clock)
        except OSError:  # its thread has just ended
            return Activity.BUSY
        doing = _doing(attempt.thread_id)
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


def _doing(thread_id: int) -> Activity:
    """What the thread is doing if it is quiet. A call counts by the identity of its code, never by its name."""
    waits = _codes_of(tuple(name for name in _WAITS if _is_imported(name.partition(":")[0])))
    own = takewhile(lambda code: code is not Attempt.__call__.__code__, stacks_of([thread_id])[thread_id])
    # One of Dask's waits may contain a wait for a future.
    return max((waits[code] for code in own if code in waits), default=Activity.IDLE)


def _is_imported(name: str) -> bool:
    """Wholly: the loop must not wait for a module that a task's thread is importing."""
    return (module := sys.modules.get(name)) is not None and not getattr(module.__spec__, "_initializing", False)


@cache
def _codes_of(names: tuple[str, ...]) -> dict[CodeType, Activity]:
    codes = {}
    for name in names:
        with suppress(AttributeError):  # another version of its library, or something else has taken its place
            codes[inspect.unwrap(pkgutil.resolve_name(name)).__code__] = _WAITS[name]
    return codes
