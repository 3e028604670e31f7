"""Finds what is wrong with a config before any worker starts."""

from ray_wds.data.loader.options import check_enough, global_batch
from ray_wds.data.plan.schedule import Schedule
from ray_wds.training import loaders as inputs
from ray_wds.training.config import TrainConfig
from ray_wds.training.metrics.trackers import check_trackers
from ray_wds.training.named import resolve
from ray_wds.training.step.models import find_factory
from ray_wds.training.step.optimizers import find_optimizer


def check_names(config: TrainConfig) -> None:
    """Look up everything that the config names."""
    find_factory(config.model)
    find_optimizer(config.optimizer)
    check_trackers(config.trackers)
    for train in (True, False):
        inputs.transform_for(config, train)
    for key in ("loss", "collate_fn"):
        if getattr(config, key) is not None:
            resolve(key, getattr(config, key))


def check_shards(config: TrainConfig, world_size: int, count: bool) -> None:
    """See that the shards are there. `count` also scans them, which fills this node's cache."""
    size = global_batch(None, inputs.first_global_batch(config, world_size), world_size)
    for train in (True, False) if config.val_shards else (True,):
        source = inputs.source_for(config, train)
        catalog = source._catalog
        catalog.check_present(range(len(catalog.urls)))
        catalog.opener.fetcher.stat(catalog.urls[0])
        if count and not (train and config.resampled):
            schedule = Schedule(
                total=len(source),
                global_batch=size,
                world_size=world_size if train else 1,
                drop_last=train and config.drop_last,
                steps_per_epoch=config.steps_per_epoch,
            )
            check_enough(schedule, catalog)
