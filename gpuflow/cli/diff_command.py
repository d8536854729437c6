"""`gpuflow diff`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import click

from gpuflow.analysis.differences import Change, FunctionChange, compare
from gpuflow.analysis.vocabulary import memory_words
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import cut_title, print_json, print_line, print_table
from gpuflow.units import UNKNOWN, format_energy, format_seconds, format_size

#: About a screen for each table. --json has the rest.
_ROWS_SHOWN = 40


@click.command("diff")
@click.argument("before", required=False)
@click.argument("after", required=False)
@store_option
@click.option("--run", metavar="ID", help="The same as AFTER.")
@json_option
def main(before: str | None, after: str | None, store: str, run: str | None, as_json: bool) -> None:
    """Say what changed between two runs: time, memory, code, inputs and settings.

    \b
        gpuflow diff

    BEFORE and AFTER are run ids, or their starts. By default AFTER is the latest run, and BEFORE is the previous run of
    the same name, or else of any name.
    """
    if after is not None and run is not None:
        raise click.UsageError("give the later run as AFTER or with --run, not both")
    found = compare(store, before, after or run)
    if as_json:
        print_json(asdict(found))
        return
    print_line(f"Before: {found.before.title}, {found.before.ending}.")
    print_line(f"After:  {found.after.title}, {found.after.ending}.\n")
    changed = [function for function in found.functions if function.changed_figures]
    _print_functions(changed)
    in_functions = [
        replace(change, what=f"{function.function}: {change.what}")
        for function in found.functions
        for change in function.changes
    ]
    _print_changes("Code and parameters of functions", in_functions)
    _print_changes("Input files", found.inputs)
    _print_changes("Command, versions, settings and devices", found.changes)
    if not (changed or in_functions or found.inputs or found.changes):
        print_line("Nothing that was recorded has changed by more than noise.")


def _print_functions(functions: Sequence[FunctionChange]) -> None:
    if not functions:
        return
    backends = {function.backend for function in functions} - {None}
    has_energy = any(side and side.energy_j is not None for each in functions for side in (each.before, each.after))
    rows = []
    for function in functions[:_ROWS_SHOWN]:
        name = function.function + (f" ({function.backend or 'not started'})" if len(backends) > 1 else "")
        name += " (new)" if function.before is None else " (gone)" if function.after is None else ""
        rows.append(
            [
                name,
                _both(function, "attempts", "{:,}".format),
                _both(function, "failed", "{:,}".format),
                _both(function, "median_s", format_seconds, function.time_ratio),
                _both(function, "max_peak_bytes", format_size, function.peak_ratio),
                *([_both(function, "energy_j", format_energy)] if has_energy else []),
            ]
        )
    headings = ["Function", "Attempts", "Failed", "Median time", f"Highest peak ({memory_words(backends)})"]
    print_table(
        headings + (["Energy"] if has_energy else []),
        rows,
        title=cut_title("Functions that changed", _ROWS_SHOWN, len(functions)),
    )


def _both(function: FunctionChange, field: str, write: Callable[[Any], str], ratio: float | None = None) -> str:
    before, after = (write(getattr(side, field)) if side else UNKNOWN for side in (function.before, function.after))
    return f"{before} → {after}{_growth(ratio)}" if field in function.changed_figures and before != after else after


def _growth(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f" ({ratio:.1f} times)" if ratio >= 2 else f" ({ratio - 1:+.0%})"


def _print_changes(subject: str, changes: Sequence[Change]) -> None:
    if changes:
        rows = ([change.what, change.before, change.after] for change in changes[:_ROWS_SHOWN])
        print_table(["What", "Before", "After"], rows, title=cut_title(subject, _ROWS_SHOWN, len(changes)))
