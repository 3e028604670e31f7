"""The lines that `ray-wds tune` prints while its trials run."""

import logging
from typing import Any

from ray import tune

log = logging.getLogger(__name__)


class ScoreLogger(tune.Callback):
    """A Tune callback that logs a line whenever a trial has a new score."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._last_logged: dict[str, tuple[int, float]] = {}  # iteration and score, by trial ID

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        score = result[self._metric]
        latest = (result["training_iteration"], score)
        # A checkpoint between two validations repeats the earlier one's score.
        if self._last_logged.get(trial.trial_id) == latest:
            return
        self._last_logged[trial.trial_id] = latest
        line = "trial %s  epoch %d  step %d  %s %.4f"
        log.info(line, trial.trial_id, result["epoch"], result["step"], self._metric, score)
