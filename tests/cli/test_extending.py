"""Sweeps that are extended, killed, searched by Optuna, or repeated over seeds."""

import json
import re
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from ray_wds import ConfigError, DistributedTrainableCreator, extend_sweep, train_loop
from ray_wds.cli.plots import figure_of
from ray_wds.training.storage_path import StoragePath
from tests.support.processes import flags, wait_until
from tests.support.runs import assert_same_weights, checkpoints, load

ONE_AT_A_TIME = {"num_workers": 2, "num_cpus_per_worker": 2, "use_gpu": False}


class NotesSteps:
    """Adds each step to a file of the trial's own."""

    def after_step(self, run):
        if run.rank == 0:
            with open(Path.home() / f"steps-{tune.get_context().get_trial_id()}", "a") as file:
                print(run.step, file=file)


def steps_of(trial):
    name = trial.name.removeprefix("trial_")
    return list(map(int, (Path.home() / f"steps-{name}").read_text().split()))


def trials_in(folder):
    return sorted(Path(folder).glob("trial_*"), key=lambda trial: trial.name)


def epochs_of(trial):
    return [load(each)["metrics"]["epoch"] for each in checkpoints(trial)]


def test_a_finished_sweep_gets_more_trials_and_epochs_and_ranks_settings_over_seeds(
    on_cluster, images, tmp_path
):
    config = images | {"name": "s", "use_gpu": False, "callbacks": f"{__name__}:NotesSteps"}
    words = ["tune", "--search", "lr=log:1e-3:1e-2", "clip_grad=None", "seed=grid:0,1"]
    words += flags(config | {"metric": "val_loss", "num_cpus_per_worker": 2})
    on_cluster(*words, "--trials", 1)
    first = trials_in("runs/s")
    shown = on_cluster(*words, "--trials", 2, "--epochs", 2)
    trials = trials_in("runs/s")
    assert trials[:2] == first and len(trials) == 4
    assert [steps_of(trial) for trial in trials] == [[*range(1, 17)]] * 4
    settings = [json.loads((trial / "params.json").read_text()) for trial in trials]
    assert settings[0]["lr"] == settings[1]["lr"] != settings[2]["lr"] == settings[3]["lr"]
    unbroken = {key: settings[1][key] for key in ("lr", "seed")} | {"epochs": 2, "name": "one"}
    train_loop(images | unbroken)
    assert_same_weights(trials[1], tmp_path / "runs/one")

    best = [min(load(each)["metrics"]["val_loss"] for each in checkpoints(t)) for t in trials]
    pairs = sorted([best[:2], best[2:]], key=statistics.mean)
    rows = re.findall(r"^ *([\d.]+) +([\d.e-]+) +2 ", shown.partition("mean val_loss")[2], re.M)
    expected = [(statistics.mean(pair), statistics.stdev(pair)) for pair in pairs]
    assert [tuple(map(float, row)) for row in rows] == [
        pytest.approx(e, rel=1e-3) for e in expected
    ]
    where = re.search(r"Best checkpoint: (.*?checkpoint_\d+)", shown.replace("\n", ""))[1]
    assert load(where)["metrics"]["val_loss"] == min(pairs[0])

    assert "has 2 draws already" in on_cluster(*words, "--trials", 1, "--epochs", 2, status=1)
    assert "began with epochs=2 (not 1)" in on_cluster(
        *words, "--trials", 2, "--epochs", 1, status=1
    )


def test_after_a_kill_optuna_forgets_no_trial_and_asha_no_score(
    cluster, on_cluster, images, tmp_path
):
    config = images | ONE_AT_A_TIME | {"name": "s", "epochs": 3, "metric": "val_loss", "trials": 5}
    config |= {
        "searcher": "optuna",
        "scheduler": "asha",
        "reduction_factor": 100,
        "grace_period": 2,
    }
    config |= {"loss": f"{__name__}:loss_that_worsens"}
    words = ["tune", "--search", "lr=log:1e-3:1e-2", "clip_grad=None,1", *flags(config)]
    command = [sys.executable, "-m", "ray_wds", *words, "--address", cluster.address]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len({p.parent for p in tmp_path.glob("runs/s/*/check*")}) >= 3, 200)
        finally:
            process.send_signal(signal.SIGKILL)
    begun = {trial for trial in trials_in("runs/s") if list(trial.glob("checkpoint_*"))}

    shown = on_cluster(*words)
    trials = trials_in("runs/s")
    assert len(trials) == 5 and begun <= set(trials)
    assert all(trial.name.removeprefix("trial_") in shown for trial in trials)
    assert sorted(map(epochs_of, trials)) == [[1, 2]] * 4 + [[1, 2, 3]]

    on_cluster(*words, "--trials", 6, "--epochs", 4)
    assert sorted(map(epochs_of, trials_in("runs/s"))) == [[1, 2]] * 5 + [[1, 2, 3, 4]]
    axes = figure_of(StoragePath.at(str(tmp_path / "runs/s")), None, None).axes
    assert {panel.get_xlabel() for panel in axes} <= {"step", "lr", "clip_grad"}


def loss_that_worsens(output, target):
    """Each trial scores worse than all before it."""
    sweep = Path(tune.get_context().get_storage().experiment_fs_path)
    own = sweep / f"begun-{tune.get_context().get_trial_id()}"
    if not own.exists():
        own.touch()
    begun = sorted(sweep.glob("begun-*"), key=lambda path: path.stat().st_mtime_ns)
    return output.square().mean() * 1e-6 + begun.index(own)


@pytest.mark.core
def test_from_python(cluster, images, tmp_path):
    trainable = DistributedTrainableCreator(train_loop, **ONE_AT_A_TIME)
    space = images | {"lr": tune.grid_search([0.01, 0.0]), "epochs": 2, "callbacks": [NotesSteps()]}
    space |= {"seed": tune.randint(0, 1)}
    asha = ASHAScheduler(grace_period=2, reduction_factor=100)
    search = tune.TuneConfig("min", "val_loss", scheduler=asha, reuse_actors=True)
    place = tune.RunConfig("s", str(tmp_path), verbose=0)
    tuner = tune.Tuner(trainable, param_space=space, tune_config=search, run_config=place)
    with pytest.raises(ConfigError, match=r"Tuner\.restore"):
        extend_sweep(tuner, epochs=3)
    tuner.fit()

    def restored(**changes):
        return tune.Tuner.restore(str(tmp_path / "s"), trainable, param_space=space | changes)

    for wrong in (str(tmp_path / "s"), tune.Tuner.restore(str(tmp_path / "s"), trainable)):
        with pytest.raises(ConfigError, match="param_space=space"):
            extend_sweep(wrong, epochs=3)
    for changes in ({"epochs": 4}, {"lr": tune.grid_search([1, 2])}, {"seed": tune.randint(0, 9)}):
        with pytest.raises(ConfigError, match=f"began with {min(changes)}="):
            extend_sweep(restored(**changes), num_samples=2)
    with pytest.raises(ConfigError, match="can only grow"):
        extend_sweep(restored(), epochs=1)
    results = extend_sweep(restored(), num_samples=2, epochs=3)
    reached = sorted((result.config["lr"], result.metrics["epoch"]) for result in results)
    assert reached == [(0.0, 2), (0.0, 2), (0.01, 3), (0.01, 3)]
    for result in results:
        steps = steps_of(Path(result.metrics["trial_id"]))
        assert steps == [*range(1, 1 + 8 * result.metrics["epoch"])]


def test_a_max_t_that_was_the_trials_length_grows_with_it(cluster, images, tmp_path):
    trainable = DistributedTrainableCreator(train_loop, **ONE_AT_A_TIME)
    asha = ASHAScheduler(max_t=2, grace_period=2)
    search = tune.TuneConfig("min", "val_loss", scheduler=asha, reuse_actors=True)
    place, space = tune.RunConfig("s", str(tmp_path), verbose=0), images | {"epochs": 2}
    tune.Tuner(trainable, param_space=space, tune_config=search, run_config=place).fit()
    for totals in ({"epochs": 4}, {"num_samples": 2}):
        stored = tune.Tuner.restore(str(tmp_path / "s"), trainable, param_space=space)
        results = extend_sweep(stored, **totals)
    assert [result.metrics["epoch"] for result in results] == [4, 4]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--search", "lr=0.1:0.2", "--search", "seed=grid:0,1"], "Put all its values after one"),
        (["--search", "lr=0.1:0.2", "lr=0.3,0.4"], "has lr twice"),
        (["--train-select", "cls == 0", "--train-select", "cls == 1"], "Join the conditions"),
        (["--grace-period", 2], "need --scheduler asha"),
        (["--scheduler", "asha", "--reduction-factor", 1], "must be over 1"),
        (["--searcher", "optuna", "--search", "seed=grid:0,1"], "without grid:"),
        (["--search", "loss_args.label_smoothing=0:0.2", "--metric", "val_loss"], "cannot rank"),
        (["--search", "loss_args.label_smoothing=0:0.2"], "Ray Client addresses"),
    ],
)
def test_what_would_not_be_honoured_is_refused(run, images, words, message):
    assert message in run("tune", *flags(images), "--address", "ray://none", *words, status=1)
