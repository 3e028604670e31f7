"""What a trial reserves, and what is refused when the trainable is made."""

import pytest
from ray.train import ScalingConfig

from ray_wds import ConfigError, DistributedTrainableCreator, is_distributed_trainable, report


def reserved(config=None, **options):
    trainable = DistributedTrainableCreator(lambda config: None, **options)
    return trainable._resources(config or {})


def test_keywords_and_then_the_trials_config_decide():
    assert reserved().bundles == [{"CPU": 1}]
    options = {"use_gpu": True, "num_workers": 2, "num_cpus_per_worker": 3}
    assert reserved(**options).bundles == [{"CPU": 3, "GPU": 1}] * 2
    config = {"use_gpu": False, "num_workers": 3, "num_cpus_per_worker": 0.5}
    assert reserved(config, **options).bundles == [{"CPU": 0.5}] * 3
    assert reserved({"use_gpu": True}).bundles == [{"CPU": 1, "GPU": 1}]


def test_a_scaling_config_reserves_what_it_would_for_a_trainer():
    scaling = ScalingConfig(
        num_workers=2,
        use_gpu=True,
        resources_per_worker={"GPU": 0.25, "disk": 1},
        accelerator_type="A100",
        placement_strategy="STRICT_SPREAD",
    )
    factory = reserved(scaling_config=scaling)
    assert factory.bundles == [{"GPU": 0.25, "disk": 1, "accelerator_type:A100": 0.001}] * 2
    assert (factory.strategy, factory.head_bundle_is_empty) == ("STRICT_SPREAD", True)


def generator(config):
    yield config


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (print, {"num_workers": 1, "scaling_config": ScalingConfig()}, "not both"),
        (print, {"scaling_config": ScalingConfig(num_workers=(1, 3))}, "elastic"),
        (print, {"num_workers": 0}, "num_workers must be"),
        (print, {"timeout_s": 0}, "timeout_s must be"),
        (lambda config, data: None, {}, r"it takes \(config, data\)"),
        (lambda checkpoint_dir: None, {}, "must take"),
        (generator, {}, "without yield"),
        (dict, {}, "must be a function"),
    ],
)
def test_what_cannot_be_honoured_is_refused(function, options, message):
    with pytest.raises(ConfigError, match=message):
        DistributedTrainableCreator(function, **options)


def test_outside_a_worker():
    assert not is_distributed_trainable()
    with pytest.raises(RuntimeError, match="works only in a function that"):
        report(loss=1)
