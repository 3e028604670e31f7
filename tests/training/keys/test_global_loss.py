"""`encode` and `global_loss` give plain PyTorch's gradient on the whole global batch."""

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from torch import nn

from ray_wds import ConfigError, export, predict
from tests.support.processes import on_ranks
from tests.support.runs import load
from tests.training.keys import towers
from tests.training.keys.towers import CONTRASTIVE, STEPS, Towers, batch_of, by_hand, encode
from tests.training.keys.toy import in_batches, unreadable

KEYS = CONTRASTIVE | {"global_batch_size": 11}


def assert_close(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=1e-6)


@pytest.mark.keys("encode", "global_loss")
@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize(
    ("ranks", "strategy"), [(1, "ddp"), (2, "ddp"), (3, "ddp"), (2, "fsdp"), (3, "fsdp")]
)
def test_weights_and_scores_are_plain_pytorchs(
    train, val_shards, tmp_path, ranks, strategy, passes
):
    keys = KEYS | {"strategy": strategy, "grad_accum_steps": passes, "val_shards": val_shards}
    metrics, *_ = on_ranks(ranks, lambda: train(**keys, epochs=2, clip_grad=0.5).metrics)
    model, loss, _ = by_hand(STEPS * 2, contrastive=True, clip=0.5)
    saved = load(tmp_path / "storage/run")
    assert_close(saved["model"], model.state_dict())
    assert_close(saved["loss"], dict(loss.state_dict()))
    scores = loss(*encode(model, batch_of(range(10))))
    assert metrics["val_loss"] == pytest.approx(scores["loss"].item(), abs=1e-5)
    assert (metrics["val_acc"], metrics["val_samples"]) == (pytest.approx(scores["acc"]), 10)


@pytest.mark.parametrize(
    ("ranks", "passes", "strategy"), [(1, 2, "ddp"), (2, 1, "ddp"), (3, 2, "fsdp")]
)
def test_bad_samples_leave_the_batch(train, tmp_path, ranks, passes, strategy):
    bad = {0, 1, 2, 9, *range(12, 18)}  # a rank's whole share, one sample, and a whole step
    keys = KEYS | {"global_batch_size": 6, "grad_accum_steps": passes, "strategy": strategy}
    keys |= {"transform": unreadable(*bad), "on_error": "skip", "momentum": 0}
    metrics, *_ = on_ranks(ranks, lambda: train(**keys).metrics)
    steps = [[n for n in step if n not in bad] for step in in_batches(range(24), 6)]
    model, *_ = by_hand(filter(None, steps), True, lambda p: torch.optim.SGD(p, lr=0.1))
    assert_close(load(tmp_path / "storage/run")["model"], model.state_dict())
    assert metrics["skipped_samples"] == len(bad)


def test_both_runs_of_a_pass_draw_alike_and_count_once(train):
    seen = {False: [], True: []}

    def factory():
        model = Towers(dropout=0.5)
        model.norm = nn.BatchNorm1d(5)
        return model

    def spying(model, batch):
        batch[0].add_(1)  # which must not happen twice
        images, *rest = encode(model, batch)
        images = model.norm(images)
        seen[torch.is_grad_enabled()].append(images.detach())
        return images, *rest

    run = train(
        **KEYS | {"model": factory, "encode": spying, "global_batch_size": 12}, grad_accum_steps=3
    )
    assert len(seen[True]) == 6 == run.saved["model"]["norm.num_batches_tracked"]
    torch.testing.assert_close(seen[False], seen[True], rtol=0, atol=0)


def test_the_epochs_loss_and_the_users_metrics_are_of_whole_steps(train, val_shards):
    def with_output(images, texts, labels, scale):
        scores = scale * images @ texts.T
        own = torch.arange(len(scores))
        return {"loss": nn.functional.cross_entropy(scores, own), "output": scores, "target": own}

    keys = KEYS | {
        "global_loss": with_output,
        "lr": 0,
        "global_batch_size": 6,
        "grad_accum_steps": 2,
    }
    keys |= {"val_shards": val_shards, "metrics": {"negatives": lambda output, _: output.shape[1]}}
    for metrics in on_ranks(2, lambda: train(**keys).metrics):
        losses = [
            with_output(*encode(Towers(), batch_of(s)))["loss"] for s in in_batches(range(24), 6)
        ]
        assert metrics["train_loss"] == pytest.approx(sum(losses).item() / 4)
        assert metrics["val_negatives"] == pytest.approx((6 * 6 + 4 * 4) / 10)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_under_amp_the_loss_gets_float32(train, amp):
    def loss(images, texts, labels, scale):
        assert (images.dtype, torch.is_autocast_enabled("cpu")) == (torch.float32, False)
        return towers.Contrastive()(images, texts, labels, scale)

    keys = KEYS | {"global_loss": loss, "grad_accum_steps": 2, "epochs": 4, "lr": 0.01}
    exact, rounded = (train(**keys, name=str(a), amp=a).saved["model"] for a in (None, amp))
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0.03)
    assert not torch.equal(rounded["stem.weight"], Towers().stem.weight)


def test_predict_writes_the_encodings_and_export_the_losss_parameters(train, val_shards, tmp_path):
    run = train(**KEYS)
    export(run.folder, "out")
    assert_close(safetensors.torch.load_file("out/loss/model.safetensors"), run.saved["loss"])
    assert "val_loss" not in predict(run.folder, val_shards, tmp_path / "rows.parquet")
    model = Towers()
    model.load_state_dict(run.saved["model"])
    rows = pq.read_table(tmp_path / "rows.parquet")["output"].to_pylist()
    assert_close(torch.tensor([row["0"] for row in rows]), encode(model, batch_of(range(10)))[0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"global_loss": None}, "give both or neither"),
        ({"loss": nn.MSELoss}, "Give global_loss or loss, not both"),
        ({"mixup": 1}, "mix class labels"),
        ({"encode": lambda model, batch: model(batch[0])}, "a tuple of tensors, not Tensor"),
        (
            {"encode": lambda model, batch: [model(batch[0]).repeat(2, 1)]},
            r"For 11 samples.*\[22, 3\]",
        ),
        (
            {"global_loss": lambda *_: {"acc": 1}},
            r"global_loss returned \['acc'\], without a 'loss'",
        ),
    ],
)
def test_mistakes_are_named(train, keys, message):
    with pytest.raises(ConfigError, match=message):
        train(**KEYS | keys)
