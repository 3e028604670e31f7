"""What a running sweep shows of itself, and its arithmetic."""

import collections
import math
from dataclasses import dataclass
from typing import Any, Literal

from ray_wds.base.progress import format_duration

State = Literal["waiting", "running", "paused", "done", "stopped", "failed"]
_ENDED = ("done", "stopped", "failed")
_LEAST_SHARE_TO_ESTIMATE = 0.001


@dataclass(kw_only=True)
class TrialRow:
    """One trial, as it is now."""

    name: str
    state: State = "waiting"
    settings: dict[str, Any]  # of the keys that are searched
    share: float = 0.0  # of its planned training
    detail: str = ""
    score: float | None = None  # its best so far
    seconds: float = 0.0

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


@dataclass(frozen=True, kw_only=True)
class Overview:
    """A sweep at one moment. `trials` counts also those that Tune has not drawn yet."""

    metric: str
    mode: str
    rows: list[TrialRow]
    trials: int
    seconds: float  # since this command began the sweep
    seconds_left: float | None

    @property
    def ranked(self) -> list[TrialRow]:
        """The trials that have a score, the best first."""
        scored = [row for row in self.rows if row.score is not None]
        return sorted(scored, key=lambda row: row.score or 0.0, reverse=self.mode == "max")

    def headline(self) -> str:
        counts = collections.Counter[str](row.state for row in self.rows)
        parts = [f"{sum(counts[state] for state in _ENDED)} of {self.trials} trials ended"]
        parts += [f"{counts[state]} {state}" for state in ("failed", "running") if counts[state]]
        for best in self.ranked[:1]:
            parts.append(f"best {self.metric} {best.score:.4f}")
        parts.append(f"{format_duration(self.seconds)} so far")
        if self.seconds_left is not None:
            parts.append(f"about {format_duration(self.seconds_left)} left")
        return ", ".join(parts)


def share_done(rows: list[TrialRow], trials: int) -> float:
    """A trial that was stopped early counts as whole, so the pace allows for early stopping."""
    return sum(1.0 if row.has_ended else row.share for row in rows) / max(trials, 1)


def seconds_left(
    share: float, gained: float, seconds: float, budget_left: float = math.inf
) -> float | None:
    """Estimate from the share of the sweep that was `gained` in so many seconds."""
    at_this_pace = math.inf
    if gained >= _LEAST_SHARE_TO_ESTIMATE:
        at_this_pace = seconds * (1 - share) / gained
    left = min(at_this_pace, budget_left)
    return max(0.0, left) if math.isfinite(left) else None
