"""Starts the trackers' threads, in a process that also forks the loader's workers."""

import contextvars
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

IMPORT_WAIT_S = 10.0
_NAME = "ray_wds-tracker"


def start_thread(function: Callable[[], None]) -> None:
    """Run a function with the caller's context variables. Python's exit does not wait for it."""
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(function,), name=_NAME, daemon=True).start()


def _wait_for_imports() -> None:
    """Hold a fork back while a tracker imports: in the child, that module would stay locked."""
    deadline = time.monotonic() + IMPORT_WAIT_S
    while _a_tracker_is_importing() and time.monotonic() < deadline:
        time.sleep(0.01)


def _a_tracker_is_importing() -> bool:
    others = (thread for thread in threading.enumerate() if thread.ident != threading.get_ident())
    ours = [thread.ident for thread in others if thread.name == _NAME]
    if not ours:
        return False
    return any(
        frame.f_code.co_filename.startswith("<frozen importlib")
        for ident, top in sys._current_frames().items()  # noqa: SLF001
        if ident in ours
        for frame, _ in traceback.walk_stack(top)
    )


os.register_at_fork(before=_wait_for_imports)
