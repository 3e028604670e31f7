"""Builds the training and validation loaders from a config."""

import functools
import logging
import math
from typing import Any

from ray_wds.base.errors import ConfigError, shortened
from ray_wds.loader.loader import Loader
from ray_wds.source.class_names import agreed_classes, class_lists
from ray_wds.source.data_source import DataSource
from ray_wds.source.mix import Mix, as_source, sources_of
from ray_wds.training.config_keys import same_shards
from ray_wds.training.group import Group
from ray_wds.training.named import is_name, resolve
from ray_wds.training.train_config import TrainConfig, own_parts, takes_pairs, validation_sets
from ray_wds.training.transforms import decoded_cache_for, unmixed
from ray_wds.vision import ImageClassification

log = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 64
_LONGEST_DESCRIPTION = 300

# The config's keys that are passed on under their own names.
_OF_SOURCES = ("cache_dir", "cache_size", "counts", "timeout_s", "retries", "cache_key")
_OF_LOADERS = ("on_error", "max_skip_share", "stall_timeout_s", "block_size", "fetch_memory")
_OF_TRAINING = ("shuffle", "shuffle_window", "streams", "drop_last", "resampled", "steps_per_epoch")


def batch_keys(config: TrainConfig) -> list[int | None]:
    """Return the keys that decide the global batch, to tell whether a config changed it."""
    passes = None if config.global_batch_size else config.grad_accum_steps
    return [config.global_batch_size, config.batch_size, passes]


def first_global_batch(config: TrainConfig, world_size: int) -> int:
    per_rank = (config.batch_size or DEFAULT_BATCH_SIZE) * config.grad_accum_steps
    return config.global_batch_size or per_rank * world_size


def source_for(config: TrainConfig, train: bool, beside: DataSource | None = None) -> DataSource:
    """Return the training or validation source. The config's options outrank a source's own.

    It keeps to the commits and the commands' outputs of the source that it is `beside`.
    """
    is_from_training = train or bool(config.val_split)
    source = as_source(config.train_shards if is_from_training else config.val_shards)
    if is_from_training and config.mix_one_per_step and isinstance(source, Mix):
        source = source.with_one_per_step()
    source = source.in_session_of(source if beside is None else beside)
    given = _given(config, _OF_SOURCES)
    counts_may_differ = config.counts and not is_from_training
    if counts_may_differ and not same_shards(config.val_shards, config.train_shards):
        del given["counts"]  # A file of counts describes the training shards alone.
    source = source.with_options(**given) if given else source
    if is_from_training:
        source = _selected(source, "train_select", config.train_select)
    if config.val_split:  # with a fixed seed, so that all trials of a sweep validate alike
        source = source.split(config.val_split)[0 if train else 1]
    if not train:
        source = _selected(source, "val_select", config.val_select)
    if not isinstance(source, Mix):
        return source
    if not train:
        return source.unmixed()
    return source.with_weights(config.mix_weights) if config.mix_weights else source


def describe_data(config: TrainConfig) -> str:
    """Name the training and validation data without reading any, and without secrets."""
    described = shortened(repr(source_for(config, train=True)), _LONGEST_DESCRIPTION)
    if config.val_split:
        return f"{described}, validating on the other {100 * config.val_split:g}%"
    if config.val_shards is None:
        return described
    sets = validation_sets(config)
    validation = ", ".join(sets) or repr(source_for(config, train=False))
    return f"{described}, validating on {shortened(validation, _LONGEST_DESCRIPTION)}"


def _selected(source: DataSource, key: str, where: Any) -> DataSource:
    if where is None:
        return source
    return source.select(resolve(key, where) if is_name(where) else where)


def step_sizes(
    config: TrainConfig, source: DataSource, global_batch: int, world_size: int
) -> dict[str, Any]:
    """Return a loader's arguments for its sizes. A budget is capped only if a key asks."""
    budgets = {each.shard_list.has_budget for each in sources_of(source)}
    if True in budgets and not (config.batch_size or config.global_batch_size):
        if False in budgets:
            raise ConfigError(
                "Only some sources of the mixture have a budget, so give global_batch_size for the "
                "others. It also caps the steps of those that have one."
            )
        return {}
    # The samples that the user allows one forward pass, whatever the steps' sizes.
    largest = first_global_batch(config, world_size) / (world_size * config.grad_accum_steps)
    return {"global_batch_size": global_batch, "max_micro_batch": math.ceil(largest)}


def train_loader(config: TrainConfig, group: Group, global_batch: int, transform: Any) -> Loader:
    """Return this rank's training loader, which yields each step as a list of micro-batches."""
    source = source_for(config, train=True)
    if source.shard_list.is_grouped and config.collate_fn is None and takes_pairs(config):
        raise ConfigError(
            "train_shards gives groups of samples, so it needs a collate_fn for them."
        )
    return Loader(
        source,
        transform=transform,
        decoded_cache=decoded_cache_for(config, transform),
        world_size=group.size,
        micro_batches=config.grad_accum_steps,
        allow_changed_data=config.allow_changed_data,
        **step_sizes(config, source, global_batch, group.size),
        **_given(config, _OF_TRAINING),
        **_shared_options(config, group, train=True),
    )


def val_loader(
    config: TrainConfig, source: DataSource, group: Group, global_batch: int, **options: Any
) -> Loader:
    """Return this rank's validation loader. With fewer samples than ranks, some get another's."""
    if len(source) == 0:
        raise ConfigError(f"val_shards holds no samples: {source}.")
    shares_collate = config.val_collate_fn is None and config.collate_fn is not None
    is_grouped = source.shard_list.is_grouped
    if shares_collate and is_grouped != as_source(config.train_shards).shard_list.is_grouped:
        raise ConfigError(
            "Only one of train_shards and val_shards gives groups, but both use collate_fn. "
            "Group both, or give val_collate_fn."
        )
    ranks = min(group.size, len(source))
    # A step is one forward pass, unless a budget or a global loss makes it as large as training's.
    is_whole = source.shard_list.has_budget or config.encode is not None
    passes = config.grad_accum_steps if is_whole else 1
    size = max(ranks, global_batch * passes // config.grad_accum_steps)
    sizes = step_sizes(config, source, size, group.size)
    options = _shared_options(config, group, train=False) | sizes | options
    options["rank"] %= ranks
    must_not_mix = shares_collate and takes_pairs(config) and "with_keys" not in options
    if must_not_mix and not is_grouped:
        options["collate_fn"] = functools.partial(unmixed, options["collate_fn"])
    options["decoded_cache"] = decoded_cache_for(config, options["transform"])
    new = functools.partial(Loader, source, world_size=ranks, micro_batches=passes, **options)
    steps = len(new()) if source.shard_list.has_buckets else len(source) / size
    loader = new(steps_per_epoch=config.val_steps if (config.val_steps or steps) < steps else None)
    if must_not_mix:
        loader.peek()  # which finds out now, and not after an epoch
    return loader


def about_data(config: TrainConfig, train: DataSource) -> dict[str, Any]:
    """Check that all shards mean the same by a label, and return what `predict` will need."""
    lists = class_lists(train.shard_list)
    classes = _classes_in(lists, may_differ=_is_own(config.transform))
    grouped = train.shard_list.is_grouped
    for name, each in validation_sets(config).items() if config.val_shards else ():
        scored, own = source_for(each, train=False, beside=train), own_parts(config, name)
        if classes and "compute_loss" not in own:
            _classes_in(lists | class_lists(scored.shard_list), _is_own(each.val_transform))
        grouped = grouped if own else scored.shard_list.is_grouped
    return {"classes": classes, "grouped": grouped}


def _classes_in(lists: dict[str, list[Any]], may_differ: bool) -> list[Any]:
    try:
        return agreed_classes(lists)
    except ConfigError as error:
        if not may_differ:
            raise
        log.warning("%s That is fine only if your transform translates the labels.", error)
        return []


def _is_own(transform: Any) -> bool:
    return transform is not None and type(transform) is not ImageClassification


def _given(config: TrainConfig, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys if getattr(config, key) is not None}


def _shared_options(config: TrainConfig, group: Group, train: bool) -> dict[str, Any]:
    key = "collate_fn" if train or config.val_collate_fn is None else "val_collate_fn"
    named = getattr(config, key)
    return _given(config, _OF_LOADERS) | {
        "collate_fn": None if named is None else resolve(key, named),
        "num_workers": config.loader_workers or 0,
        "device": None if group.device.type == "cpu" else group.device,
        "rank": group.rank,
        "seed": config.seed,
    }
