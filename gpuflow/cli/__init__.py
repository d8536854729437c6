"""The `gpuflow` command. Every `dask` invocation imports this module, so each command loads only when it is used."""

import difflib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from gpuflow import __version__
from gpuflow.cli.control_codes import escape_control_codes
from gpuflow.errors import GpuflowError, GpuflowWarning

#: The module of each is named after it with `_command` appended, and holds a click command named `main`.
_SUMMARIES = {
    "run": "Run a Dask script so that its tasks share the GPU.",
    "launch": "Run a Dask script or Snakemake on all nodes of a Slurm job.",
    "doctor": "Check whether this machine is ready for gpuflow.",
    "env": "Set up a shell for Dask workers that you start yourself.",
    "calibrate": "Measure how fast this hardware is.",
    "runs": "List the recorded runs.",
    "show": "Show the time and memory of each function in a run.",
    "explain": "Say why a task waited, restarted or failed.",
    "lineage": "Trace a result or file back to its code and inputs.",
    "diff": "Say what changed between two runs.",
    "kernels": "Classify GPU kernels, and say which gain from sharing.",
    "report": "Write a run's report as one HTML file.",
    "predict": "Say what the next job should ask for, or what a task needs.",
    "simulate": "Estimate how a run would go on other hardware.",
    "import": "Learn from another tool's trace or profile.",
    "export": "Write a run as CSV, PROV-JSON or an RO-Crate.",
    "compact": "Merge a store's small files.",
}


@contextmanager
def _as_error_line() -> Iterator[None]:
    """Errors quote stores, files and arguments, and so do click's own."""
    try:
        yield
    except GpuflowError as error:
        raise click.ClickException(escape_control_codes(str(error))) from None
    except click.ClickException as error:
        if (message := escape_control_codes(error.format_message())) == error.format_message():
            raise
        if isinstance(error, click.UsageError):
            raise click.UsageError(message, error.ctx) from None
        raise click.ClickException(message) from None


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"gpuflow.cli.{cmd_name}_command").main if cmd_name in _SUMMARIES else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in _SUMMARIES and not ctx.resilient_parsing:
            near = f"run {name}" if name.endswith(".py") else "".join(difflib.get_close_matches(name, _SUMMARIES, n=1))
            if near:
                ctx.fail(f"No such command {name!r}. Did you mean {near!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _as_error_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if issubclass(category, GpuflowWarning):
                click.echo(escape_control_codes(f"Warning: {message}"), err=True)
            else:
                show_others(message, category, *args, **kwargs)

        warnings.showwarning = show
        try:
            with _as_error_line():
                return super().invoke(ctx)
        finally:
            warnings.showwarning = show_others


@click.group("gpuflow", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpuflow")
def main() -> None:
    """Run as many Dask tasks on each GPU as fit, and record what each one did.

    \b
        gpuflow run script.py
        gpuflow show

    The records go into a folder of Parquet files, the store, which the other commands read. An attempt is one execution
    of a task. Tasks that call the same functions are of one kind. A lease is the memory reserved for a task.
    """
