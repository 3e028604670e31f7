"""The terminal on which things move, and log lines that stay above them."""

import logging
import os
import sys
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live


class CurrentStderr(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is now. A live display replaces it, to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def is_terminal() -> bool:
    """Of a job's ranks, only the first draws."""
    is_first = os.environ.get("RANK", "0") == "0"
    return is_first and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def new_live(renderable: RenderableType = "") -> Live:
    """Return a display that leaves no trace. It has no thread, since loaders fork beside it."""
    console = Console(stderr=True, soft_wrap=True)
    options: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": sys.stdout.isatty()}
    return Live(renderable, console=console, transient=True, **options)


def _write_past_the_display() -> None:
    """A forked child must not draw, nor wait for a lock that a thread of its parent held."""
    sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
    sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)


os.register_at_fork(after_in_child=_write_past_the_display)
