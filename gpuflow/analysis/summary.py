"""What `gpuflow show` prints, and the report builds on."""

from dataclasses import dataclass

from gpuflow.analysis import vocabulary
from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import highest, total
from gpuflow.analysis.functions import FunctionSummary, by_function
from gpuflow.analysis.occupancy import DeviceUse, by_device
from gpuflow.analysis.recorded import RecordedRun
from gpuflow.analysis.runs import RunInfo


@dataclass(frozen=True)
class Wait:
    """The attempts that one thing held back last. Each one's whole wait is counted."""

    reason: str
    attempts: int
    total_s: float | None
    longest_s: float | None


@dataclass(frozen=True)
class Summary:
    run: RunInfo
    attempts: int
    failed: int
    restarted: int
    functions: list[FunctionSummary]
    devices: list[DeviceUse]
    waits: list[Wait]
    #: A sentence for each sort of figure, on how it was measured.
    methods: dict[str, str]
    #: What a reader must know before trusting the figures, and the warnings of the run itself.
    notes: list[str]


def summarise(run: RecordedRun) -> Summary:
    functions, devices = by_function(run.attempts), by_device(run)
    return Summary(
        run=run.info,
        attempts=len(run.attempts),
        failed=sum(function.failed for function in functions),
        restarted=sum(function.restarted for function in functions),
        functions=functions,
        devices=devices,
        waits=_waits(run.attempts),
        methods=_methods(run, devices),
        notes=_notes(run),
    )


def _waits(attempts: Attempts) -> list[Wait]:
    waited_s = attempts.waited_s
    waits = [
        Wait(reason, len(rows), total(waited_s[rows]), highest(waited_s[rows]))
        for reason, rows in attempts.wait_reason.groups()
        if reason
    ]
    return sorted(waits, key=lambda wait: -(wait.total_s or 0))


def _methods(run: RecordedRun, devices: list[DeviceUse]) -> dict[str, str]:
    attempts, methods = run.attempts, {}
    if len(attempts):
        whose = vocabulary.memory_words(attempts.backend.counts())
        peaks = vocabulary.method_counts(attempts.peak_method.counts(), vocabulary.peak_method_words)
        if run.info.is_imported:
            methods["Peaks"] = f"{vocabulary.capitalised(whose)}: {peaks}."
            methods["Times"] = "As another tool reported them."
        else:
            methods["Peaks"] = f"A task's own {whose}, its result included and its inputs not: {peaks}."
            methods["Times"] = "By the worker's clock, without the time for which a task stalled for more memory."
    if any(device.idle_s is not None for device in devices):
        methods["Idle time"] = "When a device had a worker and no task, from the start and end of each attempt."
    if any(device.max_used_bytes is not None for device in devices):
        methods["Use of devices"] = "Sampled, so a brief peak may fall between two samples."
    if any(attempts.energy_method.counts()) or total(attempts.energy_j) is not None:
        energies = vocabulary.method_counts(attempts.energy_method.counts(), vocabulary.energy_method_words)
        methods["Energy"] = f"{vocabulary.capitalised(energies)}."
    return methods


def _notes(run: RecordedRun) -> list[str]:
    info, notes = run.info, []
    if info.state == "running":
        notes.append("The run is still going. Attempts that have not ended are left out.")
    elif info.state == "cut_short":
        notes.append("The run has no recorded end, as after a kill or a walltime. Its last second may be missing.")
    if info.is_imported:
        notes.append(f"Imported from {info.source}: gpuflow did not measure or place this run.")
    elif not info.was_placed:
        notes.append("Recorded without placing: Dask scheduled the tasks, so there are no leases or predictions.")
    warnings = dict.fromkeys(event["message"] for event in run.events_named("warning", "stall") if event["message"])
    return notes + [f"During the run: {message}" for message in warnings]
