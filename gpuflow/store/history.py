"""The recent attempts of each kind, from which the models are rebuilt.

A store may hold millions of attempts. A first pass reads only what is needed to choose among them, and a second reads
the row groups that hold the chosen.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpuflow.records import ATTEMPTS, Row, json_object, known_members
from gpuflow.store.conversion import storable_text
from gpuflow.store.layout import Layout, StorePath
from gpuflow.store.reading import Snapshot, consult

#: The attempts whose peak, or its lower bound, says what the task needs.
_STATUSES = ("ok", "oom", "restarted")
_CHOOSING_COLUMNS = ["run_id", "backend", "kind", "status", "ended_at"]
_SCHEMA = pa.schema(
    ATTEMPTS.field(name)
    for name in (
        "run_id",
        "kind_version",
        "device_id",
        "features",
        "status",
        "peak_bytes",
        "peak_method",
        "peak_is_lower_bound",
        "host_peak_bytes",
        "output_bytes",
        "duration_s",
        "concurrency",
        "energy_j",
        "usage",
        "extra",
    )
)
#: An attempt that may be chosen. `source` counts the snapshot's parts and then its unsealed tables.
_CANDIDATE = np.dtype([("kind", "i4"), ("ended_us", "i8"), ("source", "i4"), ("group", "i4"), ("row", "i4")])
#: Candidates are cut down to the latest whenever this many wait, which bounds the memory.
_PRUNE_ROWS = 250_000


class History:
    """Rows stay in Arrow until their kind is asked for."""

    def __init__(self, rows: pa.Table, spans: dict[tuple[str, str], tuple[int, int]]) -> None:
        self._rows = rows
        self._spans = spans
        #: Nextflow puts its workflows before a process's name. `MAIN:ALIGN` also informs the rule `ALIGN`.
        self._qualified: dict[tuple[str, str], list[tuple[int, int]]] = {}
        for (backend, kind), span in spans.items():
            if ":" in kind and "imported" in rows["peak_method"].slice(*span).to_pylist():
                self._qualified.setdefault((backend, kind.rpartition(":")[2]), []).append(span)

    def kinds(self) -> list[tuple[str, str]]:
        """Each back end and kind for which `rows` has something."""
        return [*(short for short in self._qualified if short not in self._spans), *self._spans]

    def rows(self, backend: str, kind: str) -> list[Row]:
        """Oldest first. `features` and `extra` are dicts, and `usage` is a list of (t_s, bytes) or None."""
        kind = storable_text(kind)
        spans = [*self._qualified.get((backend, kind), ()), self._spans.get((backend, kind), (0, 0))]
        rows: list[Row] = [row for span in spans for row in self._rows.slice(*span).to_pylist()]
        for row in rows:
            row["features"] = known_members(row["features"])
            row["extra"] = json_object(row["extra"])
            if row["usage"] is not None:
                row["usage"] = [(point["t_s"], point["bytes"]) for point in row["usage"]]
        return rows


def recent_attempts(store: StorePath, *, per_kind: int = 500, ignore_runs: Collection[str] = ()) -> History:
    """The latest attempts of each kind that ended `ok`, `oom` or `restarted`. Those without a time count as oldest.

    `ignore_runs` holds run ids or their starts. A store that does not exist yet has an empty history.
    """
    if not os.path.isdir(Layout.at(store).tables):
        return History(_SCHEMA.empty_table(), {})
    return consult(store, "attempts", lambda snapshot: _Selection(snapshot, per_kind, ignore_runs).history())


class _Selection:
    def __init__(self, snapshot: Snapshot, per_kind: int, ignore_runs: Collection[str]) -> None:
        self._snapshot = snapshot
        self._per_kind = per_kind
        self._ignored = tuple(storable_text(run) for run in ignore_runs if run)
        self._kind_numbers: dict[tuple[str, str], int] = {}

    def history(self) -> History:
        rows, chosen = self._fetch(self._choose())
        order = _by_kind_and_time(chosen)
        numbers, starts, counts = np.unique(chosen["kind"][order], return_index=True, return_counts=True)
        kinds = list(self._kind_numbers)
        spans = {kinds[n]: (int(start), int(count)) for n, start, count in zip(numbers, starts, counts, strict=True)}
        return History(rows.take(order), spans)

    def _choose(self) -> NDArray[np.void]:
        chosen = np.empty(0, _CANDIDATE)
        waiting: list[NDArray[np.void]] = []
        waiting_rows = 0
        for candidates in self._all_candidates():
            waiting.append(candidates)
            waiting_rows += len(candidates)
            if waiting_rows >= max(_PRUNE_ROWS, len(chosen)):
                chosen, waiting, waiting_rows = self._latest(np.concatenate([chosen, *waiting])), [], 0
        return self._latest(np.concatenate([chosen, *waiting]))

    def _all_candidates(self) -> Iterator[NDArray[np.void]]:
        parts = self._snapshot.parts
        for source, path in enumerate(parts):
            yield from self._snapshot.from_part(path, partial(self._candidates_in_part, source))
        for source, rows in enumerate(self._snapshot.unsealed, start=len(parts)):
            yield self._candidates(rows, source, group=0)

    def _candidates_in_part(self, source: int, part: pq.ParquetFile) -> Iterator[NDArray[np.void]]:
        for group in range(part.num_row_groups):
            yield self._candidates(part.read_row_group(group, _CHOOSING_COLUMNS, use_threads=False), source, group)

    def _candidates(self, rows: pa.Table, source: int, group: int) -> NDArray[np.void]:
        useful = pc.is_in(rows["status"], pa.array(_STATUSES))
        useful = pc.and_(useful, pc.and_(rows["backend"].is_valid(), rows["kind"].is_valid()))
        for run in self._ignored:
            useful = pc.and_not(useful, pc.starts_with(rows["run_id"], run).fill_null(False))
        positions = np.flatnonzero(useful.to_numpy())
        rows = rows.select(["backend", "kind", "ended_at"]).filter(useful)
        candidates = np.empty(len(positions), _CANDIDATE)
        candidates["kind"] = self._number_kinds(rows)
        candidates["ended_us"] = rows["ended_at"].cast(pa.int64()).fill_null(np.iinfo(np.int64).min).to_numpy()
        candidates["source"], candidates["group"], candidates["row"] = source, group, positions
        return self._latest(candidates)

    def _number_kinds(self, rows: pa.Table) -> NDArray[np.int32]:
        backends, kinds = (rows[name].combine_chunks().dictionary_encode() for name in ("backend", "kind"))
        backend_names, kind_names = backends.dictionary.to_pylist(), kinds.dictionary.to_pylist()
        pair_codes = backends.indices.to_numpy().astype(np.int64) * len(kind_names) + kinds.indices.to_numpy()
        codes, code_of_row = np.unique(pair_codes, return_inverse=True)
        pairs = [
            (backend_names[code // len(kind_names)], kind_names[code % len(kind_names)]) for code in codes.tolist()
        ]
        numbers = [self._kind_numbers.setdefault(pair, len(self._kind_numbers)) for pair in pairs]
        return np.array(numbers, np.int32)[code_of_row]

    def _latest(self, candidates: NDArray[np.void]) -> NDArray[np.void]:
        """At most `per_kind` of each kind, still in the order of the files."""
        order = _by_kind_and_time(candidates)
        kinds = candidates["kind"][order]
        places_from_last = np.cumsum(np.bincount(kinds))[kinds] - np.arange(len(kinds))
        return candidates.take(np.sort(order[places_from_last <= self._per_kind]))

    def _fetch(self, chosen: NDArray[np.void]) -> tuple[pa.Table, NDArray[np.void]]:
        """The rows of the chosen, and those of the chosen whose part proved readable."""
        parts, unsealed = self._snapshot.parts, self._snapshot.unsealed
        pieces, found = [_SCHEMA.empty_table()], [chosen[:0]]
        for source, wanted in _split(chosen, "source"):
            if source < len(parts):
                rows = self._snapshot.from_part(parts[source], partial(_rows_in_part, wanted))
            else:
                rows = [unsealed[source - len(parts)].select(_SCHEMA.names).take(wanted["row"].copy())]
            if rows:
                pieces += rows
                found.append(wanted)
        return pa.concat_tables(pieces), np.concatenate(found)


def _rows_in_part(wanted: NDArray[np.void], part: pq.ParquetFile) -> Iterator[pa.Table]:
    for group, in_group in _split(wanted, "group"):
        yield part.read_row_group(group, _SCHEMA.names).take(in_group["row"].copy()).cast(_SCHEMA)


def _by_kind_and_time(candidates: NDArray[np.void]) -> NDArray[np.intp]:
    return np.lexsort((candidates["ended_us"], candidates["kind"]))


def _split(candidates: NDArray[np.void], field: str) -> Iterable[tuple[int, NDArray[np.void]]]:
    """Runs of equal values in a field by which the candidates are sorted."""
    values, starts = np.unique(candidates[field], return_index=True)
    return zip(values.tolist(), np.split(candidates, starts)[1:], strict=True)
