"""Tables and JSON on the terminal. Users' text is never read as markup or as control codes."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import click
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuflow.cli.control_codes import escape_control_codes
from gpuflow.units import UNKNOWN

#: A pipe has no width, and rich's 80 would fold the lines that people search.
_PIPED_WIDTH = 200
#: A run's id stays whole. A longer word, such as a path, may be split.
_LONGEST_WORD = 20


def plain(value: object) -> Text:
    return Text(escape_control_codes(UNKNOWN if value is None else str(value)))


def print_line(text: str = "", *, stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text), soft_wrap=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None, stderr: bool = False
) -> None:
    table = Table(box=box.SIMPLE_HEAD, title=plain(title) if title else None, title_justify="left", pad_edge=False)
    table.padding = (0, 0, 0, 1)
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    cells = [list(map(plain, row)) for row in (headings, *rows)]
    for heading, width in zip(cells[0], _widths(cells, console.width - 2 * len(headings)), strict=True):
        table.add_column(heading, overflow="fold", width=width)
    for row in cells[1:]:
        table.add_row(*row)
    console.print(table)


def cut_title(subject: str, shown: int, count: int) -> str:
    """The title of a table that has at most `shown` of `count` rows."""
    return subject if count <= shown else f"{subject}: {shown} of {count:,}; --json has all"


def _widths(cells: Sequence[Sequence[Text]], room: int) -> Sequence[int | None]:
    """Lines break between words before any word is split: rich alone would fold a run's id first."""
    columns = ["\n".join(cell.plain for cell in column) for column in zip(*cells, strict=True)]
    wanted = [max(map(cell_len, column.split("\n"))) for column in columns]
    widths = [min(max(map(cell_len, column.split()), default=1), _LONGEST_WORD) for column in columns]
    if sum(wanted) <= room or sum(widths) > room:
        return [None] * len(columns)
    while sum(widths) < room:
        narrow = (column for column, width in enumerate(widths) if width < wanted[column])
        widths[min(narrow, key=lambda column: wanted[column] - widths[column])] += 1
    return widths


def print_json(value: object) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2, default=str))


def _jsonable(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    return None if isinstance(value, float) and not math.isfinite(value) else value
