"""`gpuflow import`."""

from collections import Counter
from pathlib import Path

import click

from gpuflow.analysis.vocabulary import counted, listed, peak_words
from gpuflow.cli.importing import Imported, import_files
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.records import Row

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
    help="`cuda` reads a table's peaks, or a trace's GPU columns, as GPU memory. Otherwise they are RAM.",
)
@click.option("--kind", metavar="NAME", help="The kind of the tasks, where the file does not say.")
@json_option
def main(files: tuple[Path, ...], store: str, backend: str, kind: str | None, as_json: bool) -> None:
    """Learn from another tool's trace or profile, so that a first run has predictions.

    \b
        gpuflow import trace.txt
        gpuflow import history.csv --backend cuda

    FILE is a Nextflow trace, a Snakemake benchmark, WfFormat, a table with the columns `kind` and `peak_bytes`, or an
    export of ncu or nvprof. Its tasks predict for the Snakemake rule or `@gpuflow.task(kind=)` of the same name. Tasks
    that the store already has are skipped.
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
        "replaced": len(imported.replaced),
        "backends": Counter(row["backend"] for row in imported.rows if imported.table == "attempts"),
        "kinds": Counter(row["kind"] for row in imported.rows if imported.table == "attempts"),
        "has_guessed_kinds": imported.has_guessed_kinds,
    }


def _report(imported: Imported, backend: str) -> None:
    noun = "kernel" if imported.table == "kernels" else "task"
    origin = f"{imported.name} ({_FORMATS.get(imported.source, imported.source)})"
    if not imported.rows:
        print_line(f"Added nothing: the store already has the {counted(imported.skipped, noun)} of {origin}.")
    else:
        backends = sorted({row["backend"] for row in imported.rows}) if noun == "task" else []
        history = f", as {' and '.join(backends)} history" if backends else ""
        print_line(f"Added {counted(len(imported.rows), noun)} from {origin} in run {imported.run_id}{history}.")
        if imported.skipped:
            print_line(f"The store already had {counted(imported.skipped, 'other task')}.")
        if noun == "kernel":
            print_line("`gpuflow kernels` classifies them.")
        else:
            _print_kinds(imported.rows)
            if backend == "cuda" and (on_host := sum(row["backend"] == "host" for row in imported.rows)):
                print_line(f"Only RAM was measured for {counted(on_host, 'task')}, so it predicts nothing for a GPU.")
    if imported.replaced:
        kinds = listed(sorted({row["kind"] for row in imported.replaced}))
        print_line(f"Removed the {counted(len(imported.replaced), 'task')} that an earlier import stored as {kinds}.")
    if imported.unused_gpu_peaks:
        print_line(f"--backend cuda adds the GPU memory of {counted(imported.unused_gpu_peaks, 'task')}.")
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
    peaks = [(row["peak_bytes"], row["peak_is_lower_bound"]) for row in rows if row["peak_bytes"] is not None]
    features = list(dict.fromkeys(name for row in rows for name in row["features"]))
    return [
        rows[0]["kind"],
        len(rows),
        sum(row["status"] != "ok" for row in rows),
        len(rows) - len(peaks),
        peak_words(*max(peaks, default=(None, None))),
        ", ".join(features[:_FEATURES_SHOWN]) + (", ..." if len(features) > _FEATURES_SHOWN else "") or None,
    ]
