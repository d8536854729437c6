"""Other tools' records of their tasks, with a module for each format. `docs/reference/formats.md` describes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuflow.records import Row


@dataclass(slots=True)
class TracedTask:
    #: Columns of `attempts`. Its `kind` and `backend` are None if the file does not say, and nothing is redacted yet.
    row: Row
    #: What tells it from any other task in any file, however that was saved. None if nothing does.
    identity: object = None
    #: The positions in the trace of the tasks that it waited for.
    parents: list[int] = field(default_factory=list)
    #: The columns that differ as a GPU's history, if the file measured its GPU beside its RAM.
    on_gpu: Row | None = None


@dataclass
class Trace:
    #: As in `runs.source`.
    source: str
    tasks: list[TracedTask]


def rows_from(**columns: Iterable[object]) -> list[Row]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
