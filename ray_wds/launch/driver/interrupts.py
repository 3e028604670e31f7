"""Makes Ctrl-C during a sweep both save the sweep and reach the command."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from ray_wds.base.environment import environment


@contextlib.contextmanager
def reraising_ctrl_c() -> Iterator[None]:
    """On Ctrl-C, let Tune save the sweep and stop, and then raise `KeyboardInterrupt`.

    Tune's own handler also saves the sweep, but then `fit` returns as if the sweep were complete.
    """
    interrupted = False

    def stop_gracefully(*_: Any) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, previous_handler)  # A second Ctrl-C stops at once.
        # While it runs, Tune has a handler for SIGUSR1 that saves the sweep and stops.
        tune_handler = signal.getsignal(signal.SIGUSR1)
        if not callable(tune_handler):
            raise KeyboardInterrupt
        tune_handler(signal.SIGUSR1, None)

    previous_handler = signal.signal(signal.SIGINT, stop_gracefully)
    try:
        with environment(TUNE_DISABLE_SIGINT_HANDLER="1"):
            yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupted:
        raise KeyboardInterrupt
