"""What a simulated scheduler knows of its tasks: what it has learned, their exact sizes, or nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuflow.models.interference import SharingLearner, first_limit, is_measurable
from gpuflow.models.predictor import KindModel, Predictor
from gpuflow.placement import Device, Estimate, Hardware, Task
from gpuflow.placement.sharing import Sharing
from gpuflow.records import Row
from gpuflow.simulation.workload import Work

#: A live run fits whenever its thread has time. Here a kind is fitted each time its attempts have grown by a share.
_ALWAYS_FITTED = 8
_MEMORY_GROWTH, _LIMIT_GROWTH = 0.5, 0.05


@dataclass(slots=True, eq=False, kw_only=True)
class SimulatedTask(Task):
    work: Work
    #: The last answer, and the model that gave it.
    cached: tuple[object, Estimate | None] = (None, None)


def _typical_transfer_s(size_bytes: int) -> float:
    return 0.002 + size_bytes / 1e9


class Informed:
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
        assert isinstance(task, SimulatedTask)
        if task.cached[0] is None:
            size_bytes = task.work.peak_bytes if self.is_metered else 1
            task.cached = (self, Estimate(size_bytes, size_bytes, task.work.duration_s))
        return task.cached[1]

    def observe(self, row: Row, hardware: Hardware) -> None:
        """Take an attempt as `History.rows` gives it, with its `kind`."""


class Exact(Informed):
    """Stock Dask with each task's true peak in `resources=`."""

    def declared_bytes(self, work: Work) -> int | None:
        return work.peak_bytes


class Unmetered(Informed):
    """Stock Dask: every thread takes a task, whatever it needs."""

    is_metered = False

    def declared_bytes(self, work: Work) -> int | None:
        return None


class Learned(Informed):
    """The live run's predictor, fitted to the history and then to the attempts as they end."""

    learns = True

    def __init__(
        self,
        history: Iterable[tuple[Hardware, Row]] = (),
        transfer_s: Callable[[int], float] = _typical_transfer_s,
        *,
        risk: float = 0.01,
    ) -> None:
        super().__init__(transfer_s)
        self._fitted_counts: Counter[KindModel] = Counter()
        self._overlaps: dict[Hardware, SharingLearner] = defaultdict(SharingLearner)
        #: How many attempts there have been, and how many when the limit was last fitted.
        self._limit_counts: dict[tuple[Hardware, str], list[int]] = defaultdict(lambda: [0, 0])
        self._sharing: Sharing | None = None
        rows: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for hardware, row in history:
            rows[hardware[0], row["kind"]].append(row)
            self._note_overlaps(row, hardware)
        self._predictor = Predictor(risk, rows, lambda backend, kind: rows[backend, kind])

    def connect(self, sharing: Sharing) -> None:
        self._sharing = sharing
        for hardware, name in self._limit_counts:
            self._advise(hardware, name)

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        assert isinstance(task, SimulatedTask)
        model = self._predictor.model(device.backend, task.kind)
        if not model.add_version(task.work.version):
            self._fit(model)
        if task.cached[0] != (model, model.generation):
            task.cached = ((model, model.generation), model.estimate(task.work.version, task.work.features))
        return task.cached[1]

    def observe(self, row: Row, hardware: Hardware) -> None:
        model = self._predictor.model(hardware[0], row["kind"])
        fitted_count = self._fitted_counts[model]
        if model.observe(row) and (
            fitted_count < _ALWAYS_FITTED or model.peak_count >= (1 + _MEMORY_GROWTH) * fitted_count
        ):
            self._fit(model)
        self._note_overlaps(row, hardware)
        if self._sharing and is_measurable(row):
            count, fitted_count = self._limit_counts[hardware, row["kind"]]
            if count == 1:
                self._sharing.set_limit(hardware, row["kind"], first_limit(row))
            elif count >= (1 + _LIMIT_GROWTH) * fitted_count:
                self._advise(hardware, row["kind"])

    def _fit(self, model: KindModel) -> None:
        model.fit()
        self._fitted_counts[model] = model.peak_count

    def _note_overlaps(self, row: Row, hardware: Hardware) -> None:
        if is_measurable(row):
            self._overlaps[hardware].observe(row)
            self._limit_counts[hardware, row["kind"]][0] += 1

    def _advise(self, hardware: Hardware, name: str) -> None:
        assert self._sharing
        learner, counts = self._overlaps[hardware], self._limit_counts[hardware, name]
        counts[1] = counts[0]
        if limit := learner.limit(name):
            self._sharing.set_limit(hardware, name, limit)
        if learner.has_news_of_pairs:
            self._sharing.set_slowdowns(hardware, learner.slowdowns())
