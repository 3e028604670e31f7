"""Finds what is wrong with a config before any worker starts."""

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.loader.loader import Loader
from ray_wds.plan.planner import Sizes, check_enough
from ray_wds.source.data_source import DataSource
from ray_wds.source.mix import Mix, as_source
from ray_wds.trackers import check_trackers
from ray_wds.training import assembly, loaders, transforms
from ray_wds.training.callbacks import find_callbacks
from ray_wds.training.named import resolve
from ray_wds.training.train_config import (
    TrainConfig,
    own_parts,
    set_of_metric,
    takes_pairs,
    validates,
    validation_sets,
)
from ray_wds.training.validation import MODE_OF_COUNTER, find_metrics

_CALLABLES = (
    *("loss", "compute_loss", "encode", "global_loss"),
    *("collate_fn", "val_collate_fn", "batch_transform"),
)
_OF_ANY_RUN = ("train_loss", "train_acc", "val_loss", "val_acc", "val_acc5")
_COUNTERS = ("lr", *MODE_OF_COUNTER)


def check_names(config: TrainConfig) -> None:
    """Look up everything that the config names, and see that it takes the keywords meant for it."""
    assembly.model_recipe(config)
    assembly.optimizer_recipe(config)
    check_trackers(config.trackers)
    find_callbacks(config.callbacks)
    transforms.transform_for(config, True, {})
    for each in ({"": config} | validation_sets(config)).values():
        transforms.transform_for(each, False, {})
        for key in _CALLABLES:
            if getattr(each, key) is not None:
                resolve(key, getattr(each, key))
    transforms.check_decoded_cache(config)
    if ":" in str(config.lr_schedule):
        resolve("lr_schedule", config.lr_schedule)
    if config.metrics and not validates(config):
        raise ConfigError(
            "metrics are computed in validation, so they need val_shards or val_split."
        )
    if config.best_metric or config.patience:
        check_metric(config, "best_metric", config.best_metric or "val_loss")


def check_metric(config: TrainConfig, key: str, name: str) -> None:
    """Refuse a metric that this config is sure never to report."""
    if config.callbacks and name not in _OF_ANY_RUN:  # they may add any
        return
    if name.startswith("val_") and not validates(config):
        raise ConfigError(f"Ranking by {name} needs val_shards or val_split.")
    sets, (its_set, bare) = validation_sets(config), set_of_metric(config, name)
    if name.startswith("val_") and not its_set and all(own_parts(config, each) for each in sets):
        raise ConfigError(
            f"No validation set is pooled, so there is no {name}. Name one, as in "
            f"val_{next(iter(sets))}_loss."
        )
    if bare in _COUNTERS or name in _of_mixture(config):
        return
    if name.startswith("val_ema_") and not config.ema_decay:
        raise ConfigError(f"Ranking by {name} needs ema_decay.")
    scored = sets.get(its_set, config)
    own = [f"val_{metric}" for metric in find_metrics(scored.metrics)]
    of_model = bare.replace("val_ema_", "val_", 1)
    has_any_name = not takes_pairs(scored) and name.startswith(("train_", "val_"))
    if not (has_any_name or of_model in _OF_ANY_RUN or of_model.startswith(tuple(own))):
        known = [*_OF_ANY_RUN, *own]
        known += [
            each.replace("val_", f"val_{label}_") for each in known for label in sets if label
        ]
        raise unknown(key, name, [*dict.fromkeys(known), *_COUNTERS, *_of_mixture(config)])


def _of_mixture(config: TrainConfig) -> list[str]:
    source = as_source(config.train_shards)
    names = source.sources if isinstance(source, Mix) else []
    return [f"mix_{unit}_{name}" for name in names for unit in ("samples", "passes")]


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
    count = count and _is_kept(train)
    if count and (isinstance(train, Mix) or train.shard_list.has_buckets):
        own = loaders.step_sizes(config, train, global_batch, world_size)
        Loader(
            train, rank=0, world_size=world_size, micro_batches=1, drop_last=config.drop_last, **own
        )
    elif count and not config.resampled:
        _check_enough(train, sizes, world_size)
    for each in validation_sets(config).values():
        val = _reachable(loaders.source_for(each, train=False))
        if count and _is_kept(val):
            _check_enough(val, Sizes(), world_size=1)


def _check_enough(source: DataSource, sizes: Sizes, world_size: int) -> None:
    shards = source.shard_list
    check_enough(sizes.schedule(int(shards.counts.sum()), world_size), shards)


def _is_kept(source: DataSource) -> bool:
    """Tell whether the workers could use what a scan here would fetch."""
    return all(
        each.storage.cache_key is not None or each.storage.stat(each.urls[0]).is_versioned
        for each in source.shard_list.listings
    )


def _reachable(source: DataSource) -> DataSource:
    for listing in source.shard_list.listings:
        listing.check_present()
        listing.storage.fetcher.stat(listing.urls[0])
    return source
