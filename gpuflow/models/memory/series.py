"""One series of a kind's peaks, between the thread that observes them and the thread that fits them."""

import threading
from collections import deque
from collections.abc import Iterable

from gpuflow.models.memory.forecaster import Forecaster
from gpuflow.models.memory.history import KindLearner, Observation

#: Bounds the memory of a kind whose tasks end faster than it is fitted.
_MOST_PENDING = 256


class PeakSeries:
    def __init__(self, risk: float) -> None:
        self._risk = risk
        #: Never held during a fit.
        self._lock = threading.Lock()
        self._learner = KindLearner(risk)
        self._pending: deque[Observation] = deque(maxlen=_MOST_PENDING)
        #: By version of the code. Forecasters are swapped in only when they are finished.
        self.forecasters: dict[str | None, Forecaster | None] = {}
        #: The largest peak that they have not yet learned from.
        self.unfitted_bytes = 0

    def add(self, observations: Iterable[Observation]) -> None:
        with self._lock:
            for observation in observations:
                self._pending.append(observation)
                self.unfitted_bytes = max(self.unfitted_bytes, observation.peak_bytes)

    def forget(self) -> None:
        """All that it has been given. A fit that is under way comes to nothing."""
        with self._lock:
            self._learner, self.forecasters = KindLearner(self._risk), dict.fromkeys(self.forecasters)
            self._pending.clear()
            self.unfitted_bytes = 0

    def fit(self, versions: Iterable[str | None], recalled: list[Observation]) -> None:
        """`recalled` are older than any that were added."""
        with self._lock:
            learner, observations = self._learner, recalled + list(self._pending)
            self._pending.clear()
        if observations:
            learner.learn(observations)
        fitted = {version: learner.forecaster(version) for version in versions}
        with self._lock:
            if learner is self._learner:
                self.forecasters.update(fitted)
                self.unfitted_bytes = max((each.peak_bytes for each in self._pending), default=0)
