"""The predictor in a live run: when to fit a kind, and holding a ready task until it can be predicted."""

import queue
import threading
import time
from collections.abc import Callable, Collection, Hashable

from gpuflow.cluster.calibrated import Calibrations
from gpuflow.cluster.fitting import Fitter, Urgency
from gpuflow.cluster.task import ReadyTask
from gpuflow.models.predictor import KindModel, Predictor
from gpuflow.placement import Device, Task
from gpuflow.records import Estimate, Row
from gpuflow.store import History
from gpuflow.tasks import stat_files, with_file_features

#: So many kinds of the history are fitted before any task asks for them.
PREPARED_KINDS = 32
#: Up to the first count every peak is news, and up to the second every loose bound.
_BARELY_KNOWN, _WELL_KNOWN = 4, 16
#: A bound is good enough for now if it is within this factor of the peak, give or take a trifle.
_LOOSE, _TRIFLE_BYTES = 1.25, 2**15
#: After this long a task goes on without: a hung file system must not hold up tasks that may never open the file.
_LONGEST_WAIT_S = 30.0
#: The loop is woken once for so many tasks.
_BATCH = 64
#: Tasks that became ready together are placed together, so that the longest can go first.
_GATHER_S = 0.05


class LivePredictor:
    """Placement's `TaskPredictor`."""

    def __init__(
        self,
        history: History | None,
        risk: float,
        calibrations: Calibrations,
        fitter: Fitter,
        warn: Callable[[str], None],
    ) -> None:
        self.transfer_s, self._adjusted = calibrations.transfer_s, calibrations.adjusted
        self._fitter, self._warn = fitter, warn
        #: Models with one peak that no fit has seen. Most kinds of a large graph are never asked about again.
        self._unfitted: dict[KindModel, int] = {}
        self.model = (Predictor(risk, history.kinds(), history.rows) if history else Predictor(risk)).model
        for backend, kind in history.kinds()[-PREPARED_KINDS:] if history else ():
            fitter.request(self.model(backend, kind), Urgency.AHEAD)

    def request_fit(self, task: ReadyTask, backend: str) -> bool:
        """Ask for the fit that the task needs, if any. Returns whether it can be predicted already."""
        model = self.model(backend, task.kind)
        if model in self._unfitted:
            self._fit_first_peak(model)
        if not (is_fitted := model.add_version(task.description.kind.version)):
            self._fitter.request(model, Urgency.AWAITED)
        return is_fitted

    def estimate(self, task: Task, device: Device) -> Estimate | None:
        assert isinstance(task, ReadyTask)
        backend = "host" if task.devices == 0 else device.backend  # such a task is measured in RAM
        model = self.model(backend, task.kind)
        if model in self._unfitted:
            self._fit_first_peak(model)
        if task.estimated_by != (estimated_by := (backend, model.generation)):
            self.request_fit(task, backend)  # the device may have joined since the task was prepared
            task.estimated_by = estimated_by
            try:
                task.estimate = model.estimate(task.description.kind.version, task.description.features)
            except Exception as error:
                self._warn(f"a prediction failed, so its task starts without one: {error!r}")
                task.estimate = model.provisional
        return self._adjusted(task.estimate, task, device)

    def observe(self, row: Row, estimate: Estimate | None) -> None:
        """`estimate` is what the attempt was placed by."""
        model = self.model(row["backend"], row["kind"])
        if model in self._unfitted:
            self._fit_first_peak(model)
        if not model.observe(row):
            return
        if model.peak_count == 1 and not model.has_history:
            self._unfitted[model] = row["peak_bytes"]
        else:
            is_news = _is_news(row["peak_bytes"], estimate, model.peak_count)
            self._fitter.request(model, Urgency.NEWS if is_news else Urgency.ROUTINE)

    def _fit_first_peak(self, model: KindModel) -> None:
        if (peak_bytes := self._unfitted.pop(model)) > _TRIFLE_BYTES:
            # A probe's siblings start now, and need bounds that scale with their sizes. One peak fits in about a
            # millisecond, and the thread has never had this model.
            self._fitter.fit(model)
        else:
            self._fitter.request(model, Urgency.NEWS if peak_bytes else Urgency.ROUTINE)


def _is_news(peak_bytes: int, estimate: Estimate | None, peak_count: int) -> bool:
    """Whether a peak should reach the model at once. Every fit delays the loop's next answer to a worker."""
    is_young = peak_count <= _WELL_KNOWN
    if estimate is None or peak_count <= _BARELY_KNOWN:
        return is_young and peak_bytes > 0
    if peak_bytes > estimate.upper_bytes:
        return peak_bytes - estimate.upper_bytes > _TRIFLE_BYTES
    return is_young and estimate.upper_bytes > _LOOSE * peak_bytes + _TRIFLE_BYTES


class Preparation:
    """Holds ready tasks for the sizes of their files, or for their kind's history."""

    def __init__(self, predictor: LivePredictor, backends: Collection[str], wake: Callable[[], None]) -> None:
        self._predictor, self._backends, self._wake = predictor, backends, wake
        self._for_files: dict[Hashable, ReadyTask] = {}
        #: By kind and version.
        self._for_history: dict[tuple[str, str | None], dict[Hashable, ReadyTask]] = {}
        self._to_stat: queue.SimpleQueue[ReadyTask | None] = queue.SimpleQueue()
        self._statted: queue.SimpleQueue[ReadyTask] = queue.SimpleQueue()
        self._progress_at = 0.0
        threading.Thread(target=self._stat_files, name="gpuflow-files", daemon=True).start()

    def __bool__(self) -> bool:
        return bool(self._for_files or self._for_history)

    def close(self) -> None:
        self._to_stat.put(None)

    def hold(self, task: ReadyTask) -> bool:
        """Whether the task has to wait. If so, `take_prepared` returns it later."""
        if not self:
            self._progress_at = task.ready_at
        return self._hold_for_history(task) or self._hold_for_files(task)

    def withdraw(self, task: ReadyTask) -> None:
        self._for_files.pop(task.key, None)
        self._for_history.get((task.kind, task.description.kind.version), {}).pop(task.key, None)

    def take_prepared(self, now: float) -> list[ReadyTask]:
        is_gathering = not self._to_stat.empty() and now - self._progress_at < _GATHER_S
        with_files = [] if is_gathering else [self._statted.get() for _ in range(self._statted.qsize())]
        if with_files:
            self._progress_at = now
        if is_overdue := now - self._progress_at > _LONGEST_WAIT_S:
            with_files = list(self._for_files.values())
        prepared = [self._for_files.pop(task.key) for task in with_files if self._for_files.get(task.key) is task]
        # Kinds are fitted in the order in which they were held, so those behind an unfitted one need no look.
        while self._for_history:
            name, tasks = next(iter(self._for_history.items()))
            if not (is_overdue or not tasks or self._request_fits(next(iter(tasks.values())))):
                break
            prepared += [task for task in self._for_history.pop(name).values() if not self._hold_for_files(task)]
            self._progress_at = now
        return prepared

    def _hold_for_files(self, task: ReadyTask) -> bool:
        if task.description.paths:
            known = (self._predictor.model(backend, task.kind).output_paths for backend in ("cuda", "host"))
            task.output_paths = next(filter(None, known), ())
            self._for_files[task.key] = task
            self._to_stat.put(task)
        return bool(task.description.paths)

    def _hold_for_history(self, task: ReadyTask) -> bool:
        if self._request_fits(task):
            return False
        self._for_history.setdefault((task.kind, task.description.kind.version), {})[task.key] = task
        return True

    def _request_fits(self, task: ReadyTask) -> bool:
        ready = [
            self._predictor.request_fit(task, backend)
            for backend in (["host"] if task.devices == 0 else self._backends)
        ]
        return all(ready)

    def _stat_files(self) -> None:
        found: dict[str, Row | None] = {}
        found_since = 0.0
        while (task := self._to_stat.get()) is not None:
            # What was found after a task became ready shows all that its dependencies and its script did.
            if not task.ready_at < found_since <= time.time():
                found, found_since = {}, time.time()
            inputs = [path for place, path in enumerate(task.description.paths) if place not in task.output_paths]
            task.description.features = with_file_features(task.description.features, stat_files(inputs, found))
            self._statted.put(task)
            if self._to_stat.empty() or self._statted.qsize() % _BATCH == 0:
                self._wake()
