"""The transform that a config asks for, and what is known about the labels that it gives."""

import functools
import logging
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.seeding import preserved_globals
from ray_wds.data.loader.loader import Loader
from ray_wds.data.loader.options import LoaderOptions
from ray_wds.data.shards.shard import Sample
from ray_wds.training.config import TrainConfig
from ray_wds.training.config.named import named_parameters, resolve, takes, with_keywords
from ray_wds.training.step.losses import IGNORED_LABEL
from ray_wds.training.step.objective import is_pair
from ray_wds.vision.classification import ImageClassification, label_outside
from ray_wds.vision.images import Images
from ray_wds.vision.presets import normalising_of

log = logging.getLogger(__name__)

Transform = Callable[[Sample], Any]

_AUGMENTS = {
    "augmix": "AugMix",
    "autoaugment": "AutoAugment",
    "randaugment": "RandAugment",
    "trivialaugment": "TrivialAugmentWide",
}


def transform_for(config: TrainConfig, train: bool) -> Transform:
    """Return the transform, with a check of its labels where the loss is ours."""
    transform = unchecked_transform(config, train)
    is_default_loss = config.loss is None and config.compute_loss is None
    ignored = (config.loss_args or {}).get("ignore_index", IGNORED_LABEL)
    if isinstance(transform, ImageClassification):
        is_ours = is_default_loss or _named(config, train) is None
        # The preset's check knows no ignore_index.
        is_checked = is_ours and ignored == IGNORED_LABEL
        return transform.with_options(num_classes=config.num_classes) if is_checked else transform
    if is_default_loss and config.collate_fn is None and not isinstance(transform, Images):
        return functools.partial(_with_checked_label, transform, config.num_classes, ignored)
    return transform


def unchecked_transform(config: TrainConfig, train: bool) -> Transform:
    named, keywords = _named(config, train), dict(config.transform_args or {})
    transform = _preset(config, train) if named is None else resolve("transform", named)
    if isinstance(transform, Images):
        return _with_config(transform, config, train)
    if train and config.augment is not None:
        raise ConfigError(
            "augment is a step of the preset, so it does not go with a transform of your own. "
            "Call it there, or use ray_wds.vision.Images as the transform."
        )
    if not train and config.val_transform is not None:  # it gets those that it takes
        keywords = {name: value for name, value in keywords.items() if takes(transform, name)}
    return with_keywords("transform_args", transform, keywords)


def _with_config(transform: Images, config: TrainConfig, train: bool) -> Images:
    is_labelled, keywords = isinstance(transform, ImageClassification), config.transform_args or {}
    options = named_parameters(ImageClassification if is_labelled else Images)
    is_trainings = train or config.val_transform is None
    for name in keywords.keys() - options if is_trainings else ():
        raise unknown("entry of transform_args", name, options)
    changes = {name: value for name, value in keywords.items() if name in options}
    if train and config.augment is not None:
        changes["augment"] = _augment(config.augment)
    if not train and config.val_transform is None:
        # An ImageClassification that was made for training has always validated with its crops.
        changes |= {"augment": None} if is_labelled else {"train": False}
    transform = transform.with_options(**changes)
    if "augment" in changes and train and not transform.__getstate__()["_arguments"]["train"]:
        raise ConfigError("augment needs a transform that was made with train=True.")
    return transform


def _augment(named: Any) -> Any:
    if isinstance(named, str) and ":" not in named:
        name = named.lower().replace("_", "").replace("-", "")
        if name not in _AUGMENTS:
            raise unknown("augment", named, _AUGMENTS)
        named = f"torchvision.transforms.v2:{_AUGMENTS[name]}"
    found = resolve("augment", named)
    return found() if isinstance(found, type) else found


def decoded_cache_for(config: TrainConfig, transform: Any) -> int | str | None:
    """Return the size for a loader with this transform. Validation's may be one that has none."""
    return config.decoded_cache if isinstance(transform, Images) else None


def check_decoded_cache(config: TrainConfig) -> None:
    transforms = [unchecked_transform(config, train) for train in (True, False)]
    if not any(isinstance(transform, Images) for transform in transforms):
        LoaderOptions(decoded_cache=config.decoded_cache, transform=transforms[0])  # which raises


def checks_labels(config: TrainConfig) -> bool:
    """Tell whether a label per sample reaches the loss as it was checked: as a class's number."""
    changers = (config.collate_fn, config.val_collate_fn, config.batch_transform)
    is_all_preset = config.transform is None and config.val_transform is None
    is_checked = config.loss is None or is_all_preset
    return is_checked and all(changer is None for changer in changers)


def may_mix_validation(config: TrainConfig, loader: Loader | None) -> bool:
    """Tell whether validation has a class number per sample, and training's `collate_fn`."""
    is_inherited = config.collate_fn is not None and config.val_collate_fn is None
    if loader is None or not is_inherited or config.compute_loss is not None:
        return False
    try:
        with preserved_globals():
            pair = unchecked_transform(config, train=False)(loader.source[0])
    except Exception:  # the loader will say what is wrong, or skip the sample
        return False
    return is_pair(pair) and np.ndim(pair[1]) == 0 and bool(_labels_in(pair[1], IGNORED_LABEL))


def warn_of_other_normalising(config: TrainConfig, model: nn.Module) -> None:
    """timm's weights say how their inputs were normalised, which the preset does not know."""
    theirs = getattr(model, "pretrained_cfg", None)
    if not (config.pretrained and isinstance(theirs, dict) and config.transform is None):
        return
    wanted = {name: list(theirs[name]) for name in ("mean", "std") if name in theirs}
    ours = normalising_of(config.preset) | dict(config.transform_args or {})
    if not all(np.allclose(ours[name], values) for name, values in wanted.items()):
        log.warning("These weights expect other normalising. Set transform_args to %s.", wanted)


def _named(config: TrainConfig, train: bool) -> Any:
    return config.transform if train or config.val_transform is None else config.val_transform


def _preset(config: TrainConfig, train: bool) -> ImageClassification:
    fields = {"image_field": config.image_field, "label_field": config.label_field}
    return ImageClassification(config.preset, train, size=config.image_size, **fields)  # type: ignore[arg-type]


def _with_checked_label(transform: Transform, classes: int, ignored: int, sample: Sample) -> Any:
    """Check here, where the sample has a name. On a GPU a bad label is only a device assert."""
    result = transform(sample)
    for label in _labels_in(result[1] if is_pair(result) else None, ignored):
        if not 0 <= label < classes:
            error = label_outside(label, classes, sample)
            if np.ndim(result[1]):  # a mask or tokens
                raise ConfigError(
                    f"{error} If it means 'ignore', set loss_args.ignore_index to it."
                )
            raise error
    return result


def _labels_in(target: Any, ignored: int) -> list[int]:
    """A sample's one label may be ignored only if `ignore_index` was given for that."""
    is_tensor = isinstance(target, torch.Tensor) and not target.is_floating_point()
    if isinstance(target, numbers.Integral) or (is_tensor and target.ndim == 0):
        return [] if target == ignored != IGNORED_LABEL else [int(target)]
    return [label for label in target.unique().tolist() if label != ignored] if is_tensor else []
