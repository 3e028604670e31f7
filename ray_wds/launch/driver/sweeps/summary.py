"""The table that a sweep ends with."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ray_wds.launch.driver.sweeps.files import Ranking
from ray_wds.launch.hosts.folders import Folder


@dataclass(frozen=True)
class TrialSummary:
    """One row of the table."""

    name: str
    score: float | None
    epochs: int
    values: dict[str, Any]  # of the keys that were searched
    checkpoint: str | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class SweepSummary:
    """A sweep's trials, the best first."""

    trials: list[TrialSummary]
    has_the_commands_config: bool  # which a sweep that is continued may have overruled


def ranked(results: Iterable[Any], ranking: Ranking) -> list[TrialSummary]:
    """Summarise Tune's results. The best comes first, and those without a score last."""
    sign = 1 if ranking.mode == "min" else -1
    trials = [_summary_of(result, ranking) for result in results if result.config]
    return sorted(trials, key=lambda trial: math.inf if trial.score is None else sign * trial.score)


def _summary_of(result: Any, ranking: Ranking) -> TrialSummary:
    """Score a trial by its best checkpoint, so that the table and the checkpoint agree."""
    scored = [
        (metrics[ranking.metric], checkpoint)
        for checkpoint, metrics in result.best_checkpoints or ()
        if math.isfinite(metrics.get(ranking.metric, math.nan))
    ]
    best = min if ranking.mode == "min" else max
    score, checkpoint = best(scored, key=lambda pair: pair[0], default=(None, None))
    return TrialSummary(
        name=result.path.rpartition("trial_")[2],
        score=score,
        epochs=result.metrics.get("epoch", 0),
        values={key: result.config.get(key) for key in ranking.searched},
        checkpoint=None if checkpoint is None else str(Folder.at(checkpoint)),
        error=None if result.error is None else _last_line(str(result.error)),
    )


def _last_line(text: str) -> str:
    """Return a traceback's last line, without the class if the error is one of ours."""
    return re.sub(r"^ray_wds\.[\w.]+: ", "", text.strip().rpartition("\n")[2])
