"""The RAM and the cores that this process and its children may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def ram_bytes() -> int:
    """Dask looks for a limit only in the topmost cgroup, and Slurm sets it on one below, if at all."""
    granted_bytes = (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")) * 2**20
    return int(min(granted_bytes or MEMORY_LIMIT, MEMORY_LIMIT, *_cgroup_limits_bytes()))


def cores() -> int:
    return int(min(_slurm("CPUS_ON_NODE") or CPU_COUNT, CPU_COUNT))


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _cgroup_limits_bytes() -> Iterator[int]:
    """Those of this process's cgroup and its ancestors, in either version."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                limit = _CGROUPS / controllers / group / ("memory.limit_in_bytes" if controllers else "memory.max")
                with suppress(OSError, ValueError):  # "max" is no limit
                    yield int(limit.read_text())
