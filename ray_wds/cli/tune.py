"""`ray-wds tune`, and the live table that it shows in a terminal."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Group, JustifyMethod
from rich.text import Text

from ray_wds.base import progress
from ray_wds.base.errors import printable, shortened, tidy
from ray_wds.base.progress import format_duration
from ray_wds.cli.output import COLUMN_GAP, cell, is_terminal, new_live, new_table, say, table
from ray_wds.cli.settings import TuneOptions, parse_with_config
from ray_wds.cli.train import resume_hint, saying_if_stopped
from ray_wds.training.errors import USER_ERRORS

if TYPE_CHECKING:
    from ray_wds.launch.sweep_watcher import Overview, TrialRow

log = logging.getLogger(__name__)

_STYLES = {"running": "cyan", "failed": "red", "waiting": "dim", "stopped": "dim"}
_OTHER_LINES = 7  # the header, the lines below the table, and some of the log above it
_LONGEST_VALUE = 24


def main(arguments: list[str]) -> int:
    options, config = parse_with_config(TuneOptions, "tune", arguments)
    from ray_wds.launch.jobs import run_folder
    from ray_wds.launch.sweep import Sweep, over_seeds

    flags = {name: getattr(options, name) for name in TuneOptions.__annotations__}
    with saying_if_stopped(resume_hint(config)), _live_table() as show:
        ranking, trials = Sweep(config=config, cluster=options, **flags).run(show)
    counts = ["epochs", "workers"] if options.max_workers else ["epochs"]
    rows = [(t.name, t.score, *(getattr(t, n) for n in counts), *t.values.values()) for t in trials]
    table(["trial", f"best {ranking.metric}", *counts, *ranking.searched], rows)
    for trial in trials:
        if trial.error:
            say(f"Trial {trial.name} failed: {tidy(trial.error)}")
    if any(word.startswith("seed=grid:") for word in options.search) and trials:
        settings = over_seeds(trials, ranking.mode)
        say()
        table(
            [f"mean {ranking.metric}", "deviation", "seeds", *settings[0].values],
            [(s.mean, s.deviation, len(s.scores), *s.values.values()) for s in settings],
        )
        trials = settings[0].trials
    if not trials or trials[0].checkpoint is None:
        say("No trial reached a score.")
        return 1
    from ray_wds.cli import plots

    folder = run_folder(config)
    try:
        plots.plot(folder, folder / plots.FILE_NAME, ranking.metric, ranking.mode)
        say(f"Picture: {folder / plots.FILE_NAME}")
    except USER_ERRORS as error:  # The sweep's result matters more.
        log.warning("The sweep was not drawn. %s", error)
    say(f"Best checkpoint: {trials[0].checkpoint}")
    return 0


@contextlib.contextmanager
def _live_table() -> Iterator[Callable[["Overview"], None] | None]:
    """Yield the function that draws it, or None if the output is a log."""
    live = new_live()

    def show(overview: "Overview") -> None:
        progress.tell(None)  # A scan before the sweep had a bar.
        live.start()
        live.update(render(overview, *live.console.size), refresh=True)

    try:
        yield show if is_terminal() else None
    finally:
        live.stop()


def render(overview: "Overview", width: int, height: int) -> Group:
    rows = _rows_to_show(overview, max(1, height - _OTHER_LINES))
    columns, hidden_settings = _fitting_columns(overview.metric, rows, width)
    grid = new_table()
    for header, *_ in columns:
        justify: JustifyMethod = "left" if header in ("trial", "status", "progress") else "right"
        grid.add_column(Text(header), justify=justify)
    for number, row in enumerate(rows, 1):
        style = "bold green" if row in overview.ranked[:1] else _STYLES.get(row.state)
        grid.add_row(*(Text(column[number]) for column in columns), style=style)
    hidden = {"trial": len(overview.rows) - len(rows), "setting": hidden_settings}
    more = " and ".join(f"{n:,} more {what}{'s' * (n > 1)}" for what, n in hidden.items() if n)
    below = [Text(f"and {more}", style="dim")] if more else []
    return Group(grid, *below, Text(overview.headline(), no_wrap=False, overflow="fold"))


def _rows_to_show(overview: "Overview", most: int) -> list["TrialRow"]:
    """Choose the best trial, those that run, and then by rank. They keep the sweep's order."""
    ranked, rows = overview.ranked, overview.rows
    running = [row for row in rows if row.state == "running"]
    chosen = list(dict.fromkeys(row.name for row in [*ranked[:1], *running, *ranked, *rows]))[:most]
    return [row for row in rows if row.name in chosen]


def _fitting_columns(
    metric: str, rows: list["TrialRow"], width: int
) -> tuple[list[list[str]], int]:
    """Return columns that each begin with their header, and how many settings found no room.

    No value is cut. A narrow terminal loses the steps, and then settings.
    """
    keys = list(rows[0].settings) if rows else []
    is_elastic = any(row.workers for row in rows)
    ways = [(True, keys)] + [(False, keys[:count]) for count in range(len(keys), -1, -1)]
    for has_detail, shown in ways:
        lines = [
            [
                "trial",
                *shown,
                *(["workers"] if is_elastic else []),
                "status",
                "progress",
                metric,
                "time",
            ]
        ]
        for row in rows:
            values = [shortened(cell(row.settings[key]), _LONGEST_VALUE) for key in shown]
            values += [cell(row.workers)] if is_elastic else []
            detail = f" {row.detail}" if has_detail and row.state == "running" else ""
            state = [row.state, f"{row.share:4.0%}{detail}"]
            lines.append([row.name, *values, *state, cell(row.score), format_duration(row.seconds)])
        columns = [list(map(printable, column)) for column in zip(*lines, strict=True)]
        if sum(max(map(cell_len, each)) + COLUMN_GAP for each in columns) - COLUMN_GAP <= width:
            break
    return columns, len(keys) - len(shown)
