"""A worker's resident memory as a whole."""

from typing import NamedTuple

from gpuflow.devices.tree_memory import read_numbers

try:
    from gpuflow.devices._numpy_account import take_peak_anonymous_bytes, untouched_bytes
except ImportError:
    take_peak_anonymous_bytes = untouched_bytes = int

#: Figures are rounded up to this, so that an idle worker has nothing new to report.
_STEP_BYTES = 2**20


class ProcessRam(NamedTuple):
    """Mapped files are left out, since the kernel can take their pages back."""

    rss_bytes: int
    #: The most that the audit has seen since the process was last read.
    peak_rss_bytes: int


def resident_parts(held_bytes: dict[int, int]) -> dict[int, int]:
    """Of what each task has allocated. Only the sum is exact, which is all that a node's measure is set against."""
    left_bytes, parts = untouched_bytes(), {}
    for name, size_bytes in held_bytes.items():
        parts[name], left_bytes = max(size_bytes - left_bytes, 0), max(left_bytes - size_bytes, 0)
    return parts


def read_process_ram() -> ProcessRam | None:
    status = read_numbers("/proc/self/status")
    if "RssAnon" not in status:
        return None
    anonymous_bytes, shared_bytes = 1024 * status["RssAnon"], 1024 * status.get("RssShmem", 0)
    sizes_bytes = (anonymous_bytes, max(anonymous_bytes, take_peak_anonymous_bytes()))
    return ProcessRam(*(-(-(size_bytes + shared_bytes) // _STEP_BYTES) * _STEP_BYTES for size_bytes in sizes_bytes))
