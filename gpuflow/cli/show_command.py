"""`gpuflow show`."""

from dataclasses import asdict

import click

from gpuflow.analysis.breakdown import breakdown
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.sheets import MEMORY_COLUMNS, TIME_COLUMNS, Sheet, device_sheet, function_sheet, wait_sheet
from gpuflow.analysis.summary import summarise
from gpuflow.analysis.vocabulary import capitalised, counted, memory_words
from gpuflow.cli.options import json_option, run_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.simulation.verdict import verdict_on

#: About a screen for each table. --json has the rest.
_FUNCTIONS_SHOWN = 40


@click.command("show")
@store_option
@run_option
@json_option
def main(store: str, run: str | None, as_json: bool) -> None:
    """Show the time and memory of each function in a run, and whether gpuflow helped.

    \b
        gpuflow show

    Medians and percentiles count only the attempts that finished. A dash means unknown.
    """
    recorded = RecordedRun.find(store, run)
    summary, verdict, spent = summarise(recorded), verdict_on(recorded), breakdown(recorded)
    if as_json:
        print_json({**asdict(summary), "verdict": verdict and asdict(verdict), "breakdown": spent and asdict(spent)})
        return
    print_line(f"{summary.run.title}: {summary.run.ending}.")
    print_line(f"{counted(summary.attempts, 'attempt')}, {summary.failed:,} failed, {summary.restarted:,} restarted.")
    for sentence in (*(verdict.sentences if verdict else ()), *(spent.sentences if spent else ()), *summary.notes):
        print_line(sentence)
    if largest := summary.largest_task:
        print_line(largest.as_largest)
        for label, text in largest.lines().items():
            print_line(f"  {label}: {text}")
    if len(summary.functions) > _FUNCTIONS_SHOWN:
        print_line(f"The {_FUNCTIONS_SHOWN} longest-running of {len(summary.functions):,} functions; --json has all.")
    print_line()

    functions = function_sheet(summary, _FUNCTIONS_SHOWN)
    sheets = {
        "Where the time went": spent.sheet if spent else Sheet([], []),
        "Time": functions.keeping(TIME_COLUMNS),
        capitalised(memory_words(each.backend for each in summary.functions)): functions.keeping(MEMORY_COLUMNS),
        "Devices": device_sheet(summary),
        "Waits": wait_sheet(summary),
    }
    for title, sheet in sheets.items():
        if sheet.rows:
            print_table(sheet.headings, sheet.rows, title=title)
    for figure, method in summary.methods.items():
        print_line(f"{figure}: {method}")
    if not summary.attempts and summary.run.is_imported:
        print_line(f"`gpuflow kernels --run {summary.run.run_id}` shows its kernels.")
    if summary.failed or summary.restarted:
        print_line(f"`gpuflow explain --run {summary.run.run_id}` says why tasks failed or restarted.")
