"""`gpuflow import`."""

from collections import Counter
from pathlib import Path

import click

from gpuflow.analysis.vocabulary import counted
from gpuflow.cli.importing import Imported, import_files
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.records import Row
from gpuflow.units import format_size

#: So that the table fits a terminal.
_KINDS_SHOWN = 20
_FEATURES_SHOWN = 8
_FORMATS = {
    "nextflow": "Nextflow trace",
    "snakemake": "Snakemake benchmark",
    "wfformat": "WfFormat",
    "table": "plain table",
}


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@store_option
@click.option(
    "--backend",
    type=click.Choice(["cuda", "host"]),
    default="host",
    show_default=True,
    help="Whose memory the tasks' peaks are: `cuda` for a GPU's.",
)
@click.option("--kind", metavar="NAME", help="The rule or kind of the tasks whose file names none.")
@json_option
def main(files: tuple[Path, ...], store: str, backend: str, kind: str | None, as_json: bool) -> None:
    """Add another tool's trace or profile to a store.

    \b
        gpuflow import trace.txt
        gpuflow predict

    FILE is a Nextflow trace, a Snakemake benchmark, WfFormat, a CSV or Parquet table with the columns kind and
    peak_bytes, or an export of ncu or nvprof. It may be compressed, and may hold up to 200 MB and 1,000,000 tasks.

    Its tasks inform the rule or @gpuflow.task(kind=) of the same name. What is in the store already is not added again.
    """
    runs = import_files(files, store, backend=backend, kind=kind)
    if as_json:
        print_json([_outline(imported) for imported in runs])
        return
    for imported in runs:
        _report(imported, backend)


def _outline(imported: Imported) -> Row:
    return {
        "run_id": imported.run_id if imported.rows else None,
        "source": imported.source,
        "files": imported.paths,
        "table": imported.table,
        "added": len(imported.rows),
        "already_stored": imported.skipped,
        "kinds": Counter(row["kind"] for row in imported.rows if imported.table == "attempts"),
        "has_guessed_kinds": imported.has_guessed_kinds,
    }


def _report(imported: Imported, backend: str) -> None:
    noun = "kernel" if imported.table == "kernels" else "task"
    origin = f"{imported.name} ({_FORMATS.get(imported.source, imported.source)})"
    if not imported.rows:
        print_line(f"Added nothing: the store already has the {counted(imported.skipped, noun)} of {origin}.")
    else:
        history = f", as {backend} history" if noun == "task" else ""
        print_line(f"Added {counted(len(imported.rows), noun)} from {origin} in run {imported.run_id}{history}.")
        if imported.skipped:
            print_line(f"The store already had {counted(imported.skipped, 'other task')}.")
        if noun == "kernel":
            print_line("`gpuflow kernels` classifies them.")
        else:
            _print_kinds(imported.rows)
    if imported.has_guessed_kinds:
        print_line("The rule's name was taken from the file's path. If that is wrong, import again with --kind RULE.")


def _print_kinds(rows: list[Row]) -> None:
    counts = Counter(row["kind"] for row in rows)
    shown: dict[str, list[Row]] = {kind: [] for kind, _ in counts.most_common(_KINDS_SHOWN)}
    for row in rows:
        shown.get(row["kind"], []).append(row)
    print_table(["Kind", "Tasks", "Not ok", "No peak", "Highest peak", "Features"], map(_cells, shown.values()))
    if len(counts) > len(shown):
        print_line(f"{counted(len(counts) - len(shown), 'rarer kind')} not shown.")


def _cells(rows: list[Row]) -> list[object]:
    peaks = [row["peak_bytes"] for row in rows if row["peak_bytes"] is not None]
    features = list(dict.fromkeys(name for row in rows for name in row["features"]))
    return [
        rows[0]["kind"],
        len(rows),
        sum(row["status"] != "ok" for row in rows),
        len(rows) - len(peaks),
        format_size(max(peaks, default=None)),
        ", ".join(features[:_FEATURES_SHOWN]) + (", ..." if len(features) > _FEATURES_SHOWN else "") or None,
    ]
