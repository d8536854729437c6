"""A run as a Process Run Crate: an action for the run and for each attempt, and the store's tables as CSV.

The files that tasks read and wrote are described, not copied: a store does not have them.
"""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rocrate.model import ContextEntity
from rocrate.rocrate import ROCrate

from gpuflow.analysis.exports import FIGURES, name_for
from gpuflow.analysis.exports.destination import as_write_error, replacing, staged
from gpuflow.analysis.exports.history import RunHistory
from gpuflow.analysis.exports.spreadsheet import write_csv
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.provenance import FileVersion
from gpuflow.errors import InputError
from gpuflow.records import ORDERLY_OUTCOMES, SCHEMAS, Row, command_line, known_members

#: Tools load a crate's metadata whole. attempts.csv has every attempt.
MAX_ACTIONS = 5000
METADATA = "ro-crate-metadata.json"
_PROFILE = "https://w3id.org/ro/wfrun/process/0.5"
_WORKFLOW_RUN_TERMS = {name: f"https://w3id.org/ro/terms/workflow-run#{name}" for name in ("environment", "sha256")}
_COMPLETED, _FAILED = "http://schema.org/CompletedActionStatus", "http://schema.org/FailedActionStatus"
_OWN_FILES = {METADATA, *(f"{table}.csv" for table in SCHEMAS)}


def write_crate(run: RecordedRun, path: Path) -> None:
    """To a folder, or to a zip file if `path` is named like one."""
    is_zip = path.suffix.lower() == ".zip"
    with as_write_error(path), tempfile.TemporaryDirectory() as scratch:
        if not is_zip and path.exists() and (held := set(os.listdir(path))) and held != _OWN_FILES:
            raise InputError(f"cannot write a crate to {path}: that folder holds other files")
        _write_files(run, Path(scratch))
        if is_zip:
            with staged(path) as draft, zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED) as archive:
                for name in sorted(_OWN_FILES):
                    archive.write(Path(scratch, name), name)
        else:
            path.mkdir(parents=True, exist_ok=True)
            for name in _OWN_FILES:
                with staged(path / name) as draft:
                    shutil.move(Path(scratch, name), draft)


def _write_files(run: RecordedRun, folder: Path) -> None:
    builder = _CrateBuilder(run)
    for table in SCHEMAS:
        with replacing(path := folder / f"{table}.csv") as file:
            write_csv(run.read(table), file)
        builder.add_table(table, path)
    builder.add_actions()
    with replacing(folder / METADATA) as file:
        json.dump(builder.metadata(), file, indent=1, ensure_ascii=False)


class _CrateBuilder:
    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._history = RunHistory(run)
        self._crate = crate = ROCrate(version="1.1")  # on which this version of the profile is based
        crate.name = f"gpuflow run {run.row['name'] or run.run_id}"
        crate.license = "No licence is stated. Ask whoever made this run."
        profile = self._add(_PROFILE, "CreativeWork", name="Process Run Crate", version="0.5")
        crate.root_dataset["conformsTo"] = profile

    def add_table(self, table: str, path: Path) -> None:
        description = f"The run's rows of gpuflow's table {table}. An empty cell is unknown."
        properties = {"name": path.name, "description": description, "encodingFormat": "text/csv"}
        self._crate.add_file(path, properties=properties | {"contentSize": str(path.stat().st_size)})

    def add_actions(self) -> None:
        history = self._history
        count, attempts = history.own_count, _most_telling(history.attempts).to_pylist()
        self._crate.description = f"The provenance of run {self._run.run_id}, with {count:,} attempts at tasks."
        if (described := sum(each["run_id"] == self._run.run_id for each in attempts)) < count:
            self._crate.description += f" {described:,} are described as actions, and attempts.csv has all."
        if earlier := len(history.attempts) - count:
            self._crate.description += f" Its files lead back to {earlier:,} attempts of earlier runs"
            self._crate.description += f", of which {len(attempts) - described:,} are described."
        results = {each["attempt_id"]: self._result(each) for each in attempts if each["status"] == "ok"}
        actions = [self._run_action(run) for run in (self._run, *history.earlier_runs)]
        actions += [self._attempt_action(attempt, results) for attempt in attempts]
        self._crate.root_dataset["mentions"] = actions

    def metadata(self) -> dict[str, Any]:
        """The context is given by value, so that the crate can be read and validated with no network."""
        graph = self._crate.metadata.generate()["@graph"]
        standard = json.loads(files("rocrate").joinpath("data/ro-crate.jsonld").read_bytes())["@context"]
        terms = standard | _WORKFLOW_RUN_TERMS
        used = {name for entity in graph for name in (*entity, entity["@type"])}
        return {"@context": {name: terms[name] for name in sorted(used & terms.keys())}, "@graph": graph}

    def _run_action(self, run: RecordedRun) -> ContextEntity:
        row, (ended_at, outcome), is_own = run.row, run.end, run is self._run
        script = self._add(
            "#script" if is_own else f"#script-{name_for(run.run_id)}",
            "SoftwareApplication",
            name=known_members(row["extra"]).get("script") or row["name"] or "unknown",
            version=row["git_commit"] or row["script_hash"],
            sha256=row["script_hash"],
            softwareRequirements=[
                self._add(f"#software-{name_for(name, each)}", "SoftwareApplication", name=name, version=str(each))
                for name, each in known_members(row["versions"]).items()
            ],
        )
        return self._add(
            f"#run-{name_for(run.run_id)}",
            "CreateAction",
            name=f"Run {run.run_id}",
            description=command_line(row["command"]),
            instrument=script,
            startTime=_time(row["started_at"]),
            endTime=_time(ended_at),
            actionStatus=outcome and {"@id": _COMPLETED if outcome in ORDERLY_OUTCOMES else _FAILED},
            error=None if outcome in ORDERLY_OUTCOMES else outcome,
            object=self._values(known_members(row["settings"]).items()),
            environment=self._values(known_members(row["environment"]).items()),
            result=list(self._crate.data_entities) if is_own else None,
        )

    def _attempt_action(self, attempt: Row, results: dict[str, ContextEntity]) -> ContextEntity:
        is_ok, command = attempt["status"] == "ok", known_members(attempt["extra"]).get("command")
        tool = f"#code-{name_for(attempt['function'], attempt['code_hash'])}"
        dependencies = [results[each] for each in attempt["dependencies"] or () if each in results]
        parameters = self._values(known_members(attempt["features"]).items())
        inputs = self._history.inputs.get(attempt["attempt_id"], ())
        outputs = self._history.outputs.get(attempt["attempt_id"], ())
        return self._add(
            f"#attempt-{name_for(attempt['attempt_id'])}",
            "CreateAction",
            identifier=attempt["attempt_id"],
            name=attempt["key"] or attempt["attempt_id"],
            description=command_line(command) or attempt["function"],
            instrument=self._add(tool, "SoftwareApplication", name=attempt["function"], version=attempt["code_hash"]),
            startTime=_time(attempt["started_at"]),
            endTime=_time(attempt["ended_at"]),
            actionStatus=attempt["status"] and {"@id": _COMPLETED if is_ok else _FAILED},
            error=None if is_ok else attempt["error"] or attempt["status"],
            object=[*dependencies, *map(self._file, inputs), *parameters],
            result=[*([self._result(attempt)] if is_ok else []), *map(self._file, outputs)],
            additionalProperty=self._values((name, attempt[name]) for name in ("device_id", *FIGURES)),
        )

    def _result(self, attempt: Row) -> ContextEntity:
        name, size = f"The result of {attempt['key'] or attempt['attempt_id']}", _text(attempt["output_bytes"])
        return self._add(f"#result-{name_for(attempt['attempt_id'])}", "CreativeWork", name=name, contentSize=size)

    def _file(self, file: FileVersion) -> ContextEntity:
        identifier = f"#file-{name_for(file.path, file.size, file.mtime)}"
        if (entity := self._crate.get(identifier)) is None:
            facts = {"name": file.path, "contentSize": _text(file.size), "dateModified": _time(file.mtime)}
            entity = self._add(identifier, "CreativeWork", **facts)
            if origins := self._history.origins.get(file):
                entity["isBasedOn"] = list(map(self._file, origins))
        return entity

    def _values(self, pairs: Iterable[tuple[str, object]]) -> list[ContextEntity]:
        return [
            self._add(f"#value-{name_for(name, text)}", "PropertyValue", name=name, value=text)
            for name, value in pairs
            if (text := _text(value)) is not None
        ]

    def _add(self, identifier: str, sort: str, /, **properties: Any) -> ContextEntity:
        """Once for each identifier, and without what is unknown."""
        if (entity := self._crate.get(identifier)) is None:
            entity = self._crate.add(ContextEntity(self._crate, identifier, {"@type": sort}))
            for name, value in properties.items():
                if value is not None and value != []:
                    entity[name] = value
        return entity


def _most_telling(attempts: pa.Table) -> pa.Table:
    """Those that wrote files, then those that failed, then those that read files; in their own order."""
    if len(attempts) <= MAX_ACTIONS:
        return attempts
    writes, reads = (pc.list_value_length(attempts[name]).fill_null(0) for name in ("output_files", "input_files"))
    is_ok = pc.equal(attempts["status"], "ok").fill_null(False)
    order = np.lexsort((reads.to_numpy() == 0, is_ok.to_numpy(), writes.to_numpy() == 0))
    return attempts.take(np.sort(order[:MAX_ACTIONS]))


def _time(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds") if moment else None


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
