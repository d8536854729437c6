"""From a result or a file back to the code, inputs, parameters and versions that made it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from gpuflow.analysis.attempts import NAMING_COLUMNS, as_stored, named, run_with
from gpuflow.analysis.columns import Labels, Positions, floats
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.provenance import FileVersion, ParameterValues, WriteIndex, files_in, parameters_of
from gpuflow.analysis.runs import RunIndex, RunInfo
from gpuflow.analysis.vocabulary import UNNAMED
from gpuflow.errors import InputError
from gpuflow.records import Row, json_object
from gpuflow.store import read, resolve_run
from gpuflow.store.layout import StorePath

#: A result may rest on millions. The steps count them all.
MAX_ATTEMPTS = 1000
_COLUMNS = (
    *NAMING_COLUMNS,
    *("run_id", "kind_version", "code_hash", "features", "status", "started_at", "ended_at", "extra"),
    *("dependencies", "input_files", "output_files"),
)


@dataclass(frozen=True)
class LineageStep:
    """The attempts of one version of one function, in one run."""

    function: str
    run_id: str
    #: The fewest links from one of them to the result.
    depth: int
    attempts: int
    code_hash: str | None
    #: Of the nearest attempt, if it is an external program.
    command: list[str] | None
    parameters: dict[str, ParameterValues]


@dataclass(frozen=True)
class Lineage:
    #: The attempt that gave the result, and how many the name might have meant.
    result: Row
    candidates: int
    file: FileVersion | None
    steps: list[LineageStep]
    #: Files that were read, and that no recorded attempt wrote.
    inputs: list[FileVersion]
    runs: list[RunInfo]
    attempt_count: int
    #: The nearest `MAX_ATTEMPTS`, each with `made_from`: the attempts whose results or files it read.
    attempts: list[Row]
    #: Dependencies whose records are not in the store.
    missing_attempts: int


def trace(store: StorePath, run: str | None, name: str | None) -> Lineage:
    """`name` is a file that an attempt wrote, or names a task as in `explain`. None stands for the last result."""
    run_id, writes = resolve_run(store, run), WriteIndex(read(store, columns=WriteIndex.COLUMNS))
    write = writes.latest(name, run and run_id) if name else None
    if write:
        run_id = write.run_id
    elif name is not None:
        run_id = _run_with_task(store, run, name)
    graph = _AttemptGraph(store, run_id, writes)
    is_meant = Labels.of(graph.table["run_id"]).is_in(run_id)
    if name is not None:
        is_meant &= named(graph.table, write.attempt_id if write else name)
    if not is_meant.any():
        raise InputError(f"run {run_id} has no attempts")
    candidates = np.flatnonzero(is_meant)
    is_ok = Labels.of(graph.table["status"]).is_in("ok")[candidates]
    result = int(candidates[np.lexsort((np.nan_to_num(floats(graph.table["ended_at"])[candidates]), is_ok))[-1]])

    depths = dijkstra(graph.links, indices=result, unweighted=True)
    is_ancestor = np.isfinite(depths)
    ancestors = np.argsort(depths, kind="stable")[: is_ancestor.sum()]
    attempts = graph.rows(ancestors[:MAX_ATTEMPTS])
    steps = _steps(graph.table, ancestors, depths[ancestors].astype(int))
    index = RunIndex(store)
    return Lineage(
        result=attempts[0],
        candidates=len(pc.unique(graph.table["key"].take(candidates))) if name else 1,
        file=write.file if write else None,
        steps=steps,
        inputs=sorted({file for row, file in graph.inputs if is_ancestor[row]}, key=lambda file: file.path),
        runs=[index.info(run_id) for run_id in dict.fromkeys(step.run_id for step in steps)],
        attempt_count=len(ancestors),
        attempts=attempts,
        missing_attempts=int(is_ancestor[graph.missing].sum()),
    )


def _run_with_task(store: StorePath, run: str | None, name: str) -> str:
    try:
        return run_with(store, run, name)
    except InputError:
        where = f"the store {store}" if run is None else f"run {resolve_run(store, run)}"
        files = files_in(read(store, columns=["input_files"])["input_files"])
        if any(f"/{file.path}".endswith("/" + as_stored(name).removeprefix("./")) for _, file in files):
            raise InputError(f"{name!r} was read, but no attempt that succeeded in {where} wrote it") from None
        raise InputError(f"{where} has no output file, attempt, key or function like {name!r}") from None


class _AttemptGraph:
    """The attempts of a run and of the runs whose files it read, each linked to those it was made from."""

    def __init__(self, store: StorePath, run_id: str, writes: WriteIndex) -> None:
        #: Files that no recorded attempt wrote, each with the row that read it.
        self.inputs: list[tuple[int, FileVersion]] = []
        tables: list[pa.Table] = []
        readers, writer_ids, run_ids = [], [], [run_id]
        for next_run_id in run_ids:  # grows as files lead to earlier runs
            offset = sum(map(len, tables))
            tables.append(table := RecordedRun(store, next_run_id).read("attempts", _COLUMNS))
            started_s = floats(table["started_at"])
            for row, file in files_in(table["input_files"]):
                if write := writes.source_of(file, started_s[row]):
                    readers.append(offset + row)
                    writer_ids.append(write.attempt_id)
                    if write.run_id not in run_ids:
                        run_ids.append(write.run_id)
                else:
                    self.inputs.append((offset + row, file))
        self.table = pa.concat_tables(tables)

        size, dependencies = len(self.table), self.table["dependencies"]
        counts = np.nan_to_num(floats(pc.list_value_length(dependencies))).astype(int)
        users = np.concatenate([np.repeat(np.arange(size), counts), np.array(readers, dtype=int)])
        ids = pa.chunked_array([*pc.list_flatten(dependencies).chunks, pa.array(writer_ids, pa.string())])
        sources = floats(pc.index_in(ids, value_set=self.table["attempt_id"].combine_chunks()))
        is_found = ~np.isnan(sources)
        #: A row for each of its dependencies that has no record.
        self.missing: Positions = users[~is_found]
        ends = (users[is_found].astype(np.int32), sources[is_found].astype(np.int32))
        self.links = csr_array((np.ones(is_found.sum()), ends), shape=(size, size))

    def rows(self, positions: Positions) -> list[Row]:
        rows: list[Row] = self.table.drop_columns(["dependencies"]).take(positions).to_pylist()
        ids, links = self.table["attempt_id"].combine_chunks(), self.links
        for position, row in zip(positions.tolist(), rows, strict=True):
            sources = links.indices[links.indptr[position] : links.indptr[position + 1]]
            row.update(
                function=row["function"] or UNNAMED,
                features=json_object(row["features"]),
                extra=json_object(row["extra"]),
                made_from=ids.take(sources).to_pylist(),
            )
        return rows


def _steps(table: pa.Table, ancestors: Positions, depths: Positions) -> list[LineageStep]:
    """`ancestors` has the nearest first, and so has the answer."""
    identity = ["run_id", "function", "code_hash"]
    numbered = table.select(identity).take(ancestors).append_column("rank", pa.array(np.arange(len(ancestors))))
    groups = numbered.group_by(identity, use_threads=False).aggregate([("rank", "list")])
    features, steps = table["features"].combine_chunks(), []
    for group, ranks in zip(groups.select(identity).to_pylist(), groups["rank_list"], strict=True):
        members = ranks.values.to_numpy()
        command = json_object(table["extra"][int(ancestors[members.min()])].as_py()).get("command")
        steps.append(
            LineageStep(
                function=group["function"] or UNNAMED,
                run_id=group["run_id"],
                depth=int(depths[members.min()]),
                attempts=len(members),
                code_hash=group["code_hash"],
                command=list(map(str, command)) if isinstance(command, list) else None,
                parameters=parameters_of(features.take(ancestors[members])),
            )
        )
    return sorted(steps, key=lambda step: (step.depth, step.function))
