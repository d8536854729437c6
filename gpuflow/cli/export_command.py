"""`gpuflow export`."""

from pathlib import Path

import click

from gpuflow.analysis.exports.destination import check_destination, replacing
from gpuflow.analysis.loader import RecordedRun
from gpuflow.cli.control_codes import escape_control_codes
from gpuflow.cli.options import run_option, store_option
from gpuflow.cli.output import print_line
from gpuflow.records import SCHEMAS
from gpuflow.store.layout import Layout

_FORMAT_OF_SUFFIX = {".json": "prov", ".csv": "csv", ".zip": "crate"}


@click.command("export")
@store_option
@run_option
@click.option(
    "--format",
    "form",
    type=click.Choice(["prov", "crate", "csv"]),
    help="W3C PROV-JSON, a Process Run Crate or CSV.  [default: by the name after -o: .json, .zip or .csv]",
)
@click.option("--table", type=click.Choice(list(SCHEMAS)), help="The table to write as CSV.  [default: attempts]")
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    type=click.Path(path_type=Path),
    help="The file to write; for a crate, a folder or a .zip.  [default: standard output]",
)
def main(store: str, run: str | None, form: str | None, table: str | None, output: Path | None) -> None:
    """Write a run as CSV, PROV-JSON or an RO-Crate.

    \b
        gpuflow export -o attempts.csv
        gpuflow export --format prov -o run.json
        gpuflow export --format crate -o crate
    """
    form = form or _FORMAT_OF_SUFFIX.get(output.suffix.lower() if output else "") or (table and "csv")
    if not form:
        raise click.UsageError("say what to write with --format prov, crate or csv")
    if table and form != "csv":
        raise click.UsageError("--table goes with --format csv")
    recorded = RecordedRun.find(store, run)
    output = output and check_destination(output, Layout.existing(store).tables)

    if form == "csv":
        from gpuflow.analysis.exports.spreadsheet import write_csv

        with replacing(output) as file:
            write_csv(recorded.read(table or "attempts"), file, escape_control_codes if file.isatty() else str)
    elif form == "prov":
        from gpuflow.analysis.exports.prov_json import write_prov

        with replacing(output) as file:
            write_prov(recorded, file)
    elif output is None:
        raise click.UsageError("a crate needs -o, with a folder or a .zip file")
    else:
        from gpuflow.analysis.exports.crate import write_crate

        write_crate(recorded, output)
    if output:
        print_line(f"Wrote run {recorded.run_id} to {output}", stderr=True)
