"""The keys that decide when a run validates, saves and logs, where to, and what it starts from."""

import json
import time

import pytest
from torch.nn.functional import cross_entropy

from tests.support.runs import AwaitCheckpoint, checkpoints, load
from tests.training.keys.toy import EPOCH, by_hand


class Notebook:
    """A tracker that keeps what it is sent."""

    def __init__(self):
        self.rows = {}

    def log_metrics(self, metrics, step):
        self.rows[step] = metrics


def slow_loss(output, target):
    """Make twelve steps last at least 0.24 seconds."""
    time.sleep(0.02)
    return cross_entropy(output, target)


@pytest.mark.keys("storage_path", "name")
def test_a_runs_folder_is_its_name_in_storage_path(train, tmp_path):
    train(storage_path=tmp_path / "elsewhere", name="mine")
    assert list(tmp_path.rglob("checkpoint.pt")) == [
        tmp_path / "elsewhere/mine/checkpoint_000000006/checkpoint.pt"
    ]


@pytest.mark.keys("val_every_steps")
def test_val_every_steps_validates_besides_each_epoch(train, val_shards):
    run = train(val_shards=val_shards, val_every_steps=4, epochs=2)
    stored = [load(path)["metrics"] for path in checkpoints(run.folder)]
    assert [metrics["step"] for metrics in stored] == [4, 6, 8, 12]
    assert [metrics["val_samples"] for metrics in stored] == [10] * 4


@pytest.mark.keys("checkpoint_every_steps")
def test_checkpoint_every_steps_saves_the_weights_of_those_steps_unscored(train, val_shards):
    run = train(val_shards=val_shards, checkpoint_every_steps=4, epochs=2)
    assert [path.parent.name for path in checkpoints(run.folder)] == [
        "checkpoint_000000004_unscored",
        "checkpoint_000000006",
        "checkpoint_000000008_unscored",
        "checkpoint_000000012",
    ]
    bias = load(checkpoints(run.folder)[0])["model"]["bias"]
    assert bias.tolist() == pytest.approx(by_hand(EPOCH[:4]).bias.tolist())


@pytest.mark.keys("checkpoint_every_s")
def test_checkpoint_every_s_saves_when_that_time_has_passed_and_no_sooner(train):
    often = train(name="often", checkpoint_every_s=1e-9, callbacks=[AwaitCheckpoint()])
    assert often.saved_steps == [1, 2, 3, 4, 5, 6]
    assert train(name="never", checkpoint_every_s=3600).saved_steps == [6]
    start = time.monotonic()
    run = train(checkpoint_every_s=0.08, loss=slow_loss, steps_per_epoch=12)
    assert 1 <= len(run.saved_steps[:-1]) <= (time.monotonic() - start) / 0.08


@pytest.mark.keys("keep_checkpoints")
def test_keep_checkpoints_keeps_the_latest(train):
    assert train(name="all", epochs=4).saved_steps == [6, 12, 18, 24]
    assert train(keep_checkpoints=2, epochs=4).saved_steps == [18, 24]


@pytest.mark.keys("log_every_s")
def test_log_every_s_zero_logs_every_step(train, caplog):
    notebook = Notebook()
    train(log_every_s=0, trackers=[notebook])
    assert list(notebook.rows) == [1, 2, 3, 4, 5, 6]
    assert caplog.text.count("train_loss") == 6


@pytest.mark.keys("log_every_s")
def test_log_every_s_logs_when_that_time_has_passed_and_no_sooner(train):
    notebook, start = Notebook(), time.monotonic()
    train(log_every_s=0.08, loss=slow_loss, steps_per_epoch=12, trackers=[notebook])
    assert 1 <= len(notebook.rows) - 1 <= (time.monotonic() - start) / 0.08


@pytest.mark.keys("trackers")
def test_a_list_of_trackers_replaces_the_default(train):
    notebook = Notebook()
    run = train(trackers=["jsonl", notebook], epochs=2, log_every_s=3600)
    rows = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert notebook.rows == {6: rows[0], 12: run.metrics}
    assert rows[1] == run.metrics
    assert not (run.folder / "tensorboard").exists()


@pytest.mark.keys("trackers")
def test_no_trackers_leave_only_checkpoints(train):
    assert [path.name for path in train(trackers=[]).folder.iterdir()] == ["checkpoint_000000006"]


@pytest.mark.keys("resume_from")
def test_resume_from_continues_another_run(train):
    run = train(resume_from=train(name="first", max_steps=4).folder)
    assert run.batches == EPOCH[4:]
    run.assert_weights_of(by_hand())


@pytest.mark.keys("init_from")
def test_init_from_takes_the_weights_but_neither_momentum_nor_position(train):
    run = train(init_from=train(name="first", max_steps=4).folder)
    assert (run.batches, run.metrics["step"]) == (EPOCH, 6)
    run.assert_weights_of(by_hand(model=by_hand(EPOCH[:4])))
