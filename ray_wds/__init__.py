"""Train PyTorch models from WebDataset tar shards, on Ray Train and Ray Tune.

The names in `__all__`, here and in `ray_wds.vision` and `ray_wds.media`, are the public interface.
Each loads when first used, so importing the package loads neither torch nor Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ray_wds.base import migrations
from ray_wds.base.migrations import _restore  # noqa: F401 - pickles name it

if TYPE_CHECKING:
    from ray_wds.base.errors import ConfigError, SampleError, ShardError
    from ray_wds.launch.elastic import ElasticScheduler
    from ray_wds.launch.loop import train_loop
    from ray_wds.launch.mapping import map_shards
    from ray_wds.launch.prediction import predict
    from ray_wds.launch.reporting import (
        distributed_checkpoint_dir,
        is_distributed_trainable,
        report,
    )
    from ray_wds.launch.sweep_resume import extend_sweep
    from ray_wds.launch.tune_creator import DistributedTrainableCreator
    from ray_wds.loader.decoding import decode
    from ray_wds.loader.loader import Loader
    from ray_wds.loader.stages import Stages
    from ray_wds.source.data_source import DataSource
    from ray_wds.source.mix import Mix
    from ray_wds.source.pack import pack
    from ray_wds.training.errors import CheckpointError
    from ray_wds.training.exporting import export
    from ray_wds.training.models import build_model
    from ray_wds.training.train_config import TrainConfig

migrations.install()

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataSource",
    "DistributedTrainableCreator",
    "ElasticScheduler",
    "Loader",
    "Mix",
    "SampleError",
    "ShardError",
    "Stages",
    "TrainConfig",
    "build_model",
    "decode",
    "distributed_checkpoint_dir",
    "export",
    "extend_sweep",
    "is_distributed_trainable",
    "map_shards",
    "pack",
    "predict",
    "report",
    "train_loop",
]

_HOMES = {
    "CheckpointError": "training.errors",
    "ConfigError": "base.errors",
    "DataSource": "source.data_source",
    "DistributedTrainableCreator": "launch.tune_creator",
    "ElasticScheduler": "launch.elastic",
    "Loader": "loader.loader",
    "Mix": "source.mix",
    "SampleError": "base.errors",
    "ShardError": "base.errors",
    "Stages": "loader.stages",
    "TrainConfig": "training.train_config",
    "build_model": "training.models",
    "decode": "loader.decoding",
    "distributed_checkpoint_dir": "launch.reporting",
    "export": "training.exporting",
    "extend_sweep": "launch.sweep_resume",
    "is_distributed_trainable": "launch.reporting",
    "map_shards": "launch.mapping",
    "pack": "source.pack",
    "predict": "launch.prediction",
    "report": "launch.reporting",
    "train_loop": "launch.loop",
}


def __getattr__(name: str) -> Any:
    if name in ("media", "vision"):
        return importlib.import_module(f"ray_wds.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_wds' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ray_wds.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
