"""Keeps a wait from being silent or endless, and runs the threads that watch beside a block."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from ray_wds.base.errors import tidy

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_NOTICE_S = 20.0
_LONGEST_SILENCE_S = 300
_LONGEST_TURN_S = 5  # a longer gap between two turns means that this process was suspended


class WaitTimer:
    """Times a polling loop, and logs what it waits for: after 20 s, and then ever more rarely."""

    def __init__(self, what: Callable[[], str], limit_s: float = math.inf) -> None:
        self._what, self._limit_s = what, limit_s
        self.restart()

    def restart(self) -> None:
        """Begin again, since there was progress."""
        self._waited_s, self._notice_at_s = 0.0, FIRST_NOTICE_S
        self._last_turn = time.monotonic()

    def has_run_out(self) -> bool:
        """Call this on every turn of the loop."""
        now = time.monotonic()
        self._waited_s += min(now - self._last_turn, _LONGEST_TURN_S)
        self._last_turn = now
        if self._waited_s >= self._limit_s:
            return True
        if self._waited_s >= self._notice_at_s:
            self._notice_at_s += min(self._notice_at_s, _LONGEST_SILENCE_S)
            log.warning("Waiting for %s (%.0f s so far).", tidy(self._what()), self._waited_s)
        return False


def result_of(future: Future[T], what: Callable[[], str]) -> T:
    """Wait without a limit, for work that ends by itself if it stalls."""
    timer = None
    while not future.done():
        timer = timer or WaitTimer(what)
        wait([future], timeout=1)
        timer.has_run_out()
    return future.result()


@contextlib.contextmanager
def running_beside(
    work: Callable[[threading.Event], None], name: str, join_s: float | None = None
) -> Iterator[None]:
    """`work` gets an event that is set when the block ends, and then has `join_s` to return."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), name=f"ray_wds-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(join_s)


def exit_after(parent: int, grace_s: float = 0) -> None:
    """Have this process end `grace_s` after its parent has."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        time.sleep(grace_s)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
