"""Lets the ranks agree on things that depend on time, without a sync on every step.

About once a second, at a step fixed in advance, the ranks meet. Rank 0's clock then decides what
is due and when they next meet.
"""

import math
import time
from typing import NamedTuple

import torch

from ray_wds.training.group import Group

_MEET_EVERY_S = 1.0
_LONGEST_STRIDE = 500  # steps between two meetings


class Due(NamedTuple):
    """What the ranks have agreed to do at this step."""

    checkpoint: bool
    log: bool


class SharedClock:
    """Rank 0's clock, which all ranks read together at `next_step`."""

    def __init__(
        self, group: Group, step: int, *, checkpoint_every_s: float | None, log_every_s: float
    ) -> None:
        self.next_step = step + 1
        self._group = group
        self._checkpoint_every_s = checkpoint_every_s or math.inf
        self._log_every_s = log_every_s
        self._period_s = min(_MEET_EVERY_S, self._checkpoint_every_s / 4, log_every_s)
        self._stride = 1
        self._last_meeting = self._last_checkpoint = self._last_log = time.monotonic()

    def meet(self, step: int, loss_sum: torch.Tensor) -> Due:
        """Agree on what is due. A non-finite loss on any rank forces a log step, which raises."""
        now = time.monotonic()
        proposal = [0.0, 0.0, 0.0]  # the other ranks add nothing, so the sums are rank 0's
        if self._group.rank == 0:
            proposal = [
                self._next_stride(now),
                now - self._last_checkpoint >= self._checkpoint_every_s,
                now - self._last_log >= self._log_every_s,
            ]
        loss, stride, checkpoint, log = self._group.totals(loss_sum.reshape(1), *proposal)
        self._stride = int(stride)
        self.next_step = step + self._stride
        self._last_meeting = now
        if log:
            self._last_log = now
        return Due(checkpoint=bool(checkpoint), log=bool(log) or not math.isfinite(loss))

    def note_checkpoint(self) -> None:
        self._last_checkpoint = time.monotonic()

    def _next_stride(self, now: float) -> int:
        """Return the steps that fit into one period, growing by at most four times."""
        seconds = max(now - self._last_meeting, 1e-6)
        fitting = int(self._stride * self._period_s / seconds)
        return max(1, min(fitting, 4 * self._stride, _LONGEST_STRIDE))
