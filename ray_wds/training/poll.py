"""The one way in which ranks agree to stop, or to do what a clock decides.

Each rank raises its own flags, and one all-reduce gives every rank all of them. That waits for the
device, so it happens only about once a second, at a step that the poll before has fixed.
"""

import time
from typing import NamedTuple

from ray_wds.base import sigterm
from ray_wds.training.group import Group

PERIOD_S = 1.0
# Steps may turn slower, and SIGTERM must still be noticed in time.
_LONGEST_STRIDE = 500
_FASTEST_GROWTH = 4
_HURRIED_POLLS = 10  # in a period


class Flags(NamedTuple):
    """What at least one rank has asked for."""

    preempted: bool = False  # by SIGTERM, or by a command that passes its own on
    stop: bool = False  # a callback ends the run
    checkpoint: bool = False
    awaited: bool = False  # the host waits for that checkpoint
    log: bool = False
    stored: bool = False  # the checkpoint in the background has arrived, or failed


class Poll:
    """Counts steps, and fits as many between two polls as take `period_s` on the slowest rank."""

    def __init__(self, group: Group, period_s: float = PERIOD_S) -> None:
        self._group, self._period_s = group, period_s
        self._stride, self._steps, self._since = 1, 0, time.monotonic()

    def tick(self, hurry: bool = False) -> bool:
        """Count a step, and tell whether to `agree` now. A lone rank heeds SIGTERM at once."""
        self._steps += 1
        if hurry and self._steps % max(1, self._stride // _HURRIED_POLLS) == 0:
            return True
        return self._steps >= self._stride or (self._group.size == 1 and sigterm.received())

    def agree(self, **wishes: bool) -> Flags:
        """Return the flags of all ranks. They may also call this between ticks, if all do."""
        now = time.monotonic()
        own = Flags(sigterm.received(), **wishes)
        *flags, seconds = self._group.maxima([*own, now - self._since])
        if self._steps >= self._stride:
            fitting = int(self._steps * self._period_s / max(seconds, 1e-6))
            self._stride = max(1, min(fitting, _FASTEST_GROWTH * self._stride, _LONGEST_STRIDE))
            self._steps, self._since = 0, now
        return Flags(*map(bool, flags))
