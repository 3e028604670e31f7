"""Shows whatever long work a command is at as a progress bar."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from ray_wds.base import progress
from ray_wds.base.errors import printable
from ray_wds.base.progress import Status
from ray_wds.cli.terminal.console import is_terminal, new_live

_REDRAW_EVERY_S = 0.1


@contextlib.contextmanager
def progress_bar() -> Iterator[None]:
    """In a log this does nothing, and the work writes its own lines."""
    if not is_terminal():
        yield
        return
    bar = _Bar()
    try:
        with progress.listening(bar.show, is_visible=True):
            yield
    finally:
        bar.show(None)


class _Bar:
    """It is on the screen from a piece of work's first status until that work ends."""

    def __init__(self) -> None:
        self._columns = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn(
                "{task.fields[detail]}", markup=False, table_column=Column(ratio=1, no_wrap=True)
            ),
            speed_estimate_period=600,
            expand=True,
        )
        self._task = self._columns.add_task("", total=1, detail="")
        self._live = new_live(self._columns)
        self._what: str | None = None
        self._drawn = 0.0
        self._lock = threading.Lock()

    def show(self, status: Status | None) -> None:
        with self._lock:
            if status is None:
                self._live.stop()
                self._what = None
                return
            now, is_new = time.monotonic(), status.what != self._what
            if is_new:  # Work that resumes does not count its start as speed.
                self._columns.reset(self._task, completed=status.share, description=status.what)  # type: ignore[arg-type]
                self._what = status.what
            if is_new or status.share == 1 or now - self._drawn >= _REDRAW_EVERY_S:
                self._drawn = now
                self._columns.update(
                    self._task, completed=status.share, detail=printable(status.detail)
                )
                self._live.start()
                self._live.refresh()
