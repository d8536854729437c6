"""What failed in a run, by cause. Every failed attempt is counted under one, and each cause has tasks to look at."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import scan
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.provenance import parameters_of
from gpuflow.analysis.vocabulary import FAILED_STATUSES, counted, listed
from gpuflow.records import Row, json_object

#: What differs between tasks that fail alike: quoted values, paths, and words with digits. An exit code is a cause.
_PARTICULARS = re.compile(
    r"(?P<kept>^[\w.]+:|(?:exit (?:code|status)|signal|Errno) -?\d+)"
    r"""|'[^']*'|"[^"]*"|(?<!\S)\S*/\S*|\b\w*\d[\w.,]*(?: [kMGT]i?B\b)?"""
)
_ERROR_TYPE = re.compile(r"[\w.]*")
#: Beyond this many wordings of one type of error, the rarer make one cause. These keep a report to a few megabytes.
_MOST_WORDINGS = 40
_MOST_EXAMPLES = 20
_VERBS = {"oom": "ran out of memory", "error": "failed"}


@dataclass(frozen=True)
class FailedTask:
    """It stands for the attempts of its function that have the same message."""

    key: str | None
    function: str
    error: str | None
    attempts: int
    arguments: str
    files: str


@dataclass(frozen=True)
class FailureCause:
    status: str
    functions: list[str]
    attempts: int
    #: How many of them finished when run again.
    recovered: int
    examples: list[FailedTask]
    is_miscellaneous: bool

    @property
    def headline(self) -> str:
        verb = _VERBS.get(self.status) or ("was lost" if self.attempts == 1 else "were lost")
        how = " with other such errors" if self.is_miscellaneous else ""
        return f"{counted(self.attempts, 'attempt')} of {listed(self.functions)} {verb}{how}."

    @property
    def recovery(self) -> str:
        return f"{self.recovered:,} finished when run again." if self.recovered else ""

    @property
    def unquoted(self) -> int:
        return self.attempts - sum(example.attempts for example in self.examples)


@dataclass(frozen=True)
class Failures:
    #: What ended the script, with its traceback.
    script_error: str | None
    #: Those that cost the most results first.
    causes: list[FailureCause]


@dataclass
class _SameMessage:
    status: str
    function: str
    error: str | None
    key: str | None
    attempts: int = 0
    recovered: int = 0


@dataclass
class _Group:
    messages: list[_SameMessage] = field(default_factory=list)
    is_miscellaneous: bool = False

    @property
    def weight(self) -> tuple[int, int]:
        attempts = sum(each.attempts for each in self.messages)
        return attempts - sum(each.recovered for each in self.messages), attempts

    def quoted(self) -> list[_SameMessage]:
        """The commonest message of each function, and then the commonest of the others."""
        ranked = sorted(self.messages, key=lambda each: -each.attempts)
        leading = {each.function: each for each in reversed(ranked)}
        return sorted(ranked, key=lambda each: each is not leading[each.function])[: max(_MOST_EXAMPLES, len(leading))]


def failures_of(run: RecordedRun) -> Failures:
    """The run must have been loaded with the columns `key` and `error`."""
    ends = run.events_named("run_ended")
    script_error = json_object(ends[-1]["extra"]).get("error") if ends else None
    groups = sorted(_by_cause(_messages(run)), key=lambda group: group.weight, reverse=True)
    quoted = [group.quoted() for group in groups]
    rows = _rows_of(run, [message.key for messages in quoted for message in messages])
    causes = [
        FailureCause(
            status=messages[0].status,
            functions=list(dict.fromkeys(each.function for each in messages)),
            attempts=group.weight[1],
            recovered=group.weight[1] - group.weight[0],
            examples=[_example(each, rows.get((each.key, each.error))) for each in messages],
            is_miscellaneous=group.is_miscellaneous,
        )
        for group, messages in zip(groups, quoted, strict=True)
    ]
    return Failures(script_error and str(script_error), causes)


def _messages(run: RecordedRun) -> Iterable[_SameMessage]:
    attempts = run.attempts
    if not len(failed := attempts[attempts.has_failed]):
        return []
    has_recovered = attempts.has_recovered[attempts.has_failed]
    keys, errors = (failed.column(name).to_pylist() for name in ("key", "error"))
    found: dict[object, _SameMessage] = {}
    # A task that never finished is the better example.
    for row in np.argsort(has_recovered, kind="stable").tolist():
        same = str(failed.status.at(row)), str(failed.function.at(row)), errors[row]
        message = found.get(same) or found.setdefault(same, _SameMessage(*same, keys[row]))
        message.attempts += 1
        message.recovered += bool(has_recovered[row])
    return found.values()


def _by_cause(messages: Iterable[_SameMessage]) -> list[_Group]:
    by_wording: dict[tuple[str, str], _Group] = defaultdict(_Group)
    for message in messages:
        by_wording[message.status, _wording(message.error or "")].messages.append(message)
    kept: Counter[tuple[str, str]] = Counter()
    groups: dict[object, _Group] = {}
    for (status, wording), group in sorted(by_wording.items(), key=lambda item: item[1].weight, reverse=True):
        of_type = status, _ERROR_TYPE.findall(wording)[0]
        kept[of_type] += 1
        if kept[of_type] <= _MOST_WORDINGS:
            groups[status, wording] = group
        else:
            groups.setdefault((of_type,), _Group(is_miscellaneous=True)).messages += group.messages
    return list(groups.values())


def _wording(error: str) -> str:
    """A program's error ends with its output, whose last line is the likeliest to give the cause."""
    lines = error.strip().splitlines()
    return _PARTICULARS.sub(lambda found: found["kept"] or "*", "\n".join(lines[:1] + lines[1:][-1:]))


def _rows_of(run: RecordedRun, keys: Sequence[str | None]) -> dict[tuple[str | None, str | None], Row]:
    """Arguments and files are too large to load for every attempt."""
    if not keys:
        return {}
    wanted = pc.field("key").isin(pa.array(keys, pa.string())) & pc.field("status").isin(FAILED_STATUSES)
    names = ["key", "error", "status", "features", "input_files"]
    columns = scan(run.store, "attempts", run.run_id, names, encoded=(), reduce=lambda rows: rows.filter(wanted))
    return {(row["key"], row["error"]): row for row in pa.table(columns).to_pylist()}


def _example(message: _SameMessage, row: Row | None) -> FailedTask:
    features = pa.chunked_array([[row and row["features"]]], pa.string())
    arguments = ", ".join(f"{name}={value}" for name, value in parameters_of(features).items())
    paths = [file["path"] for file in (row and row["input_files"]) or () if file["path"]]
    return FailedTask(message.key, message.function, message.error, message.attempts, arguments, listed(paths, 5))
