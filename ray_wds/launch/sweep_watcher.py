"""Follows a running sweep from inside Tune's loop, for a live table or for a log."""

import collections
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import tune

from ray_wds.base.errors import printable
from ray_wds.base.progress import TRAINING, format_duration
from ray_wds.launch.channel import Channel
from ray_wds.launch.sweep_files import Ranking
from ray_wds.launch.sweep_resume import reported_share

log = logging.getLogger(__name__)

_STATES = {
    "PENDING": "waiting",
    "RUNNING": "running",
    "PAUSED": "paused",
    "TERMINATED": "done",  # or "stopped", if that was before its end
    "ERROR": "failed",
}
_EVERY_S = 0.5
_MOST_TRIALS_IN_A_LINE = 4
_LEAST_SHARE_TO_ESTIMATE = 0.001


@dataclass(kw_only=True)
class TrialRow:
    """One trial, as it is now."""

    name: str
    state: str = "waiting"
    settings: dict[str, Any]  # of the keys that are searched
    share: float = 0.0  # of its planned training
    detail: str = ""
    score: float | None = None  # its best so far
    seconds: float = 0.0
    workers: int | None = None  # if trials may grow

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "stopped", "failed")


@dataclass(frozen=True, kw_only=True)
class Overview:
    """A sweep at one moment. `trials` counts also those that Tune has not drawn yet."""

    metric: str
    mode: str
    rows: list[TrialRow]
    trials: int
    seconds: float  # since this command began the sweep
    seconds_left: float  # infinite until it can be estimated

    @property
    def ranked(self) -> list[TrialRow]:
        """The trials that have a score, the best first."""
        scored = [row for row in self.rows if row.score is not None]
        return sorted(scored, key=lambda row: row.score or 0.0, reverse=self.mode == "max")

    def headline(self) -> str:
        counts = collections.Counter(row.state for row in self.rows)
        parts = [f"{sum(row.has_ended for row in self.rows)} of {self.trials} trials ended"]
        parts += [f"{counts[state]} {state}" for state in ("failed", "running") if counts[state]]
        if ranked := self.ranked:
            parts.append(f"best {self.metric} {ranked[0].score:.4f}")
        parts.append(f"{format_duration(self.seconds)} so far")
        if math.isfinite(self.seconds_left):
            parts.append(f"about {format_duration(self.seconds_left)} left")
        return printable(", ".join(parts))


class Watcher(tune.Callback):
    """Calls `show` about twice a second. Without one, it logs scores and a line at intervals."""

    def __init__(
        self,
        ranking: Ranking,
        channel: Channel,
        show: Callable[[Overview], None] | None,
        log_every_s: float,
        time_budget_s: float | None,
    ) -> None:
        self._ranking, self._channel, self._show = ranking, channel, show
        self._log_every_s, self._time_budget_s = log_every_s, time_budget_s or math.inf
        self._rows: dict[str, TrialRow] = {}
        self._trials = 0
        self._last_scored: dict[str, tuple[int, float]] = {}  # iteration and score, by trial
        self._began = self._looked = self._logged = time.monotonic()
        self._first_progress: tuple[float, float] | None = None  # when, and the share done then

    def setup(self, total_num_samples: int | None = None, **_: Any) -> None:
        self._trials = total_num_samples or 0

    def on_trial_result(self, trial: Any, result: dict[str, Any], **_: Any) -> None:
        name, metric = trial.trial_id, self._ranking.metric
        latest = (result["training_iteration"], result[metric])
        # A checkpoint between two validations repeats the earlier one's score.
        if self._show is None and self._last_scored.get(name) != latest:
            line = "trial %s  epoch %d  step %d  %s %.4f"
            log.info(line, name, result["epoch"], result["step"], printable(metric), result[metric])
        self._last_scored[name] = latest

    def on_step_end(self, trials: list[Any], **_: Any) -> None:
        now = time.monotonic()
        if now - self._looked < _EVERY_S:
            return
        for trial in trials:
            self._update(trial, now - self._looked)
        self._looked = now
        overview = self._overview(now)
        if self._show is not None:
            self._show(overview)
        elif now - self._logged >= self._log_every_s:
            self._logged = now
            running = [row for row in overview.rows if row.state == "running"]
            shares = [f"{row.name} {row.share:.0%}" for row in running[:_MOST_TRIALS_IN_A_LINE]]
            log.info(
                "sweep: %s%s", overview.headline(), f" ({', '.join(shares)})" if shares else ""
            )

    def _update(self, trial: Any, seconds: float) -> None:
        name, state = trial.trial_id, _STATES[trial.status]
        if name not in self._rows:  # It has run before, if the sweep is being continued.
            spent = trial.last_result.get("time_total_s", 0.0)
            share = reported_share(trial)
            self._rows[name] = TrialRow(name=name, settings={}, share=share, seconds=spent)
        row = self._rows[name]
        if row.has_ended and state in ("done", "failed"):
            return
        metric, mode, searched = self._ranking
        row.settings = {key: trial.config.get(key) for key in searched}
        row.workers = trial.last_result.get("workers")
        best = trial.metric_analysis.get(metric, {}).get(mode, math.nan)
        row.score = best if math.isfinite(best) else None
        if state == "done":
            row.share = reported_share(trial)
        elif state == "running":
            row.seconds += seconds
            status = self._channel.status(name)
            if status is not None and status.what == TRAINING:
                row.share, row.detail = status.share, status.detail
            elif status is not None:
                row.detail = status.what.lower()
        row.state = "stopped" if state == "done" and row.share < 1 else state

    def _overview(self, now: float) -> Overview:
        rows = [self._rows[name] for name in sorted(self._rows)]
        trials = max(self._trials, len(rows))
        # A trial that was stopped early counts as whole, so the pace allows for early stopping.
        share = sum(1.0 if row.has_ended else row.share for row in rows) / max(trials, 1)
        # The pace counts from when a trial has begun, since a continued one starts with a jump.
        if self._first_progress is None and any(r.state == "running" and r.share for r in rows):
            self._first_progress = now, share
        since, first_share = self._first_progress or (now, share)
        seconds_left = self._time_budget_s - (now - self._began)
        if share - first_share >= _LEAST_SHARE_TO_ESTIMATE:
            seconds_left = min(seconds_left, (now - since) * (1 - share) / (share - first_share))
        return Overview(
            metric=self._ranking.metric,
            mode=self._ranking.mode,
            rows=rows,
            trials=trials,
            seconds=now - self._began,
            seconds_left=max(0.0, seconds_left),
        )
