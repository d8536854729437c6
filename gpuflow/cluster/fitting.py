"""The one thread that fits a run's models. The scheduler's loop evaluates what is fitted, and never waits for it."""

import enum
import threading
import time
from collections.abc import Callable
from typing import Protocol

#: Fitting shares the GIL with the scheduler, so routine fits may take only this share of the time.
_ROUTINE_SHARE = 0.01
#: Attempts that end together are fitted together.
_LEAST_REST_S = 0.05
#: One slow fit, as when it first imports SciPy, must not stop all learning. One that was needed costs less still.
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


class Fitter:
    def __init__(self, on_fitted: Callable[[], None], warn: Callable[[str], None]) -> None:
        """Both are called from the thread."""
        self._on_fitted, self._warn = on_fitted, warn
        self._queues: list[dict[Model, None]] = [{} for _ in Urgency]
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
            if model not in self._queues[urgency]:
                self._queues[urgency][model] = None
                self._changed.notify()

    def fit(self, model: Model) -> None:
        """In the calling thread."""
        try:
            model.fit()
        except Exception as error:
            self._warn(f"learning failed for some tasks, whose leases grow on demand instead: {error!r}")

    def _run(self) -> None:
        rest_until_s = 0.0
        while due := self._next(rest_until_s):
            model, urgency = due
            before_s = time.thread_time()
            self.fit(model)
            rest_s = max(_LEAST_REST_S, (time.thread_time() - before_s) / _ROUTINE_SHARE)
            rest_s = min(rest_s, _LONGEST_REST_S if urgency is Urgency.ROUTINE else _LONGEST_REST_AFTER_NEED_S)
            rest_until_s = max(rest_until_s, time.monotonic() + rest_s)
            self._on_fitted()

    def _next(self, rest_until_s: float) -> tuple[Model, Urgency] | None:
        """Waits for it. None once the fitter is closed."""
        with self._changed:
            while not self._is_closed:
                urgency = next((each for each in Urgency if self._queues[each]), None)
                rest_s = rest_until_s - time.monotonic()
                if urgency is None or (urgency is Urgency.ROUTINE and rest_s > 0):
                    self._changed.wait(None if urgency is None else rest_s)
                    continue
                model = next(iter(self._queues[urgency]))
                for queue in self._queues:
                    queue.pop(model, None)
                return model, urgency
        return None
