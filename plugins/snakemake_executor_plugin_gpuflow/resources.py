"""What a job asks for, in each spelling of Snakemake and of its Slurm executor."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from snakemake_interface_common.exceptions import WorkflowError

_MB = 10**6
#: What depends on a file that an earlier job of the same group has yet to write.
UNDECIDED = "<TBD>"
_GPU_COUNTS = ("gpu", "gpus", "nvidia_gpu")
#: Each implies one GPU, unless the rule gives a count.
_GPU_TRAITS = ("gpu_mem_mb", "gpu_exclusive", "gpu_model")
#: `gpu`, `gpu:2` or `gres/gpu:a100:2`, in a list. `mps` and `shard` are parts of one GPU.
_GRES = re.compile(r"(?:^|,)\s*(?:gres[:/])?(gpu|mps|shard)(?![\w-])([^,]*)")
#: Among sbatch's options. Older profiles leave out the dashes.
_GRES_OPTION = re.compile(r"(?:^|[\s'\"])(?:--)?(?:gres|tres-per-task)[=\s]+['\"]?([^\s'\"]+)")
_GPUS_OPTION = re.compile(r"(?:^|[\s'\"])(?:(?:--)?gpus(?:-per-(?:node|socket|task))?[=\s]+|-G\s*)['\"]?([^\s'\"]+)")


class Request(NamedTuple):
    """The fields of a `Description`."""

    devices: int | None
    may_need_no_device: bool
    peak_bytes: int | None
    threads: int | None
    ram_bytes: int | None


def request_of(job: Any, members: Sequence[Any]) -> Request:
    """Snakemake adds up the `gpu` of a group's parallel jobs, but three shares of a GPU are not three whole GPUs.

    So a group gets the GPUs of its most demanding job. Its size is declared only if that of all its GPU jobs is.
    """
    counts = [gpus_wanted(member) for member in members]
    users = [member for member, count in zip(members, counts, strict=True) if count]
    threads = max(job.threads, *map(_cores, members)) or None
    ram_bytes = max(_number(job, "mem_mb") or 0, *map(_ram_mb, members)) * _MB or None
    if not users:
        return Request(None if None in counts else 0, None in counts, None, threads, ram_bytes)
    if threads == 1 and not any(map(_declares_cores, members)):
        threads = None  # as for a Dask task: its work is on the GPU, which limits it
    gpus = max(filter(None, counts))
    is_whole = gpus > 1 or any(_number(member, "gpu_exclusive") for member in users)
    size_mb = _number(job, "gpu_mem_mb") if all(_number(member, "gpu_mem_mb") for member in users) else None
    return Request(gpus if is_whole else None, False, size_mb * _MB if size_mb else None, threads, ram_bytes)


def gpus_wanted(job: Any) -> int | None:
    """None if it names no GPU. The largest count stands, as one of them may be a profile's default."""
    counts = [count for name in _GPU_COUNTS if (count := _gpu_count(job, name)) is not None]
    options = " ".join(str(job.resources.get(name) or "") for name in ("slurm_extra", "slurm"))
    for gres in (str(job.resources.get("gres") or ""), *_GRES_OPTION.findall(options)):
        counts += _counts_in_gres(gres)
    counts += map(_total, _GPUS_OPTION.findall(options))
    if counts:
        return max(counts)
    return 1 if any(job.resources.get(name) for name in _GPU_TRAITS) else None


def names_a_gpu(rule: Any) -> bool:
    """As far as can be told before its jobs exist."""
    fixed = {name: 1 if resource.is_evaluable() else resource.value for name, resource in rule.resources.items()}
    try:
        return bool(gpus_wanted(_Rule(rule.name, fixed)))
    except WorkflowError:
        return True


class _Rule(NamedTuple):
    name: str
    resources: dict[str, object]


def _gpu_count(job: Any, name: str) -> int | None:
    value = job.resources.get(name)
    if value == UNDECIDED:
        return 1
    if isinstance(value, str) and re.fullmatch(r"[\w.-]+:\d+", value):  # a model, and how many
        return _total(value)
    return _number(job, name)


def _counts_in_gres(gres: str) -> Iterator[int]:
    if found := _GRES.findall(gres):
        yield sum(_total(details) if name == "gpu" else 1 for name, details in found)


def _total(listed: str) -> int:
    """Of `2`, `a100:2` or `a100:1,v100:1`. A model alone is one."""
    ends = (re.split("[:=]", entry)[-1] for entry in listed.split(","))
    return sum(int(end) if end.isdecimal() else 1 for end in ends)


def _cores(job: Any) -> int:
    per_task = _number(job, "cpus_per_task") or 0
    per_gpu = (_number(job, "cpus_per_gpu") or 0) * (gpus_wanted(job) or 0)
    return int(max(max(job.threads, per_task) * (_number(job, "tasks") or 1), per_gpu))


def _declares_cores(job: Any) -> bool:
    return job.rule.ruleinfo.threads is not None or any(map(job.resources.get, ("cpus_per_task", "cpus_per_gpu")))


def _ram_mb(job: Any) -> int:
    """Snakemake itself turns `mem` and `mem_mib` into `mem_mb`."""
    return (_number(job, "mem_mb_per_cpu") or 0) * _cores(job) or _number(job, "mem_mb") or 0


def _number(job: Any, name: str) -> int | None:
    value = job.resources.get(name)
    if value is None or value == UNDECIDED:
        return None
    if isinstance(value, bool):
        return int(value)
    if not str(value).isdecimal():
        raise WorkflowError(f"the resource {name} of rule {job.name} must be a whole number, not {value!r}")
    return int(value)


def count_limits_in_total(workflow: Any, scheduler: Any) -> None:
    """Under a remote executor, `--cores`, `mem_mb` and `disk_mb` would limit each job, and not all that run at once."""
    settings = workflow.resource_settings
    for name in ("mem", "disk"):
        if not any(chosen.partition("_")[0] == name for chosen in settings.overwrite_resource_scopes):
            workflow.resource_scopes[name] = "global"
    if settings.cores is not None:
        scheduler.global_resources["_cores"] = scheduler.resources["_cores"] = settings.cores
