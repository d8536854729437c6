"""One attempt's accesses, as they happen, and which attempt the running code belongs to."""

import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any, TypeVar

from gpuflow.access.locations import is_incidental, is_url, location_of

T = TypeVar("T")

#: A context variable follows a task into the event loops of Zarr and fsspec, and into their threads.
_current: ContextVar["AccessLog | None"] = ContextVar("gpuflow_access_log", default=None)
#: The threads that running tasks have started. A new thread has an empty context.
_of_thread: dict[threading.Thread, "AccessLog"] = {}


class Use(Enum):
    READ = auto()
    #: Nothing of what it held is left.
    REPLACE = auto()
    #: It is opened to be changed in place, perhaps by many tasks.
    UPDATE = auto()
    #: It is read or written, which only its modification time will tell.
    UNKNOWN = auto()


def use_of_mode(mode: str) -> Use:
    if "w" in mode or "x" in mode:
        return Use.REPLACE
    return Use.UPDATE if "a" in mode or "+" in mode else Use.READ


@dataclass(slots=True)
class Access:
    #: As the task found it. None if it was not there, or is remote.
    before: os.stat_result | None
    first_at: float
    is_read: bool = False
    write: Use | None = None
    #: Data were written to it, though they may still lie in a library's buffer.
    is_changed: bool = False
    #: Its handle outlives the task, and closing that changes the file once more.
    is_left_open: bool = False


class AccessLog:
    """Several threads of a task may add to it at once."""

    __slots__ = ("accesses", "caches", "datasets", "is_open", "named", "opened_at", "ready_s", "seen", "threads")

    def __init__(self, paths: Iterable[str] = (), waited_s: float = 0.0) -> None:
        """`paths` are those among the task's arguments. It has been ready for at least `waited_s`."""
        self.ready_s = time.monotonic() - waited_s
        self.is_open, self.opened_at = True, time.time()
        locations = [location_of(os.path.expanduser(path)) for path in paths]
        self.named = [(each, Access(status_of(each), self.opened_at, write=Use.UNKNOWN)) for each in locations]
        self.accesses: dict[str, Access] = {}
        #: Folders that a library has named as one dataset, and as its cache.
        self.datasets: set[str] = set()
        self.caches: set[str] = set()
        #: For hooks that are called too often to look at their arguments each time.
        self.seen: set[Hashable] = set()
        self.threads: list[threading.Thread] = []

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        token = _current.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            _current.reset(token)

    @classmethod
    def begin(cls, paths: Iterable[str] = (), waited_s: float = 0.0) -> "AccessLog":
        """A log of this thread's accesses, from now until it is closed."""
        _current.set(log := cls(paths, waited_s))
        return log

    def adopt(self, thread: threading.Thread) -> None:
        self.threads.append(thread)
        _of_thread[thread] = self

    def close(self) -> dict[str, Access]:
        """A thread or a connection that outlives the task may keep this log, which then holds nothing."""
        self.is_open = False
        _current.set(None)
        while self.threads:
            _of_thread.pop(self.threads.pop(), None)
        accesses, self.accesses, self.seen = self.accesses.copy(), {}, set()
        return accesses

    def note(self, path: Any, use: Use, *, folders: bool = True) -> None:
        """Call it before a local file is opened, since it keeps the version that the task found."""
        location = location_of(path)
        if (access := self.accesses.get(location)) is None:
            if is_incidental(location) or _is_importing():
                return
            before = status_of(location)
            if not folders and before and stat.S_ISDIR(before.st_mode):
                return
            access = self.accesses.setdefault(location, Access(before, time.time()))
        if access.write is Use.REPLACE:  # what it reads from now on is its own
            return
        if use is Use.UPDATE and access.before is None and not is_url(location):
            use = Use.REPLACE
        if use is Use.READ:
            access.is_read = True
        elif use is not Use.UNKNOWN or access.write is None:
            access.write = use

    def note_change(self, path: Any, *, is_left_open: bool) -> None:
        self.note(path, Use.UPDATE)
        if (access := self.accesses.get(location_of(path))) and access.write is Use.UPDATE:
            access.is_changed = True
            access.is_left_open |= is_left_open

    def note_move(self, source: Any, target: Any) -> None:
        """Call it before the move. What the task wrote under a temporary name is known by its final one."""
        old, new = location_of(source), location_of(target)
        if is_incidental(old):
            self.note(new, Use.REPLACE)
            return
        own = [old] if old in self.accesses else []
        if not own and os.path.isdir(old):
            own = [location for location in list(self.accesses) if location.startswith(old + "/")]
        own = [location for location in own if self.accesses[location].write is Use.REPLACE]
        for location in own:
            self.note(new + location.removeprefix(old), Use.REPLACE)
        if not own:
            self.note(old, Use.READ)
            self.note(new, Use.REPLACE)


def current_log() -> AccessLog | None:
    log = _current.get()
    if log is None and _of_thread:
        log = _of_thread.get(threading.current_thread())
    return log if log is not None and log.is_open else None


def status_of(location: str) -> os.stat_result | None:
    """Of a local file or folder. A remote one is never asked, since that would be a request of gpuflow's own."""
    if is_url(location):
        return None
    try:
        status = os.stat(location)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode) else None


def _is_importing() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is _IMPORT_MACHINERY:
            return True
        frame = frame.f_back
    return False


_IMPORT_MACHINERY = vars(sys.modules["_frozen_importlib"])
