"""What to expect of a task, from the attempts of its kind. A live run, `simulate` and `predict` all ask here.

One thread observes and estimates. Another may fit meanwhile: forecasters are swapped in only when they are finished.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from gpuflow.models.memory import Observation, PeakSeries, observations_of
from gpuflow.records import Estimate, Features, Row

#: Of a history, the latest so many attempts say whether the kind's code still needs a process to itself.
_RECENT_ATTEMPTS = 16
#: A kind counts as sampled for so many attempts after the last in which the audit found RAM.
_SAMPLED_ATTEMPTS = 64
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
        self._backend, self._recall = backend, recall
        self._peaks = PeakSeries(risk)
        #: On the host, RAM is the device's memory.
        self._ram_peaks = self._peaks if backend == "host" else PeakSeries(risk)
        self._versions: set[str | None] = set()
        #: Stands in between the first attempt's end and the first fit.
        self.provisional: Estimate | None = None
        #: For the facts below, which a history and new attempts may bring at once.
        self._lock = threading.Lock()
        self._is_per_process = False
        #: It has run a GPU out of memory that nothing could measure. Until a peak is known, its tasks run alone.
        self._hides_memory = False
        self._unmetered_bytes = 0
        self._output_bytes: int | None = None
        self._exact_count = _SAMPLED_ATTEMPTS
        #: Whether peaks of RAM that only NumPy's meter saw are among those learned, and whether any others are.
        self._has_unaudited = self._has_audited = False

    def add_version(self, version: str | None) -> bool:
        """Have fits cover this version of the kind's code. Returns whether it needs none before it is estimated."""
        if version not in self._peaks.forecasters:
            self._versions.add(version)
            if not (self.has_history or self.peak_count):
                self._peaks.forecasters[version] = None
        return version in self._peaks.forecasters

    def estimate(self, version: str | None, features: Features) -> Estimate | None:
        """None while nothing is known."""
        host_bytes = self._host_bytes(version, features)
        if (forecaster := self._peaks.forecasters.get(version)) is None:
            estimate = _UNMEASURABLE if self._hides_memory else self.provisional
            return replace(estimate, host_bytes=host_bytes) if estimate and host_bytes else estimate
        forecast = forecaster.forecast(features)
        return Estimate(
            forecast.upper_bytes,
            forecast.likely_bytes,
            forecast.duration_s,
            forecast.pattern,
            self._is_per_process,
            host_bytes,
            forecast.basis,
            self._output_bytes,
            self._unmetered_bytes,
            is_sampled=self._is_sampled,
            needs_probe=self._has_unaudited and not self._has_audited,
        )

    @property
    def _is_sampled(self) -> bool:
        return self._backend == "host" and self._exact_count < _SAMPLED_ATTEMPTS

    def _host_bytes(self, version: str | None, features: Features) -> int:
        if (series := self._ram_peaks) is self._peaks:
            return 0
        forecaster = series.forecasters.get(version)
        return max(forecaster.forecast(features).upper_bytes if forecaster else 0, series.unfitted_bytes)

    def observe(self, row: Row) -> bool:
        """Take an attempt that has ended, as `History.rows` would give it. Returns whether it gives a fit work."""
        facts, has_succeeded = self._facts(), row["status"] == "ok"
        with self._lock:
            self._note(row, is_recent=True)
            self._has_audited |= has_succeeded
            if self._has_unaudited and _is_found_by_audit(row):
                self._has_unaudited = False
                self._ram_peaks.forget()
        if self._facts() != facts:
            self.provisional, self.generation = None, self.generation + 1
        if self.provisional is None and (has_succeeded or (self._backend == "host" and not self._is_per_process)):
            size_bytes = row["peak_bytes"] or 0
            upper_bytes = 2 * size_bytes if self._is_per_process or self._is_sampled else size_bytes
            duration_s = row["duration_s"] if has_succeeded else None
            self.provisional = Estimate(
                upper_bytes,
                size_bytes,
                duration_s,
                is_per_process=self._is_per_process,
                basis="one attempt",
                is_sampled=self._is_sampled,
                needs_probe=self.has_history and self._is_sampled,
            )
            self.generation += 1
        observations = observations_of([row])
        self._peaks.add(observations)
        if self._ram_peaks is not self._peaks:
            unfitted_bytes = self._ram_peaks.unfitted_bytes
            self._ram_peaks.add(_ram_observations_of([row]))
            self.generation += self._ram_peaks.unfitted_bytes > unfitted_bytes
        self.peak_count += len(observations)
        return bool(observations)

    def fit(self) -> None:
        """If it raises, the versions that were asked for go on with what they had."""
        versions = self._versions.copy()
        try:
            rows, ram_rows = self._recalled()
            if self._ram_peaks is self._peaks:
                rows = ram_rows
            else:
                self._ram_peaks.fit(versions, _ram_observations_of(ram_rows))
            observations = observations_of(rows)
            self.peak_count += len(observations)
            self._peaks.fit(versions, observations)
        finally:
            for version in versions:
                self._peaks.forecasters.setdefault(version, None)
            self.generation += 1

    def _facts(self) -> tuple[bool, ...]:
        return self._is_per_process, self._hides_memory, self._is_sampled, self._has_unaudited, self._has_audited

    def _recalled(self) -> tuple[list[Row], list[Row]]:
        """The history, once; and those of its rows whose RAM can be believed."""
        recall, self._recall = self._recall, None
        rows = recall() if recall else []
        with self._lock:
            newer_paths = self.output_paths
            for age, row in zip(range(len(rows), 0, -1), rows, strict=True):
                self._note(row, is_recent=age <= _RECENT_ATTEMPTS)
            self.output_paths = newer_paths or self.output_paths
            believed = [row for row in rows if not _is_unaudited(row)]
            self._has_audited |= any(row["status"] == "ok" for row in believed)
            if any(map(_is_found_by_audit, believed)):
                return rows, believed
            self._has_unaudited |= len(believed) < len(rows)
        return rows, rows

    def _note(self, row: Row, *, is_recent: bool) -> None:
        """What is known of a kind without fitting."""
        extra = row["extra"]
        if self._backend == "cuda":
            self._hides_memory |= row["status"] == "oom" and row["peak_bytes"] is None
        self._exact_count = 0 if _is_found_by_audit(row) else self._exact_count + 1
        self._is_per_process |= self._hides_memory or (is_recent and bool(extra.get("opaque")))
        if row.get("output_bytes") is not None:
            self._output_bytes = max(self._output_bytes or 0, row["output_bytes"])
        if isinstance(places := extra.get("output_paths"), list):
            self.output_paths = places
        if isinstance(size_bytes := extra.get("unmetered_bytes"), int):
            self._unmetered_bytes = max(self._unmetered_bytes, size_bytes)


def _is_found_by_audit(row: Row) -> bool:
    return bool(row["extra"].get("audited_bytes"))


def _is_unaudited(row: Row) -> bool:
    """Its RAM is only what NumPy allocated, and may be a false zero. A program's was always measured whole."""
    is_of_numpy = row.get("peak_method") == "numpy_allocator" or row.get("host_peak_bytes") is not None
    return is_of_numpy and row["extra"].keys().isdisjoint(("audited_bytes", "command"))


def _ram_observations_of(rows: Iterable[Row]) -> list[Observation]:
    """Of the RAM beside a GPU."""
    of_device = dict.fromkeys(("peak_is_lower_bound", "duration_s", "usage"))
    return observations_of({**row, **of_device, "peak_bytes": row.get("host_peak_bytes")} for row in rows)
