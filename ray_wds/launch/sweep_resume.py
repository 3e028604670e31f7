"""Continues a stored sweep where Tune alone would not: longer, wider, and with ASHA's memory."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_optional_count
from ray_wds.launch import ray_private
from ray_wds.training.storage_path import StoragePath

LENGTHS = {"epochs": "epoch", "max_steps": "step"}  # the keys, and the metrics that count them
_RESULTS_FILE = "result.json"


def extend_sweep(
    tuner: Any,
    *,
    num_samples: int | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
) -> Any:
    """Run a restored `Tuner` of `train_loop` to new totals, and return what its `fit` does.

        results = extend_sweep(Tuner.restore(path, trainable), num_samples=16, epochs=20)

    The sweep may have finished or not. Trials that reached their end go on from their checkpoints,
    those that ASHA stopped stay so, and new ones must beat the scores of the old. If it is
    interrupted, make the same call again. Without new totals it only continues the sweep.

    Args:
        num_samples: The draws in all, with those that were made.
        epochs, max_steps: The new length of each trial.
    """
    if not ray_private.is_restored(tuner):
        raise ConfigError("extend_sweep takes a Tuner that Tuner.restore has made.")
    given = {"epochs": epochs, "max_steps": max_steps}
    lengths = {
        key: as_optional_count(key, value) for key, value in given.items() if value is not None
    }
    draws = as_optional_count("num_samples", num_samples)
    with continuing(draws, lengths), ray_private.raising_on_restore(lambda error: error):
        return tuner.fit()


@contextlib.contextmanager
def continuing(draws: int | None, lengths: Mapping[str, Any]) -> Iterator[None]:
    """Have the sweep that runs in this block go on to these totals, and store each start and end.

    The totals reach its folder together with the trials that they reopen, so a kill loses neither.
    """

    def on_restore(controller: Any, trials: list[Any]) -> None:
        made = ray_private.draws_of(controller.search_alg)
        if draws is not None and draws < made:
            raise ConfigError(f"The sweep has {made} draws already, so it cannot have {draws}.")
        ray_private.set_draws(controller.search_alg, draws or made, len(trials))
        results = {trial: _results_of(trial) for trial in trials}
        _remind_asha(controller, results)
        for trial in trials:
            longer = trial.config | dict(lengths)
            for key in shortened_keys(trial.config, longer):
                raise ConfigError(f"The sweep has more {key} already. They can only grow.")
            has_ended = trial.status == "TERMINATED" and reported_share(trial) == 1
            was_stopped = any(result.get("done") for result in results[trial][-1:])
            if has_ended and not was_stopped and reported_share(trial, longer) < 1:
                trial.set_status("PENDING")

    with ray_private.watching_trials(on_restore, lambda t: ray_private.change_config(t, lengths)):
        yield


def planned_lengths(config: Mapping[str, Any]) -> dict[str, float]:
    epochs, steps = map(config.get, LENGTHS)
    return {"epochs": epochs or (math.inf if steps else 1), "max_steps": steps or math.inf}


def shortened_keys(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        key for key, length in planned_lengths(now).items() if length < planned_lengths(then)[key]
    ]


def reported_share(trial: Any, config: Mapping[str, Any] | None = None) -> float:
    """Return how far a trial was at its last report. Whichever length it reaches first ends it."""
    lengths = planned_lengths(config or trial.config)
    return min(1.0, max(trial.last_result.get(LENGTHS[k], 0) / n for k, n in lengths.items()))


def _results_of(trial: Any) -> list[dict[str, Any]]:
    folder = StoragePath(trial.storage.storage_filesystem, trial.storage.trial_fs_path)
    return list(json_lines(folder / _RESULTS_FILE))


def _remind_asha(controller: Any, results: dict[Any, list[dict[str, Any]]]) -> None:
    """Tune does not store its scheduler, which would then let the first trials pass any rung."""
    from ray.tune.schedulers import ASHAScheduler

    scheduler = getattr(controller.scheduler_alg, "scheduler", controller.scheduler_alg)  # elastic
    for trial in results if isinstance(scheduler, ASHAScheduler) else ():
        scheduler.on_trial_add(controller, trial)
        for result in results[trial]:
            scheduler.on_trial_result(controller, trial, result)


def json_lines(file: StoragePath) -> Iterator[dict[str, Any]]:
    for line in file.read().splitlines() if file.is_file() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut it short.
            row = json.loads(line)
            if isinstance(row, dict):
                yield row
