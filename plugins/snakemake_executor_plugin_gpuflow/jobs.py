"""A Snakemake job as a gpuflow task."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from gpuflow.programs.kinds import digest, features_from, hash_file
from gpuflow.programs.task import Program
from gpuflow.tasks import Description, Kind, redact_text

_MB = 10**6
_LONGEST_COMMAND = 4000
_MOST_COMMANDS = 16


def program_for(job: Any, argv: Sequence[str], env: Mapping[str, str], copy_paths: tuple[str, str]) -> Program:
    members = sorted(job.jobs, key=lambda member: (member.name, member.jobid)) if job.is_group() else [job]
    devices, peak_bytes = _request(job, members)
    code_hash = digest("\n".join(sorted({_code(member.rule) for member in members})))
    fields = [field for member in members for field in _fields(member)]
    description = Description(
        Kind(name=job.name, version=code_hash, function=job.name, code_hash=code_hash),
        features_from([("jobs", len(members)), *fields] if job.is_group() else fields),
        paths=_absolute(job.input),
        peak_bytes=peak_bytes,
        restartable=False,  # Retrying is Snakemake's, which first clears away the failed attempt's files.
        devices=devices,
        external=True,
    )
    shell_code = tuple(member.shellcmd.strip() for member in members if member.is_shell)
    return Program(
        tuple(argv),
        description,
        os.getcwd(),
        outputs=_absolute([path for member in members for path in member.output]),
        env=env,
        copy_paths=copy_paths,
        logs=_absolute(job.log),
        quoted_code=shell_code,
        extra={
            # Snakemake's own command line says little, and encodes some arguments beyond the reach of redaction.
            "command": [redact_text(code[:_LONGEST_COMMAND]) for code in shell_code[:_MOST_COMMANDS]],
            "snakemake_jobid": str(job.jobid),
            "snakemake_attempt": job.attempt,
        },
    )


def gpus_wanted(job: Any) -> int:
    """`gpu_mem_mb` and `gpu_exclusive` imply one GPU, unless the rule says `gpu=0`."""
    if (gpus := _resource(job, "gpu")) is not None:
        return gpus
    return 1 if _resource(job, "gpu_mem_mb") or _resource(job, "gpu_exclusive") else 0


def _request(job: Any, members: Sequence[Any]) -> tuple[int | None, int | None]:
    """`devices` and `peak_bytes`.

    Snakemake adds up the `gpu` of a group's parallel jobs, but three shares of a GPU are not three whole GPUs. So a
    group gets what its most demanding job asks for. Its size is declared only if that of all its GPU jobs is.
    """
    users = [member for member in members if gpus_wanted(member)]
    if not users:
        return 0, None
    gpus = max(map(gpus_wanted, users))
    is_whole = gpus > 1 or any(_resource(member, "gpu_exclusive") for member in users)
    size_mb = _resource(job, "gpu_mem_mb") if all(_resource(member, "gpu_mem_mb") for member in users) else None
    return gpus if is_whole else None, size_mb * _MB if size_mb else None


def _resource(job: Any, name: str) -> int | None:
    value = job.resources.get(name)
    if value is None or value == "<TBD>":  # It depends on a file that an earlier job of its group has yet to write.
        return None
    if isinstance(value, bool):
        return int(value)
    if not str(value).isdecimal():
        raise WorkflowError(f"the resource {name} of rule {job.name} must be a whole number, not {value!r}")
    return int(value)


def _fields(job: Any) -> Iterator[tuple[str, object]]:
    wildcards = dict(job.wildcards.items())
    yield from wildcards.items()
    named = dict(job.params.items())
    for name, value in named.items():
        yield f"params.{name}" if name in wildcards else name, value
    # Those without a name come first.
    unnamed = list(job.params)[: max(len(job.params) - len(named), 0)]
    yield from ((f"params.{index}", value) for index, value in enumerate(unnamed))


def _code(rule: Any) -> str:
    if script := rule.script or rule.notebook:
        return f"{script} {hash_file(os.path.join(str(rule.basedir), str(script)))}"
    return str(rule.shellcmd or rule.wrapper or rule.run_func_src)


def _absolute(paths: Sequence[Any]) -> tuple[str, ...]:
    return tuple(os.path.abspath(str(path)) for path in paths)
