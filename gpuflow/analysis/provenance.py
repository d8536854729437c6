"""What went into attempts and came out of them: versions of files, and parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import floats
from gpuflow.records import json_object

#: A sweep may give a parameter a million values, of which the range says enough.
MAX_VALUES = 20


@dataclass(frozen=True, slots=True)
class FileVersion:
    """One version of a file or a dataset. A dataset has no size, and what is remote has no time either."""

    path: str
    size: int | None
    mtime: datetime | None


def files_in(column: pa.ChunkedArray) -> Iterator[tuple[int, FileVersion]]:
    """Each file of a column such as `input_files`, with its row."""
    rows = np.repeat(np.arange(len(column)), np.nan_to_num(floats(pc.list_value_length(column))).astype(int))
    for row, file in zip(rows.tolist(), pc.list_flatten(column).to_pylist(), strict=True):
        if file and file["path"]:
            yield row, FileVersion(**file)


@dataclass(frozen=True)
class ParameterValues:
    distinct: int
    #: The first `MAX_VALUES`: numbers in order, then text.
    values: list[float | str]
    #: Of the numbers.
    least: float | None
    most: float | None

    def __str__(self) -> str:
        if self.distinct > 3 and self.least is not None and self.most is not None:
            return f"{_text(self.least)} to {_text(self.most)}"
        if self.distinct > 3:
            return f"{_text(self.values[0])}, {_text(self.values[1])} or {self.distinct - 2:,} more"
        return " or ".join(map(_text, self.values))


def parameters_of(features: pa.ChunkedArray) -> dict[str, ParameterValues]:
    """A task's own arguments come before what is derived from them, such as `image.bytes`."""
    seen: dict[str, set[float | str]] = {}
    for text in pc.unique(features).to_pylist():
        for name, value in json_object(text).items():
            if isinstance(value, int | float | str):
                seen.setdefault(name, set()).add(value)
    names = sorted(seen, key=lambda name: ("." in name or name.endswith(("_bytes", "file_count")), name))
    return {name: _values(seen[name]) for name in names}


def _values(seen: set[float | str]) -> ParameterValues:
    numbers = sorted(value for value in seen if not isinstance(value, str))
    texts = sorted(value for value in seen if isinstance(value, str))
    first: list[float | str] = [*numbers[:MAX_VALUES], *texts[:MAX_VALUES]]
    return ParameterValues(len(seen), first[:MAX_VALUES], min(numbers, default=None), max(numbers, default=None))


def _text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.15g}"
