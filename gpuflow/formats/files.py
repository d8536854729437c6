"""A user's file: unpacked, decoded, and handed to the reader of the format that its contents show."""

import io
import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from bs4 import UnicodeDammit
from xopen import xopen

from gpuflow.errors import InputError
from gpuflow.formats import tables
from gpuflow.formats.columns import TaskTable, label
from gpuflow.formats.profiles import is_profile, read_profile
from gpuflow.formats.traces import Trace, nextflow, plain, snakemake, wfformat
from gpuflow.records import Row

_UNKNOWN_FORMAT = (
    "it is not a Nextflow trace, a Snakemake benchmark, WfFormat, a table with the columns kind and peak_bytes, "
    "or an export of ncu or nvprof"
)
_SPREADSHEET = "this is a spreadsheet; save it as CSV"
#: Files that users take for what gpuflow reads, by how they start, and what to do instead.
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": _SPREADSHEET,
    b"PK\x03\x04": "this ZIP archive is cut short, or lies within another; unpack it",
    b"NVR\0": "this is a binary Nsight Compute report; export it with `ncu --import FILE --page raw --csv`",
    b"SQLite format 3\0": (
        "this is a binary SQLite file; if nvprof wrote it, export it with "
        "`nvprof --import-profile FILE --print-gpu-trace --csv --log-file profile.csv`"
    ),
}
#: The bytes of white space and of byte-order marks, in any of the encodings.
_BLANK = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["}]')
#: Programs print anything around a profile, so only these put a table of tasks there beyond doubt.
_TELLING_HEADING = re.compile(r"[,;\t]\"?(peak_rss|peak_bytes|h:m:s)\"?([,;\t]|$)", re.IGNORECASE)


def load(path: Path) -> bytes:
    """The unpacked contents, whatever the name says. A pipe will do."""
    try:
        tables.check_bytes(path.stat().st_size)
        with path.open("rb") as file:
            data = _read_within_limit(file)
    except IsADirectoryError:
        raise InputError("this is a folder; name the files in it") from None
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    packed = io.BytesIO(data)
    try:
        with _only_member(packed) if zipfile.is_zipfile(packed) else xopen(io.BytesIO(data), "rb", threads=0) as file:
            return _read_within_limit(file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each codec has errors of its own, and xopen chooses the codec.
        raise InputError(f"cannot unpack it: {str(error)[:100]!r}") from None


def read(data: bytes) -> Trace | list[Row]:
    """The tasks of a trace, or the rows of `kernels` of a profile."""
    for start, advice in _UNREADABLE.items():
        if data.startswith(start):
            raise InputError(advice)
    if data.startswith(b"PAR1"):
        return _trace_in(tables.from_parquet(data))
    if not data.strip(_BLANK):
        raise InputError("it is empty")
    # That of a byte-order mark, or the first that fits. Latin-1 always does, as statistics misread short tables.
    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if is_profile(text):
        kernels = read_profile(text)
        if any(tables.find_header(line, _is_header) for line in filter(_TELLING_HEADING.search, text.splitlines())):
            raise InputError("it holds both a profile of kernels and a table of tasks; put each in a file of its own")
        return kernels
    if not _JSON_START.match(text):
        return _trace_in(tables.from_text(text, _is_header))
    documents = tables.json_documents(text)
    records = [document for document in documents if isinstance(document, dict)]
    if len(records) < len(documents):
        raise InputError(_UNKNOWN_FORMAT)
    if len(records) == 1 and wfformat.is_instance(records[0]):
        return Trace(wfformat.SOURCE, wfformat.read(records[0]))
    return _trace_in(tables.from_records(records))


def _is_header(headings: Iterable[str]) -> bool:
    """A title such as `Peak memory, by task` has the words of a header, but not a unit or a column of kinds."""
    labels = set(map(label, headings))
    is_plain = plain.is_explicit(labels) or (plain.is_header(labels) and not labels.isdisjoint(plain.KINDS))
    return is_plain or nextflow.is_header(labels) or snakemake.is_header(labels)


def _trace_in(table: TaskTable | None) -> Trace:
    if table is None:
        raise InputError(_UNKNOWN_FORMAT)
    labels = table.labels
    if nextflow.is_header(labels) and not {"peakrss", "hash"}.isdisjoint(labels):
        labels = [name for name in labels if not nextflow.is_gpu_peak(name)]
    matches = {
        "a Nextflow trace": nextflow.is_header(labels) and ("peakrss" in labels or not plain.is_header(labels)),
        "a Snakemake benchmark": snakemake.is_header(labels),
        "a plain table with a peak of its own": plain.is_explicit(labels),
    }
    if sum(matches.values()) > 1:
        both = " and of ".join(name for name, is_match in matches.items() if is_match)
        raise InputError(f"it has the columns of {both}; remove those that do not count")
    is_nextflow, is_snakemake, _ = matches.values()
    if is_nextflow:
        return Trace(nextflow.SOURCE, nextflow.read(table))
    if is_snakemake:
        return Trace(snakemake.SOURCE, snakemake.read(table))
    if plain.is_header(labels):
        return Trace(plain.SOURCE, plain.read(table))
    raise InputError(_UNKNOWN_FORMAT)


def _read_within_limit(file: IO[bytes]) -> bytes:
    data = file.read(tables.MAX_BYTES + 1)
    tables.check_bytes(len(data))
    return data


def _only_member(packed: io.BytesIO) -> IO[bytes]:
    archive = zipfile.ZipFile(packed)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "xl/workbook.xml" in names or "content.xml" in names:
        raise InputError(_SPREADSHEET)
    if len(names) != 1:
        raise InputError(f"this archive holds {len(names)} files; unpack it and name those to import")
    return archive.open(names[0])
