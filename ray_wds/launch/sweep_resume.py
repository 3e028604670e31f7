"""Continues a stored sweep where Tune alone would not: longer, wider, and with ASHA's memory."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_optional_count
from ray_wds.launch import ray_private
from ray_wds.training.config_record import plain
from ray_wds.training.storage_path import StoragePath

log = logging.getLogger(__name__)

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

        stored = Tuner.restore(path, trainable, param_space=space)
        results = extend_sweep(stored, num_samples=16, epochs=20)

    The sweep may have finished or not. Trials that reached their end go on from their checkpoints,
    those that ASHA stopped stay so, and new ones must beat the scores of the old. If it is
    interrupted, make the same call again. Without new totals it only continues the sweep.

    Args:
        num_samples: The draws in all, with those that were made.
        epochs, max_steps: The new length of each trial.
    """
    space = ray_private.restored_space(tuner)
    if space is None:  # Tune stores none of its objects, so that new trials would fail.
        raise ConfigError("extend_sweep takes Tuner.restore(path, trainable, param_space=space).")
    given = {"epochs": epochs, "max_steps": max_steps}
    lengths = {
        key: as_optional_count(key, value) for key, value in given.items() if value is not None
    }
    draws = as_optional_count("num_samples", num_samples)
    with continuing(draws, lengths, space), ray_private.raising_on_restore(lambda error: error):
        return tuner.fit()


@contextlib.contextmanager
def continuing(
    draws: int | None, lengths: Mapping[str, Any], space: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Have the sweep that runs in this block go on to these totals, and store each start and end.

    The totals reach its folder together with the trials that they reopen, so a kill loses neither.
    `space` must be the sweep's own, since Tune would not look at it.
    """
    lengths = dict(lengths)

    def on_restore(controller: Any, trials: list[Any]) -> None:
        search = controller.search_alg
        made, first_space = ray_private.draws_of(search), ray_private.stored_space(search)
        if draws is not None and draws < made:
            raise ConfigError(f"The sweep has {made} draws already, so it cannot have {draws}.")
        for key in LENGTHS if trials else ():  # New trials are as long as the old have become.
            if isinstance(first_space.get(key), int | None) and key in trials[0].config:
                lengths.setdefault(key, trials[0].config[key])
        if space is not None:
            _check_same_space(space, first_space, lengths)
        for trial in trials:
            for key in shortened_keys(trial.config, trial.config | lengths):
                raise ConfigError(
                    f"{key}={lengths[key]} would shorten the trials. They can only grow."
                )
        ray_private.set_draws(search, draws or made, len(trials))
        stopped = _remind_asha(controller, trials, first_space)
        ended = [t for t in trials if t.status == "TERMINATED" and reported_share(t) == 1]
        short = [trial for trial in ended if reported_share(trial, trial.config | lengths) < 1]
        for trial in short:
            if trial in stopped:
                log.info("Trial %s was stopped at its last score, and stays so.", trial.trial_id)
            else:
                trial.set_status("PENDING")

    with ray_private.watching_trials(on_restore, lambda t: ray_private.change_config(t, lengths)):
        yield


def _check_same_space(
    given: Mapping[str, Any], stored: Mapping[str, Any], lengths: Mapping[str, Any]
) -> None:
    for key, value in given.items():
        then, now = _described(stored.get(key)), _described(value)
        if now != then and not (key in lengths and value == lengths[key]):
            raise ConfigError(
                f"The sweep began with {key}={plain(then)} (not {plain(now)}). Give the same "
                "param_space, and new totals as extend_sweep's arguments."
            )


def _described(value: Any) -> Any:
    """Make a part of a search space comparable."""
    from ray.tune.search.sample import Domain

    if isinstance(value, dict):
        return {key: _described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, Domain):
        return f"{type(value.sampler).__name__.strip('_')} {value.domain_str}"
    return value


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


def _remind_asha(controller: Any, trials: list[Any], first_space: Mapping[str, Any]) -> set[Any]:
    """Tell ASHA the stored scores, and return the trials that were stopped from outside.

    Tune does not store its scheduler, which would then let the first trials pass any rung.
    """
    from ray.tune.schedulers import ASHAScheduler

    results = {trial: _results_of(trial) for trial in trials}
    stopped = {trial: rows[-1] for trial, rows in results.items() if rows and rows[-1].get("done")}
    asha = getattr(controller.scheduler_alg, "scheduler", controller.scheduler_alg)  # if elastic
    if not isinstance(asha, ASHAScheduler):
        return set(stopped)
    clock, max_t = ray_private.asha_limit(asha)
    if _is_whole_length(clock, max_t, first_space):
        ray_private.lift_asha_limit(asha)
        stopped = {trial: last for trial, last in stopped.items() if last[clock] != max_t}
    for trial, rows in results.items():
        asha.on_trial_add(controller, trial)
        for row in rows:
            asha.on_trial_result(controller, trial, row)
    return set(stopped)


def _is_whole_length(clock: str, max_t: float, space: Mapping[str, Any]) -> bool:
    """Tell whether ASHA's `max_t` cut no trial short at first. Then it must not do so later."""
    if clock == "training_iteration" and not space.get("val_every_steps"):
        clock = "epoch"
    lengths = [planned_lengths(space)[key] for key in LENGTHS if LENGTHS[key] == clock]
    return any(isinstance(length, int) and length <= max_t for length in lengths)


def json_lines(file: StoragePath) -> Iterator[dict[str, Any]]:
    for line in file.read().splitlines() if file.is_file() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut it short.
            row = json.loads(line)
            if isinstance(row, dict):
                yield row
