"""The transform that a config asks for, and what is known about the labels that it gives."""

import functools
import numbers
import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.loader.fields import label_outside
from ray_wds.loader.options import LoaderOptions
from ray_wds.loader.stages import Stages, Transform, cache_key_of
from ray_wds.media import Audio, AudioClassification, Video, VideoClassification
from ray_wds.shards.shard import Sample
from ray_wds.training.losses import IGNORED_LABEL
from ray_wds.training.named import load, named_parameters, resolve, takes, with_keywords
from ray_wds.training.objective import is_pair
from ray_wds.training.train_config import TrainConfig, takes_pairs
from ray_wds.vision import ImageClassification, Images

Normalising = Mapping[str, Any]  # the `mean` and `std` that a run's first weights declare, if any

# The keys that set a transform's option, and the value that both have unless one is given.
_OPTION_OF_KEY: dict[str, tuple[str, Any]] = {
    "image_size": ("size", None),
    "image_field": ("image_field", None),
    "label_field": ("label_field", "cls"),
}
_MEDIA = {"audio": (AudioClassification, Audio), "video": (VideoClassification, Video)}
_AUGMENTS = {
    "augmix": "AugMix",
    "autoaugment": "AutoAugment",
    "randaugment": "RandAugment",
    "trivialaugment": "TrivialAugmentWide",
}


def transform_for(config: TrainConfig, train: bool, normalising: Normalising) -> Transform:
    """Return the transform, with a check of its labels where the loss is ours."""
    transform = unchecked_transform(config, train, normalising)
    is_default_loss = config.loss is None and takes_pairs(config)
    ignored = (config.loss_args or {}).get("ignore_index", IGNORED_LABEL)
    if isinstance(transform, Stages):  # which check their own labels, and know no ignore_index
        is_ours = is_default_loss or _named(config, train) is None
        if is_ours and ignored == IGNORED_LABEL and "num_classes" in transform.options:
            return transform.with_options(num_classes=config.num_classes)
    elif is_default_loss and config.collate_fn is None:
        return functools.partial(_with_checked_label, transform, config.num_classes, ignored)
    return transform


def unchecked_transform(config: TrainConfig, train: bool, normalising: Normalising) -> Transform:
    """Return the transform for training or for validation, with all that the config says of it."""
    named, keywords = _named(config, train), dict(config.transform_args or {})
    transform: Any = _preset(config, train) if named is None else resolve("transform", named)
    takes_all_keywords = train or config.val_transform is None  # else those that it knows
    if issubclass(transform if isinstance(transform, type) else type(transform), Stages):
        keywords |= _named_functions(keywords, train)
        if isinstance(transform, type):
            given = {name: keywords.pop(name) for name in list(keywords) if takes(transform, name)}
            transform = transform(**_arguments_from(config, train, transform, given))
        options = transform.options
        for name in keywords.keys() - options.keys() if takes_all_keywords else ():
            raise unknown("entry of transform_args", name, options)
        changes = {name: value for name, value in keywords.items() if name in options}
        changes |= _options_from(config, train, options | changes, normalising)
        return transform.with_options(**changes)
    _options_from(config, train, {}, {})  # a function has none, so this refuses `augment`
    if not takes_all_keywords:
        keywords = {name: value for name, value in keywords.items() if takes(transform, name)}
    return with_keywords("transform_args", transform, keywords)


def _preset(config: TrainConfig, train: bool) -> Any:
    """It gives pairs of an input and a label; for sounds and videos with `fields`, dicts."""
    if config.preset not in _MEDIA:
        return ImageClassification(config.preset, train)
    preset = _MEDIA[config.preset]["fields" in (config.transform_args or {})](train=train)
    for key, (name, unset) in _OPTION_OF_KEY.items():
        if name not in preset.options and not np.array_equal(getattr(config, key), unset):
            raise ConfigError(f"{type(preset).__name__} takes no {key}. Leave it out.")
    return preset


def _arguments_from(
    config: TrainConfig, train: bool, kind: type, given: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a transform that the config names by its class."""
    usual: dict[str, Any] = {"train": train}
    if issubclass(kind, Images) and config.preset != "imagenet":
        usual["preset"] = config.preset
        if train and given.get("preset", config.preset) != config.preset:
            raise _both_given("preset", config.preset, given["preset"])
    return {name: each for name, each in usual.items() if name in named_parameters(kind)} | given


def _both_given(key: str, given: Any, its: Any) -> ConfigError:
    return ConfigError(f"{key} is {given!r}, but the transform's is {its!r}. Keep one.")


def _options_from(
    config: TrainConfig, train: bool, options: dict[str, Any], normalising: Normalising
) -> dict[str, Any]:
    """Return the changes that the config's own keys make to a transform's `options`."""
    changes = {name: each for name, each in normalising.items() if options.get(name) is None}
    for key, (name, unset) in _OPTION_OF_KEY.items():
        given, its = getattr(config, key), options.get(name, unset)
        if np.array_equal(given, unset):
            continue
        if np.array_equal(its, unset):
            changes[name] = given
        elif (train or config.val_transform is None) and not np.array_equal(given, its):
            raise _both_given(key, given, its)
    if not train:
        changes |= {"train": False, "augment": None}
    elif config.augment is not None:
        if "augment" not in options:
            raise ConfigError(
                "augment is a step of the presets for images, so it does not go with another "
                "transform. Call it there or in batch_transform, or use ray_wds.vision.Images."
            )
        if options["augment"] is not None:
            raise _both_given("augment", config.augment, options["augment"])
        changes["augment"] = _augment(config.augment)
    if train and not options.get("train", True):
        for settings in (options | changes, *(options.get("views") or ())):
            for name in filter(settings.get, ("augment", "scale", "ratio", "flip")):
                raise ConfigError(f"{name} needs a transform that was made with train=True.")
    return {name: value for name, value in changes.items() if name in options}


def _named_functions(keywords: Mapping[str, Any], train: bool) -> dict[str, Any]:
    """Look up the functions that the arguments of a preset name."""
    found: dict[str, Any] = {}
    if isinstance(keywords.get("fields"), Mapping):
        fields = keywords["fields"].items()
        found["fields"] = {name: load(f"fields.{name}", each) for name, each in fields}
    if keywords.get("augment") is not None:
        found["augment"] = _augment(keywords["augment"]) if train else None
    if isinstance(keywords.get("views"), list | tuple):
        found["views"] = [
            {**view, **_named_functions(view, train)} if isinstance(view, Mapping) else view
            for view in keywords["views"]
        ]
    return found


def _augment(named: Any) -> Any:
    if isinstance(named, list | tuple):
        return [_augment(each) for each in named]
    if isinstance(named, str) and ":" not in named:
        name = named.lower().replace("_", "").replace("-", "")
        if name not in _AUGMENTS:
            raise unknown("augment", named, _AUGMENTS)
        named = f"torchvision.transforms.v2:{_AUGMENTS[name]}"
    found = resolve("augment", named)
    return found() if isinstance(found, type) else found


def decoded_cache_for(config: TrainConfig, transform: Any) -> int | str | None:
    """Return the size for a loader with this transform. Validation's may be one that has none."""
    return None if cache_key_of(transform) is None else config.decoded_cache


def check_decoded_cache(config: TrainConfig) -> None:
    transforms = [unchecked_transform(config, train, {}) for train in (True, False)]
    if all(cache_key_of(transform) is None for transform in transforms):
        LoaderOptions(decoded_cache=config.decoded_cache, transform=transforms[0])  # which raises


def checks_labels(config: TrainConfig) -> bool:
    """Tell whether a label per sample reaches the loss as it was checked: as a class's number."""
    changers = (config.collate_fn, config.val_collate_fn, config.batch_transform)
    is_all_preset = config.transform is None and config.val_transform is None
    is_checked = config.loss is None or is_all_preset
    is_mixed = config.mixup or config.cutmix
    return is_checked and not is_mixed and all(changer is None for changer in changers)


def unmixed(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    """Run training's `collate_fn` for validation, unless it makes floats of labels at random."""
    are_labels = all(is_pair(each) and _labels_in(each[1], IGNORED_LABEL) for each in samples[:1])
    before = _draws()
    batch = collate(samples)
    target = batch[1] if are_labels and is_pair(batch) else None
    is_soft = target is not None and (not torch.is_tensor(target) or target.is_floating_point())
    if is_soft and _draws() != before:
        raise ConfigError(
            "collate_fn mixes the labels, as MixUp does, and would do so in validation too. Mix in "
            "batch_transform, which only training sees, or give val_collate_fn."
        )
    return batch


def _draws() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def declared_normalising(config: TrainConfig, model: nn.Module) -> Normalising:
    """Return how the inputs of pretrained weights were normalised, as timm's models say."""
    configs = (getattr(module, "pretrained_cfg", None) for module in model.modules())
    declared = next((each for each in configs if isinstance(each, dict) and config.pretrained), {})
    return {name: list(map(float, declared[name])) for name in ("mean", "std") if name in declared}


def _named(config: TrainConfig, train: bool) -> Any:
    return config.transform if train or config.val_transform is None else config.val_transform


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
