"""The presets' settings, and `View`: which crop one output image takes."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_choice, as_count, as_number, as_switch
from ray_wds.shards.shard import Sample, Shape
from ray_wds.vision import crops
from ray_wds.vision.crops import Crop, Interpolation, Size

Channels = float | Sequence[float]
SETTINGS = ("size", "scale", "ratio", "flip", "interpolation", "crop_share", "augment")


class Preset(NamedTuple):
    """What a preset's name stands for."""

    size: int | None
    mean: Channels = 0.5
    std: Channels = 0.5
    flip: bool = False
    interpolation: str = "bilinear"
    scale: crops.Range | None = None  # None takes no resized crop
    crop_share: float = 1


PRESETS = {
    "imagenet": Preset(
        224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), True, "bilinear", crops.SCALE, 0.875
    ),
    "clip": Preset(
        224,
        (0.48145466, 0.4578275, 0.40821073),
        (0.26862954, 0.26130258, 0.27577711),
        interpolation="bicubic",
        scale=(0.9, 1.0),
    ),
    "cifar": Preset(32, flip=True),
    "plain": Preset(None),
}


class View:
    """A preset's crop, changed by those of the `SETTINGS` that are not None."""

    def __init__(self, preset: str, train: bool, settings: Mapping[str, Any]) -> None:
        given = {name: settings[name] for name in SETTINGS if settings[name] is not None}
        values: dict[str, Any] = PRESETS[preset]._asdict() | {"ratio": crops.RATIO} | given
        self.zooms = PRESETS[preset].scale is not None
        for name in () if self.zooms else given.keys() & {"scale", "ratio", "crop_share"}:
            raise ConfigError(f'{name} is for the presets "imagenet" and "clip", not "{preset}".')
        self.size, self.has_own_size = _size(values["size"]), "size" in given
        self._scale = _range("scale", values["scale"] if self.zooms else crops.SCALE, most=1)
        self._ratio = _range("ratio", values["ratio"])
        self._share = as_number("crop_share", values["crop_share"], positive=True, most=1)
        self._share_of_shape = self._share if "crop_share" in given else 1
        name = as_choice("interpolation", values["interpolation"], tuple(Interpolation.__members__))
        self.interpolation = Interpolation[name]
        augment = _steps(settings["augment"])
        self.augment = augment if train else []
        self.flips = as_switch("flip", values["flip"]) and train
        self.shifts = train and preset == "cifar"
        self._draws_box = train and self.zooms
        self.is_random = self.flips or self.shifts or self._draws_box

    def crop(self, image: Size, seed: int, shape: Shape | None) -> Crop:
        """Choose a sample's crop. The seed's lowest bit decides the flip."""
        shape = None if self.has_own_size else shape
        size = shape or self.size
        if self._draws_box and size:
            aspect = shape.width / shape.height if shape else 1
            ratio = aspect * self._ratio[0], aspect * self._ratio[1]
            box = crops.random_box(*image, random.Random(seed >> 1), self._scale, ratio)
            crop = Crop.of_box(box, size)
        else:
            crop = self.fixed_crop(image, shape)
            crop = crops.shifted(crop, size, seed) if self.shifts and size else crop
        return Crop(crop.rows, crop.columns, self.flips and bool(seed & 1), self.interpolation)

    def fixed_crop(self, image: Size, shape: Shape | None) -> Crop:
        """Return evaluation's crop, from which the padded one of training starts too."""
        if shape:
            crop = crops.centre(image, shape, self._share_of_shape)
        elif self.zooms and self.size:
            crop = crops.zoomed_centre(image, self.size, self.resize)
        else:
            crop = crops.whole(image, self.resize or image)
        return Crop(crop.rows, crop.columns, False, self.interpolation)

    def fixed_crop_key(self) -> str:
        """Name all that decides `fixed_crop`, for the decoded cache."""
        return str((self.resize, self.size, self._share_of_shape, self.interpolation.name))

    @property
    def resize(self) -> Any:
        """To what evaluation resizes: a shorter side, both sides, or None."""
        if self.zooms and self.size:
            return round(max(self.size) / self._share)
        return self.size if self.has_own_size else None


def views_of(preset: str, train: bool, settings: Mapping[str, Any], views: Any) -> list[View]:
    """Return a `View` for each output image. Each of `views` starts from the shared `settings`."""
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    if views is None:
        return [View(preset, train, settings)]
    if not (isinstance(views, Sequence) and views and all(isinstance(v, Mapping) for v in views)):
        raise ConfigError(f'views must be a list of dicts such as {{"size": 96}}, not {views!r}.')
    made = []
    for view in views:
        for name in view.keys() - {*SETTINGS, "n"}:
            raise unknown("entry of a view", name, (*SETTINGS, "n"))
        made += [View(preset, train, {**settings, **view})] * as_count("n", view.get("n", 1))
    return made


def shape_of(sample: Sample, views: Sequence[View]) -> Shape | None:
    """Return the size that `batch_by_shape` has chosen for a sample, if any."""
    shape = sample.get("__bucket__")
    if not isinstance(shape, Shape):
        return None
    if all(view.has_own_size for view in views):
        raise ConfigError(
            f"batch_by_shape decides each step's size, so leave out size={views[0].size} "
            "(image_size in a config)."
        )
    return shape


def _steps(augment: Any) -> list[Any]:
    steps = [] if augment is None else augment if isinstance(augment, list | tuple) else [augment]
    if not all(callable(step) and not isinstance(step, type) for step in steps):
        raise ConfigError(
            f"augment must be a callable such as RandAugment(), or a list of them, not {augment!r}."
        )
    return list(steps)


def _size(size: int | Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    sides = list(np.array(size, object)) if np.ndim(size) else [size, size]
    if len(sides) != 2:
        raise ConfigError(f"size must be one number or (height, width), not {size!r}.")
    return as_count("size", sides[0]), as_count("size", sides[1])


def _range(name: str, ends: Any, most: float = math.inf) -> crops.Range:
    if np.shape(np.array(ends, object)) != (2,):
        raise ConfigError(f"{name} must be two numbers, its least and its most, not {ends!r}.")
    low, high = (as_number(name, end, positive=True, most=most) for end in ends)
    if low > high:
        raise ConfigError(f"{name} must have its least first, not {ends!r}.")
    return low, high
