"""`ray-wds tune`: a sweep that is interrupted and continued, what it stores, and what it draws."""

import io
import json
import os
import pickle
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image
from rich.console import Console

from ray_wds.cli.tune import render
from ray_wds.launch.sweep_files import Ranking
from ray_wds.launch.sweep_watcher import Overview, TrialRow, Watcher
from tests.cli.test_terminal import SHELL, SLOW_AND_SECRET, assert_no_secret
from tests.support.processes import flags, in_terminal, interrupted
from tests.support.runs import checkpoints, load
from tests.support.servers import S3Server

STORED = Path(__file__).parents[1] / "stored" / "format-2"


def modules_named_by_pickles(sweep):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module.partition(".")[0])
            return super().find_class(module, name)

    modules, pickles = set(), []
    for path in [*sweep.glob("*.pkl"), *sweep.glob("basic-variant-state-*")]:
        pickles.append(path.read_bytes())
    for path in sweep.glob("experiment_state-*"):
        pickles += map(bytes.fromhex, re.findall(r'"(8005[0-9a-f]+)\\?"', path.read_text()))
    for data in pickles:
        Recorder(io.BytesIO(data)).load()
    return modules


def test_an_interrupted_sweep_continues_by_name_in_a_terminal_and_ranks_its_trials(
    cluster, on_cluster, images, tmp_path
):
    config = images | SLOW_AND_SECRET | {"name": "s", "num_cpus_per_worker": 2}
    config |= {"search": "lr=grid:0.00001,0.003,0.01", "trials": 1, "metric": "val_loss"}
    command = ["-m", "ray_wds", "tune", "--no-use-gpu", "--address", cluster.address]
    command += flags(config | {"log_every_s": 0.5})
    env = {name: value for name, value in os.environ.items() if "RAY_DEDUP" not in name} | SHELL
    folder = tmp_path / "runs/s"

    logged, _ = interrupted(command, lambda: list(folder.glob("*/*/*.pt")), tmp_path, env)
    assert re.search(r"sweep: 0 of 3 trials ended, \d running, .* \(\w+ \d+%", logged)
    assert "run the same command with --name s" in logged
    assert list(Path(os.environ["RAY_WDS_CACHE"]).glob("**/*.records"))  # the decoded cache

    drawn, left = in_terminal(*command, cwd=tmp_path, env=env)
    assert re.search(r"trial +lr +status +progress +val_loss +time", drawn)
    assert re.search(r"0\.01 +running +\d+% epoch \d of 2, step \d+ +\S+ +0:00:\d\d", drawn)
    assert re.search(r"\d of 3 trials ended, \d running.* about 0:\d\d:\d\d left", drawn)
    assert not re.search(r"running|stopped", left), left
    *_, best, _, worst = (line.split() for line in re.findall(r"^\w{5}_\d{5} .*", left, re.M))
    assert (best[2], worst[2:]) == ("2", ["2", "1e-05"])
    where = left.rpartition("Best checkpoint: ")[2].replace("\n", "")
    assert f"{load(where)['metrics']['val_loss']:.4g}" == best[1]
    # A trial that is interrupted after its last report makes that report again.
    saved = (map(load, checkpoints(trial)) for trial in folder.glob("trial_*"))
    assert [sorted({each["metrics"]["epoch"] for each in own}) for own in saved] == [[1, 2]] * 3
    assert Image.open(folder / "plot.png").format == "PNG"

    assert_no_secret(logged + drawn, tmp_path)
    location = images["train_shards"].encode()  # which might hold a secret
    holders = {path.name for path in folder.rglob("*.json") if location in path.read_bytes()}
    assert holders == {"config.json"}  # the tracker's, which is redacted
    modules = modules_named_by_pickles(folder)
    assert "ray" in modules and "ray_wds" not in modules

    changed = config | {"global_batch_size": 7, "max_failures": 1, "model_args.pause": 0}
    refusal = on_cluster("tune", "--no-use-gpu", *flags(changed), status=1)
    for part in ("global_batch_size=13 (not 7)", "max_failures=0 (not 1)", "model_args="):
        assert part in refusal
    assert "hush" not in refusal
    no_secret = {key: value for key, value in config.items() if key != "model_args.store"}
    assert "began with model_args.store" in on_cluster(
        "tune", "--no-use-gpu", *flags(no_secret), status=1
    )

    # Tune itself would pass over this, and run a trial with none of the settings.
    max(folder.glob("basic-variant-state-*")).write_bytes(b"cut")
    assert f"Cannot continue the sweep in {folder}" in on_cluster(
        "tune", "--no-use-gpu", *flags(config), status=1
    )
    assert len(list(folder.glob("trial_*"))) == 3


@pytest.mark.parametrize(
    "location",
    [
        "s3://test:not-a-real-secret@bucket/runs?endpoint_override={}",
        "az://bucket/runs?account_name=a&endpoint_override={}&sv=1&sr=c&sig=not-a-real-secret",
    ],
)
def test_a_storage_path_with_a_secret_is_refused(run, images, http, location):
    config = images | {"search": "lr=grid:0.01", "storage_path": location.format(http.url)}
    printed = run("tune", *flags(config), status=1)
    assert "credentials in the environment" in printed and "real-secret" not in printed
    assert not http.requests


@pytest.fixture
def open_s3(s3, tmp_path):
    """A bucket that takes anybody's writes, since the cluster's nodes have no credentials."""
    with S3Server(tmp_path / "open", options="") as server:
        yield server


def test_a_sweep_in_a_bucket_waits_out_an_outage_at_a_checkpoint(on_cluster, images, open_s3):
    s3, refused = open_s3, []

    def outage(request):
        if refused or (request.command == "PUT" and "checkpoint.pt" in request.path):
            refused.append(time.monotonic())
        return 503 if refused and refused[-1] - refused[0] < 2 else None

    s3.trouble = outage
    config = images | {"name": "s", "epochs": 2, "search": "lr=grid:0.01", "trials": 1}
    location = f"s3://anonymous@bucket/runs?endpoint_override={s3.url}"
    printed = on_cluster("tune", "--no-use-gpu", *flags(config | {"storage_path": location}))
    assert refused
    (trial,) = s3.root.glob("runs/s/trial_*")
    assert [load(path)["metrics"]["epoch"] for path in checkpoints(trial)] == [1, 2]
    assert f"s3://bucket/runs/s/{trial.name}/checkpoint_" in printed.replace("\n", "")
    state = json.loads(max(trial.parent.glob("experiment_state-*")).read_text())
    assert [json.loads(each)["status"] for each, _ in state["trial_data"]] == ["TERMINATED"]


@pytest.fixture
def stored_sweep(run, images):
    """Make a sweep's folder around the records of version 0.2, and return a command for it."""
    folder = Path("runs/s")
    folder.mkdir(parents=True)
    for name in ("options.json", "ranking.json"):
        shutil.copy(STORED / name, folder)
    config = {key: value for key, value in images.items() if not key.endswith("_shards")}
    config |= {"name": "s", "lr": 0.1, "model": "tests.support.recipe:network"}
    trial = json.dumps({"config": config | {"model_args.width": 2, "decoded_cache": 1000}})
    (folder / "experiment_state-1.json").write_text(json.dumps({"trial_data": [[trial, ""]]}))
    options = {"search": "lr=0.1,0.2", "trials": 4, "scheduler": "asha", "metric": "val_loss"}
    words = flags(images | config | options | {"model_args.width": 2, "address": "ray://none"})
    return lambda *more: run("tune", *words, *more, status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--log-every-s", 1], "Ray Client addresses"),  # So it has passed the comparison.
        (["--trials", 8, "--epochs", 3], "Ray Client addresses"),
        (["--trials", 3], "began with trials=4 (not 3)."),
        (["--max-steps", 3], "began with max_steps=None (not 3)."),
        (["--grace-period", 3], "began with grace_period=None (not 3)."),
        (["--searcher", "optuna"], "began with searcher=random (not optuna)."),
        (["--metric", "val_acc"], "began with metric=val_loss (not val_acc)."),
        (["--decoded-cache", 0], "began with decoded_cache=1000 (not 0)."),
        (["--model-args.drop-rate", 0.5], "began with model_args="),
    ],
)
def test_a_sweep_continues_only_with_the_settings_it_began_with(stored_sweep, words, message):
    assert message in stored_sweep(*words)


@pytest.mark.parametrize("state", ['{"trial_data": []}', '{"trial_da'])
def test_without_its_list_of_trials_a_sweep_begins_again_unless_it_has_trained(stored_sweep, state):
    Path("runs/s/experiment_state-2.json").write_text(state)
    assert "Ray Client addresses" in stored_sweep("--trials", 8)
    Path("runs/s/trial_a/checkpoint_000000").mkdir(parents=True)
    Path("runs/s/trial_a/checkpoint_000000/checkpoint.pt").touch()
    assert "Cannot continue the sweep" in stored_sweep()


def drawn_lines(rows, width, height, **more):
    fields = {"metric": "val_loss", "mode": "min", "trials": len(rows), "seconds": 61}
    overview = Overview(rows=rows, seconds_left=4000, **fields | more)
    console = Console(width=width)
    with console.capture() as capture:
        console.print(render(overview, width, height))
    return capture.get().splitlines()[2:]


def test_a_long_table_keeps_the_best_and_the_running_and_text_stays_text():
    rows = [
        TrialRow(name=f"t{n}", state="done", settings={"x": "[red]\x1b[2J"}, score=abs(n - 40.0))
        for n in range(99)
    ]
    rows[90].state = "running"
    *shown, more, headline = drawn_lines(rows, 100, 10, trials=120)
    assert [line.split()[:2] for line in shown] == [
        [f"t{n}", r"[red]\x1b[2J"] for n in (39, 40, 90)
    ]
    assert "96 more trials" in more
    assert re.match("98 of 120 .* 1 running.* 0.0000.* 0:01:01 .* 1:06:40", headline)


def test_a_narrow_terminal_cuts_no_value():
    settings = {"weight_decay": 7.817e-05, "lr": 1e30, "optimizer_args.nesterov": True}
    row = TrialRow(name="14ed2_00007", state="running", settings=settings, detail="epoch 1 of 9")
    shown, more, *_ = drawn_lines([row], 80, 24)
    assert shown.split() == ["14ed2_00007", "7.817e-05", "1e+30", "running", "0%", "-", "0:00:00"]
    assert "1 more setting" in more


def overviews(trials, moments, time_budget_s=None):
    """Yield what a watcher shows at each moment, in seconds. A running trial is half done."""
    status = mock.Mock(what="Training", share=0.5, detail="")
    channel, shown = mock.Mock(status=lambda _: status), []
    with mock.patch("time.monotonic", return_value=0) as clock:
        watcher = Watcher(Ranking("val_acc", "max", []), channel, shown.append, 1, time_budget_s)
        for clock.return_value in moments:
            watcher.on_step_end(iteration=0, trials=trials)
            yield shown[-1]


def trial(name, status, config, **last_result):
    fields = {"config": config, "last_result": last_result, "metric_analysis": {}}
    return mock.Mock(trial_id=name, status=status, **fields)


@pytest.mark.parametrize(
    ("status", "lengths", "state", "share"),
    [
        ("PENDING", {"epochs": 8}, "waiting", 0.5),
        ("PENDING", {"epochs": 8, "max_steps": 50}, "waiting", 0.8),
        ("TERMINATED", {"epochs": 8}, "stopped", 0.5),
        ("TERMINATED", {"max_steps": 50}, "stopped", 0.8),
        ("TERMINATED", {"epochs": 4}, "done", 1),
        ("TERMINATED", {}, "done", 1),
    ],
)
def test_a_continued_sweep_shows_each_trial_at_its_last_report(status, lengths, state, share):
    (overview,) = overviews([trial("a", status, lengths, epoch=4, step=40)], [1])
    assert [(row.state, row.share) for row in overview.rows] == [(state, share)]


@pytest.mark.parametrize(("budget", "expected"), [(None, [float("inf"), 20]), (15, [14, 4])])
def test_the_time_left_follows_the_pace_and_a_stopped_trial_counts_as_whole(budget, expected):
    trials = [trial("a", "RUNNING", {"epochs": 9}), trial("b", "PENDING", {"epochs": 9})]
    left = []
    for overview in overviews(trials, [1, 11], budget):
        left.append(overview.seconds_left)
        trials[0].status = "TERMINATED"
    assert left == expected
