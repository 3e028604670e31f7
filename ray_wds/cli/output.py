"""Prints results. Text from a tar is never read as markup or as control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from ray_wds.base import progress
from ray_wds.base.errors import printable

COLUMN_GAP = 3
_LONGEST_UNBROKEN = 24


def say(line: str = "") -> None:
    progress.tell(None)  # A result ends the work that had a bar.
    sys.stdout.write(printable(line) + "\n")
    sys.stdout.flush()


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    progress.tell(None)
    texts = [[printable(cell(value)) for value in row] for row in rows]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    needed = 0  # Headers may fold, but a value that broke over two lines would be misread.
    for i, column in enumerate(columns):
        least = min(_LONGEST_UNBROKEN, max((len(row[i]) for row in texts), default=1))
        justify: JustifyMethod = "right" if i else "left"
        grid.add_column(Text(column), justify=justify, overflow="fold", min_width=least)
        needed += least + COLUMN_GAP
    for row in texts:
        grid.add_row(*map(Text, row))
    Console(width=max(needed, Console().width) if sys.stdout.isatty() else 160).print(grid)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return "-" if value is None else str(value)
