"""What changed between two runs."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow.compute as pc

from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import highest, ratio, total
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.provenance import FileVersion, ParameterValues, files_in, parameters_of
from gpuflow.analysis.runs import RunIndex, RunInfo
from gpuflow.analysis.summary import FunctionSummary, by_function
from gpuflow.analysis.vocabulary import when
from gpuflow.errors import InputError
from gpuflow.records import command_line
from gpuflow.store import resolve_run
from gpuflow.store.layout import StorePath
from gpuflow.units import format_size

FIGURES = ("attempts", "failed", "median_s", "max_peak_bytes", "energy_j")
_COLUMNS = ("code_hash", "kind_version", "features", "input_files", "output_files")
#: These name a job or its place, and differ in every one.
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
#: Two runs of the same thing differ by up to these factors.
_NOISE_OF_TIME, _NOISE_OF_PEAK = 1.15, 1.05
#: A change must also amount to this share of all task time or energy, or of the highest peak.
_LEAST_SHARE = 0.02
_LEAST_S = 0.1
_LINE = re.compile(r"(@[^@+]*):(\d+)")

#: A function's name and its back end.
_Function: TypeAlias = tuple[str, str | None]


@dataclass(frozen=True)
class Change:
    what: str
    #: None where the run does not have it.
    before: str | None
    after: str | None


@dataclass(frozen=True)
class FunctionChange:
    function: str
    backend: str | None
    before: FunctionSummary | None
    after: FunctionSummary | None
    #: After over before: of the median time, and of the highest peak.
    time_ratio: float | None
    peak_ratio: float | None
    #: In its code, its parameters and how it was measured.
    changes: list[Change]
    #: The fields of its summary that differ by more than noise. All, if only one run has it.
    changed_figures: list[str]


@dataclass(frozen=True)
class Difference:
    before: RunInfo
    after: RunInfo
    #: In the command, code, versions, settings, environment and devices.
    changes: list[Change]
    #: In the files that a run read and did not write itself.
    inputs: list[Change]
    functions: list[FunctionChange]


def compare(store: StorePath, before: str | None, after: str | None) -> Difference:
    """By default `after` is the latest run, and `before` the one before it: of the same name, if there is one."""
    after_id = resolve_run(store, after)
    old = RecordedRun.find(store, _run_before(store, after_id) if before is None else before, _COLUMNS)
    new = RecordedRun.find(store, after_id, _COLUMNS)
    changes, inputs = _changes(_setup(old), _setup(new)), _changes(_inputs(old), _inputs(new))
    return Difference(old.info, new.info, changes, inputs, list(_functions(old.attempts, new.attempts)))


def _run_before(store: StorePath, run_id: str) -> str:
    listings = RunIndex(store).listings()
    index = next((index for index, listing in enumerate(listings) if listing.run_id == run_id), len(listings) - 1)
    earlier = [listing for listing in listings[:index] if listing.attempts]
    if not earlier:
        raise InputError(f"no run with attempts comes before {run_id}, so there is nothing to compare it with")
    return ([listing for listing in earlier if listing.name == listings[index].name] or earlier)[-1].run_id


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[Change]:
    changes = []
    for what in {**before, **after}:
        if before.get(what) != after.get(what):
            old, new = _text(before.get(what)), _text(after.get(what))
            changes.append(Change(what, old, f"{new}, but not the same" if old == new else new))
    return changes


def _text(value: object) -> str | None:
    if isinstance(value, FileVersion):
        size = "size unknown" if value.size is None else f"{value.size:,} bytes"
        return f"{size}, modified {when(value.mtime)}"
    if isinstance(value, str | ParameterValues):
        return str(value)
    return None if value is None else json.dumps(value)


def _setup(run: RecordedRun) -> dict[str, object]:
    info = run.info
    # What could be leased of a device varies with what else was on it. A capacity that was set is among the settings.
    devices = Counter(
        f"{device['model'] or device['backend'] or 'unknown'} of "
        f"{format_size(device['total_bytes'] or device['capacity_bytes'])}"
        for device in run.devices.values()
    )
    return {
        "command": command_line(info.command),
        "script hash": info.script_hash,
        "git commit": info.git_commit,
        "uncommitted changes": info.git_dirty,
        **{f"version of {name}": value for name, value in info.versions.items()},
        # A store that was moved is the same store.
        **{f"setting {name}": value for name, value in info.settings.items() if name != "store"},
        **{f"${name}": value for name, value in info.environment.items() if name not in _JOB_IDS},
        "devices": ", ".join(f"{count} x {device}" for device, count in sorted(devices.items())) or None,
        "driver": ", ".join(sorted({device["driver"] for device in run.devices.values()} - {None})) or None,
    }


def _inputs(run: RecordedRun) -> dict[str, FileVersion]:
    written = {file.path for _, file in files_in(run.attempts.table["output_files"])}
    read = (file for _, file in files_in(run.attempts.table["input_files"]) if file.path not in written)
    # Each reader of a dataset has the time of its own part, so the newest stands for the whole.
    files = {file.path: file for file in sorted(read, key=lambda file: file.mtime.timestamp() if file.mtime else 0.0)}
    return dict(sorted(files.items()))


def _functions(old: Attempts, new: Attempts) -> Iterator[FunctionChange]:
    befores, afters = ({(each.function, each.backend): each for each in by_function(run)} for run in (old, new))
    old_traits, new_traits = (
        {(name, on): _traits(name, of) for name, on, of in run.by_function()} for run in (old, new)
    )
    moved = _moved(befores, afters)
    befores = {moved.get(was, was): summary for was, summary in befores.items()}
    old_traits = {moved.get(was, was): traits for was, traits in old_traits.items()}
    least = {
        "total_s": max(_LEAST_SHARE * (total(new.duration_s) or 0), _LEAST_S),
        "max_peak_bytes": _LEAST_SHARE * (highest(new.peak_bytes) or 0),
        "energy_j": _LEAST_SHARE * (total(new.energy_j) or 0),
    }
    for identity in {**afters, **befores}:
        before, after = befores.get(identity), afters.get(identity)
        if before is None or after is None:
            yield FunctionChange(*identity, before, after, None, None, [], list(FIGURES))
            continue
        changes = _changes(old_traits[identity], new_traits[identity])
        if any(change.what == "code" for change in changes):  # which the version of its kind includes
            changes = [change for change in changes if change.what != "libraries"]
        time_ratio = ratio(after.median_s, before.median_s)
        peak_ratio = ratio(after.max_peak_bytes, before.max_peak_bytes)
        figures = list(_changed_figures(before, after, least))
        yield FunctionChange(*identity, before, after, time_ratio, peak_ratio, changes, figures)


def _moved(befores: Collection[_Function], afters: Collection[_Function]) -> dict[_Function, _Function]:
    """An edit moves the lines that tasks are named after. A call that is made as often as before is paired in order."""
    calls: dict[_Function, tuple[list[_Function], list[_Function]]] = defaultdict(lambda: ([], []))
    for side, functions in enumerate((befores, afters)):
        for name, backend in sorted(functions, key=lambda each: [int(line) for _, line in _LINE.findall(each[0])]):
            calls[_LINE.sub(r"\1", name), backend][side].append((name, backend))
    return {was: now for old, new in calls.values() if len(old) == len(new) for was, now in zip(old, new, strict=True)}


def _changed_figures(before: FunctionSummary, after: FunctionSummary, least: Mapping[str, float]) -> Iterator[str]:
    def differs(figure: str, factor: float, amount: str | None = None) -> bool:
        low, high = sorted(getattr(side, figure) or 0 for side in (before, after))
        amount = amount or figure
        by = abs((getattr(before, amount) or 0) - (getattr(after, amount) or 0))
        return bool(high > factor * low and by > least.get(amount, 0))

    # Dask fuses a line's steps a little differently from run to run.
    is_changed = {
        "attempts": differs("attempts", _NOISE_OF_TIME, "total_s") if "@" in after.function else differs("attempts", 1),
        "failed": differs("failed", 1),
        "median_s": differs("median_s", _NOISE_OF_TIME, "total_s"),
        "max_peak_bytes": differs("max_peak_bytes", _NOISE_OF_PEAK),
        "energy_j": differs("energy_j", _NOISE_OF_TIME),
    }
    return (figure for figure in FIGURES if is_changed[figure])


def _traits(function: str, attempts: Attempts) -> dict[str, object]:
    def distinct(column: str) -> str | None:
        return ", ".join(sorted(pc.unique(attempts.column(column)).drop_null().to_pylist())) or None

    method = {"peak method": next(filter(None, attempts.peak_method.counts()), None)}
    if "@" in function and "lambda@" not in function:  # its code and its parameters are Dask's own
        return {**method}
    parameters = parameters_of(attempts.column("features"))
    return {
        "code": distinct("code_hash"),
        "libraries": distinct("kind_version"),
        **method,
        **{f"parameter {name}": values for name, values in parameters.items() if not name.endswith(".product")},
    }
