"""What code other threads are inside."""

import gc
import sys
import threading
from collections.abc import Iterable
from types import CodeType

_lock = threading.RLock()


def stacks_of(thread_ids: Iterable[int]) -> dict[int, list[CodeType]]:
    """Innermost first, and empty for a thread that has ended. No frame is kept, since it would keep a task's arrays.

    Python 3.11 makes frames on demand, and may collect garbage while it does. A finaliser then lets the other thread
    run on, which leaves a frame that points to nothing, or deadlocks the interpreter. So collection is paused.
    """
    stacks: dict[int, list[CodeType]] = {thread_id: [] for thread_id in thread_ids}
    with _lock:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            frames = sys._current_frames()
            for thread_id, codes in stacks.items():
                frame = frames.get(thread_id)
                while frame is not None:
                    codes.append(frame.f_code)
                    frame = frame.f_back
            frames.clear()  # this call's own frame is among them
        finally:
            if was_collecting:
                gc.enable()
    return stacks
