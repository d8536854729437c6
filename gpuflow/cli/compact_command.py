"""`gpuflow compact`."""

from dataclasses import asdict

import click

from gpuflow.analysis.vocabulary import counted
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.store import compact


@click.command("compact")
@store_option
@json_option
def main(store: str, as_json: bool) -> None:
    """Merge a store's small files into one for each table.

    \b
        gpuflow compact

    It also turns the records of killed runs into Parquet, so that pandas and DuckDB see them, and sets damaged files
    aside. It refuses while a run is being recorded. It is safe to interrupt.
    """
    result = compact(store)
    if as_json:
        print_json(asdict(result))
        return
    rows = ([each.table, f"{each.rows:,}", each.files_before, each.files_after] for each in result.tables)
    print_table(["Table", "Rows", "Files before", "Files after"], rows)
    if result.journals_sealed:
        print_line(f"Converted {counted(result.journals_sealed, 'journal')} of processes that had ended.")
    if result.replaced:
        print_line(f"The files that were merged are in {result.replaced}, which you may delete.")
