"""Carries word of how far long work is, from that work to whatever shows it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Status(NamedTuple):
    """How far one piece of work is."""

    what: str  # such as "Training"
    done: float
    total: float
    detail: str = ""

    @property
    def share(self) -> float:
        return min(1.0, self.done / self.total) if self.total else 0.0


class _Listener(NamedTuple):
    """A function to tell, and the process that it is for. A forked child must stay silent."""

    hear: Callable[[Status | None], None]
    pid: int
    is_visible: bool


_listener: _Listener | None = None


@contextlib.contextmanager
def listening(hear: Callable[[Status | None], None], is_visible: bool) -> Iterator[None]:
    """Pass each status to `hear`. `is_visible` says that it shows them, so no log line need."""
    global _listener
    outer, _listener = _listener, _Listener(hear, os.getpid(), is_visible)
    try:
        yield
    finally:
        _listener = outer


def tell(status: Status | None) -> bool:
    """Say how far the work is, or with None that it has ended. Return whether the user sees it."""
    listener = _listener
    if listener is None or listener.pid != os.getpid():
        return False
    listener.hear(status)
    return listener.is_visible


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}"
