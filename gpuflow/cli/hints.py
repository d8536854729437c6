"""What a script that ran in its own process would have gained from more."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dask.system import CPU_COUNT

from gpuflow.devices import visible_gpus
from gpuflow.errors import GpuflowError
from gpuflow.records import Row
from gpuflow.store import read

#: Starting processes takes a few seconds, which a shorter run would not win back.
_LEAST_GAIN_S = 5.0
_TIMES = ("ready_at", "started_at", "ended_at")


def hints_for(snapshot: Mapping[str, Any]) -> list[str]:
    """None if the run cannot be read back, since a hint is not worth an error."""
    with suppress(GpuflowError):
        table = read(snapshot["store"], run=snapshot["run_id"], columns=[*_TIMES, "wait_reason", "extra"])
        attempts = [
            row
            | {name: row[name] and row[name].timestamp() for name in _TIMES}
            | {"extra": json.loads(row["extra"] or "{}")}
            for row in table.to_pylist()
        ]
        is_on_gpu = any(device["backend"] == "cuda" for device in snapshot["devices"])
        return hints(attempts, len(visible_gpus()) if is_on_gpu else 0)
    return []


def hints(attempts: Sequence[Row], gpu_count: int) -> list[str]:
    """`gpu_count` is 0 for a run on the host. Each attempt's `extra` is parsed."""
    ran = [row for row in attempts if row["started_at"] is not None and row["ended_at"] is not None]
    if not ran:
        return []
    found = []
    if gpu_count > 1:
        others = "1 other GPU" if gpu_count == 2 else f"{gpu_count - 1} other GPUs"
        found.append(f"{others} stayed idle; `--devices all` uses every GPU, each in a process of its own.")
    flag = "--workers-per-device N" if gpu_count else "--devices N"
    waits = [(row["ready_at"], row["started_at"]) for row in ran if row["wait_reason"] == "opaque" and row["ready_at"]]
    if _covered_s(waits) > _LEAST_GAIN_S:
        found.append(f"PyTorch, JAX or similar tasks ran one at a time; `{flag}` runs N side by side.")
    elif CPU_COUNT > 1 and _took_turns_at_the_gil(ran):
        found.append(f"Tasks took turns on one core, as Python code does in one process; `{flag}` gives them N.")
    return found


def _took_turns_at_the_gil(ran: Sequence[Row]) -> bool:
    """Several ran at once, and together they used about one core, though the kernel would have given them more."""
    timed = [row for row in ran if "cpu_s" in row["extra"]]
    busy_s = _covered_s([(row["started_at"], row["ended_at"]) for row in timed])
    cpu_s = sum(row["extra"]["cpu_s"] for row in timed)
    running_s = sum(row["ended_at"] - row["started_at"] - row["extra"].get("cpu_wait_s", 0) for row in timed)
    return bool(busy_s > _LEAST_GAIN_S and 0.7 < cpu_s / busy_s < 1.2 and running_s > 1.5 * busy_s)


def _covered_s(spans: Sequence[tuple[float, float]]) -> float:
    total_s, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total_s += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total_s
