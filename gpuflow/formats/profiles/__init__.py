"""What Nsight Compute (ncu) and nvprof print, as rows of the `kernels` table."""

import re
import unicodedata
from collections.abc import Iterator

from gpuflow.errors import InputError
from gpuflow.formats.profiles import ncu, ncu_headings, nvprof
from gpuflow.formats.profiles.kernels import Line, kernel_rows
from gpuflow.records import Row

__all__ = ["is_profile", "read_profile"]

_BANNER = re.compile(r"==(PROF==|ERROR== ERR_NVGPU|WARNING== No kernels|\d*== (NVPROF is profiling|Profiling result))")
#: Every banner, header and heading has one of these. Most other files have none, and are not read line by line.
_TELLING_WORDS = ("==", "kernel", "context", "stream", "invoc", "cations", "time(%)", "grid")
_COMPLAINT = re.compile(r"==(ERROR|WARNING)==|=+\d*=+ (Error|Warning):|No kernels were profiled")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def is_profile(text: str) -> bool:
    """Whether either profiler wrote this, even if `read_profile` can only say why it is of no use."""
    lower = text.lower()
    return any(word in lower for word in _TELLING_WORDS) and any(
        _BANNER.match(line) or ncu.is_header(line) or nvprof.is_header(line) for _, line in _lines(text)
    )


def read_profile(text: str) -> list[Row]:
    """One row for each kernel name and launch shape, without `run_id`. Counters are means over the launches."""
    lines = list(_lines(text))
    if rows := kernel_rows("ncu", ncu.read(lines)) + kernel_rows("nvprof", nvprof.read(lines)):
        return rows
    for number, line in lines:
        if _COMPLAINT.match(line):
            raise InputError(f"the profile has no kernels; line {number} says {line[:200]!r}")
    raise InputError(
        "found no kernels; expected ncu's details page, raw page or summary, "
        "or nvprof's summary, GPU trace, metrics or events"
    )


def _lines(text: str) -> Iterator[Line]:
    text = unicodedata.normalize("NFKC", text.removeprefix("\ufeff"))  # chiefly for no-break spaces
    text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    for number, line in ncu_headings.unwrapped(text.split("\n")):
        if line := line.strip(" "):
            yield number, line
