"""`gpuflow report`."""

from pathlib import Path

import click

from gpuflow.analysis.exports.destination import check_destination, replacing
from gpuflow.cli.options import run_option, store_option
from gpuflow.cli.output import print_line
from gpuflow.store.layout import Layout


@click.command("report")
@store_option
@run_option
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    default="gpuflow-report.html",
    show_default=True,
    help="The file to write.",
)
def main(store: str, run: str | None, output: Path) -> None:
    """Write a run's report as one HTML file that opens without a network.

    \b
        gpuflow report -o report.html
    """
    from gpuflow.web.report import report_html

    output = check_destination(output, Layout.existing(store).tables)
    with replacing(output) as file:
        file.write(report_html(store, run))
    print_line(f"Wrote {output}", stderr=True)
