"""The learning rate follows the samples seen."""

import pytest

from ray_wds import DataSource, Loader, TrainConfig
from ray_wds.training.assembly import new_schedule
from tests.support.shards import write_shards


@pytest.fixture
def schedule_for(tmp_path):
    shards = write_shards(tmp_path, [100])
    loader = Loader(DataSource(shards), global_batch_size=10)
    return lambda **keys: new_schedule(TrainConfig(train_shards=shards, **keys), loader, 0.1)


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({}, {0: 1, 990: 1}),
        ({"warmup_epochs": 2}, {0: 0.05, 90: 0.5, 200: 1}),
        ({"lr_schedule": "cosine"}, {0: 1, 500: 0.5, 1000: 0}),
        ({"lr_schedule": "cosine", "max_steps": 20}, {100: 0.5}),
        ({"lr_schedule": "multi_step"}, {499: 1, 500: 0.1, 750: 0.01}),
        ({"lr_schedule": "multistep", "lr_milestones": [1], "lr_gamma": 0.5}, {99: 1, 900: 0.5}),
    ],
)
def test_schedules(schedule_for, options, factors):
    factor = schedule_for(epochs=10, **options).factor
    assert {seen: factor(seen // 10, seen) for seen in factors} == pytest.approx(factors)


@pytest.mark.parametrize("length", [{"max_steps": 100}, {"epochs": 10, "steps_per_epoch": 10}])
def test_a_schedule_set_in_steps_lasts_to_its_end_after_the_batch_shrinks(schedule_for, length):
    factor = schedule_for(lr_schedule="cosine", **length).factor
    factors = [factor(step, 50 * 20 + (step - 50) * 10) for step in (50, 99)]
    assert factors[0] > 0.2
    assert 0 < factors[1] < 0.01
