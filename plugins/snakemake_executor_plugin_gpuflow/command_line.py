"""The command that runs a job in a Snakemake of its own, mended to do what the local executor would."""

import ast
import re
import shlex
from collections.abc import Iterator
from typing import Any

#: Snakemake quotes text as Python does, and paths as a shell does.
_WORD = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\S)|(?:[^\s'"]|'[^']*'|"[^"]*")+""")
#: `--target-jobs` splits a wildcard's value at its commas, and strips it of quotes.
_GARBLED_WILDCARD = re.compile(r"""^['"]|,|['"]$""")


def argv_for(job: Any, line: str, precommand: str) -> list[str]:
    """`line` is Snakemake's command for a shell, which would expand or garble some wildcards and config values."""
    words = list(_words(line.removeprefix(f"{precommand} &&")))
    members = list(job.jobs) if job.is_group() else [job]
    if any(_GARBLED_WILDCARD.search(str(value)) for member in members for value in member.wildcards):
        start = words.index("--target-jobs")
        words[start : start + 1 + len(members)] = []
        words += ["--", *(str(member.targetfile or next(iter(member.products()))) for member in members)]
    return ["/bin/sh", "-c", f'{precommand} && exec "$@"', "sh", *words] if precommand else words


def more_arguments(workflow: Any) -> str:
    """Those that Snakemake does not pass on. Of a flag that is given twice, the later stands."""
    # A job's output reaches the terminal, where its Snakemake would repeat all that ours has said.
    words = ["--quiet", "rules", "progress", "host"]
    # It would also act on a rule's `retries:` itself, unrecorded and in the same lease. These flags outrank it.
    words += ["--preemptible-rules", "--preemptible-retries", "0"]
    if workflow.overwrite_workdir is not None:  # It outranks a `workdir:` in the Snakefile.
        words += ["--directory", workflow.workdir_init]
    if workflow.overwrite_configfiles:
        words += ["--configfiles", *map(str, workflow.overwrite_configfiles)]
    limits = [(name, limit.value) for name, limit in workflow.global_resources.items() if not name.startswith("_")]
    if limits := [(name, value) for name, value in limits if isinstance(value, int)]:
        words += ["--resources", *(f"{name}={value}" for name, value in limits)]
    # The flag brings a default `mem_mb` and `disk_mb` with it, so a job gets it only if the user gave it too.
    if (defaults := workflow.resource_settings._parsed_default_resources.args) != ["tmpdir=system_tmpdir"]:
        words += ["--default-resources", *defaults]
    if omitted := workflow.storage_settings.omit_flags:
        words += ["--omit-flags", *omitted]
    switches = {
        "--notemp": workflow.storage_settings.notemp,
        "--replace-workflow-config": workflow.config_settings.replace_workflow_config,
        "--allow-ambiguity": workflow.execution_settings.ignore_ambiguity,
        "--cache": workflow.workflow_settings.cache is not None and not workflow.workflow_settings.cache,
    }
    return " ".join(map(repr, [*words, *(flag for flag, is_on in switches.items() if is_on)]))


def _words(line: str) -> Iterator[str]:
    for word in _WORD.finditer(line):
        yield ast.literal_eval(word[1]) if word[1] else shlex.split(word[0])[0]
