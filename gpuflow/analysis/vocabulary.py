"""The store's enumerations in plain words. They may gain values, so one that is not listed is shown as it stands."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime

from gpuflow.units import UNKNOWN, format_size

FAILED_STATUSES = ("oom", "error", "lost")
#: The reasons for waiting that more device memory would have removed.
MEMORY_WAITS = ("memory", "larger_task", "growth", "spill")
UNNAMED = "(unnamed)"

_RUN_STATES = {
    "ok": "finished",
    "running": "still running",
    "error": "ended with an error",
    "interrupted": "interrupted",
    "cut_short": "cut short",
    "client_left": "ended when its client left",
    "scheduler_closed": "ended when its scheduler closed",
    "replaced": "replaced by the run that its script attached",
    "failed": "ended early by a fault in gpuflow",
}

WAIT_REASONS = {
    "threads": "every worker thread that could run it was busy",
    "memory": "no device had enough free memory for its lease",
    "probe": "tasks of a new kind run one to a device until the first has been measured",
    "larger_task": "the device was being kept free for an earlier, larger task",
    "growth": "a running task was waiting for more memory, and came first",
    "spill": "stored results were being moved off the device to make room",
    "read_ahead": "it loads new data, and tasks that use the data already loaded needed the memory",
    "exclusive": "either it or a running task needed the device to itself",
    "opaque": "each worker process runs only one PyTorch, JAX or similar task at a time",
    "host_memory": "its node had too little RAM free",
    "cores": "the cores that it declares were in use",
    "resources": "the Dask resources that it asks for were in use",
    "no_worker": "no worker that could run it was connected",
    "interference": "running more tasks at once on the device was measured to be no faster",
}

_STATUSES = {
    "ok": "finished",
    "restarted": "was restarted",
    "oom": "ran out of memory",
    "error": "failed",
    "cancelled": "was cancelled",
    "lost": "was lost when its worker or the run stopped",
}

_PEAK_METHODS = {
    "numpy_allocator": "exact, from NumPy's allocator",
    "cupy_allocator": "exact, from CuPy's allocator",
    "driver_meter": "exact, from the driver meter, with the library's cache",
    "torch_counters": "from PyTorch's own counters",
    "rmm_counters": "from RMM's own counters",
    "jax_counters": "from JAX's own counters",
    "nvml_process": "sampled from NVML for the whole process",
    "process_rss": "sampled: NumPy's arrays and its share of the worker's other resident memory",
    "process_tree_pss": "sampled from the RAM of the program and its child processes",
    "imported": "as another tool reported it",
}

#: By the last word of a peak's method.
_PEAK_QUALITIES = {
    "allocator": "exact",
    "meter": "exact",
    "counters": "library's counters",
    "process": "sampled",
    "pss": "sampled",
    "rss": "sampled",
}

_ENERGY_METHODS = {
    "nvml_counter": "NVML's energy counter, with the task alone on its device",
    "nvml_apportioned": "NVML's energy counter, split among the tasks on the device",
    "too_short": "not measured, as the task was shorter than the counter's step",
    "imported": "as another tool reported it",
}


def state_words(state: str) -> str:
    return _RUN_STATES.get(state, state)


def wait_words(reason: str | None) -> str:
    """Reads on from "held back because"."""
    return WAIT_REASONS.get(reason, reason) if reason else "no cause was recorded"


def status_words(status: str | None) -> str:
    """Reads on from the name of an attempt."""
    return _STATUSES.get(status, f"ended as {status}") if status else "has no recorded outcome"


def status_label(status: str) -> str:
    """Reads on from a count of attempts."""
    return {"ok": "finished", "oom": "out of memory", "error": "failed"}.get(status, status)


def basis_words(basis: str | None) -> str:
    """A memory prediction's basis is stored, so it still calls a formula a law."""
    return basis.replace("law in ", "formula in ", 1) if basis else "no peak was measured"


def peak_method_words(method: str | None) -> str:
    return _PEAK_METHODS.get(method, method) if method else "not measured"


def peak_quality(method: str) -> str:
    return "not measured" if method == "none" else _PEAK_QUALITIES.get(method.rpartition("_")[2], method)


def peak_words(peak_bytes: float | None, is_lower_bound: bool | None) -> str:
    return ("≥ " if is_lower_bound and peak_bytes is not None else "") + format_size(peak_bytes)


def energy_method_words(method: str | None) -> str:
    return _ENERGY_METHODS.get(method, method) if method else "not measured"


def method_counts(counts: Mapping[str | None, int], words: Callable[[str | None], str]) -> str:
    return "; ".join(f"{words(method)} ({counted(count, 'attempt')})" for method, count in counts.items())


def memory_words(backends: Iterable[str | None]) -> str:
    """Whose memory a figure is, so that a host figure never passes for a GPU's."""
    names = {"cuda": "GPU", "host": "host"}
    found = sorted({names.get(backend, backend) for backend in backends if backend})
    return f"{' and '.join(found)} memory".strip()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def shortened(text: str, most_characters: int) -> str:
    """One line. The middle goes, as keys and paths differ at their ends and errors end with their cause."""
    text = " ".join(text.split())
    kept = (most_characters - 1) // 2
    return text if len(text) <= most_characters else f"{text[:kept]}…{text[-kept:]}"


def when(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment else UNKNOWN
