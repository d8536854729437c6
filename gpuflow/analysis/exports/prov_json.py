"""A run as W3C PROV-JSON.

An attempt is an activity, and so is each of an earlier run that the run's files lead back to.
Results, files and code are entities, and workers and devices are agents. `prov` needs kilobytes for each record,
so the attempts go through it in batches, whose JSON is joined section by section.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import IO, Any, TextIO
from urllib.parse import quote

from prov.model import PROV, ProvDocument

from gpuflow.analysis.exports import FIGURES, name_for
from gpuflow.analysis.exports.history import RunHistory
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.provenance import FileVersion
from gpuflow.records import Row, command_line, known_members

TERMS = "urn:gpuflow:terms:"
#: An attempt makes about ten records, so a batch takes some tens of megabytes.
BATCH_ROWS = 2000
_DEVICE_FACTS = ("backend", "uuid", "model", "capacity_bytes", "total_bytes", "driver", "compute_capability", "host")


def write_prov(run: RecordedRun, file: TextIO) -> None:
    prefixes: dict[str, str] = {}
    with ExitStack() as stack:
        sections: dict[str, IO[str]] = {}
        for number, document in enumerate(_ProvBuilder(run).documents()):
            content = json.loads(document.serialize(format="json") or "{}")
            prefixes.update(content.pop("prefix"))
            for name, records in content.items():
                if name in sections:
                    sections[name].write(",\n")
                else:
                    sections[name] = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
                sections[name].write(",\n".join(_lines(records, number)))
        file.write(f'{{"prefix": {json.dumps(prefixes)}')
        for name, section in sections.items():
            file.write(f',\n"{name}": {{\n')
            section.seek(0)
            shutil.copyfileobj(section, file)
            file.write("\n}")
        file.write("}\n")


def _lines(records: Mapping[str, Any], batch: int) -> Iterator[str]:
    for identifier, record in records.items():
        # Each document numbers its relations from one.
        unique = f"{identifier}b{batch}" if identifier.startswith("_:") else identifier
        yield f"{json.dumps(unique)}: {json.dumps(record)}"


class _ProvBuilder:
    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._history = RunHistory(run)
        self._attempts = self._history.attempts
        #: Each run has a namespace, so that its attempts have the same identifiers in every export.
        self._prefixes = {each.run_id: f"run{number}" for number, each in enumerate(self._history.earlier_runs, 1)}
        self._prefixes[run.run_id] = "run"
        self._declared: set[str] = set()
        self._document = self._new_document()

    def documents(self) -> Iterator[ProvDocument]:
        for run in (self._run, *self._history.earlier_runs):
            self._add_run(run)
        yield self._document
        for start in range(0, len(self._attempts), BATCH_ROWS):
            self._document = self._new_document()
            for attempt in self._attempts.slice(start, BATCH_ROWS).to_pylist():
                self._add_attempt(attempt)
            yield self._document

    def _new_document(self) -> ProvDocument:
        document = ProvDocument()
        document.add_namespace("gpuflow", TERMS)
        for run_id, prefix in self._prefixes.items():
            document.add_namespace(prefix, f"urn:gpuflow:run:{quote(run_id, safe='')}:")
        return document

    def _add_run(self, run: RecordedRun) -> None:
        document, row, prefix = self._document, run.row, self._prefixes[run.run_id]
        ended_at, outcome = run.end
        extra = known_members(row["extra"])
        facts = {name: row[name] for name in ("source", "versions", "settings", "environment")}
        facts.update(run_id=run.run_id, command=command_line(row["command"]), outcome=outcome)
        document.activity(f"{prefix}:run", row["started_at"], ended_at, self._attributes("Run", row["name"], facts))
        if row["script_hash"] or row["git_commit"]:
            facts = {"sha256": row["script_hash"], "git_commit": row["git_commit"], "git_dirty": extra.get("git_dirty")}
            document.entity(f"{prefix}:script", self._attributes("Script", extra.get("script"), facts))
            document.used(f"{prefix}:run", f"{prefix}:script")
        for device in run.read("devices").to_pylist():
            self._agent("Device", device["device_id"], {name: device[name] for name in _DEVICE_FACTS})

    def _add_attempt(self, attempt: Row) -> None:
        document, prefix = self._document, self._prefixes[attempt["run_id"]]
        activity = _identifier(prefix, "attempt", attempt["attempt_id"])
        facts = {name: attempt[name] for name in ("attempt_id", "key", "function", "features", "error", *FIGURES)}
        facts["command"] = command_line(known_members(attempt["extra"]).get("command"))
        attributes = self._attributes("Attempt", attempt["key"], facts)
        document.activity(activity, attempt["started_at"], attempt["ended_at"], attributes)
        document.wasStartedBy(activity, starter=f"{prefix}:run")
        code = self._code(attempt)
        document.wasAssociatedWith(activity, self._agent("Worker", attempt["worker"], {}), plan=code)
        if device := self._agent("Device", attempt["device_id"], {}):
            document.wasAssociatedWith(activity, device)
        for dependency in filter(None, attempt["dependencies"] or ()):
            document.used(activity, _identifier(prefix, "result", dependency))
        for file in self._history.inputs.get(attempt["attempt_id"], ()):
            document.used(activity, self._file(file))
        if attempt["status"] == "ok":
            result = _identifier(prefix, "result", attempt["attempt_id"])
            document.entity(result, self._attributes("Result", attempt["key"], {"bytes": attempt["output_bytes"]}))
            document.wasGeneratedBy(result, activity, attempt["ended_at"])
        for file in self._history.outputs.get(attempt["attempt_id"], ()):
            document.wasGeneratedBy(self._file(file), activity)

    def _code(self, attempt: Row) -> str:
        identifier = f"run:code-{name_for(attempt['function'], attempt['code_hash'])}"
        if self._is_new(identifier):
            attributes = self._attributes("Code", attempt["function"], {"code_hash": attempt["code_hash"]})
            self._document.entity(identifier, [*attributes, ("prov:type", PROV["Plan"])])
        return identifier

    def _file(self, file: FileVersion) -> str:
        identifier = f"run:file-{name_for(file.path, file.size, file.mtime)}"
        if self._is_new(identifier):
            self._document.entity(identifier, self._attributes("File", file.path, asdict(file)))
            for origin in self._history.origins.get(file, ()):
                self._document.wasDerivedFrom(identifier, self._file(origin))
        return identifier

    def _agent(self, sort: str, name: str | None, facts: Row) -> str | None:
        if name is None:
            return None
        identifier = f"run:{sort.lower()}-{name_for(name)}"
        if self._is_new(identifier):
            self._document.agent(identifier, self._attributes(sort, name, facts))
        return identifier

    def _is_new(self, identifier: str) -> bool:
        is_new = identifier not in self._declared
        self._declared.add(identifier)
        return is_new

    def _attributes(self, sort: str, label: str | None, facts: Row) -> list[tuple[str, Any]]:
        pairs = [("prov:type", self._document.valid_qualified_name(f"gpuflow:{sort}")), ("prov:label", label)]
        pairs += [(f"gpuflow:{name}", value) for name, value in facts.items()]
        return [(name, value) for name, value in pairs if value is not None]


def _identifier(prefix: str, sort: str, attempt_id: str | None) -> str:
    return f"{prefix}:{sort}-{quote(str(attempt_id), safe='')}"
