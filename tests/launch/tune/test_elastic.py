"""Trials grow into the workers that others leave, and keep their scores."""

import itertools
import json
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray
import ray.train
import torch
from ray import tune
from ray.train import ScalingConfig
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from ray_wds import ConfigError, DistributedTrainableCreator, ElasticScheduler, train_loop
from ray_wds.cli.plots import figure_of
from ray_wds.training.storage_path import StoragePath
from tests.cli.test_extending import NotesSteps, steps_of
from tests.launch.tune.test_tune import Results
from tests.support.processes import flags, wait_until
from tests.support.runs import assert_same_weights, checkpoints, load
from tests.support.shards import write_images


class SlowWhileSmall(torch.nn.Linear):
    """It would outlast the test on fewer than `ranks`, and takes no time on those."""

    def __init__(self, num_classes, ranks=1):
        super().__init__(3 * 8 * 8, num_classes)
        self.ranks = ranks

    def forward(self, images):
        is_small = (
            torch.distributed.is_initialized() and torch.distributed.get_world_size() < self.ranks
        )
        time.sleep(0.3 * (is_small and self.training))
        return super().forward(images.flatten(1))


def sizes_in(results):
    return [workers for workers, _ in itertools.groupby(row["workers"] for row in results)]


def all_is_free():
    wait_until(lambda: ray.available_resources().get("CPU") == 4)
    return True


@pytest.mark.core
def test_the_survivor_grows_as_far_as_its_batch_allows_and_keeps_its_scores(
    sweep, images, tmp_path
):
    # The last two steps have 7 samples each. Four ranks would make one step of them.
    config = images | {"model": SlowWhileSmall, "epochs": 30, "global_batch_size": 12}
    config |= {"train_shards": write_images(tmp_path / "data", [60, 38]), "momentum": 0}
    space = config | {"lr": tune.grid_search([0.0, 0.01]), "model_args": {"ranks": 3}}
    space |= {"callbacks": [NotesSteps()]}
    asha = ASHAScheduler(max_t=100, reduction_factor=2)
    scheduler = pickle.loads(pickle.dumps(ElasticScheduler(asha, max_workers=4)))
    trainable = DistributedTrainableCreator(train_loop, num_cpus_per_worker=1)
    options = {"metric": "val_loss", "mode": "min", "max_concurrent_trials": 1}
    options["stop"] = lambda _, result: result["config"]["lr"] == 0
    results = Results()
    stopped, survivor = sweep(
        trainable, config=space, scheduler=scheduler, callbacks=[results], **options
    ).trials
    assert (sizes_in(results(stopped)), sizes_in(results(survivor))) == ([1], [1, 3])
    assert all_is_free()

    alone = train_loop(config | {"storage_path": tmp_path, "name": "alone"})
    assert survivor.last_result["val_loss"] == pytest.approx(alone["val_loss"], abs=1e-5)
    assert survivor.last_result["training_iteration"] == 30
    assert steps_of(Path(survivor.trial_id)) == [*range(1, 1 + alone["step"])]
    assert_same_weights(survivor.checkpoint, tmp_path / "alone", 1e-5)


def counting(config):
    """Report each rank's GPU with a checkpoint, until the trial has its last size or count."""
    checkpoint, context = ray.train.get_checkpoint(), ray.train.get_context()
    first = int(Path(checkpoint.path, "count").read_text()) + 1 if checkpoint else 0
    gpus = [None] * context.get_world_size()
    torch.distributed.all_gather_object(gpus, ray.get_gpu_ids())
    for count in range(first, config["counts"]):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "count").write_text(str(count))
            metrics = {"count": count, "gpus": len({gpu for each in gpus for gpu in each})}
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))
        if len(gpus) == config.get("last_size", 2):
            return
        time.sleep(0.3)


def test_any_function_grows_onto_gpus_once_no_trial_waits(cluster, tmp_path):
    trainable = DistributedTrainableCreator(counting, use_gpu=True, backend="gloo")
    search = tune.TuneConfig(scheduler=ElasticScheduler(max_workers=8), reuse_actors=True)
    place = tune.RunConfig(storage_path=str(tmp_path), verbose=0, callbacks=[results := Results()])
    space = {"counts": tune.grid_search([12, 12, 400])}
    grid = tune.Tuner(trainable, param_space=space, tune_config=search, run_config=place).fit()
    rows = sorted(results._rows.values(), key=lambda rows: rows[0]["trial_id"])
    assert not grid.errors and [sizes_in(each) for each in rows[:2]] == [[1], [1]]
    assert sizes_in(rows[2]) == [1, 2] and rows[2][-1]["gpus"] == 2
    assert [row["count"] for row in rows[2]] == [*range(len(rows[2]))]
    assert all_is_free()


class MakesOneWait(FIFOScheduler):
    """Pauses the first trial once both have grown, until the other has shrunk. Then both end."""

    has_paused = False

    def on_trial_result(self, tune_controller, trial, result):
        first, second = tune_controller.get_trials()
        if self.has_paused:
            return self.STOP if trial is first or result["workers"] == 1 else self.CONTINUE
        self.has_paused = (
            trial is first and result["workers"] == second.last_result.get("workers") == 2
        )
        return self.PAUSE if self.has_paused else self.CONTINUE

    def choose_trial_to_run(self, tune_controller):
        if not self.has_paused or tune_controller.get_trials()[1].is_finished():
            return super().choose_trial_to_run(tune_controller)


def test_workers_are_shared_fairly_and_given_back_when_a_trial_waits(sweep):
    options = {"scheduler": ElasticScheduler(MakesOneWait(), max_workers=8), "num_samples": 2}
    options |= {"config": {"counts": 300, "last_size": 0}, "callbacks": [results := Results()]}
    for trial in sweep(DistributedTrainableCreator(counting), **options).trials:
        assert sizes_in(results(trial)) == [1, 2, 1]
        assert [row["count"] for row in results(trial)] == [*range(len(results(trial)))]
    assert all_is_free()


def test_the_command_grows_again_after_a_kill(cluster, on_cluster, images, tmp_path):
    config = images | {"model": f"{__name__}:SlowWhileSmall", "epochs": 60, "momentum": 0}
    words = flags(config | {"name": "s", "search": "model_args.ranks=grid:2", "trials": 1})
    words = ["tune", *words, "--no-use-gpu", "--num-cpus-per-worker", "2", "--max-workers", "8"]

    def has_grown():
        files = tmp_path.glob("runs/s/trial_*/checkpoint_*/checkpoint.pt")
        return ray.available_resources().get("CPU", 0) == 0 and len(list(files)) > 12

    command = [sys.executable, "-m", "ray_wds", *words, "--address", cluster.address]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(has_grown, 200)
        finally:
            process.send_signal(signal.SIGKILL)
    assert all_is_free()
    (trial,) = tmp_path.glob("runs/s/trial_*")
    assert load(trial)["metrics"]["epoch"] < 50

    shown = on_cluster(*words)
    assert re.search(r"epochs +workers.*\n.*\n *\w+ +[\d.]+ +60 +2 ", shown)
    assert {load(each)["metrics"]["epoch"] for each in checkpoints(trial)} >= {*range(1, 61)}
    train_loop(config | {"name": "alone"})
    assert_same_weights(trial, tmp_path / "runs/alone", 1e-5)
    curves = figure_of(StoragePath.at(str(trial.parent)), None, None).axes[0]
    assert {text.get_text() for text in curves.texts} == {"1 worker", "2 workers"}
    assert b"ray_wds" not in (trial.parent / "tuner.pkl").read_bytes()
    assert json.loads((trial / "result.json").read_text().splitlines()[-1])["workers"] == 2


def test_a_trial_that_would_gain_little_stays(sweep, images):
    config = images | {"model": SlowWhileSmall, "model_args": {"ranks": 2}, "epochs": 4}
    options = {"scheduler": ElasticScheduler(max_workers=2), "callbacks": [results := Results()]}
    (trial,) = sweep(DistributedTrainableCreator(train_loop), config=config, **options).trials
    assert sizes_in(results(trial)) == [1]


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        (lambda config: None, "needs a trainable of"),
        ({"num_workers": 3}, "max_workers is 2, but a trial has 3"),
        (
            {"scaling_config": ScalingConfig(num_workers=1, placement_strategy="STRICT_PACK")},
            "strict",
        ),
    ],
)
def test_what_cannot_grow_is_refused(sweep, trainable, message):
    if isinstance(trainable, dict):
        trainable = DistributedTrainableCreator(counting, **trainable)
    with pytest.raises(ConfigError, match=message):
        sweep(trainable, scheduler=ElasticScheduler(max_workers=2))
