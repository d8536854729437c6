"""The setting `objective` for ordinary graphs: keeps each kind of task to the devices that the best plan would use."""

from collections import Counter
from dataclasses import dataclass

from distributed import Scheduler

from gpuflow.cluster.recorder import Recorder
from gpuflow.cluster.registry import WorkerRegistry
from gpuflow.cluster.worker_state import WorkerState
from gpuflow.placement import Placement
from gpuflow.planning.front import LEAST_TIME_WEIGHT, choose_plan, time_energy_front, time_weight
from gpuflow.planning.watts import Nameplate
from gpuflow.records import Row
from gpuflow.settings import Settings

#: A first attempt also pays for imports and compilation, so a device is open to a kind until it has run this many.
_ATTEMPTS_TO_JUDGE = 2
#: The weight of the newest figure in each running mean.
_NEWEST_SHARE = 0.25
#: More tasks than this for each device would not change which devices are used.
_MOST_TASKS_PER_DEVICE = 16
#: Reviews run on the scheduler's loop, so each plans for at most this many kinds times devices.
_REVIEW_BUDGET = 64


def nameplate_of(scheduler: Scheduler, state: WorkerState) -> Nameplate:
    address, info = state.worker.id, state.info
    name = str(scheduler.workers[address].name)
    return Nameplate(address, name, info.device_id, info.backend, info.model, info.has_energy_counter)


@dataclass(slots=True)
class _Cost:
    """Of one kind on one device. Tasks that share the device each count their share of its time."""

    task_s: float = 0.0
    attempts: int = 0
    metered_w: float | None = None


class Objective:
    """Placement by itself aims at time, so with that objective this does nothing."""

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        placement: Placement,
        registry: WorkerRegistry,
        recorder: Recorder,
    ) -> None:
        self._scheduler, self._placement, self._registry, self._recorder = scheduler, placement, registry, recorder
        self._watts = settings.watts
        self._weight = max(time_weight(settings.objective), LEAST_TIME_WEIGHT) if settings.mode == "place" else 1.0
        #: By kind and device.
        self._costs: dict[str, dict[str, _Cost]] = {}
        self._idle_w: dict[str, float] = {}
        #: Kinds to plan for, the longest overdue first.
        self._due: dict[str, None] = {}

    def lack_of_watts(self, state: WorkerState) -> Exception | None:
        """Such a device cannot be compared, so it stays open to every task."""
        return nameplate_of(self._scheduler, state).lack_of_watts(self._watts) if self._weight < 1 else None

    def observe(self, row: Row) -> None:
        """Learn from a row of `attempts`."""
        if self._weight == 1 or row["status"] != "ok" or row.get("device_id") is None:
            return
        cost = self._cost(row["kind"], row["device_id"])
        task_s = row["duration_s"] / row["concurrency"]
        cost.attempts += 1
        cost.task_s = _mean(cost.task_s if cost.attempts > _ATTEMPTS_TO_JUDGE else None, task_s)
        self._due[row["kind"]] = None
        if cost.attempts == _ATTEMPTS_TO_JUDGE:
            self._plan(row["kind"], self._task_counts()[row["kind"]])

    def review(self) -> None:
        """Call this on every tick."""
        if self._weight == 1:
            return
        self._note_power()
        counts = self._task_counts()
        self._due.update((kind, None) for kind in counts if kind in self._costs)
        for kind in list(self._due)[: max(1, _REVIEW_BUDGET // max(len(self._placement.ledger.devices), 1))]:
            self._plan(kind, counts[kind])

    def _cost(self, kind: str, device_id: str) -> _Cost:
        return self._costs.setdefault(kind, {}).setdefault(device_id, _Cost())

    def _task_counts(self) -> Counter[str]:
        counts = Counter(lease.task.kind for lease in self._placement.ledger.leases.values())
        for task, length in self._placement.pending.heads():
            counts[task.kind] += length
        return counts

    def _note_power(self) -> None:
        for state in self._registry.workers.values():
            device_id, power_w = state.info.device_id, state.sample.power_w
            if power_w is None or not state.info.has_energy_counter:
                continue
            self._idle_w[device_id] = min(power_w, self._idle_w.get(device_id, power_w))
            for kind in {record.task.kind for record in self._recorder.running.get(device_id, {}).values()}:
                cost = self._cost(kind, device_id)
                cost.metered_w = _mean(cost.metered_w, power_w)

    def _plan(self, kind: str, tasks: int) -> None:
        self._due.pop(kind, None)
        open_workers: list[str] = []
        workers_by_device: list[list[str]] = []
        costs: list[tuple[float, float, float]] = []
        for device in self._placement.ledger.devices.values():
            workers = [worker.id for worker in device.workers if worker.accepting]
            if workers and (figures := self._figures(kind, self._registry.workers[workers[0]])):
                workers_by_device.append(workers)
                costs.append(figures)
            else:
                open_workers += workers
        if not costs:
            self._placement.plan(kind, None)
            return
        front = time_energy_front(min(max(tasks, 1), _MOST_TASKS_PER_DEVICE * len(costs)), costs)
        for workers, count in zip(workers_by_device, choose_plan(front, self._weight).counts, strict=True):
            open_workers += workers if count else []
        self._placement.plan(kind, open_workers)

    def _figures(self, kind: str, state: WorkerState) -> tuple[float, float, float] | None:
        """Seconds and joules for each task, and idle watts. None while any is unknown."""
        device_id = state.info.device_id
        cost = self._costs[kind].get(device_id)
        if cost is None or cost.attempts < _ATTEMPTS_TO_JUDGE:
            return None
        stated = nameplate_of(self._scheduler, state).stated_watts(self._watts)
        busy_w, idle_w = stated or (None, self._idle_w.get(device_id, 0.0))
        busy_w = cost.metered_w or busy_w
        task_s = max(cost.task_s, 1e-6)
        return None if busy_w is None else (task_s, task_s * busy_w, min(idle_w, busy_w))


def _mean(earlier: float | None, newest: float) -> float:
    return newest if earlier is None else earlier + _NEWEST_SHARE * (newest - earlier)
