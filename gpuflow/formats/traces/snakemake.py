"""The files that Snakemake's `benchmark:` directive writes, plain or extended, as TSV or as JSON lines."""

import ast
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from gpuflow.formats.columns import TaskTable
from gpuflow.formats.quantities import BINARY_SIZES, LARGEST
from gpuflow.formats.traces import TracedTask, rows_from

SOURCE = "snakemake"

#: Snakemake's MB.
_MIB = 2**20
_PARSING_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def is_header(labels: Collection[str]) -> bool:
    return "s" in labels and ("hms" in labels or "maxrss" in labels)


def read(table: TaskTable) -> list[TracedTask]:
    records = rows_from(
        rule=table.texts(table.first_of("rulename", "rule")),
        seconds=table.seconds("s"),
        cpu=table.seconds("cputime"),
        **{name: table.sizes(name, BINARY_SIZES, bare=_MIB) for name in ("maxrss", "maxvms", "maxuss", "maxpss")},
        **{name: map(_mapping, table.cells(name)) for name in ("wildcards", "params", "inputsizemb")},
    )
    tasks = []
    for record in records:
        wildcards = record["wildcards"]
        # Named as the executor plugin names them.
        params = {f"params.{name}" if name in wildcards else name: value for name, value in record["params"].items()}
        files = [
            {"path": file, "size": round(size * _MIB), "mtime": None}
            for file, size in record["inputsizemb"].items()
            if isinstance(size, int | float) and 0 <= size * _MIB < LARGEST
        ]
        row = {
            "kind": record["rule"],
            "backend": "host",
            # Snakemake keeps no benchmark of a job that failed.
            "status": "ok",
            "duration_s": record["seconds"],
            "peak_bytes": record["maxrss"] or None,
            "features": wildcards | params,
            "input_files": files or None,
        }
        figures = [record[name] for name in ("seconds", "cpu", "maxrss", "maxvms", "maxuss", "maxpss")]
        tasks.append(TracedTask(row, (figures, wildcards)))
    return tasks


def _mapping(cell: object) -> dict[str, Any]:
    """A dict as JSON gave it or as Python prints it, without the values that are not literals."""
    if isinstance(cell, dict):
        return cell
    found = {}
    if isinstance(cell, str):
        with suppress(*_PARSING_ERRORS), warnings.catch_warnings(action="ignore"):
            printed = ast.parse(re.sub(r"(?<=: )<[^<>]*(<\w+>[^<>]*)*>", "None", cell), mode="eval").body
            for name, value in zip(printed.keys, printed.values, strict=True) if isinstance(printed, ast.Dict) else ():
                with suppress(*_PARSING_ERRORS):
                    found[str(ast.literal_eval(name or ""))] = ast.literal_eval(value)
    return found
