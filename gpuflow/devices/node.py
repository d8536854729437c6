"""The cores and the RAM that this process's job may use on this node."""

import math
import operator
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from pathlib import Path
from typing import NamedTuple

import psutil
from dask.system import CPU_COUNT

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
#: What the processes of one Slurm job on one node have in common.
_JOB_ON_NODE = ("SLURM_JOB_ID", "SLURMD_NODENAME")


class NodeLimits(NamedTuple):
    cores: int
    ram_bytes: int
    #: Workers of different batch jobs on one machine each have their own.
    job_id: str = ""


def node_limits() -> NodeLimits:
    """The least of the machine, the CPU affinity, every cgroup above this process, and Slurm's allocation.

    Dask's own figures miss most cgroups' limits, since those are set on an ancestor.
    """
    cores = min(_bound_cores(), _slurm_cores() or math.inf, *_cgroup_cores())
    ram_bytes = min(_machine_ram_bytes(), _slurm_ram_bytes(), *dict(_cgroup_ram_limits()).values())
    return NodeLimits(int(cores), int(ram_bytes), os.environ.get("SLURM_JOB_ID", ""))


def ram_used_bytes() -> int:
    """The part of `node_limits().ram_bytes` that can no longer be had. The page cache counts as free.

    Where the machine or a shared cgroup has less room than the job's own limit, other jobs' memory counts too.
    """
    limits = dict(_cgroup_ram_limits())
    rooms_bytes = [psutil.virtual_memory().available]
    for group, limit_bytes in limits.items():
        with suppress(OSError):
            rooms_bytes.append(limit_bytes - _cgroup_used_bytes(group))
    ram_bytes = node_limits().ram_bytes
    if ram_bytes < min([psutil.virtual_memory().total, *limits.values()]):  # The kernel keeps no count for this limit.
        rooms_bytes.append(ram_bytes - _job_rss_bytes())
    return max(0, int(ram_bytes - min(rooms_bytes)))


def _bound_cores() -> int:
    """Dask counted as this process began, before dask-cuda pinned it to one GPU's cores.

    Slurm may bind each task of a step to cores of its own, and then lists the masks of all that are on the node.
    """
    masks = re.findall(r"\b0x[0-9a-fA-F]+\b", os.environ.get("SLURM_CPU_BIND_LIST", ""))
    if len(masks) > 1 and "mask_cpu" in os.environ.get("SLURM_CPU_BIND_TYPE", ""):
        return int(reduce(operator.or_, (int(mask, 16) for mask in masks))).bit_count() or int(CPU_COUNT)
    return int(CPU_COUNT)


def _machine_ram_bytes() -> int:
    """Linux does not enforce the limit on resident size, but other batch systems state their grant in it."""
    total_bytes, (_, stated_bytes) = int(psutil.virtual_memory().total), resource.getrlimit(resource.RLIMIT_RSS)
    return min(total_bytes, stated_bytes) if stated_bytes > 0 else total_bytes


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _slurm_cores() -> int:
    """The job's figures, such as `8(x2),4`, do not say which is this node's. Where they differ, the step's serves."""
    counts = set(re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")))
    return int(counts.pop()) if len(counts) == 1 else _slurm("CPUS_ON_NODE")


def _slurm_ram_bytes() -> float:
    """Zero, as in `--mem=0`, stands for all that the node has."""
    grants_mib = (
        _slurm("MEM_PER_NODE"),
        _slurm("MEM_PER_CPU") * _slurm_cores(),
        _slurm("MEM_PER_GPU") * _slurm("GPUS_ON_NODE"),
    )
    return min(filter(None, grants_mib), default=math.inf) * 2**20


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version."""
    try:
        lines = os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The positive ones in those of the files that exist. Both `max` and `-1` stand for no limit."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _cgroup_cores() -> Iterator[int]:
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota_us, period_us]:
                yield math.ceil(quota_us / period_us)


def _cgroup_ram_limits() -> Iterator[tuple[Path, int]]:
    for group in _cgroups("memory"):
        if limits_bytes := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            yield group, min(limits_bytes)


def _cgroup_used_bytes(group: Path) -> int:
    sizes = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    # In version 1, only the names with `total_` cover the groups below.
    cached_bytes = sum(int(sizes.get(f"total_{name}", sizes.get(name, 0))) for name in ("active_file", "inactive_file"))
    return sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cached_bytes


def _job_rss_bytes() -> int:
    """A sum of resident sizes, which is how Slurm itself counts without cgroups."""
    job, total_bytes = tuple(os.environ.get(name) for name in _JOB_ON_NODE), 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _is_in_job(process, job):
                total_bytes += process.memory_info().rss
    return total_bytes


@lru_cache(maxsize=2**14)
def _is_in_job(process: psutil.Process, job: tuple[str | None, ...]) -> bool:
    """A program may have cleared its environment, so its ancestors are asked too."""
    if process.pid == os.getpid():
        return True
    with suppress(psutil.Error):
        if any(job) and tuple(map(process.environ().get, _JOB_ON_NODE)) == job:
            return True
    parent = process.parent()
    return parent is not None and _is_in_job(parent, job)
