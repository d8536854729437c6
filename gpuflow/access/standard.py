"""Python's own ways to open and move a file, and to hand work to another thread.

An audit hook would see these too. But it cannot be removed, and it runs for each `id()`, which makes code such as
`copy.deepcopy` take more than twice as long.
"""

import functools
import io
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuflow.access.log import AccessLog, Use, current_log, use_of_mode
from gpuflow.access.patching import Hooks, Patches


def _hook_io(module: ModuleType, patches: Patches) -> None:
    # Python 3.11 pickles the real function as `io.open`, and would refuse to once that is another object.
    patches.set(io.open, "__module__", "_io")
    patches.observe(module, "open", before=_opened)


def _hook_alias_of_open(name: str, module: ModuleType, patches: Patches) -> None:
    if getattr(module, name) is io.open.__wrapped__:  # type: ignore[attr-defined]
        patches.set(module, name, io.open)
    else:  # IPython and debuggers have their own
        patches.observe(module, name, before=_opened)


def _opened(log: AccessLog, file: Any, mode: str = "r", *_a: Any, **_k: Any) -> None:
    if not isinstance(file, int) and not ("x" in mode and os.path.lexists(file)):
        log.note(file, use_of_mode(mode), folders=False)


def _hook_os(module: ModuleType, patches: Patches) -> None:
    patches.observe(module, "open", before=_opened_descriptor)
    for name in ("rename", "replace", "link"):
        patches.observe(module, name, before=_moved)


def _opened_descriptor(log: AccessLog, path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
    writes = flags & (os.O_WRONLY | os.O_RDWR)
    letter = "x" if flags & os.O_EXCL else "w" if flags & os.O_TRUNC else "a" if writes else "r"
    _opened(log, _within(dir_fd, path), letter)


def _moved(log: AccessLog, src: Any, dst: Any, **options: Any) -> None:
    log.note_move(_within(options.get("src_dir_fd"), src), _within(options.get("dst_dir_fd"), dst))


def _within(folder: int | None, path: Any) -> Any:
    return path if folder is None else os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))


def _hook_urllib(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.OpenerDirector, "open", after=_requested)


def _requested(log: AccessLog, _: Any, _opener: Any, fullurl: Any, data: Any = None, *_a: Any, **_k: Any) -> None:
    is_text = isinstance(fullurl, str)
    url = fullurl if is_text else fullurl.full_url
    if "://" in url and data is None and (is_text or fullurl.get_method() == "GET"):
        log.note(url, Use.READ)


def _hook_threads(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.Thread, "start", before=_started)


def _started(log: AccessLog, thread: threading.Thread) -> None:
    log.adopt(thread)


def _hook_thread_pools(module: ModuleType, patches: Patches) -> None:
    """A pool may serve several tasks, so its work belongs to whoever submits it."""

    def wrapper_of(submit: Any) -> Callable[..., Any]:
        def submit_with_log(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            log = current_log()
            return submit(pool, functools.partial(log.run, function) if log else function, *args, **kwargs)

        return submit_with_log

    patches.wrap(module.ThreadPoolExecutor, "submit", wrapper_of)


HOOKS: Hooks = {
    "io": _hook_io,
    "builtins": functools.partial(_hook_alias_of_open, "open"),
    "bz2": functools.partial(_hook_alias_of_open, "_builtin_open"),
    "tarfile": functools.partial(_hook_alias_of_open, "bltn_open"),
    "os": _hook_os,
    "urllib.request": _hook_urllib,
    "threading": _hook_threads,
    "concurrent.futures.thread": _hook_thread_pools,
}
