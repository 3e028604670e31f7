"""`predict` gives every sample one row, on any number of ranks, with or without labels."""

import logging
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ray_wds import (
    CheckpointError,
    ConfigError,
    DataSource,
    Loader,
    ShardError,
    pack,
    predict,
    train_loop,
)
from ray_wds.training import predict_rows as table
from ray_wds.vision import ImageClassification
from tests.support.processes import on_ranks
from tests.support.runs import load, model_of
from tests.support.shards import write_images, write_shards, write_tar
from tests.training.keys.test_losses import as_dict, per_token, tagger, tokens
from tests.training.keys.toy import Spy, numbered, unreadable


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    """A run whose best checkpoint is its first."""
    folder = tmp_path_factory.mktemp("runs")
    keys = {
        "model": "small_cnn",
        "epochs": 3,
        "ema_decay": 0.5,
        "loss_args": {"label_smoothing": 0.1},
    }
    keys |= {"best_metric": "train_loss", "best_mode": "max"}
    train_loop(images | keys | {"storage_path": folder, "name": "run"})
    return folder / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "predictions.parquet"


def rows(path):
    return pq.read_table(path).to_pydict()


def scores(model, shards):
    transform = ImageClassification("plain", missing_label=-1)
    return model(Loader(shards, 1000, transform=transform).peek()[0]).softmax(1).detach()


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_runs_best_model_gives_its_own_validation_metrics(run, images, out, ranks):
    results = on_ranks(ranks, lambda: predict(run, images["val_shards"], out, batch_size=2))
    best = load(run / "best")["metrics"]
    assert best["epoch"] == 1
    expected = {name: best[name] for name in ("val_loss", "val_acc", "val_samples")}
    assert results == [pytest.approx(expected, abs=1e-6)] * ranks

    found, expected = (
        rows(out),
        scores(model_of(run / "best", "small_cnn", 3), images["val_shards"]),
    )
    assert list(found) == ["key", "shard", "prediction", "probability", "label"]
    assert found["key"] == [str(number) for number in range(23)]
    assert set(found["shard"]) == {DataSource(images["val_shards"])[0]["__url__"]}
    assert found["label"] == [number % 3 for number in range(23)]
    assert found["prediction"] == expected.argmax(1).tolist()
    assert found["probability"] == pytest.approx(expected.amax(1).tolist(), abs=1e-5)
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_one_checkpoint_its_average_and_fewer_samples_than_ranks(run, images, out, tmp_path):
    latest = sorted(run.glob("checkpoint_*"))[-1]
    averaged = predict(latest, images["val_shards"], None, ema=True)
    assert averaged["val_loss"] == pytest.approx(load(latest)["metrics"]["val_ema_loss"])
    two = write_images(tmp_path / "two", [2])
    assert on_ranks(3, lambda: predict(latest, two, out))[2]["val_samples"] == 2
    assert rows(out)["key"] == ["0", "1"]


def test_labels_are_optional_for_each_sample(run, images, out, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_MOST_TABLES_HELD", 1)
    png = DataSource(images["val_shards"])[1]["png"]
    bare = write_tar(tmp_path / "bare.tar", [(f"k\udcff{n}", {"png": png}) for n in range(5)])
    assert predict(run, bare, out, batch_size=2) == {}
    assert list(rows(out)) == ["key", "shard", "prediction", "probability"]
    assert rows(out)["key"] == [f"k\\udcff{n}" for n in range(5)]

    some = [(str(n), {"png": png, "cls": label}) for n, label in enumerate([b"-1", b"1", b"2"])]
    metrics = predict(run, [bare, write_tar(tmp_path / "some.tar", some)], out, batch_size=2)
    assert rows(out)["label"] == [None] * 6 + [1, 2]
    right = [rows(out)["prediction"][-1] == label for label in (1, 2)]
    assert (metrics["val_samples"], metrics["val_acc"]) == (2, sum(right) / 2)

    beyond = write_tar(tmp_path / "beyond.tar", [("k", {"png": png, "cls": b"3"})])
    with pytest.raises(ConfigError, match=r"label 3 of sample k in .* outside the model's 3"):
        predict(run, beyond, out)
    assert len(rows(out)["key"]) == 8 and len(list(out.parent.iterdir())) == 1


def test_remote_checkpoints_shards_and_output(run, images, s3):
    shutil.copytree(run, s3.root / "run")
    shards = s3.remote(write_images(s3.root / "val", [9, 4]))
    assert predict("s3://bucket/run", shards, "s3://bucket/out/p.parquet")["val_samples"] == 13
    assert len(rows(s3.root / "out/p.parquet")["key"]) == 13


@pytest.fixture
def toy(tmp_path):
    shards = write_shards(tmp_path / "data", [7, 5])
    config = {"train_shards": shards, "val_shards": shards, "transform": numbered, "model": Spy}
    config |= {"num_classes": 3, "global_batch_size": 4, "loader_workers": 0, "trackers": []}
    return config | {"storage_path": tmp_path, "name": "run"}


def test_what_a_checkpoint_cannot_name_must_be_passed(toy, out, tmp_path, caplog):
    own = {"model": lambda num_classes: Spy(), "loss": nn.CrossEntropyLoss(label_smoothing=0.5)}
    own["metrics"] = {"top": lambda output, _: output.amax(1).mean()}
    trained = train_loop(toy | own)
    with pytest.raises(ConfigError, match=r"<lambda>.*Pass model= yourself"):
        predict(tmp_path / "run", toy["val_shards"], out)
    assert set(predict(tmp_path / "run", toy["val_shards"], out, model=Spy)) == {
        "val_acc",
        "val_samples",
    }
    assert "The checkpoint's loss cannot be found by name" in caplog.text
    again = predict(tmp_path / "run", toy["val_shards"], out, **toy | own)
    assert again == pytest.approx({name: trained[name] for name in trained if "val_" in name})
    assert "Only training reads name, storage_path" in caplog.text
    with pytest.raises(CheckpointError, match=r"Cannot use .* weight is \(3, 4\) there"):
        predict(tmp_path / "run", toy["val_shards"], out, model=Spy, num_classes=4)
    with pytest.raises(ConfigError, match="Did you mean 'batch_size'"):
        predict(tmp_path / "run", toy["val_shards"], out, batchsize=3)
    with pytest.raises(ConfigError, match="no averaged weights"):
        predict(tmp_path / "run", toy["val_shards"], out, model=Spy, ema=True)
    with pytest.raises(ConfigError, match="output is the folder"):
        predict(tmp_path / "run", toy["val_shards"], tmp_path, model=Spy)


def test_given_counts_describe_the_shards_to_predict(toy, tmp_path):
    train_loop(toy)
    wrong = {"shard-000.tar": 9, "shard-001.tar": 5}
    with pytest.raises(ShardError, match="counts= declares 9"):
        predict(tmp_path / "run", toy["val_shards"], None, counts=wrong)


def test_a_preset_object_is_remembered(images, out, tmp_path):
    keys = {"transform": ImageClassification("plain", size=4, mean=0.1), "storage_path": tmp_path}
    trained = train_loop(images | keys | {"name": "run"})
    metrics = predict(tmp_path / "run", images["val_shards"], out)
    assert metrics["val_loss"] == pytest.approx(trained["val_loss"])


def test_any_other_model_gives_an_output(toy, out, tmp_path):
    trained = train_loop(toy | {"model": tagger, "transform": as_dict, "compute_loss": per_token})
    metrics = on_ranks(2, lambda: predict(tmp_path / "run", toy["val_shards"], out))[1]
    assert metrics == pytest.approx({name: trained[name] for name in trained if "val_" in name})
    assert list(rows(out)) == ["key", "shard", "output"]
    expected = model_of(tmp_path / "run", tagger, 3)(torch.stack([tokens(n)[0] for n in range(12)]))
    torch.testing.assert_close(torch.tensor(rows(out)["output"]), expected)

    def inputs_alone(sample):
        return as_dict(sample)["inputs"]

    options = {"transform": inputs_alone, "compute_loss": None}
    assert predict(tmp_path / "run", toy["val_shards"], out, **options) == {}
    torch.testing.assert_close(torch.tensor(rows(out)["output"]), expected)


def test_a_regression_has_outputs_and_labels(toy, out, tmp_path):
    def halved(sample):
        return numbered(sample)[0], torch.tensor([int(sample["__key__"]) / 2])

    keys = {"transform": halved, "loss": "torch.nn.functional:mse_loss", "num_classes": 1}
    trained = train_loop(toy | keys)
    metrics = predict(tmp_path / "run", toy["val_shards"], out, transform=halved)
    assert metrics["val_loss"] == pytest.approx(trained["val_loss"])
    assert list(rows(out)) == ["key", "shard", "output", "label"]
    assert rows(out)["label"] == [[number / 2] for number in range(12)]


def test_skipped_samples_have_no_row_and_progress_is_told(toy, out, tmp_path, caplog):
    train_loop(toy)
    keys = {"transform": unreadable(0, 1, 2, 3, 6), "on_error": "skip", "loader_workers": 1}
    with caplog.at_level(logging.INFO, "ray_wds"):
        metrics = predict(tmp_path / "run", toy["val_shards"], out, log_every_s=0, **keys)
    assert (metrics["val_samples"], metrics["skipped_samples"]) == (7, 5)
    assert rows(out)["key"] == ["4", "5", "7", "8", "9", "10", "11"]
    output = model_of(tmp_path / "run", Spy, 3)(torch.tensor([4.0, 5, 7, 8, 9, 10, 11]))
    assert metrics["val_loss"] == pytest.approx(
        cross_entropy(output, torch.tensor(rows(out)["label"])).item()
    )
    assert "8 of 12 samples" in caplog.text


def test_classes_are_named_and_must_be_those_of_training(images, out, tmp_path):
    def packed(name, classes):
        pack(DataSource(images["val_shards"]), tmp_path / name, classes=classes)
        return tmp_path / name

    shards = packed("train", ["red", "green", "blue"])
    keys = {"train_shards": shards, "lr": 0, "storage_path": tmp_path, "name": "run"}
    train_loop(images | keys)
    predict(tmp_path / "run", images["val_shards"], out)
    found, worst = rows(out), table.worst_classes(pq.ParquetFile(out), 2)[0]
    label = ["red", "green", "blue"].index(worst.name)
    right = [
        [p == n for p, own in zip(found["prediction"], found["label"], strict=True) if own == n]
        for n in range(3)
    ]
    assert (
        worst.accuracy == sum(right[label]) / worst.samples == min(sum(r) / len(r) for r in right)
    )
    with pytest.raises(ConfigError, match="label 0 is the class 'red'"):
        predict(tmp_path / "run", packed("other", ["blue", "green", "red"]), out)


def scaled(num_classes, scale, activation):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))


def test_changing_one_entry_does_not_hide_that_another_is_lost(images, tmp_path):
    keys = {"model": scaled, "model_args": {"scale": 1, "activation": nn.ReLU()}}
    train_loop(images | keys | {"storage_path": tmp_path, "name": "run"})
    arguments = tmp_path / "run", images["val_shards"], None
    with pytest.raises(ConfigError, match="Pass model_args="):
        predict(*arguments, **{"model_args.scale": 2})
    assert predict(*arguments, **{"model_args.activation": nn.ReLU()})["val_samples"] == 23
