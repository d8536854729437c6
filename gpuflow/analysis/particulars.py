"""What one attempt was given and what it made, so that its author can tell which it was."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpuflow.analysis.columns import scan
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.vocabulary import UNNAMED, listed, memory_words, peak_words, shortened
from gpuflow.records import Row, command_line, json_object, known_members
from gpuflow.units import format_size

_COLUMNS = ("attempt_id", "key", "function", "backend", "peak_bytes", "peak_is_lower_bound")
_MORE_COLUMNS = ("features", "input_files", "output_files", "extra")
#: In words. The fields have all.
_ARGUMENTS_SHOWN, _LONGEST_TEXT = 12, 300
#: These sum over a task's arguments.
_TOTALS = ("input_bytes", "file_bytes", "largest_file_bytes", "file_count", "calls")


@dataclass(frozen=True)
class Particulars:
    attempt_id: str | None
    key: str | None
    function: str
    backend: str | None
    peak_bytes: int | None
    peak_is_lower_bound: bool | None
    #: Its arguments, as far as they are recorded.
    features: Row
    command: str | None
    input_files: list[str]
    output_files: list[str]

    def lines(self) -> dict[str, str]:
        """By label, those that it has."""
        arguments = list(_arguments(self.features))
        facts = {
            "Arguments": ", ".join(arguments[:_ARGUMENTS_SHOWN]) + ", …" * (len(arguments) > _ARGUMENTS_SHOWN),
            "Command": shortened(self.command or "", _LONGEST_TEXT),
            "Read": listed(self.input_files),
            "Wrote": listed(self.output_files),
        }
        return {label: text for label, text in facts.items() if text}

    @property
    def as_largest(self) -> str:
        size = f"{peak_words(self.peak_bytes, self.peak_is_lower_bound)} of {memory_words([self.backend])}"
        return f"The largest task was {self.function}, with {size}: {shortened(self.key or 'no key', _LONGEST_TEXT)}"


def largest_task(run: RecordedRun) -> Particulars | None:
    """By its peak on a GPU, if any attempt has one, since RAM is then not what sizes the device."""
    attempts = run.attempts
    peaks_bytes = np.nan_to_num(attempts.peak_bytes)
    if (on_gpu := peaks_bytes * attempts.backend.is_in("cuda")).any():
        peaks_bytes = on_gpu
    if not peaks_bytes.any():
        return None
    return _first(run, "peak_bytes", int(peaks_bytes.max()), attempts.backend.at(int(peaks_bytes.argmax())))


def particulars_of(run: RecordedRun, attempt: Row) -> Particulars | None:
    return _first(run, "attempt_id", attempt["attempt_id"], attempt["backend"]) if attempt["attempt_id"] else None


def _first(run: RecordedRun, column: str, value: object, backend: str | None) -> Particulars | None:
    where = {column: value} | ({"backend": backend} if backend else {})
    found = pa.table(scan(run.store, "attempts", run.run_id, _COLUMNS + _MORE_COLUMNS, encoded=(), first_where=where))
    for row in found.slice(0, 1).to_pylist():
        row["function"] = row["function"] or UNNAMED
        return Particulars(
            **{name: row[name] for name in _COLUMNS},
            features=known_members(row["features"]),
            command=command_line(json_object(row["extra"]).get("command")),
            input_files=_paths(row["input_files"]),
            output_files=_paths(row["output_files"]),
        )
    return None


def _paths(files: list[Row] | None) -> list[str]:
    return [file["path"] for file in files or () if file and file["path"]]


def _arguments(features: Mapping[str, object]) -> Iterator[str]:
    """An array's many features are put together again."""
    arrays = [name.removesuffix(".bytes") for name in features if name.endswith(".bytes")]
    for name, value in features.items():
        if name.endswith(".bytes") and isinstance(value, int | float):
            array = name.removesuffix(".bytes")
            sides = [features[side] for axis in range(32) if (side := f"{array}.shape.{axis}") in features]
            shape = f"{' x '.join(map(_text, sides))}, " if sides else ""
            yield f"{array}=<{shape}{format_size(value)}>"
        elif not (name in _TOTALS or name.endswith(".product") or name.startswith(tuple(f"{a}." for a in arrays))):
            yield f"{name}={_text(value)}"


def _text(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else shortened(str(value), _LONGEST_TEXT)
