"""Runs a thread for as long as a block lasts."""

import contextlib
import threading
from collections.abc import Callable, Iterator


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
