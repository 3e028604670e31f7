"""The learning rate, as a function of how far a run is. It keeps no state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ray_wds.base.values import as_number


@dataclass(frozen=True, kw_only=True)
class LrSchedule:
    """Linear warm-up, and then a shape: a named one, or a function from progress to a factor.

    Progress is measured in samples, so the schedule survives a change of batch size. A length that
    is set in steps, by `max_steps` or `fixed_steps_per_epoch`, stays that many steps.
    """

    kind: str | Callable[[float], float]
    warmup_epochs: float = 0
    milestones: Sequence[float] | None = None  # in epochs
    gamma: float = 0.1
    epochs: float = math.inf
    max_steps: int | None = None
    fixed_steps_per_epoch: bool = False
    global_batch: int
    samples_per_epoch: int

    def factor(self, step: int, samples_seen: int) -> float:
        """Return the share of the peak rate for the step that follows these."""
        if self.fixed_steps_per_epoch:
            samples_seen = step * self.global_batch
        warmup = self.warmup_epochs * self.samples_per_epoch
        if samples_seen < warmup:
            return min(1.0, (samples_seen + self.global_batch) / warmup)
        samples_left = ((self.max_steps or math.inf) - step) * self.global_batch
        total = min(self.epochs * self.samples_per_epoch, samples_seen + samples_left)
        done = min(1.0, (samples_seen - warmup) / max(1, total - warmup))
        if callable(self.kind):
            return as_number(f"What lr_schedule returns for {done:g}", self.kind(done))
        if self.kind == "linear":
            return 1 - done
        if self.kind == "cosine":
            return (1 + math.cos(math.pi * done)) / 2
        if self.kind == "multistep":
            milestones = [total / 2, total * 3 / 4]
            if self.milestones is not None:
                milestones = [epochs * self.samples_per_epoch for epochs in self.milestones]
            return self.gamma ** sum(samples_seen >= milestone for milestone in milestones)
        return 1.0
