"""A run's attempts, column by column since there may be millions, and finding those that a user means."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import Floats, Labels, Mask, Positions, flags, floats, scan
from gpuflow.analysis.vocabulary import FAILED_STATUSES, UNNAMED
from gpuflow.errors import InputError
from gpuflow.records import Row
from gpuflow.store import read, resolve_run
from gpuflow.store.layout import StorePath

_LABELS = ("function", "kind", "backend", "device_id", "status", "wait_reason", "peak_method", "energy_method")
_NUMBERS = (
    *("ready_at", "started_at", "ended_at", "duration_s", "stalled_s", "concurrency", "energy_j"),
    *("predicted_bytes", "final_lease_bytes", "peak_bytes"),
)
#: Numbers in `extra` that few attempts have, and those that most may have.
_RARE_IN_EXTRA = (
    *("declared_bytes", "overflow_bytes", "fetch_s", "unspill_s"),
    *("unmetered_bytes", "threads", "snakemake_attempt"),
)
_COMMON_IN_EXTRA = ("cpu_s", "cpu_wait_s")
#: What a user may call a task by, the most specific first.
NAMING_COLUMNS = ("attempt_id", "key", "function", "kind")
#: What tables add to a function's name.
_REMARKS = re.compile(r"( \((new|gone|(never|not) started|cuda|host|(GPU|host) memory)\))+$")


@dataclass(frozen=True)
class Attempts:
    """Fields are named after the store's columns. Times are seconds since the epoch."""

    #: The columns that were asked for, as they are stored, and `several_devices`: the `extra` of an attempt that had
    #: more than one. A selection shares the table, and `positions` says which of its rows are selected.
    table: pa.Table
    positions: Positions
    function: Labels
    kind: Labels
    backend: Labels
    device_id: Labels
    status: Labels
    wait_reason: Labels
    peak_method: Labels
    energy_method: Labels
    started_at: Floats
    ended_at: Floats
    ready_at: Floats
    duration_s: Floats
    stalled_s: Floats
    concurrency: Floats
    energy_j: Floats
    predicted_bytes: Floats
    final_lease_bytes: Floats
    peak_bytes: Floats
    peak_is_lower_bound: Mask
    #: From `extra`.
    declared_bytes: Floats
    overflow_bytes: Floats
    fetch_s: Floats
    unspill_s: Floats
    unmetered_bytes: Floats
    threads: Floats
    snakemake_attempt: Floats
    cpu_s: Floats
    cpu_wait_s: Floats

    @classmethod
    def load(cls, store: StorePath, run_id: str, also: Sequence[str] = ()) -> "Attempts":
        """`also` names the columns of `table`."""

        def reduce(rows: pa.Table) -> pa.Table:
            # One pass finds the few rows that the others need to look at.
            rare = _where_matching(rows["extra"], f'"(devices|{"|".join(_RARE_IN_EXTRA)})":')
            for names, texts in ((_RARE_IN_EXTRA, rare), (_COMMON_IN_EXTRA, rows["extra"])):
                for name in names:
                    rows = rows.append_column(name, _number_in(texts, name))
            rows = rows.append_column("several_devices", _where_matching(rare, '"devices":').dictionary_encode())
            return rows if "extra" in also else rows.drop_columns("extra")

        names = list(dict.fromkeys(["peak_is_lower_bound", "extra", *_LABELS, *_NUMBERS, *also]))
        columns = scan(store, "attempts", run_id, names, encoded=set(_LABELS).difference(also), reduce=reduce)
        table = pa.table({name: columns[name] for name in ("several_devices", *also)})
        labels = {name: Labels.of(columns.pop(name)) for name in _LABELS}
        labels["function"] = Labels(labels["function"].codes, [name or UNNAMED for name in labels["function"].names])
        numbers = {name: floats(columns.pop(name)) for name in (*_NUMBERS, *_RARE_IN_EXTRA, *_COMMON_IN_EXTRA)}
        values: dict[str, Any] = {**labels, **numbers}
        return cls(table, np.arange(len(table)), peak_is_lower_bound=flags(columns["peak_is_lower_bound"]), **values)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Mask | Positions) -> "Attempts":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Attempts(self.table, *(getattr(self, field.name)[rows] for field in fields(self)[1:]))

    def column(self, name: str) -> pa.ChunkedArray:
        return self.table[name].take(self.positions)

    def rows(self) -> list[Row]:
        """Of `table`, which must have `function`. For a few attempts only."""
        table = self.table.drop_columns("several_devices")
        rows = [table.slice(position, 1).to_pylist()[0] for position in self.positions.tolist()]
        return [row | {"function": row["function"] or UNNAMED} for row in rows]

    def by_function(self) -> Iterator[tuple[str, str | None, "Attempts"]]:
        """And by back end, so that host and GPU figures are never pooled."""
        for function, of_function in self.function.groups():
            for backend, rows in self.backend[of_function].groups():
                yield str(function), backend, self[of_function[rows]]

    @property
    def has_failed(self) -> Mask:
        return self.status.is_in(*FAILED_STATUSES)

    @property
    def has_recovered(self) -> Mask:
        """Whether an attempt that did not finish has another, of the same `key` in `table`, that did."""
        is_ok, has_recovered = self.status.is_in("ok"), np.zeros(len(self), bool)
        keys = self.column("key")
        unfinished = keys.filter(~is_ok)
        # The unfinished are the few, so they make the first hash table.
        recovered = keys.filter(is_ok & flags(pc.is_in(keys, unfinished.drop_null())))
        has_recovered[~is_ok] = flags(pc.is_in(unfinished, recovered))
        return has_recovered

    @property
    def is_too_low(self) -> Mask:
        return self.peak_bytes > self.predicted_bytes

    @property
    def waited_s(self) -> Floats:
        """Two clocks are compared, the scheduler's and a worker's, so a brief wait can come out below zero."""
        return np.maximum(self.started_at - self.ready_at, 0)


def _where_matching(texts: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _number_in(objects: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    found = pc.extract_regex(objects, rf'"{name}": ?(?P<number>[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)')
    return pc.struct_field(found, "number").cast(pa.float64())


def as_stored(text: str) -> str:
    """An argument need not be valid UTF-8, but what is stored is."""
    return os.fsencode(text).decode(errors="replace")


def named(table: pa.Table, name: str, *, whole_only: bool = False) -> Mask:
    """The rows with that attempt id, key, function or kind, or else those whose key or function has it as a part."""
    name = as_stored(name)
    for column, whole in itertools.product(NAMING_COLUMNS, dict.fromkeys([name, _REMARKS.sub("", name)])):
        if (found := flags(pc.equal(table[column], whole))).any():
            return found
    # A function's call or line alone, a kind without its hash, and a name whose middle a table has left out.
    part = ".*".join(map(re.escape, name.split("…")))
    patterns = {"function": f"(^|[@+]){part}($|[@+])", "kind": f"^{part}(-[0-9a-f]{{6}})?$"}
    for column, pattern in (patterns | ({"key": f"^{part}$"} if "…" in name else {})).items():
        matching = [each for each in pc.unique(table[column]).to_pylist() if each and re.search(pattern, each)]
        if name and matching:
            return flags(pc.is_in(table[column], pa.array(matching)))
    # A shell strips the quotes within ('x', 0), and people leave out its space.
    bare = "".join(character for character in name if character not in "'\" ")
    if whole_only or not bare:
        return found
    keys = table["key"]
    for character in "'\" ":
        keys = pc.replace_substring(keys, character, "")
    found = flags(pc.equal(keys, bare))
    return found if found.any() else flags(pc.match_substring(keys, bare))


def kind_named(store: StorePath, name: str) -> str:
    """The kind that a task's name stands for: of several, the one with the highest peak. Else the name as it is."""
    kinds = pc.unique(read(store, columns=["kind"])["kind"]).drop_null().to_pylist()
    if any(name.casefold() in kind.casefold() for kind in kinds):
        return name
    table = read(store, columns=[*NAMING_COLUMNS, "peak_bytes"])
    if not len(rows := np.flatnonzero(named(table, name))):
        return name
    return table["kind"][rows[np.argmax(np.nan_to_num(floats(table["peak_bytes"])[rows]))]].as_py() or name


def run_with(store: StorePath, run: str | None, name: str) -> str:
    """The run in which to look for a task: the one given, or else the latest that has it."""
    run_id = resolve_run(store, run)
    if named(read(store, run=run_id, columns=NAMING_COLUMNS), name, whole_only=run is None).any():
        return run_id
    if run is None:
        table = read(store, columns=["run_id", "started_at", *NAMING_COLUMNS])
        if len(rows := np.flatnonzero(named(table, name))):
            latest = rows[np.argmax(np.nan_to_num(floats(table["started_at"])[rows]))]
            return Labels.of(table["run_id"]).at(latest) or run_id
    where = f"the store {store}" if run is None else f"run {run_id}"
    raise InputError(f"{where} has no attempt, key or function like {name!r}; `gpuflow show` lists a run's functions")
