"""`gpuflow lineage`."""

from dataclasses import asdict

import click

from gpuflow.analysis.lineage import Lineage, LineageStep, trace
from gpuflow.analysis.runs import RunInfo
from gpuflow.analysis.vocabulary import counted, status_words, when
from gpuflow.cli.options import json_option, run_option, store_option
from gpuflow.cli.output import cut_title, print_json, print_line, print_table
from gpuflow.records import command_line
from gpuflow.units import format_size

#: About a screen for each table. --json has the rest.
_STEPS_SHOWN = 40
_PARAMETERS_SHOWN = 8
_FILES_SHOWN = 30


@click.command("lineage")
@click.argument("result", required=False)
@store_option
@run_option
@json_option
def main(result: str | None, store: str, run: str | None, as_json: bool) -> None:
    """Trace a result or file back to its code, inputs, parameters and versions.

    \b
        gpuflow lineage results/image.npy
        gpuflow lineage solve

    RESULT is a file, dataset, folder or URL that tasks wrote; the end of its path is enough. It may also be a Dask key
    or part of one, a function or an attempt's id. The default is the run's last result. Input files are followed into
    the earlier runs that wrote them.
    """
    found = trace(store, run, result)
    if as_json:
        print_json(asdict(found))
        return
    _print_result(found)
    steps, has_several_runs = found.steps[:_STEPS_SHOWN], len(found.runs) > 1
    print_table(
        ["Back", "Function", "Attempts", "Code", "Parameters", *(["Run"] if has_several_runs else [])],
        (
            [step.depth, step.function, f"{step.attempts:,}", step.code_hash and step.code_hash[:8], _parameters(step)]
            + ([step.run_id] if has_several_runs else [])
            for step in steps
        ),
        title=cut_title("Steps", len(steps), len(found.steps)),
    )
    if files := found.inputs[:_FILES_SHOWN]:
        print_table(
            ["Path", "Size", "Modified"],
            ([file.path, format_size(file.size), when(file.mtime)] for file in files),
            title=cut_title("Input files", len(files), len(found.inputs)),
        )
    else:
        print_line("No input file was recorded.\n")
    for each in found.runs:
        _print_run(each)


def _print_result(found: Lineage) -> None:
    attempt = found.result
    if file := found.file:
        facts = [file.size is not None and format_size(file.size), file.mtime and f"modified {when(file.mtime)}"]
        known = ", ".join(fact for fact in facts if fact)
        writers = f" {found.writers:,} tasks. The last of them" if found.writers > 1 else ""
        print_line(f"File {file.path}{known and f' ({known})'} was written by{writers}:")
    elif found.candidates > 1:
        print_line(f"{found.candidates:,} tasks match. The last of them:")
    print_line(f"Task {attempt['key'] or attempt['attempt_id']}, of {attempt['function']}")
    ended = f" at {when(attempt['ended_at'])}" if attempt["ended_at"] else ""
    earlier = counted(found.attempt_count - max(found.writers, 1), "earlier attempt")
    whose = "their" if found.writers > 1 else "its"
    print_line(f"It {status_words(attempt['status'])}{ended}, and {whose} records lead back to {earlier}.")
    if found.has_changed:
        print_line("The file has been changed since, by something that is not in these records.")
    if found.missing_attempts:
        print_line(f"The trail is incomplete: the store lacks {counted(found.missing_attempts, 'record')} on the way.")
    print_line()


def _parameters(step: LineageStep) -> str | None:
    pairs = [f"{name}={values}" for name, values in step.parameters.items()]
    if len(pairs) > _PARAMETERS_SHOWN:
        pairs[_PARAMETERS_SHOWN:] = [f"{len(pairs) - _PARAMETERS_SHOWN} more in --json"]
    return "\n".join(filter(None, (command_line(step.command), ", ".join(pairs)))) or None


def _print_run(run: RunInfo) -> None:
    print_line(run.title + (f", started {when(run.started_at)}" if run.started_at else ""))
    for label, text in run.origins().items():
        print_line(f"  {label:12} {text}")
