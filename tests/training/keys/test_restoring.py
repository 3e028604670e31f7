"""Each part of a checkpoint is restored: a run stopped in mid-epoch goes on as an unbroken one."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from ray_wds import CheckpointError
from tests.support.processes import on_ranks
from tests.support.runs import checkpoints, load
from tests.support.shards import write_shards
from tests.training.keys.toy import EPOCH, TRAIN_COUNTS, by_hand, in_batches, unreadable

STOP = 8  # the second step of the second epoch


@pytest.fixture
def unbroken_and_resumed(train):
    """Return a function that runs two epochs, and then again from the checkpoint at `STOP`."""

    def both(**keys):
        unbroken = train(name="unbroken", epochs=2, checkpoint_every_steps=STOP, **keys)
        start = unbroken.folder / f"checkpoint_{STOP:09d}_unscored"
        return unbroken, train(name="resumed", epochs=2, resume_from=start, **keys)

    return both


def assert_same(part, unbroken, resumed):
    torch.testing.assert_close(resumed.saved[part], unbroken.saved[part], rtol=0, atol=0)


def test_the_weights_are_restored(unbroken_and_resumed):
    _, resumed = unbroken_and_resumed(momentum=0)
    resumed.assert_weights_of(by_hand(EPOCH * 2, optimizer=lambda p: torch.optim.SGD(p, lr=0.1)))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_optimizers_state_is_restored(unbroken_and_resumed, optimizer):
    assert_same("model", *unbroken_and_resumed(optimizer=optimizer))


def test_the_loss_scaler_is_restored(unbroken_and_resumed):
    def steep(output, target):
        return 10 * cross_entropy(output, target)

    unbroken, resumed = unbroken_and_resumed(amp="fp16", loss=steep, lr=0.01)
    at_the_stop = load(checkpoints(unbroken.folder)[1])["scaler"]
    assert at_the_stop["scale"] < 2**16  # so a fresh scaler would overflow, and skip steps
    assert_same("model", unbroken, resumed)
    assert_same("scaler", unbroken, resumed)


def test_the_epochs_running_means_are_restored(unbroken_and_resumed):
    unbroken, resumed = unbroken_and_resumed()
    for name in ("train_loss", "train_acc"):
        assert resumed.metrics[name] == pytest.approx(unbroken.metrics[name], abs=1e-12)


def test_the_count_of_skipped_samples_is_restored(unbroken_and_resumed):
    _, resumed = unbroken_and_resumed(transform=unreadable(1, 22), on_error="skip")
    assert resumed.metrics["skipped_samples"] == 4


def test_progress_is_restored_and_the_schedule_follows(unbroken_and_resumed):
    unbroken, resumed = unbroken_and_resumed(lr_schedule="cosine", warmup_epochs=0.5)
    assert [resumed.metrics[name] for name in ("epoch", "step", "samples_seen")] == [2, 12, 48]
    assert resumed.metrics["lr"] == unbroken.metrics["lr"]
    assert_same("model", unbroken, resumed)


def test_the_loaders_position_is_restored(unbroken_and_resumed):
    unbroken, resumed = unbroken_and_resumed(shuffle=True)
    assert resumed.batches == unbroken.batches[STOP:]


def test_the_loaders_order_is_restored_whatever_the_config_now_says(train):
    order = {"shuffle": True, "seed": 7, "streams": 2, "shuffle_window": 1}
    unbroken = train(name="unbroken", epochs=2, **order)
    train(max_steps=2, **order)
    assert train(epochs=2).batches == unbroken.batches[2:]


def test_a_finished_runs_metrics_are_restored(train, val_shards):
    first, again = train(val_shards=val_shards), train(val_shards=val_shards)
    assert again.metrics == first.metrics
    assert again.batches == again.val_batches == []


def test_the_global_batch_is_restored_at_another_world_size(train):
    keys = {"global_batch_size": None, "batch_size": 2}
    on_ranks(2, lambda: train(max_steps=2, **keys))
    run = train(**keys)
    assert run.batches == in_batches(range(8, 24), 2)  # more passes, and not larger ones
    run.assert_weights_of(by_hand())


@pytest.mark.keys("allow_changed_data")
def test_a_run_goes_on_with_changed_shards_only_if_allowed(train, tmp_path):
    train(max_steps=2)
    other = write_shards(tmp_path / "other", TRAIN_COUNTS, lambda _: {"txt": b"mended"})
    with pytest.raises(CheckpointError, match=r"other bytes.*allow_changed_data.*init_from"):
        train(train_shards=other)
    with pytest.warns(UserWarning, match="other bytes"):
        assert train(train_shards=other, allow_changed_data=True).batches == EPOCH[2:]
