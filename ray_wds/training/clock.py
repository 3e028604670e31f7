"""Lets the ranks agree on things that depend on time, without a sync on every step.

About once a second, at a step fixed in advance, the ranks meet. Rank 0's clock then decides what
is due and when they next meet.
"""

import math
import time
from typing import NamedTuple

import torch

from ray_wds.training.config import TrainConfig
from ray_wds.training.group import Group

_MEET_EVERY_S = 1.0
_LONGEST_STRIDE = 500  # steps


class Due(NamedTuple):
    checkpoint: bool
    log: bool


class SharedClock:
    def __init__(self, config: TrainConfig, group: Group, step: int) -> None:
        self._group = group
        self._checkpoint_every_s = config.checkpoint_every_s or math.inf
        self._log_every_s = config.log_every_s
        self._period_s = min(_MEET_EVERY_S, self._checkpoint_every_s / 4, self._log_every_s)
        self._stride, self.next_step = 1, step + 1
        self._met = self._checkpointed = self._logged = time.monotonic()

    def meet(self, step: int, loss_sum: torch.Tensor) -> Due:
        """Agree on what is due. A loss that is not finite is due a look at once."""
        now = time.monotonic()
        fitting = int(self._stride * self._period_s / max(now - self._met, 1e-6))
        decisions = (
            max(1, min(fitting, 4 * self._stride, _LONGEST_STRIDE)),
            now - self._checkpointed >= self._checkpoint_every_s,
            now - self._logged >= self._log_every_s,
        )
        mine = [float(value) * (self._group.rank == 0) for value in decisions]
        loss, stride, checkpoint, log = self._group.totals(loss_sum, *mine)
        self._stride, self.next_step, self._met = int(stride), step + int(stride), now
        if log:
            self._logged = now
        return Due(bool(checkpoint), bool(log) or not math.isfinite(loss))

    def note_checkpoint(self) -> None:
        self._checkpointed = time.monotonic()
