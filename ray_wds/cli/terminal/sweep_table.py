"""Shows a running sweep as a live table."""

import contextlib
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from ray_wds.base import progress
from ray_wds.base.errors import printable, shortened
from ray_wds.base.progress import format_duration
from ray_wds.cli.output import cell
from ray_wds.cli.terminal.console import is_terminal, new_live
from ray_wds.launch.driver.sweeps.overview import Overview, TrialRow

_STYLES = {"running": "cyan", "failed": "red", "waiting": "dim", "stopped": "dim"}
_OTHER_LINES = 7  # the header, the lines below the table, and some of the log above it
_LONGEST_VALUE = 24
_WIDTH_FOR_DETAIL = 120


@contextlib.contextmanager
def live_table() -> Iterator[Callable[[Overview], None] | None]:
    """Yield the function that draws it, or None if the output is a log."""
    if not is_terminal():
        yield None
        return
    live = new_live()

    def show(overview: Overview) -> None:
        progress.tell(None)  # A scan before the sweep had a bar.
        live.start()
        live.update(render(overview, *live.console.size), refresh=True)

    try:
        yield show
    finally:
        live.stop()


def render(overview: Overview, width: int, height: int) -> Group:
    rows = _most_telling(overview, max(1, height - _OTHER_LINES))
    keys = list(dict.fromkeys(key for row in rows for key in row.settings))
    headers = ["trial", *keys, "status", "progress", overview.metric, "time"]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        justify = "left" if header in ("trial", "status", "progress") else "right"
        table.add_column(Text(printable(header)), justify=justify, overflow="ellipsis")  # type: ignore[arg-type]
    best = overview.ranked[:1]
    for row in rows:
        detail = row.detail if row.state == "running" and width >= _WIDTH_FOR_DETAIL else ""
        values = [shortened(cell(row.settings.get(key)), _LONGEST_VALUE) for key in keys]
        texts = [row.name, *values, row.state, f"{row.share:4.0%} {detail}"]
        texts += [cell(row.score), format_duration(row.seconds)]
        style = "bold green" if row in best else _STYLES.get(row.state)
        table.add_row(*(Text(printable(text), no_wrap=True) for text in texts), style=style)
    hidden = len(overview.rows) - len(rows)
    more = [Text(f"and {hidden:,} more", style="dim")] if hidden else []
    return Group(table, *more, Text(printable(overview.headline())))


def _most_telling(overview: Overview, most: int) -> list[TrialRow]:
    """Choose the best trial, those that run, and then by rank. They keep the sweep's order."""
    ranked, rows = overview.ranked, overview.rows
    running = [row for row in rows if row.state == "running"]
    chosen = list(dict.fromkeys(row.name for row in [*ranked[:1], *running, *ranked, *rows]))[:most]
    return [row for row in rows if row.name in chosen]
