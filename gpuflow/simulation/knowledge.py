"""What a simulated scheduler knows of its tasks: what it has learned, their exact sizes, or nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gpuflow.models.interference import SharingLearner, first_limit, is_measurable
from gpuflow.models.memory import Forecaster, KindLearner, Observation, observations_of
from gpuflow.placement import Device, Estimate, Hardware, Task
from gpuflow.placement.sharing import Sharing
from gpuflow.records import Row
from gpuflow.simulation.workload import Work

#: A live run fits whenever its thread has time. Here a kind is fitted each time its attempts have grown by a share.
_ALWAYS_FITTED = 8
_MEMORY_GROWTH, _LIMIT_GROWTH = 0.5, 0.05


@dataclass(slots=True, eq=False, kw_only=True)
class Job(Task):
    work: Work
    #: The last answer, and the model that gave it.
    cached: tuple[object, Estimate | None] = (None, None)


def _typical_transfer_s(size_bytes: int) -> float:
    return 0.002 + size_bytes / 1e9


class Knowledge:
    """Placement's `TaskPredictor`. This one is told every task's run time and learns nothing."""

    #: Whether leases are kept to, and whether `observe` wants to be called.
    is_metered, learns = True, False

    def __init__(self, transfer_s: Callable[[int], float] = _typical_transfer_s) -> None:
        self.transfer_s = transfer_s

    def connect(self, sharing: Sharing) -> None:
        """Advice on sharing goes there from now on."""

    def declared_bytes(self, work: Work) -> int | None:
        return work.declared_bytes

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        assert isinstance(task, Job)
        if task.cached[0] is None:
            size_bytes = task.work.peak_bytes if self.is_metered else 1
            task.cached = (self, Estimate(size_bytes, size_bytes, task.work.duration_s))
        return task.cached[1]

    def observe(self, row: Row, hardware: Hardware) -> None:
        """Take an attempt as `History.rows` gives it, with its `kind`."""


class Exact(Knowledge):
    """Stock Dask with each task's true peak in `resources=`."""

    def declared_bytes(self, work: Work) -> int | None:
        return work.peak_bytes


class Unmetered(Knowledge):
    """Stock Dask: every thread takes a task, whatever it needs."""

    is_metered = False

    def declared_bytes(self, work: Work) -> int | None:
        return None


@dataclass(slots=True)
class _Kind:
    learner: KindLearner
    pending: list[Observation] = field(default_factory=list)
    fitted_count: int = 0
    forecasters: dict[str | None, Forecaster | None] = field(default_factory=dict)
    is_per_process: bool = False


class Learned(Knowledge):
    """gpuflow's own models, fitted to the history and then to the attempts as they end."""

    learns = True

    def __init__(
        self,
        history: Iterable[tuple[Hardware, Row]] = (),
        transfer_s: Callable[[int], float] = _typical_transfer_s,
        *,
        risk: float = 0.01,
    ) -> None:
        super().__init__(transfer_s)
        self._kinds: dict[tuple[str, str], _Kind] = defaultdict(lambda: _Kind(KindLearner(risk)))
        self._overlaps: dict[Hardware, SharingLearner] = defaultdict(SharingLearner)
        #: How many attempts there have been, and how many when the limit was last fitted.
        self._limit_counts: dict[tuple[Hardware, str], list[int]] = defaultdict(lambda: [0, 0])
        self._sharing: Sharing | None = None
        for hardware, row in history:
            self._note(row, hardware)
        for kind in self._kinds.values():
            self._fit(kind)

    def connect(self, sharing: Sharing) -> None:
        self._sharing = sharing
        for hardware, name in self._limit_counts:
            self._advise(hardware, name)

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        assert isinstance(task, Job)
        kind = self._kinds[device.backend, task.kind]
        if task.cached[0] is not kind.forecasters:
            task.cached = (kind.forecasters, self._forecast(kind, task.work))
        return task.cached[1]

    def observe(self, row: Row, hardware: Hardware) -> None:
        kind = self._note(row, hardware)
        if kind.fitted_count < _ALWAYS_FITTED or len(kind.pending) >= _MEMORY_GROWTH * kind.fitted_count:
            self._fit(kind)
        if self._sharing and is_measurable(row):
            count, fitted_count = self._limit_counts[hardware, row["kind"]]
            if count == 1:
                self._sharing.set_limit(hardware, row["kind"], first_limit(row))
            elif count >= (1 + _LIMIT_GROWTH) * fitted_count:
                self._advise(hardware, row["kind"])

    def _note(self, row: Row, hardware: Hardware) -> _Kind:
        kind = self._kinds[hardware[0], row["kind"]]
        kind.pending += observations_of([row])
        kind.is_per_process = kind.is_per_process or bool(row["extra"].get("opaque"))
        if is_measurable(row):
            self._overlaps[hardware].observe(row)
            self._limit_counts[hardware, row["kind"]][0] += 1
        return kind

    def _fit(self, kind: _Kind) -> None:
        if kind.pending:
            kind.learner.learn(kind.pending)
            kind.fitted_count += len(kind.pending)
            kind.pending, kind.forecasters = [], {}

    def _advise(self, hardware: Hardware, name: str) -> None:
        assert self._sharing
        learner, counts = self._overlaps[hardware], self._limit_counts[hardware, name]
        counts[1] = counts[0]
        if limit := learner.limit(name):
            self._sharing.set_limit(hardware, name, limit)
        if learner.has_news_of_pairs:
            self._sharing.set_slowdowns(hardware, learner.slowdowns())

    def _forecast(self, kind: _Kind, work: Work) -> Estimate | None:
        if work.version not in kind.forecasters:
            kind.forecasters[work.version] = kind.learner.forecaster(work.version)
        if (forecaster := kind.forecasters[work.version]) is None:
            return None
        found = forecaster.forecast(work.features)
        figures = (found.upper_bytes, found.likely_bytes, found.duration_s, found.pattern, kind.is_per_process)
        return Estimate(*figures, output_bytes=work.output_bytes)
