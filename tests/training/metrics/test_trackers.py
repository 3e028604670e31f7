"""Each tracker against its real client, offline. A resumed run continues its curves."""

import json
import shutil

import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ray_wds import train_loop
from tests.support.processes import on_ranks
from tests.support.runs import checkpoints


def lose_an_epoch_and_resume(config, folder):
    train_loop(config | {"epochs": 2})
    shutil.rmtree(checkpoints(folder)[-1].parent)
    return train_loop(config | {"epochs": 3})


def test_json_lines_and_tensorboard_are_the_default(config, tmp_path):
    del config["trackers"]
    run = tmp_path / "run"
    result = lose_an_epoch_and_resume(config, run)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [8, 16, 24]
    assert rows[-1] == result
    assert json.loads((run / "config.json").read_text())["model"] == "trivial"
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("val_acc")] == [8, 16, 24]


def test_mlflow(config, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    lose_an_epoch_and_resume(config | {"trackers": ["mlflow"]}, tmp_path / "run")
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("ray_wds").experiment_id])
    assert {m.step for m in client.get_metric_history(run.info.run_id, "val_acc")} == {8, 16, 24}
    assert (run.data.params["model"], run.data.tags["resumed_with.epochs"]) == ("trivial", "3")


def test_weights_and_biases(config, tmp_path):
    config["trackers"] = ["wandb"]
    on_ranks(1, lambda: [train_loop(config | {"epochs": epochs}) for epochs in (1, 2)])
    logs = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1  # one run id
    assert all(b"val_acc" in log.read_bytes() and b"trivial" in log.read_bytes() for log in logs)


def test_neptune(config, tmp_path):
    on_ranks(1, lambda: train_loop(config | {"trackers": ["neptune"]}))
    logged = "".join(path.read_text() for path in (tmp_path / "run/neptune").rglob("*.log"))
    assert "val_acc" in logged
    assert "trivial" in logged


def test_the_users_own_tracker_is_called_on_rank_0_alone(config):
    class Own:
        def __init__(self):
            self.steps = []

        def log_metrics(self, metrics, step):
            self.steps.append(step)

    def run():
        train_loop(config | {"epochs": 2, "trackers": [own := Own()]})
        return dist.get_rank(), own.steps

    assert on_ranks(2, run) == [(0, [8, 16]), (1, [])]


def test_a_failing_tracker_warns_once_and_training_goes_on(config, caplog, monkeypatch):
    class Broken:
        def log_metrics(self, metrics, step):
            raise ConnectionError("down")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    assert train_loop(config | {"epochs": 2, "trackers": [Broken(), "mlflow"]})["step"] == 16
    assert (
        caplog.text.count("tracker Broken failed")
        == caplog.text.count("tracker mlflow failed")
        == 1
    )
