"""`gpuflow runs`."""

from dataclasses import asdict

import click

from gpuflow.analysis.runs import RunIndex
from gpuflow.analysis.vocabulary import state_words
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.units import format_seconds


@click.command("runs")
@store_option
@json_option
def main(store: str, as_json: bool) -> None:
    """List the recorded runs, the latest last.

    \b
        gpuflow runs
    """
    listings = RunIndex(store).listings()
    if as_json:
        print_json([asdict(listing) for listing in listings])
    elif not listings:
        print_line(f"The store {store} holds no runs yet. `gpuflow run SCRIPT` records one.")
    else:
        print_table(
            ["Run", "Name", "Started (UTC)", "Took", "State", "Attempts", "Failed"],
            (
                [
                    run.run_id,
                    run.name,
                    run.started_at and f"{run.started_at:%Y-%m-%d %H:%M}",
                    format_seconds(run.elapsed_s),
                    f"imported from {run.source}" if run.is_imported else state_words(run.state),
                    f"{run.attempts:,}",
                    f"{run.failed:,}",
                ]
                for run in listings
            ),
        )
