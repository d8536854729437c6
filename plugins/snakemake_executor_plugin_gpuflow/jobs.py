"""A Snakemake job as a gpuflow task."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuflow.programs.kinds import digest, features_from, hash_file
from gpuflow.programs.task import Program, ShellCode
from gpuflow.tasks import Description, Kind, redact_text, secrets_in
from snakemake_executor_plugin_gpuflow.relay import NOTICE
from snakemake_executor_plugin_gpuflow.resources import UNDECIDED, request_of

_LONGEST_COMMAND = 4000
_MOST_COMMANDS = 16


def program_for(
    job: Any, workflow: Any, argv: Sequence[str], env: Mapping[str, str], copy_paths: tuple[str, str], has_gpus: bool
) -> Program:
    members = sorted(job.jobs, key=lambda member: (member.name, member.jobid)) if job.is_group() else [job]
    name = _kind_name(job, members)
    code_hash = digest("\n".join(sorted({_code(member.rule) for member in members})))
    fields = [(label, value) for member in members for label, value in _fields(member) if not _is_undecided(value)]
    # A module has a config of its own.
    configs = [workflow.config, *(member.rule.module_globals.get("config", {}) for member in members)]
    description = Description(
        Kind(name=name, version=code_hash, function=name, code_hash=code_hash),
        features_from([("jobs", len(members)), *fields] if job.is_group() else fields),
        paths=_absolute(job.input),
        restartable=False,
        is_retried_by_owner=True,  # Its Snakemake first clears away the files of the attempt before.
        external=True,
        secrets=secrets_in([("config", configs), *fields, *env.items()]),
        **request_of(job, members)._asdict(),
    )
    shell_code = [
        ShellCode(redact_text(member.rule.shellcmd.strip()[:_LONGEST_COMMAND]), member.shellcmd.strip())
        for member in members
        if member.is_shell
    ]
    return Program(
        tuple(argv),
        description,
        workflow.workdir_init,  # Its Snakemake reads the Snakefile anew, and so applies a `workdir:` itself.
        env,
        outputs=_absolute([path for member in members for path in member.output]),
        copy_paths=copy_paths,
        logs=_absolute(job.log),
        has_launcher=True,
        launcher_works=any(member.is_run or member.is_template_engine for member in members),
        quoted_code=tuple(code for code in shell_code if code.expanded),
        notice_without_gpu=f"{NOTICE}{name} names no GPU and gets none. Give it `resources: gpu=1`, or else `gpu=0`.\n",
        cluster_has_gpus=has_gpus,
        extra={
            # Snakemake's own command line says little, and encodes some arguments beyond the reach of redaction.
            "command": [code.written for code in shell_code[:_MOST_COMMANDS]],
            "snakemake_jobid": str(job.jobid),
            "snakemake_attempt": job.attempt,
        },
    )


def _kind_name(job: Any, members: Sequence[Any]) -> str:
    """A group's own name counts only as written. One that holds wildcards, or is made up for a pipe, never recurs."""
    if not job.is_group() or any(member.rule.group == job.groupid for member in members):
        return str(job.name)
    return "group" + str(job.name).removeprefix(str(job.groupid))


def _fields(job: Any) -> Iterator[tuple[str, object]]:
    wildcards = dict(job.wildcards.items())
    yield from wildcards.items()
    named = dict(job.params.items())
    for name, value in named.items():
        yield f"params.{name}" if name in wildcards else name, value
    # Those without a name come first.
    unnamed = list(job.params)[: max(len(job.params) - len(named), 0)]
    yield from ((f"params.{index}", value) for index, value in enumerate(unnamed))


def _is_undecided(value: object) -> bool:
    return isinstance(value, str) and value == UNDECIDED


def _code(rule: Any) -> str:
    if script := rule.script or rule.notebook:
        return f"{script} {hash_file(os.path.join(str(rule.basedir), str(script)))}"
    return str(rule.shellcmd or rule.wrapper or rule.run_func_src)


def _absolute(paths: Sequence[Any]) -> tuple[str, ...]:
    return tuple(os.path.abspath(str(path)) for path in paths)
