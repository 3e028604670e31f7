"""Tune's schedulers, searchers and ways to resume, over `train_loop`."""

import math
from collections import defaultdict

import pytest
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search.optuna import OptunaSearch

from ray_wds import DistributedTrainableCreator, train_loop
from ray_wds.cli.plots import figure_of
from ray_wds.training.storage_path import StoragePath
from tests.support.processes import on_ranks
from tests.support.runs import KillOnce, assert_same_weights, checkpoints, load
from tests.support.servers import uploads_of

TRAINABLE = DistributedTrainableCreator(train_loop, num_workers=2, num_cpus_per_worker=2)
BY_LOSS = {"metric": "val_loss", "mode": "min"}


class Results(tune.Callback):
    """Each trial's results. Tune's result.json can lose rows when a trial is paused."""

    def __init__(self):
        self._rows = defaultdict(list)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self._rows[trial.trial_id].append(dict(result))

    def __call__(self, trial):
        return self._rows[trial.trial_id]


def test_asha_with_optuna_and_mid_epoch_checkpoints(sweep, images):
    points = [{"lr": lr} for lr in (0.01, 1e-6, 1e-5)]
    analysis = sweep(
        TRAINABLE,
        config=images
        | {"epochs": 3, "checkpoint_every_steps": 3, "lr": tune.loguniform(1e-6, 0.01)},
        search_alg=OptunaSearch(points_to_evaluate=points),
        scheduler=ASHAScheduler(max_t=3, reduction_factor=2),
        num_samples=3,
        callbacks=[results := Results()],
        **BY_LOSS,
    )
    assert [trial.last_result["step"] for trial in analysis.trials] == [24, 8, 8]
    best = analysis.best_trial
    assert list(best.last_result)[:4] == ["val_acc", "val_loss", "train_loss", "train_acc"]
    (curves, by_lr) = figure_of(StoragePath.at(analysis.experiment_path), "val_loss", None).axes
    assert (list(curves.lines[0].get_xdata()), by_lr.get_xlabel()) == ([3, 6, 8, 16, 24], "lr")
    assert [row["training_iteration"] for row in results(best)] == [0, 0, 1, 1, 1, 1, 2, 2, 2, 3]
    stored = best.run_metadata.checkpoint_manager.best_checkpoint_results
    scored = [c.metrics["step"] for c in stored if not math.isnan(c.metrics["val_loss"])]
    assert scored == [3, 6, 8, 16, 24]
    assert load(analysis.best_checkpoint)["metrics"]["val_loss"] == min(
        r["val_loss"] for r in results(best)
    )


@pytest.mark.core
def test_pbt_clones_the_source_and_puts_the_mutations_in_force(sweep, images, tmp_path):
    mutated = {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.001, "global_batch_size": 20}
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: config | mutated | {"num_workers": 3},
        synch=True,
    )
    config = images | {"epochs": 2, "lr_schedule": "cosine", "loader_workers": 1}
    source, clone = sweep(
        TRAINABLE,
        config=config | {"lr": tune.grid_search([0.01, 0.0])},
        scheduler=scheduler,
        callbacks=[results := Results()],
        **BY_LOSS,
    ).trials
    assert [row["step"] for row in results(source)][:2] == [8, 16]  # pausing repeats nothing
    assert results(clone)[1]["step"] == 8 + 6

    by_hand = config | mutated | {"resume_from": checkpoints(source.path)[0]}
    by_hand |= {"storage_path": tmp_path, "name": "by-hand"}
    expected = on_ranks(2, lambda: train_loop(by_hand))[0]
    for name in ("lr", "train_loss", "val_loss"):
        assert results(clone)[1][name] == expected[name]
    assert load(clone.checkpoint)["optimizer"]["param_groups"][0]["momentum"] == 0.5


def test_restore_max_failures_and_resume_end_with_an_unbroken_runs_weights(sweep, images, tmp_path):
    config = images | {"epochs": 4, "checkpoint_every_steps": 3, "num_workers": 1}
    on_ranks(1, lambda: train_loop(config | {"storage_path": tmp_path, "name": "plain"}))
    kills = [KillOnce(tmp_path / "first", 8), KillOnce(tmp_path / "second", 12)]

    def loss(output, target):
        return torch.stack([kill(output, target) for kill in kills])[0]

    options = {"config": config | {"loss": loss}, "name": "sweep", "raise_on_failed_trial": False}
    start = str(checkpoints(tmp_path / "plain")[0].parent)
    (trial,) = sweep(TRAINABLE, restore=start, max_failures=1, **options).trials
    assert (trial.status, load(checkpoints(trial.path)[0])["metrics"]["step"]) == ("ERROR", 6)
    assert (tmp_path / "second").exists()
    (trial,) = sweep(TRAINABLE, resume="AUTO+ERRORED", **options).trials
    assert trial.last_result["training_iteration"] == 4
    assert_same_weights(trial.checkpoint, tmp_path / "plain")


def test_a_trial_that_the_time_budget_stops_in_its_first_epoch_is_ranked(sweep, images):
    class FromFirstResult(tune.stopper.TimeoutStopper):
        """`time_budget_s`, with a clock that does not count the workers' start."""

        started = False

        def __call__(self, trial_id, result):
            self.started = True
            return False

        def stop_all(self):
            return self.started and super().stop_all()

    config = images | {"steps_per_epoch": 10**9, "checkpoint_every_s": 0.2, "num_workers": 1}
    options = {"stop": FromFirstResult(1), "callbacks": [results := Results()], **BY_LOSS}
    analysis = sweep(TRAINABLE, config=config, num_samples=2, max_concurrent_trials=1, **options)
    assert analysis.best_result["epoch"] == 0
    scores = [row["val_loss"] for row in results(analysis.best_trial)]
    assert load(analysis.best_checkpoint)["metrics"]["val_loss"] in scores


def test_fsdp_trials_share_workers_are_ranked_by_a_named_set_and_upload_once(sweep, images, s3):
    sent = uploads_of(s3)
    config = images | {"model": "small_cnn", "strategy": "fsdp", "checkpoint_every_steps": 3}
    config |= {"val_shards": {"held": images["val_shards"]}, "best_metric": "val_held_loss"}
    login = f"s3://test:not-a-real-secret@bucket/sweeps?endpoint_override={s3.url}"
    storage = StoragePath.at(login)
    analysis = sweep(
        TRAINABLE,
        config=config | {"lr": tune.grid_search([1e-9, 0.01])},
        storage_path=storage.path,
        storage_filesystem=storage.filesystem,
        max_concurrent_trials=1,
        metric="val_held_loss",
        mode="min",
    )
    assert analysis.best_config["lr"] == 0.01
    assert sent == ["checkpoint_000000", "checkpoint_000001", "best"] * 2
    saved = load(s3.root / analysis.best_checkpoint.path.removeprefix("bucket/"))
    assert saved["metrics"]["val_held_loss"] == analysis.best_result["val_held_loss"]
