"""What to expect of a task, from the attempts of its kind. A live run, `simulate` and `predict` all ask here.

One thread observes and estimates. Another may fit meanwhile: forecasters are swapped in only when they are finished.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from gpuflow.models.memory import Forecaster, KindLearner, Observation, observations_of
from gpuflow.records import Estimate, Features, Row

#: Bounds the memory of a kind whose tasks end faster than it is fitted.
_MOST_PENDING = 256
#: Of a history, the latest so many attempts say whether the kind's code still needs a process to itself.
_RECENT_ATTEMPTS = 16
_HOST_PEAKS_KEPT = 32
_UNMEASURABLE = Estimate(0, 0, is_per_process=True, is_unmeasurable=True)


class Predictor:
    """Each back end has models of its own: a host figure never trains a GPU's."""

    def __init__(
        self,
        risk: float,
        remembered: Iterable[tuple[str, str]] = (),
        recall: Callable[[str, str], list[Row]] = lambda backend, kind: [],
    ) -> None:
        """`recall(backend, kind)` gives the history of each `remembered` kind, as `History.rows` does."""
        self._risk, self._remembered, self._recall = risk, set(remembered), recall
        self._models: dict[tuple[str, str], KindModel] = {}

    def model(self, backend: str, kind: str) -> "KindModel":
        if (model := self._models.get((backend, kind))) is None:
            recall = partial(self._recall, backend, kind) if (backend, kind) in self._remembered else None
            model = self._models[backend, kind] = KindModel(backend, self._risk, recall)
        return model


class KindModel:
    """One kind on one back end."""

    def __init__(self, backend: str, risk: float, recall: Callable[[], list[Row]] | None) -> None:
        self.has_history = recall is not None
        #: The attempts whose peak is known, fitted or not.
        self.peak_count = 0
        #: Estimates stay the same for as long as this does.
        self.generation = 0
        #: The places among a task's paths at which the kind has created files.
        self.output_paths: list[int] = []
        self._backend, self._recall, self._learner = backend, recall, KindLearner(risk)
        self._pending: deque[Observation] = deque(maxlen=_MOST_PENDING)
        self._versions: set[str | None] = set()
        self._forecasters: dict[str | None, Forecaster | None] = {}
        #: Stands in between the first attempt's end and the first fit.
        self.provisional: Estimate | None = None
        #: For the facts below, which a history and new attempts may bring at once.
        self._lock = threading.Lock()
        self._is_per_process = False
        #: It has run a GPU out of memory that nothing could measure. Until a peak is known, its tasks run alone.
        self._hides_memory = False
        self._unmetered_bytes = 0
        self._output_bytes: int | None = None
        self._host_peaks: deque[int] = deque(maxlen=_HOST_PEAKS_KEPT)

    def add_version(self, version: str | None) -> bool:
        """Have fits cover this version of the kind's code. Returns whether it needs none before it is estimated."""
        if version not in self._forecasters:
            self._versions.add(version)
            if not (self.has_history or self.peak_count):
                self._forecasters[version] = None
        return version in self._forecasters

    def estimate(self, version: str | None, features: Features) -> Estimate | None:
        """None while nothing is known."""
        if (forecaster := self._forecasters.get(version)) is None:
            return _UNMEASURABLE if self._hides_memory else self.provisional
        forecast = forecaster.forecast(features)
        return Estimate(
            forecast.upper_bytes,
            forecast.likely_bytes,
            forecast.duration_s,
            forecast.pattern,
            self._is_per_process,
            max(self._host_peaks, default=0),
            forecast.basis,
            self._output_bytes,
            self._unmetered_bytes,
        )

    def observe(self, row: Row) -> bool:
        """Take an attempt that has ended, as `History.rows` would give it. Returns whether it gives a fit work."""
        was_per_process, hid_memory = self._is_per_process, self._hides_memory
        with self._lock:
            self._note(row, is_recent=True)
        if (self._is_per_process, self._hides_memory) != (was_per_process, hid_memory):
            self.provisional, self.generation = None, self.generation + 1
        has_succeeded = row["status"] == "ok"
        if self.provisional is None and (has_succeeded or (self._backend == "host" and not self._is_per_process)):
            size_bytes = row["peak_bytes"] or 0
            upper_bytes = 2 * size_bytes if self._is_per_process else size_bytes
            duration_s = row["duration_s"] if has_succeeded else None
            self.provisional = Estimate(
                upper_bytes, size_bytes, duration_s, is_per_process=self._is_per_process, basis="one attempt"
            )
            self.generation += 1
        observations = observations_of([row])
        self._pending += observations
        self.peak_count += len(observations)
        return bool(observations)

    def fit(self) -> None:
        """If it raises, the versions that were asked for go on with what they had."""
        versions = self._versions.copy()
        fitted = {version: self._forecasters.get(version) for version in versions}
        try:
            if observations := self._recalled() + [self._pending.popleft() for _ in range(len(self._pending))]:
                self._learner.learn(observations)
            fitted = {version: self._learner.forecaster(version) for version in versions}
        finally:
            self._forecasters.update(fitted)
            self.generation += 1

    def _recalled(self) -> list[Observation]:
        recall, self._recall = self._recall, None
        rows = recall() if recall else []
        with self._lock:
            newer_paths = self.output_paths
            for age, row in zip(range(len(rows), 0, -1), rows, strict=True):
                self._note(row, is_recent=age <= _RECENT_ATTEMPTS)
            self.output_paths = newer_paths or self.output_paths
        observations = observations_of(rows)
        self.peak_count += len(observations)
        return observations

    def _note(self, row: Row, *, is_recent: bool) -> None:
        """What is known of a kind without fitting."""
        extra = row["extra"]
        if self._backend == "cuda":
            self._hides_memory |= row["status"] == "oom" and row["peak_bytes"] is None
            if row.get("host_peak_bytes") is not None:
                self._host_peaks.append(row["host_peak_bytes"])
        self._is_per_process |= self._hides_memory or (is_recent and bool(extra.get("opaque")))
        if row.get("output_bytes") is not None:
            self._output_bytes = max(self._output_bytes or 0, row["output_bytes"])
        if isinstance(places := extra.get("output_paths"), list):
            self.output_paths = places
        if isinstance(size_bytes := extra.get("unmetered_bytes"), int):
            self._unmetered_bytes = max(self._unmetered_bytes, size_bytes)
