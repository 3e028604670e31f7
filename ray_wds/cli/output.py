"""Prints results. Text from a tar is never read as markup or as control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ray_wds.base import progress
from ray_wds.base.errors import printable


def say(line: str = "") -> None:
    progress.tell(None)  # A result ends the work that had a bar.
    sys.stdout.write(printable(line) + "\n")
    sys.stdout.flush()


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    progress.tell(None)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, column in enumerate(columns):
        grid.add_column(Text(column), justify="right" if i else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 160).print(grid)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return "-" if value is None else str(value)
