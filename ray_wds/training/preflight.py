"""Finds what is wrong with a config before any worker starts."""

from ray_wds.data.plan.exact import check_enough
from ray_wds.data.plan.planner import Sizes
from ray_wds.data.source.data_source import DataSource
from ray_wds.training import loaders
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
        loaders.transform_for(config, train)
    for key in ("loss", "collate_fn"):
        if getattr(config, key) is not None:
            resolve(key, getattr(config, key))


def check_shards(config: TrainConfig, world_size: int, count: bool) -> None:
    """See that the shards are there. `count` also scans them, which fills this node's cache."""
    global_batch = loaders.first_global_batch(config, world_size)
    sizes = Sizes(
        global_batch_size=global_batch,
        drop_last=config.drop_last,
        steps_per_epoch=config.steps_per_epoch,
    )
    sizes.global_batch(world_size)  # raises if a rank would get no sample
    train = _reachable(loaders.source_for(config, train=True))
    if count and not config.resampled:
        check_enough(sizes.schedule(len(train), world_size), train.view)
    if config.val_shards:
        val = _reachable(loaders.source_for(config, train=False))
        if count:
            check_enough(Sizes().schedule(len(val), world_size=1), val.view)


def _reachable(source: DataSource) -> DataSource:
    catalog = source.catalog
    catalog.check_present()
    catalog.storage.fetcher.stat(catalog.urls[0])
    return source
