"""Rewrite the parts of these pages that come from the code: `python docs/reference/generate.py`.

Such a part lies between `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is in `PARTS`.
"""

import dataclasses
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_overloads

import click
from snakemake_executor_plugin_gpuflow import ExecutorSettings

import gpuflow
from gpuflow.analysis.vocabulary import WAIT_REASONS
from gpuflow.cli import main
from gpuflow.records import COLUMNS
from gpuflow.settings import Settings
from gpuflow.web.metrics import _FAMILIES

PAGES = sorted(Path(__file__).parent.glob("*.md"))
#: Their classes have further methods, for the scheduler's use.
METHODS = {
    "Run": ("id", "flush", "close"),
    "MemoryModel": ("observe", "upper_bound", "pattern"),
    "CostModel": ("fit", "predict"),
    "LinkModel": ("fit", "predict"),
    "InterferenceModel": ("fit", "predict"),
}
#: In the order in which a user meets them. Any other public name follows.
FIRST_NAMES = ("attach", "local_cluster", "array_module", "task", "command", "read", "sweep", "distribute")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows))
    return "\n".join([next(lines), "|---" * len(headings) + "|", *lines])


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def flag_row(option: click.Option) -> tuple[str, str]:
    value = "|".join(option.type.choices) if isinstance(option.type, click.Choice) else option.metavar
    meaning = re.sub(r"  \[default: (.*)\]", r" Default: \1.", option.help or "")
    default = f" Default: {option.default}." if option.show_default else ""
    return f"`{', '.join(option.opts)} {value or ''}".strip() + "`", meaning + default


def commands() -> Iterator[str]:
    context = click.Context(main)
    found = {name: main.get_command(context, name) or main for name in main.list_commands(context)}
    rows_of = {
        name: [flag_row(each) for each in command.params if isinstance(each, click.Option)]
        for name, command in found.items()
    }
    takers = defaultdict(list)
    for name, rows in rows_of.items():
        for row in rows:
            takers[row].append(name)

    def whose(names: list[str]) -> str:
        others = [name for name in found if name not in names]
        return quoted(names) if len(names) <= len(others) else f"all but {quoted(others)}"

    yield "## Shared options"
    shared = ((*row, whose(names)) for row, names in takers.items() if len(names) > 1)
    yield table(["Option", "Meaning", "Commands"], shared)
    for name, command in found.items():
        yield f"## gpuflow {name}"
        if arguments := command.collect_usage_pieces(context)[1:]:
            yield f"Arguments: `{' '.join(arguments)}`"
        for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
            yield f"```sh\n{textwrap.dedent(paragraph[2:])}\n```" if paragraph.startswith("\b") else paragraph
        if own := [row for row in rows_of[name] if takers[row] == [name]]:
            yield table(["Option", "Meaning"], own)


def snakemake_flags() -> Iterator[str]:
    flags = {each.name: each.metadata for each in dataclasses.fields(ExecutorSettings)}
    rows = ((f"`--gpuflow-{name} {of.get('metavar', '')}".strip() + "`", of["help"]) for name, of in flags.items())
    yield table(["Option", "Meaning"], rows)


def metrics() -> Iterator[str]:
    yield textwrap.fill(quoted(family.name for family in _FAMILIES), 120)


def settings() -> Iterator[str]:
    keys = {key: each.metadata for key, each in Settings.by_key().items()}
    rows = ((f"`{key}`", f"`{of['default']}`" if of["default"] else "", of["meaning"]) for key, of in keys.items())
    yield table(["Key", "Default", "Meaning"], rows)


def columns(name: str) -> Iterator[str]:
    groups: list[tuple[list[str], str]] = []
    for column, (_, meaning) in COLUMNS[name].items():
        if meaning is None:
            groups[-1][0].append(column)
        elif column not in ("run_id", "extra"):
            groups.append(([column], meaning))
    yield table(["Column", "Meaning"], ((quoted(names), meaning) for names, meaning in groups))


def wait_reasons() -> Iterator[str]:
    yield table(["Value", "Held back because"], ((f"`{reason}`", words) for reason, words in WAIT_REASONS.items()))


def signature(name: str, public: Any) -> str:
    """Without annotations, which would double its length. The docstring says what each argument takes."""
    if not callable(public):
        return name
    declared = inspect.signature([public, *get_overloads(public)][-1])
    kept = [each.replace(annotation=each.empty) for each in declared.parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def docstring(public: Any) -> Iterator[str]:
    for paragraph in (inspect.getdoc(public) or "").split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith("Parameters\n"):
            entries = re.findall(r"^(\w.*)\n((?: .*\n?)+)", paragraph, re.M)
            yield table(["Argument", "Meaning"], ((quoted(a.split(", ")), " ".join(b.split())) for a, b in entries))
        else:
            yield paragraph


def summary(public: Any) -> str:
    return " ".join(next(docstring(public)).split())


def members(name: str, public: Any) -> Iterator[tuple[str, str]]:
    for each in METHODS.get(name, ()):
        yield f"`{signature(f'.{each}', getattr(public, each))}`", summary(getattr(public, each))


def python() -> Iterator[str]:
    for name in dict.fromkeys((*FIRST_NAMES, *gpuflow.__all__)):
        if inspect.isfunction(public := getattr(gpuflow, name)):
            yield f"## {name}"
            yield f"`{signature(f'gpuflow.{name}', public)}`"
            yield from docstring(public)
        if public is gpuflow.attach:
            yield table(["The `gpuflow.Run` that it returns", "Meaning"], members("Run", gpuflow.Run))


def models() -> Iterator[str]:
    rows = []
    for module in (gpuflow.models, gpuflow.planning):
        for name in module.__all__:
            public = getattr(module, name)
            rows += [(f"`{signature(f'{module.__name__}.{name}', public)}`", summary(public)), *members(name, public)]
    yield table(["Name", "Meaning"], rows)


PARTS: dict[str, Callable[[], Iterator[str]]] = {
    **{part.__name__: part for part in (commands, snakemake_flags, metrics, settings, wait_reasons, python, models)},
    **{name: partial(columns, name) for name in COLUMNS},
}


def regenerated(page: Path) -> str:
    def fill(part: re.Match[str]) -> str:
        return "\n\n".join([part[1], *PARTS[part[2]](), "<!-- end -->"])

    return re.sub(r"(<!-- generated: (\w+) -->).*?<!-- end -->", fill, page.read_text(), flags=re.S)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page))
