"""The keys that decide which samples come when, and how long a run is."""

import pytest

from ray_wds import Loader
from tests.support.shards import flat, numbers, write_shards
from tests.training.keys.toy import EPOCH, in_batches


def loaded(shards, epochs=1, **options):
    loader = Loader(shards, 4, **options)
    return [numbers(batch) for _ in range(epochs) for batch in loader]


@pytest.mark.keys("shuffle")
def test_without_shuffle_every_epoch_has_the_stored_order(train):
    assert train(shuffle=False, epochs=2).batches == EPOCH * 2


@pytest.mark.keys("seed")
def test_training_is_shuffled_by_the_seed_and_validation_is_not(train, train_shards, val_shards):
    run = train(shuffle=None, seed=7, epochs=2, val_shards=val_shards)
    assert run.batches == loaded(train_shards, 2, shuffle=True, seed=7) != EPOCH * 2
    assert flat(run.val_batches) == list(range(10)) * 2


@pytest.mark.keys("shuffle_window")
def test_shuffle_window_is_the_number_of_shards_mixed_at_a_time(train, tmp_path):
    shards = write_shards(tmp_path / "data", [4] * 6)
    run = train(train_shards=shards, shuffle=True, shuffle_window=2)
    assert run.batches == loaded(shards, shuffle=True, shuffle_window=2)
    for window in in_batches(flat(run.batches), 8):
        assert len({number // 4 for number in window}) == 2


@pytest.mark.keys("streams")
def test_streams_cuts_the_shards_into_parts_that_come_interleaved(train, train_shards):
    run = train(streams=2)
    assert run.batches == loaded(train_shards, streams=2)
    assert sorted(run.batches[0]) == [0, 1, 12, 13]


@pytest.mark.keys("drop_last")
def test_drop_last_drops_the_short_step_of_training_but_not_of_validation(train, val_shards):
    keys = {"global_batch_size": 7, "val_shards": val_shards}
    assert flat(train(**keys, name="kept").batches) == list(range(24))
    run = train(**keys, drop_last=True)
    assert run.batches == in_batches(range(21), 7)
    assert flat(run.val_batches) == list(range(10))


@pytest.mark.keys("steps_per_epoch")
def test_steps_per_epoch_makes_epochs_that_carry_on_through_the_data(train, val_shards):
    run = train(steps_per_epoch=2, epochs=4, val_shards=val_shards)
    assert run.batches == EPOCH + EPOCH[:2]
    assert run.saved_steps == [2, 4, 6, 8]
    assert run.metrics["val_samples"] == 10


@pytest.mark.keys("resampled", "steps_per_epoch")
def test_resampled_draws_training_shards_with_replacement(train, train_shards, val_shards):
    options = {"resampled": True, "steps_per_epoch": 6, "shuffle": True}
    run = train(**options, val_shards=val_shards)
    assert run.batches == loaded(train_shards, **options)
    assert len(set(flat(run.batches))) < 24
    assert flat(run.val_batches) == list(range(10))


@pytest.mark.keys("epochs")
@pytest.mark.parametrize("max_steps", [None, 100])
def test_a_run_ends_after_its_epochs(train, max_steps):
    run = train(epochs=3, max_steps=max_steps)
    assert run.batches == EPOCH * 3
    assert [run.metrics[name] for name in ("epoch", "step", "samples_seen")] == [3, 18, 72]


@pytest.mark.keys("max_steps")
@pytest.mark.parametrize("epochs", [None, 5])
def test_a_run_ends_after_max_steps(train, epochs):
    run = train(max_steps=8, epochs=epochs)
    assert run.batches == EPOCH + EPOCH[:2]
    assert [run.metrics[name] for name in ("epoch", "step", "samples_seen")] == [1, 8, 32]


@pytest.mark.keys("val_steps")
def test_val_steps_validates_on_the_same_first_batches_each_time(train, val_shards):
    run = train(val_shards=val_shards, val_steps=2, epochs=2)
    assert run.val_batches == EPOCH[:2] * 2
    assert run.metrics["val_samples"] == 8
