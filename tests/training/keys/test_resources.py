"""The keys for ranks and their resources, as far as they show without a cluster or a GPU."""

import pytest
import torch

from ray_wds import ConfigError, DistributedTrainableCreator, TrainConfig, train_loop
from tests.support.processes import on_ranks


def reserved(**keys):
    """Return the bundles that Tune would reserve for a trial of `train_loop`."""
    config = TrainConfig(train_shards="data", **keys).to_dict()
    return DistributedTrainableCreator(train_loop)._resources(config).bundles  # Tune's attribute


@pytest.mark.keys("num_workers", "num_cpus_per_worker", "use_gpu")
def test_a_trial_reserves_what_its_config_asks_for():
    assert reserved() == [{"CPU": 1}]
    bundles = reserved(num_workers=3, num_cpus_per_worker=0.5, use_gpu=True)
    assert bundles == [{"CPU": 0.5, "GPU": 1}] * 3


@pytest.mark.keys("num_workers")
def test_num_workers_must_be_the_world_size(train):
    def with_two_and_three():
        with pytest.raises(ConfigError, match="num_workers=3, but the world size is 2"):
            train(num_workers=3)
        return train(num_workers=2).metrics["step"]

    assert on_ranks(2, with_two_and_three) == [6, 6]


@pytest.mark.keys("use_gpu")
def test_use_gpu_without_a_gpu_is_refused(train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no CUDA device"):
        train(use_gpu=True)


@pytest.mark.keys("use_gpu")
def test_use_gpu_false_trains_on_the_cpu_though_there_is_a_gpu(train):
    def beside_a_gpu():
        torch.cuda.is_available = lambda: True
        return train(use_gpu=False).model.weight.device.type

    assert on_ranks(1, beside_a_gpu) == ["cpu"]
