"""From a result or a file back to the code, inputs, parameters and versions that made it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.ancestry import AttemptGraph
from gpuflow.analysis.attempts import NAMING_COLUMNS, as_stored, named, run_with
from gpuflow.analysis.columns import Labels, Positions, floats
from gpuflow.analysis.provenance import FileVersion, ParameterValues, files_in, parameters_of
from gpuflow.analysis.runs import RunIndex, RunInfo
from gpuflow.analysis.vocabulary import UNNAMED
from gpuflow.analysis.writes import FileUse, WriteIndex, has_changed_since, joined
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
    #: The nearest `MAX_ATTEMPTS`, each with `made_from`: up to as many whose results or files it read.
    attempts: list[Row]
    #: Dependencies whose records are not in the store.
    missing_attempts: int
    #: How many attempts wrote `file`, of which `result` was the last.
    writers: int
    #: The file that now lies at that path is not what they left.
    has_changed: bool


def trace(store: StorePath, run: str | None, name: str | None) -> Lineage:
    """`name` is a file or folder that attempts wrote, or a task as in `explain`. None stands for the last result."""
    index = WriteIndex(read(store, columns=WriteIndex.COLUMNS))
    run_id, file, writes = _look_up(store, run, name, index)
    graph = AttemptGraph(store, [write.run_id for write in writes] or [run_id], index, _COLUMNS)
    table = graph.table
    if writes:
        is_meant = pc.is_in(table["attempt_id"], pa.array([write.attempt_id for write in writes])).to_numpy()
    else:
        is_meant = Labels.of(table["run_id"]).is_in(run_id) & (name is None or named(table, name))
    if not is_meant.any():
        raise InputError(f"run {run_id} has no attempts")
    candidates = np.flatnonzero(is_meant)
    is_ok = Labels.of(table["status"]).is_in("ok")[candidates]
    result = int(candidates[np.lexsort((np.nan_to_num(floats(table["ended_at"])[candidates]), is_ok))[-1]])

    depths, sources = graph.depths_from(candidates if writes else np.array([result]))
    is_ancestor = np.isfinite(depths)
    ancestors = np.lexsort((np.arange(len(table)) != result, depths))[: is_ancestor.sum()]
    attempts = _rows(graph, ancestors[:MAX_ATTEMPTS])
    steps = _steps(table, ancestors, depths[ancestors].astype(int))
    runs = RunIndex(store)
    return Lineage(
        result=attempts[0],
        candidates=len(pc.unique(table["key"].take(candidates))) if name and not writes else 1,
        file=file,
        steps=steps,
        inputs=sorted({source.file for source in sources if source.is_input}, key=lambda each: (each.path, str(each))),
        runs=[runs.info(run_id) for run_id in dict.fromkeys(step.run_id for step in steps)],
        attempt_count=len(ancestors),
        attempts=attempts,
        missing_attempts=int(is_ancestor[graph.missing].sum()),
        writers=len(candidates) if writes else 0,
        has_changed=file is not None and file.path == writes[-1].file.path and has_changed_since(writes),
    )


def _look_up(
    store: StorePath, run: str | None, name: str | None, index: WriteIndex
) -> tuple[str, FileVersion | None, list[FileUse]]:
    """A file comes before a task of that name, and that before a folder."""
    run_id = resolve_run(store, run)
    if name is None:
        return run_id, None, []
    if name and (writes := index.of_file(name, run and run_id)):
        return run_id, joined(writes), writes
    try:
        return _run_with_task(store, run, name), None, []
    except InputError:
        if not (name and (found := index.in_folder(name, run and run_id))):
            raise
    folder, writes = found
    return run_id, FileVersion(folder, None, joined(writes).mtime), writes


def _run_with_task(store: StorePath, run: str | None, name: str) -> str:
    try:
        return run_with(store, run, name)
    except InputError:
        where = f"the store {store}" if run is None else f"run {resolve_run(store, run)}"
        files = files_in(read(store, columns=["input_files"])["input_files"])
        if any(f"/{file.path}".endswith("/" + as_stored(name).removeprefix("./").strip("/")) for _, file in files):
            raise InputError(f"{name!r} was read, but no attempt that succeeded in {where} wrote it") from None
        raise InputError(f"{where} has no output file, attempt, key or function like {name!r}") from None


def _rows(graph: AttemptGraph, positions: Positions) -> list[Row]:
    rows: list[Row] = graph.table.drop_columns(["dependencies"]).take(positions).to_pylist()
    for position, row in zip(positions.tolist(), rows, strict=True):
        row.update(
            function=row["function"] or UNNAMED,
            features=json_object(row["features"]),
            extra=json_object(row["extra"]),
            made_from=graph.made_from(position, MAX_ATTEMPTS),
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
