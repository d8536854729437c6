"""The models of a live run. A thread fits them; the scheduler's loop only looks answers up."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuflow.cluster.calibrated import Calibrated
from gpuflow.cluster.jobs import Job
from gpuflow.cluster.messages import Outcome
from gpuflow.models.memory import Forecaster, KindLearner, Observation, observations_of
from gpuflow.placement import Device, Estimate, Task
from gpuflow.records import Row
from gpuflow.store import History

#: Fitting shares the GIL with the scheduler, so once a kind is well known it may take only this share of the time.
_ROUTINE_SHARE = 0.01
_BARELY_KNOWN, _WELL_KNOWN = 4, 16
_LEAST_REST_S = 0.05
#: A model that has just been fitted to its history can wait this long for attempts that bring no news.
_REST_AFTER_HISTORY_S = 1.0
_MOST_PENDING = 256
#: So many kinds of the history are learned before any task asks for them.
_PREPARED_KINDS = 32
_HOST_PEAKS_KEPT = 32
_FIRST_FIT_PATIENCE_S = 0.02
_WORTH_WAITING_BYTES = 10**5
#: A bound is good enough for now if it is within this factor of the peak, give or take a trifle.
_LOOSE, _TRIFLE_BYTES = 1.25, 2**15
_UNMEASURABLE = Estimate(0, 0, is_per_process=True, is_unmeasurable=True)


@dataclass(eq=False)
class _Kind:
    backend: str
    name: str
    learner: KindLearner
    #: Whether its history is still to be learned.
    is_loading: bool
    pending: deque[Observation] = field(default_factory=lambda: deque(maxlen=_MOST_PENDING))
    #: By version. The loop adds None for a version that it wants.
    forecasters: dict[str | None, Forecaster | None] = field(default_factory=dict)
    #: Stands in between the first attempt's end and the first fit.
    provisional: Estimate | None = None
    generation: int = 0
    observed_count: int = 0
    is_per_process: bool = False
    #: It has run a GPU out of memory that nothing could measure. Until a peak is known, its tasks run alone.
    hides_memory: bool = False
    unmetered_bytes: int = 0
    output_bytes: int | None = None
    host_peaks: deque[int] = field(default_factory=lambda: deque(maxlen=_HOST_PEAKS_KEPT))


class Learning:
    """Placement's `Advisor`. Each back end has models of its own: a host figure never trains a GPU's."""

    def __init__(
        self,
        history: History | None,
        risk: float,
        calibrated: Calibrated,
        *,
        on_learned: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self.transfer_s, self._adjusted = calibrated.transfer_s, calibrated.adjusted
        self._history, self._risk, self._on_learned, self._warn = history, risk, on_learned, warn
        self._remembered = set(history.kinds()) if history else set()
        self._kinds: dict[tuple[str, str], _Kind] = {}
        #: By kind, the places among its paths at which it has created files.
        self.output_paths: dict[str, list[int]] = {}
        self._lock = threading.Lock()
        self._urgent: dict[_Kind, None] = {}
        self._routine: dict[_Kind, None] = {}
        self._wake = threading.Event()
        self._is_closed = False
        #: The kind whose first attempt is being fitted, and until when that is worth waiting for.
        self._first_fit: tuple[_Kind, float] | None = None
        for backend, name in (history.kinds() if history else [])[-_PREPARED_KINDS:]:
            self._routine[self._kind(backend, name)] = None
        threading.Thread(target=self._run, name="gpuflow-learning", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def is_ready_for(self, job: Job, backend: str) -> bool:
        """If not, `on_learned` follows once the kind's history has been learned."""
        kind, version = self._kind(backend, job.kind), job.description.kind.version
        if version not in kind.forecasters:
            with self._lock:
                kind.is_loading = kind.is_loading or bool(kind.observed_count)
                kind.forecasters[version] = None
            if kind.is_loading:
                self._ask(kind, urgent=True)
        return not kind.is_loading

    def is_first_fit_near(self) -> bool:
        """A probe's siblings all start once it ends. A moment's wait gives them predictions that scale with size."""
        first_fit = self._first_fit
        return first_fit is not None and time.monotonic() < first_fit[1]

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        assert isinstance(task, Job)
        kind = self._kind(device.backend, task.kind)
        model = (kind.backend, kind.generation)
        if task.estimated_by != model:
            task.estimated_by, task.estimate = model, self._forecast(kind, task)
        return self._adjusted(task.estimate, task, device)

    def observe(self, job: Job, backend: str, outcome: Outcome, duration_s: float, estimate: Estimate | None) -> None:
        """`estimate` is what the attempt was placed by."""
        kind = self._kind(backend, job.kind)
        if outcome.rare:
            self._note_extra(kind, outcome.rare["extra"])
        if outcome.is_per_process and not kind.is_per_process:
            kind.is_per_process, kind.provisional, kind.generation = True, None, kind.generation + 1
        if _hides_memory(backend, outcome.status, outcome.peak_bytes):
            kind.is_per_process = kind.hides_memory = True
            kind.generation += 1
        if outcome.host_peak_bytes is not None and backend == "cuda":
            kind.host_peaks.append(outcome.host_peak_bytes)
        if outcome.output_bytes is not None:
            kind.output_bytes = max(kind.output_bytes or 0, outcome.output_bytes)
        peak_bytes, succeeded = outcome.peak_bytes, outcome.status == "ok"
        if kind.provisional is None and (succeeded or (backend == "host" and not kind.is_per_process)):
            size_bytes = peak_bytes or 0
            upper_bytes = 2 * size_bytes if kind.is_per_process else size_bytes
            known_s = duration_s if succeeded else None
            kind.provisional = Estimate(
                upper_bytes, size_bytes, known_s, None, kind.is_per_process, basis="one attempt"
            )
            kind.generation += 1
        if peak_bytes is None or outcome.status not in ("ok", "oom", "restarted"):
            return
        is_whole = succeeded and not outcome.peak_is_lower_bound
        kind.pending.append(
            Observation(
                job.description.features,
                peak_bytes,
                duration_s if is_whole else None,
                outcome.usage if is_whole else None,
                job.description.kind.version,
                not is_whole,
            )
        )
        kind.observed_count += 1
        if kind.observed_count == 1 and peak_bytes >= _WORTH_WAITING_BYTES:
            self._first_fit = (kind, time.monotonic() + _FIRST_FIT_PATIENCE_S)
        self._ask(kind, urgent=_is_news(peak_bytes, estimate, kind.observed_count))

    def _forecast(self, kind: _Kind, job: Job) -> Estimate | None:
        version = job.description.kind.version
        forecaster = kind.forecasters.get(version)
        if forecaster is None:
            self.is_ready_for(job, kind.backend)
            return _UNMEASURABLE if kind.hides_memory else kind.provisional
        try:
            forecast = forecaster.forecast(job.description.features)
        except Exception as error:
            self._warn(f"a prediction failed, so its task starts without one: {error!r}")
            return kind.provisional
        return Estimate(
            forecast.upper_bytes,
            forecast.likely_bytes,
            forecast.duration_s,
            forecast.pattern,
            kind.is_per_process,
            max(kind.host_peaks) if kind.host_peaks else 0,
            forecast.basis,
            kind.output_bytes,
            kind.unmetered_bytes,
        )

    def _note_extra(self, kind: _Kind, extra: Row) -> None:
        if isinstance(places := extra.get("output_paths"), list):
            self.output_paths[kind.name] = places
        if isinstance(size_bytes := extra.get("unmetered_bytes"), int):
            kind.unmetered_bytes = max(kind.unmetered_bytes, size_bytes)

    def _kind(self, backend: str, name: str) -> _Kind:
        kind = self._kinds.get((backend, name))
        if kind is None:
            is_remembered = (backend, name) in self._remembered
            kind = self._kinds[backend, name] = _Kind(backend, name, KindLearner(self._risk), is_remembered)
        return kind

    def _ask(self, kind: _Kind, *, urgent: bool) -> None:
        queue = self._urgent if urgent else self._routine
        if kind not in queue:
            with self._lock:
                queue[kind] = None
            self._wake.set()

    # In the thread

    def _run(self) -> None:
        rest_until_s = 0.0
        while not self._is_closed:
            self._wake.clear()
            rest_s = rest_until_s - time.monotonic()
            with self._lock:
                queue = self._urgent or (self._routine if rest_s <= 0 else {})
                kind = next(iter(queue), None)
                if kind is not None:
                    self._urgent.pop(kind, None)
                    self._routine.pop(kind, None)
            if kind is None:
                self._wake.wait(rest_s if self._routine else None)
                continue
            was_loading, before_s = kind.is_loading, time.thread_time()
            self._fit(kind)
            if not was_loading:
                rest_until_s = time.monotonic() + max(_LEAST_REST_S, (time.thread_time() - before_s) / _ROUTINE_SHARE)
            elif not self._routine:
                rest_until_s = time.monotonic() + _REST_AFTER_HISTORY_S
            if (first_fit := self._first_fit) and first_fit[0] is kind:
                self._first_fit = None
            self._on_learned()

    def _fit(self, kind: _Kind) -> None:
        fitted: dict[str | None, Forecaster | None] = {}
        try:
            observations = self._recall(kind)
            observations += [kind.pending.popleft() for _ in range(len(kind.pending))]
            if observations:
                kind.learner.learn(observations)
            fitted = {version: kind.learner.forecaster(version) for version in list(kind.forecasters)}
        except Exception as error:
            self._warn(f"learning failed for some tasks, whose leases grow on demand instead: {error!r}")
        with self._lock:
            kind.forecasters.update(fitted)
            # A version that was asked for meanwhile has put the kind in the queue again.
            kind.is_loading = kind.is_loading and kind in self._urgent
            kind.generation += 1

    def _recall(self, kind: _Kind) -> list[Observation]:
        if self._history is None or (kind.backend, kind.name) not in self._remembered:
            return []
        self._remembered.remove((kind.backend, kind.name))
        rows = self._history.rows(kind.backend, kind.name)
        kind.hides_memory |= any(_hides_memory(kind.backend, row["status"], row["peak_bytes"]) for row in rows)
        kind.is_per_process |= kind.hides_memory or any(row["extra"].get("opaque") for row in rows[-_WELL_KNOWN:])
        kind.host_peaks.extend(row["host_peak_bytes"] for row in rows if row["host_peak_bytes"] is not None)
        kind.output_bytes = max((row["output_bytes"] for row in rows if row["output_bytes"]), default=None)
        kind.observed_count += len(rows)
        for row in rows:
            self._note_extra(kind, row["extra"])
        return observations_of(rows)


def _is_news(peak_bytes: int, estimate: Estimate | None, observed_count: int) -> bool:
    """Whether a peak should reach the model at once. Every fit delays the loop's next answer to a worker."""
    is_young = observed_count <= _WELL_KNOWN
    if estimate is None or observed_count <= _BARELY_KNOWN:
        return is_young and peak_bytes > 0
    if peak_bytes > estimate.upper_bytes:
        return peak_bytes - estimate.upper_bytes > _TRIFLE_BYTES
    return is_young and estimate.upper_bytes > _LOOSE * peak_bytes + _TRIFLE_BYTES


def _hides_memory(backend: str, status: str, peak_bytes: int | None) -> bool:
    return backend == "cuda" and status == "oom" and peak_bytes is None
