"""Each named validation set is scored by itself, and those without parts of their own together."""

import pytest
import torch
import torchmetrics
from torch.nn.functional import cross_entropy

from ray_wds import ConfigError, TrainConfig
from ray_wds.cli.settings import TrainOptions, parse_with_config
from ray_wds.launch.sweep import ranking_mode
from tests.support.processes import on_ranks
from tests.support.runs import load
from tests.training.keys import toy
from tests.training.keys.towers import CONTRASTIVE, Towers, batch_of

ALL, FIRST, SECOND = range(10), range(6), range(6, 10)


@pytest.fixture
def sets(val_shards):
    return {name: val_shards.replace("{000..001}", f"00{i}") for i, name in enumerate("ab")}


def model_of(folder, part="model"):
    model = Towers()
    model.load_state_dict(load(folder)[part])
    return model


def loss_on(model, numbers):
    inputs, labels = batch_of(numbers)
    return pytest.approx(cross_entropy(model(inputs), labels).item(), abs=1e-6)


def shifted(sample):
    return {"number": toy.numbered(sample)[0] + 100}


def mean_output(model, batch):
    outputs = model(batch["numbers"])
    return {"loss": outputs.mean(), "rows": len(outputs), "output": outputs, "target": outputs}


def stacked(samples):
    return {"numbers": torch.stack([sample["number"] for sample in samples])}


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_sets_are_scored_apart_and_pooled(train, sets, train_shards, ranks, strategy):
    own = {"shards": train_shards, "transform": shifted, "collate_fn": stacked, "batch_size": 6}
    own |= {"compute_loss": mean_output, "metrics": {"width": lambda output, _: output.shape[1]}}
    f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    keys = {"val_shards": sets | {"own": own}, "metrics": {"f1": f1}, "ema_decay": 0.5}
    metrics, *_ = on_ranks(ranks, lambda: train(**keys, model=Towers, strategy=strategy).metrics)

    model, average = model_of("storage/run"), model_of("storage/run", "ema")
    for name, numbers in (("", ALL), ("a_", FIRST), ("b_", SECOND)):
        assert metrics[f"val_{name}loss"] == loss_on(model, numbers)
        assert metrics[f"val_ema_{name}loss"] == loss_on(average, numbers)
        assert metrics[f"val_{name}samples"] == len(numbers)
        inputs, labels = batch_of(numbers)
        assert metrics[f"val_{name}f1"] == pytest.approx(f1(model(inputs), labels).item())
    of_own = {name: value for name, value in metrics.items() if name.startswith("val_own_")}
    mean = pytest.approx(model(torch.arange(100.0, 124)).mean().item(), abs=1e-6)
    assert of_own == {
        "val_own_loss": mean,
        "val_own_rows": 6,
        "val_own_width": 3,
        "val_own_samples": 24,
    }
    assert not [name for name in metrics if name.startswith("val_ema") and "samples" in name]


def test_a_contrastive_run_validates_zero_shot(train, sets):
    def zero_shot(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    given = {"pairs": sets["a"], "classes": {"shards": sets["b"], "compute_loss": zero_shot}}
    metrics = train(**CONTRASTIVE, val_shards=given).metrics
    assert metrics["val_classes_loss"] == loss_on(model_of("storage/run"), SECOND)
    assert (metrics["val_loss"], metrics["val_samples"]) == (metrics["val_pairs_loss"], 6)


def test_any_sets_score_may_choose_the_best(train, sets):
    given = {"error_cases": sets["a"], "b": {"shards": sets["b"], "batch_size": 1}}
    keys = {"model": Towers, "val_shards": given, "val_every_steps": 1, "lr": 1}
    seen = []

    class Note:
        def after_validation(self, run):
            seen.append(run.metrics["val_b_loss"])

    run = train(**keys, best_metric="val_b_loss", callbacks=[Note()])
    assert load(run.folder / "best")["metrics"]["val_b_loss"] == min(seen) < seen[-1]
    given["more"] = sets["a"]  # Another set leaves this one's record as it is.
    longer = train(**keys, best_metric="val_b_loss", max_steps=7, callbacks=[Note()])
    assert longer.saved["best"]["value"] == min(seen) < seen[-1]
    config = TrainConfig(train_shards=sets["a"], val_shards=given, ema_decay=0.5)
    assert ranking_mode(config, "val_ema_error_cases_acc") == "max"


def test_sets_can_be_typed_as_flags_or_in_yaml(run, images, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"train_shards: {images['train_shards']}\n"
        f"val_shards:\n  a: {images['val_shards']}\n"
        f"  b:\n    shards: {images['val_shards']}\n    batch_size: 5\n"
    )
    flags = ["--config", "run.yaml", "--no-decay", "bias", "norm", "--no-save-frozen"]
    _, config = parse_with_config(TrainOptions, "train", [*flags, "--val-shards.b.batch_size", "7"])
    assert config.val_shards == {
        "a": images["val_shards"],
        "b": {"shards": images["val_shards"], "batch_size": "7"},
    }
    assert (config.no_decay, config.save_frozen) == (("bias", "norm"), False)
    assert parse_with_config(TrainOptions, "train", [*flags[:3], "None"])[1].no_decay == ()


@pytest.mark.parametrize(
    ("given", "keys", "message"),
    [
        ({"a": {"shard": "."}}, {}, r"entry of val_shards\.a 'shard'.*'shards'"),
        ({"a": {"batch_size": 2}}, {}, r"val_shards\.a needs an entry shards"),
        ({"a": {"shards": ".", "batch_size": 0}}, {}, r"In val_shards\.a: batch_size"),
        ({"ema": "."}, {}, "val_ema_loss would be the average's"),
        ({"a": {"shards": "."}}, {"patience": 1}, "No validation set is pooled.*val_a_loss"),
        ({"a": "."}, {"best_metric": "val_a_los"}, "'val_a_los'.*'val_a_loss'"),
        ({"a": {"shards": ".", "compute_loss": "no_such:name"}}, {}, "Cannot load compute_loss"),
    ],
)
def test_mistakes_are_found_before_training(train, given, keys, message):
    with pytest.raises(ConfigError, match=message):
        train(val_shards=given, **keys)


def test_two_scores_of_one_name_are_refused(train, sets):
    with pytest.raises(ConfigError, match="Two scores would be named val_a_loss"):
        train(val_shards=sets, metrics={"a_loss": lambda output, target: 0})
