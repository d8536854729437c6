"""What changed between two runs."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow.compute as pc

from gpuflow.analysis.attempts import Attempts
from gpuflow.analysis.columns import ratio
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

_COLUMNS = ("code_hash", "kind_version", "peak_method", "features", "input_files", "output_files")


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
    return [
        Change(what, _text(before.get(what)), _text(after.get(what)))
        for what in {**before, **after}
        if before.get(what) != after.get(what)
    ]


def _text(value: object) -> str | None:
    if isinstance(value, FileVersion):
        size = "size unknown" if value.size is None else f"{value.size:,} bytes"
        return f"{size}, modified {when(value.mtime)}"
    if isinstance(value, str | ParameterValues):
        return str(value)
    return None if value is None else json.dumps(value)


def _setup(run: RecordedRun) -> dict[str, object]:
    info = run.info
    devices = Counter(
        f"{device['model'] or device['backend'] or 'unknown'} of {format_size(device['capacity_bytes'])}"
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
        **{f"${name}": value for name, value in info.environment.items()},
        "devices": ", ".join(f"{count} x {device}" for device, count in sorted(devices.items())) or None,
        "driver": ", ".join(sorted({device["driver"] for device in run.devices.values()} - {None})) or None,
    }


def _inputs(run: RecordedRun) -> dict[str, FileVersion]:
    written = {file.path for _, file in files_in(run.attempts.table["output_files"])}
    files = {file.path: file for _, file in files_in(run.attempts.table["input_files"]) if file.path not in written}
    return dict(sorted(files.items()))


def _functions(old: Attempts, new: Attempts) -> Iterator[FunctionChange]:
    befores, afters = ({(each.function, each.backend): each for each in by_function(run)} for run in (old, new))
    old_traits, new_traits = ({(name, on): _traits(of) for name, on, of in run.by_function()} for run in (old, new))
    for identity in {**afters, **befores}:
        before, after = befores.get(identity), afters.get(identity)
        if before is None or after is None:
            yield FunctionChange(*identity, before, after, None, None, [])
            continue
        changes = _changes(old_traits[identity], new_traits[identity])
        if any(change.what == "code" for change in changes):  # which the version of its kind includes
            changes = [change for change in changes if change.what != "libraries"]
        time_ratio = ratio(after.median_s, before.median_s)
        peak_ratio = ratio(after.max_peak_bytes, before.max_peak_bytes)
        yield FunctionChange(*identity, before, after, time_ratio, peak_ratio, changes)


def _traits(attempts: Attempts) -> dict[str, object]:
    def distinct(column: str) -> str | None:
        return ", ".join(sorted(pc.unique(attempts.column(column)).drop_null().to_pylist())) or None

    return {
        "code": distinct("code_hash"),
        "libraries": distinct("kind_version"),
        "peak method": distinct("peak_method"),
        **{f"parameter {name}": values for name, values in parameters_of(attempts.column("features")).items()},
    }
