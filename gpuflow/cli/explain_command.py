"""`gpuflow explain`."""

from dataclasses import asdict

import click

from gpuflow.analysis.explanation import ExplainedAttempt, RecordedCoTenants, explain
from gpuflow.analysis.vocabulary import counted, peak_words, shortened
from gpuflow.cli.options import json_option, run_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.units import format_seconds, format_size

#: What fits a screen, and a column of it. --json has the rest.
_CO_TENANTS_SHOWN = 6
_LONGEST_KEY = 44


@click.command("explain")
@click.argument("task", required=False)
@store_option
@run_option
@json_option
def main(task: str | None, store: str, run: str | None, as_json: bool) -> None:
    """Say why a task waited, restarted or failed, and what shared its device.

    \b
        gpuflow explain
        gpuflow explain solve

    TASK is a Dask key or part of one, a function, a line such as script.py:8, a kind or an attempt's id. Up to three
    matching tasks are explained: failed ones first, then restarted ones, then those that waited longest.
    """
    found = explain(store, run, task)
    if as_json:
        print_json(asdict(found))
        return
    print_line(f"{found.run.title}: {found.run.ending}.")
    if not found.tasks:
        print_line("It has no attempts.")
    elif found.matching_attempts > sum(len(each.attempts) for each in found.tasks):
        among = counted(found.matching_attempts, "attempt" if task is None else "matching attempt")
        print_line(f"Of {among}, these failed, restarted or waited longest.")
    for each in found.tasks:
        print_line()
        print_line(f"Task {each.key or '(no key)'}, of {each.function}")
        for label, text in each.particulars.lines().items() if each.particulars else ():
            print_line(f"  {label}: {text}")
        for attempt in each.attempts:
            _print_attempt(attempt)


def _print_attempt(explained: ExplainedAttempt) -> None:
    attempt = explained.attempt
    print_line(f"  Attempt {attempt['attempt'] or 1} ({attempt['attempt_id']})")
    for sentence in explained.story:
        print_line("    " + sentence.strip().replace("\n", "\n      "))
    if (sample := explained.device_at_end) and attempt["status"] != "ok":
        print_line(
            f"    At the last sample before its end, {format_size(sample.used_bytes)} of the device's "
            f"{format_size(sample.capacity_bytes)} were used, {format_size(sample.resident_bytes)} by stored results."
        )
    if explained.ahead and explained.ahead.count:
        _print_co_tenants(explained.ahead, "had the device while it waited")
    if explained.beside and explained.beside.count:
        _print_co_tenants(explained.beside, "shared its device")
    elif explained.beside:
        print_line("    No other recorded attempt shared its device.")


def _print_co_tenants(co_tenants: RecordedCoTenants, what_they_did: str) -> None:
    cut = f"; the {_CO_TENANTS_SHOWN} largest" if co_tenants.count > _CO_TENANTS_SHOWN else ""
    print_line(f"    {counted(co_tenants.count, 'attempt')} {what_they_did}{cut}:")
    print_table(
        ["Task", "Function", "Overlap", "Lease", "Peak", "Status"],
        (
            [
                other.key and shortened(other.key, _LONGEST_KEY),
                other.function,
                format_seconds(other.overlap_s),
                format_size(other.final_lease_bytes),
                peak_words(other.peak_bytes, other.peak_is_lower_bound),
                other.status,
            ]
            for other in co_tenants.attempts[:_CO_TENANTS_SHOWN]
        ),
    )
