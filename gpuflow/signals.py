"""A handler of SIGTERM that belongs to one process: a forked child ends on that signal as if there were none.

Undoing the handler in the child is not enough. CPython forgets a signal that reaches a child before its fork hooks
have run, and a pool's parent can send one that soon. So the signal is blocked across the fork, and the kernel keeps it.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

_handlers: list[object] = []
#: `mask`: what a thread had blocked before it began to fork.
_forking = threading.local()


def handle_sigterm(handler: Callable[[int, FrameType | None], None]) -> None:
    """Call it from the main thread. A handler that the user sets later is inherited as usual."""
    if not _handlers:
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_in_child)
    _handlers.append(handler)
    signal.signal(signal.SIGTERM, handler)


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _unblock() -> None:
    if signal.SIGTERM not in vars(_forking).pop("mask", ()):  # absent if a handler raised in `_block`
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _reset_in_child() -> None:
    if signal.getsignal(signal.SIGTERM) in _handlers:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock()
