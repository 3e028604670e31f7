"""Builds the training and validation loaders from a config."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from ray_wds.base.errors import ConfigError
from ray_wds.data.loader.loader import Loader
from ray_wds.data.shards.shard import Sample
from ray_wds.data.source.data_source import DataSource
from ray_wds.training.config import TrainConfig
from ray_wds.training.group import Group
from ray_wds.training.named import resolve
from ray_wds.vision.classification import ImageClassification, label_outside

DEFAULT_BATCH_SIZE = 64
_IGNORED_LABEL = -100  # cross-entropy's ignore_index, for targets per pixel or token


def batch_keys(config: TrainConfig) -> list[int | None]:
    """Return the keys that decide the global batch, to tell whether a config changed it."""
    per_rank = not config.global_batch_size
    return [
        config.global_batch_size,
        config.batch_size,
        config.grad_accum_steps if per_rank else None,
    ]


def first_global_batch(config: TrainConfig, world_size: int) -> int:
    per_rank = (config.batch_size or DEFAULT_BATCH_SIZE) * config.grad_accum_steps
    return config.global_batch_size or per_rank * world_size


def source_for(config: TrainConfig, train: bool) -> DataSource:
    """Return the training or validation source. The config's options outrank a source's own."""
    shards = config.train_shards if train else config.val_shards
    assert shards is not None
    options = {
        "cache_dir": config.cache_dir,
        "cache_size": config.cache_size,
        "timeout_s": config.timeout_s,
        "retries": config.retries,
        # A file of counts describes the training shards alone.
        "counts": config.counts if train or config.counts is False else None,
    }
    given = {name: value for name, value in options.items() if value is not None}
    source = shards if isinstance(shards, DataSource) else DataSource(shards)
    return source.with_options(**given) if given else source


def train_loader(
    config: TrainConfig, group: Group, global_batch: int, repeat_singles: bool
) -> Loader:
    """Return this rank's training loader, which yields each step as a list of micro-batches."""
    return Loader(
        source_for(config, train=True),
        global_batch_size=global_batch,
        shuffle=config.shuffle,
        shuffle_window=config.shuffle_window,
        streams=config.streams,
        drop_last=config.drop_last,
        resampled=config.resampled,
        steps_per_epoch=config.steps_per_epoch,
        world_size=group.size,
        micro_batches=config.grad_accum_steps,
        repeat_singles=repeat_singles,
        allow_changed_data=config.allow_changed_data,
        **_shared_options(config, group, train=True),
    )


def val_loader(config: TrainConfig, group: Group, global_batch: int) -> Loader | None:
    """Return this rank's validation loader. With fewer samples than ranks, some have none."""
    if not config.val_shards:
        return None
    source = source_for(config, train=False)
    if len(source) == 0:
        raise ConfigError(f"val_shards holds no samples: {source}.")
    ranks = min(group.size, len(source))
    if group.rank >= ranks:
        return None
    size = max(ranks, global_batch // config.grad_accum_steps)
    short = config.val_steps and config.val_steps * size < len(source)
    return Loader(
        source,
        global_batch_size=size,
        steps_per_epoch=config.val_steps if short else None,
        world_size=ranks,
        **_shared_options(config, group, train=False),
    )


def transform_for(config: TrainConfig, train: bool) -> Callable[[Sample], Any]:
    named = config.transform if train else config.val_transform or config.transform
    if named is None:
        return ImageClassification(
            config.preset,
            train,
            size=config.image_size,
            image_field=config.image_field,
            label_field=config.label_field,
            num_classes=config.num_classes,
        )
    transform = resolve("transform", named)
    if isinstance(transform, ImageClassification) and config.loss is None:
        return transform.with_options(num_classes=config.num_classes)
    if config.loss is None and config.collate_fn is None:
        return functools.partial(_with_checked_label, transform, config.num_classes)
    return transform


def _shared_options(config: TrainConfig, group: Group, train: bool) -> dict[str, Any]:
    return {
        "seed": config.seed,
        "transform": transform_for(config, train),
        "collate_fn": resolve("collate_fn", config.collate_fn) if config.collate_fn else None,
        "num_workers": config.loader_workers,
        "device": None if group.device.type == "cpu" else group.device,
        "on_error": config.on_error,
        "max_skip_share": config.max_skip_share,
        "stall_timeout_s": config.stall_timeout_s,
        "rank": group.rank,
    }


def _with_checked_label(transform: Callable[[Sample], Any], classes: int, sample: Sample) -> Any:
    """Check here, where the sample has a name. On a GPU a bad label is only a device assert."""
    result = transform(sample)
    target = result[1] if isinstance(result, list | tuple) and len(result) == 2 else None
    for label in _labels_in(target):
        if not 0 <= label < classes:
            raise label_outside(label, classes, sample)
    return result


def _labels_in(target: Any) -> list[int]:
    if isinstance(target, numbers.Integral):
        return [int(target)]
    if not isinstance(target, torch.Tensor) or target.is_floating_point():
        return []
    if target.ndim == 0:
        return [int(target)]
    return [label for label in target.unique().tolist() if label != _IGNORED_LABEL]
