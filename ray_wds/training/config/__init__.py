"""`TrainConfig`: its keys by topic, their checks, and their stored form."""

from ray_wds.training.config.plain import plain_values
from ray_wds.training.config.train_config import TrainConfig, validates

__all__ = ["TrainConfig", "plain_values", "validates"]
