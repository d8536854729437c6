"""The one thread that fits a run's models. The scheduler's loop evaluates what is fitted, and never waits for it."""

import enum
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

#: Fitting shares the GIL with the scheduler, and with the tasks where they run in its process. So fits for news may
#: take only the first share of the time, and routine fits the second.
_NEWS_SHARE, _ROUTINE_SHARE = 0.05, 0.01
#: A model may be this far ahead of its share, so that the quick first fits of a kind follow each other at once.
_ADVANCE_S = 0.5
#: Attempts that end together are fitted together.
_LEAST_REST_S = 0.05
#: One slow fit must not stop all learning. One that was needed costs less still.
_LONGEST_REST_S, _LONGEST_REST_AFTER_NEED_S = 10.0, 1.0


class Model(Protocol):
    def fit(self) -> None: ...


class Urgency(enum.IntEnum):
    #: Tasks are held until it is done.
    AWAITED = 0
    #: Tasks are placed badly without it.
    NEWS = 1
    #: Tasks may soon ask for it.
    AHEAD = 2
    ROUTINE = 3


class FitSchedule:
    """Which fit comes next, and when. Each model pays for its own news, so that a slow one delays no other."""

    def __init__(self) -> None:
        self._queues: list[dict[Model, None]] = [{} for _ in Urgency]
        #: For the models that have had more than their share: when time will have caught up with them.
        self._paid_off_s: dict[Model, float] = {}
        self._routine_s = -math.inf

    def add(self, model: Model, urgency: Urgency) -> bool:
        """Returns whether the request is new."""
        is_new = model not in self._queues[urgency]
        self._queues[urgency][model] = None
        return is_new

    def take(self, now_s: float) -> tuple[Model, Urgency] | float:
        """The fit that is due, or else when one will be."""
        next_s = math.inf
        for urgency, queue in zip(Urgency, self._queues, strict=True):
            for model in queue:
                if (due_s := self._due_s(model, urgency)) <= now_s:
                    for each in self._queues:
                        each.pop(model, None)
                    return model, urgency
                next_s = min(next_s, due_s)
                if urgency is Urgency.ROUTINE:  # all are due together
                    break
        return next_s

    def note_fit(self, model: Model, urgency: Urgency, cpu_s: float, now_s: float) -> None:
        longest_s = _LONGEST_REST_S if urgency is Urgency.ROUTINE else _LONGEST_REST_AFTER_NEED_S
        self._routine_s = max(self._routine_s, now_s + min(max(_LEAST_REST_S, cpu_s / _ROUTINE_SHARE), longest_s))
        if urgency is Urgency.NEWS:
            paid_off_s = self._paid_off_s = {each: at_s for each, at_s in self._paid_off_s.items() if at_s > now_s}
            from_s = paid_off_s.setdefault(model, now_s)
            # The share is divided among the models that use it.
            paid_off_s[model] = from_s + min(cpu_s * len(paid_off_s) / _NEWS_SHARE, _LONGEST_REST_S)

    def _due_s(self, model: Model, urgency: Urgency) -> float:
        if urgency is Urgency.NEWS:
            return self._paid_off_s.get(model, -math.inf) - _ADVANCE_S
        return self._routine_s if urgency is Urgency.ROUTINE else -math.inf


class Fitter:
    def __init__(self, on_fitted: Callable[[], None], warn: Callable[[str], None]) -> None:
        """Both are called from the thread."""
        self._on_fitted, self._warn = on_fitted, warn
        self._schedule = FitSchedule()
        self._changed = threading.Condition()
        self._is_closed = False
        threading.Thread(target=self._run, name="gpuflow-fitting", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def request(self, model: Model, urgency: Urgency) -> None:
        """A fit of the model will begin after this call. Requests that are still waiting count as one."""
        with self._changed:
            if self._schedule.add(model, urgency):
                self._changed.notify()

    def fit(self, model: Model) -> None:
        """In the calling thread."""
        try:
            model.fit()
        except Exception as error:
            self._warn(f"learning failed for some tasks, whose leases grow on demand instead: {error!r}")

    def _run(self) -> None:
        while due := self._next():
            model, urgency = due
            before_s, module_count = time.thread_time(), len(sys.modules)
            self.fit(model)
            # Importing SciPy takes as long as a hundred fits, and will not happen again.
            cpu_s = time.thread_time() - before_s if len(sys.modules) == module_count else 0.0
            with self._changed:
                self._schedule.note_fit(model, urgency, cpu_s, time.monotonic())
            self._on_fitted()

    def _next(self) -> tuple[Model, Urgency] | None:
        """Waits for it. None once the fitter is closed."""
        with self._changed:
            while not self._is_closed:
                due = self._schedule.take(now_s := time.monotonic())
                if isinstance(due, tuple):
                    return due
                self._changed.wait(due - now_s if due < math.inf else None)
        return None
