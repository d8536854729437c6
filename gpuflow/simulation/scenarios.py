"""A recorded run on other hardware, and under other policies."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gpuflow.errors import InputError
from gpuflow.models.analytical import Catalogue, corrected_network
from gpuflow.placement import Hardware, Policy
from gpuflow.records import Row, json_object
from gpuflow.simulation.predictors import Exact, Informed, Learned, Unmetered
from gpuflow.simulation.recording import DEFAULT_THREADS, load_recording
from gpuflow.simulation.simulator import Simulator
from gpuflow.simulation.workload import Machine, Result, Work, Workload
from gpuflow.store import read, recent_attempts, resolve_run
from gpuflow.store.layout import StorePath

POLICIES = {
    "gpuflow": "gpuflow, knowing what it knew when the run began",
    "warm": "gpuflow, having learned from this run too",
    "exact": "stock Dask with each task's true peak in resources=",
    "threads": "stock Dask: every thread takes a task",
    "one-per-device": "stock Dask with one thread, as dask-cuda starts it",
}
MOST_DEVICES = 100_000


@dataclass(frozen=True)
class Changes:
    """How the hardware differs from the run's. None is as recorded."""

    devices: int | None = None
    capacity_bytes: int | None = None
    threads: int | None = None
    #: Each device is cut into this many, as by MIG.
    slices: int = 1
    #: The name of a calibrated device, whose speed they all have.
    like: str | None = None


class Replay:
    def __init__(self, store: StorePath, run: str | None = None, changes: Changes | None = None) -> None:
        self._store = store
        self.recording = recording = load_recording(store, resolve_run(store, run))
        self._catalogue = Catalogue(read(store, "events").to_pylist())
        changes = changes or Changes()
        self.machines, self._workload = self._machines(changes), _on_slices(recording.workload, changes.slices)
        recorded_model = recording.machines[0].model if recording.machines else None
        self._transfer_s = corrected_network(
            self._catalogue.hardware(recording.backend, recorded_model), recording.rows
        )
        runs = {row["run_id"]: row for row in read(store, "runs").to_pylist()}
        own = runs.get(recording.run_id, {})
        self._settings = json_object(own.get("settings"))
        began = own.get("started_at")
        self._later_runs = [key for key, row in runs.items() if began and (row["started_at"] or began) > began]

    def simulate(self, policy_name: str) -> Result:
        machines, settings = self.machines, self._settings
        predictor: Informed
        if policy_name in ("gpuflow", "warm"):
            history = self._history(with_this_run=policy_name == "warm")
            predictor = Learned(history, self._transfer_s, risk=settings.get("risk", 0.01))
        else:
            predictor = (Exact if policy_name == "exact" else Unmetered)(self._transfer_s)
        if policy_name == "one-per-device":
            machines = [dataclasses.replace(machine, threads=1) for machine in machines]
        if not predictor.learns:
            # On a GPU, placement would run each kind's first task alone.
            machines = [dataclasses.replace(machine, backend="host") for machine in machines]
        policy = Policy(settings.get("probe_patience_s", 1.0), learn_sharing=settings.get("sharing") != "memory")
        return Simulator(self._workload, machines, predictor, policy).run()

    def _history(self, *, with_this_run: bool) -> Iterator[tuple[Hardware, Row]]:
        """As if measured on the simulated hardware, if that is all of one model."""
        recording, settings = self.recording, self._settings
        hardware = {(machine.backend, machine.model) for machine in self.machines}
        if not with_this_run and not settings.get("history", True):
            return
        ignored = [*self._later_runs, *settings.get("ignore_runs", ()), *([] if with_this_run else [recording.run_id])]
        history = recent_attempts(self._store, ignore_runs=ignored)
        kinds = dict.fromkeys(row["kind"] for row in recording.rows)
        for backend, model in dict(sorted(hardware, key=str)).items():
            for kind in kinds:
                for row in history.rows(backend, kind):
                    yield (backend, model), {**row, "kind": kind}

    def _machines(self, changes: Changes) -> list[Machine]:
        recording = self.recording
        recorded = recording.machines
        if not recorded:
            if changes.capacity_bytes is None:
                raise InputError(f"run {recording.run_id} records no devices, so say how large one is with --capacity")
            recorded = [Machine("0", changes.capacity_bytes, DEFAULT_THREADS, recording.backend)]
        count = changes.devices or len(recorded)
        if count * changes.slices > MOST_DEVICES:
            raise InputError(f"at most {MOST_DEVICES:,} devices can be simulated, not {count * changes.slices:,}")
        factors = {m.model: self._time_factor(m, changes) for m in recorded}
        machines = []
        for number, machine in enumerate(itertools.islice(itertools.cycle(recorded), count)):
            copy = number // len(recorded)
            for part in range(changes.slices):
                machines.append(
                    dataclasses.replace(
                        machine,
                        name=machine.name + (f"+{copy}" if copy else "") + (f"/{part}" if changes.slices > 1 else ""),
                        host=f"{machine.host}+{copy}",
                        capacity_bytes=(changes.capacity_bytes or machine.capacity_bytes) // changes.slices,
                        threads=changes.threads or machine.threads,
                        soft=machine.soft and changes.capacity_bytes is None,
                        time_factor=factors[machine.model],
                    )
                )
        return machines

    def _time_factor(self, machine: Machine, changes: Changes) -> Callable[[Work], float] | None:
        recording, catalogue = self.recording, self._catalogue
        origins = {each.model: catalogue.hardware(each.backend, each.model) for each in recording.machines or [machine]}
        if changes.like is None and len(origins) == 1:
            return None
        target = catalogue.named(changes.like) if changes.like else origins[machine.model]

        def time_factor(work: Work) -> float:
            if work.devices == 0:
                return 1.0
            traffic_bytes = work.peak_bytes + sum(source.output_bytes for source in work.inputs)
            return float(target.compute_s(traffic_bytes) / origins.get(work.model, target).compute_s(traffic_bytes))

        return time_factor


def _on_slices(workload: Workload, slices: int) -> Workload:
    """A slice runs its tasks as the whole device would with the same on each slice, and has at least its share."""

    def slowdown(kind: str, running: Mapping[str, int]) -> float:
        on_all = {each: count * slices for each, count in running.items()}
        return min(workload.slowdown(kind, on_all), slices * workload.slowdown(kind, running))

    return workload if slices == 1 else dataclasses.replace(workload, slowdown=slowdown)
