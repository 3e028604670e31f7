"""`ImageClassification`: from encoded images and labels to normalised batches."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ray_wds.base.errors import ConfigError, check_count, unknown
from ray_wds.data.samples.batching import BatchTransform
from ray_wds.data.samples.decoding import bad_field, describe
from ray_wds.data.shards.shard import Sample
from ray_wds.vision import crops as geometry
from ray_wds.vision.buffers import empty_floats
from ray_wds.vision.codecs.encoded_image import EncodedImage
from ray_wds.vision.fields import IMAGE_FIELDS, find_image, read_label

_Channels = float | Sequence[float]
_PRESETS: dict[str, tuple[int | None, _Channels, _Channels]] = {  # size, mean, deviation
    "imagenet": (224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": (32, 0.5, 0.5),
    "plain": (None, 0.5, 0.5),
}
_NORMALISED_AT_ONCE = 1 << 16  # values: the floats stay in the CPU's cache between the passes


class _Item(NamedTuple):
    pixels: np.ndarray
    flip: bool
    label: int
    sample: Sample


class ImageClassification(BatchTransform):
    """A `Loader` transform that gives (float32 N x 3 x H x W images, int64 labels).

        Loader(source, batch_size=64, transform=ImageClassification("imagenet", train=True))

    Batches travel as bytes and are normalised last, on the loader's device. Called on a single
    sample, it returns that sample's (image, label).

    Args:
        preset: "imagenet" (random resized crop and flip; resize and centre crop to evaluate),
            "cifar" (pad, random crop and flip; as is to evaluate) or "plain" (as is).
        train: Whether to augment.
        size: The output's side, or (height, width), instead of the preset's.
        mean, std: One value or three, on a scale of 0 to 1, instead of the preset's.
        image_field: Where the image is, if not under jpg, jpeg, png or webp.
        label_field: Where the label is: a field, or a path inside one such as "json.label".
        num_classes: If given, a label outside it stops the run.
    """

    def __init__(
        self,
        preset: str = "imagenet",
        train: bool = False,
        *,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        image_field: str | Sequence[str] | None = None,
        label_field: str = "cls",
        num_classes: int | None = None,
    ) -> None:
        if preset not in _PRESETS:
            raise unknown("preset", preset, _PRESETS)
        usual_size, usual_mean, usual_std = _PRESETS[preset]
        self._preset, self._train, self._sized = preset, train, size is not None
        self._size = _pair(usual_size if size is None else size)
        self._mean = _channels("mean", usual_mean if mean is None else mean)
        self._std = _channels("std", usual_std if std is None else std)
        if not (self._std > 0).all():
            raise ConfigError(f"std must be positive, not {std!r}.")
        fields = image_field.split(";") if isinstance(image_field, str) else image_field
        self._image_fields = tuple(field.lower() for field in fields or IMAGE_FIELDS)
        self._label_field, self._num_classes = label_field, num_classes
        self._constants: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def _checking_labels(self, num_classes: int) -> "ImageClassification":
        checking = copy.copy(self)
        checking._num_classes = num_classes
        return checking

    def _prepare(self, sample: Sample, seed: int) -> _Item:
        field = find_image(sample, self._image_fields)
        label = read_label(sample, self._label_field)
        if self._num_classes is not None and not 0 <= label < self._num_classes:
            raise label_outside(label, self._num_classes, sample)
        try:
            pixels = self._crop(EncodedImage(sample[field]), seed >> 1)
        except ValueError as error:
            raise bad_field(sample, field, error) from error
        flip = self._train and self._preset != "plain" and bool(seed & 1)
        return _Item(pixels[..., :3], flip, label, sample)

    def _crop(self, picture: EncodedImage, seed: int) -> np.ndarray:
        size = self._size
        if size is None:
            return picture.pixels()
        if self._preset == "imagenet":
            if self._train:
                return geometry.random_resized_crop(picture, size, seed)
            return geometry.zoom_and_centre_crop(picture, size)
        pixels = picture.pixels()
        if self._sized:
            pixels = geometry.resize(pixels, size)
        if self._preset == "plain" or not self._train:
            return pixels
        if min(picture.height, picture.width) + 2 * geometry.PADDING < 32 and not self._sized:
            size = (picture.height, picture.width)  # too small for a crop of 32, even padded
        return geometry.padded_random_crop(pixels, size, seed)

    def _collate(self, items: list[_Item]) -> tuple[torch.Tensor, torch.Tensor]:
        shape = items[0].pixels.shape
        images = np.empty((len(items), 3, *shape[:2]), np.uint8)
        for image, item in zip(images.transpose(0, 2, 3, 1), items, strict=True):
            if item.pixels.shape != shape:
                raise ConfigError(
                    f"Images differ in size: {describe(items[0].sample)} is {shape[1]} x "
                    f"{shape[0]}, and {describe(item.sample)} is {item.pixels.shape[1]} x "
                    f"{item.pixels.shape[0]}. Set size (image_size in a config), or use the "
                    '"imagenet" preset.'
                )
            image[...] = item.pixels[:, ::-1] if item.flip else item.pixels
        return torch.from_numpy(images), torch.tensor([item.label for item in items])

    def _finish(self, batch: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        images, labels = batch
        if images.device not in self._constants:
            scale, shift = 1 / (255 * self._std), -self._mean / self._std
            self._constants[images.device] = scale.to(images.device), shift.to(images.device)
        scale, shift = self._constants[images.device]
        if not images.is_cpu:
            return torch.addcmul(shift, images, scale), labels
        result = empty_floats(images.shape)
        count = max(1, _NORMALISED_AT_ONCE // images[0].numel())
        for floats, part in zip(result.split(count), images.split(count), strict=True):
            floats.copy_(part).mul_(scale).add_(shift)
        return result, labels


def label_outside(label: int, num_classes: int, sample: Sample) -> ConfigError:
    """Build the error for a label that the model has no output for. It is never skipped."""
    return ConfigError(
        f"The label {label} of {describe(sample)} is outside num_classes={num_classes} "
        f"(0 to {num_classes - 1}). Set num_classes to fit the data."
    )


def _pair(size: int | Sequence[int] | None) -> geometry.Size | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2:
        raise ConfigError(f"size must be one number or (height, width), not {size!r}.")
    for side in sides:
        check_count("size", side)
    return int(sides[0]), int(sides[1])


def _channels(name: str, values: float | Sequence[float]) -> torch.Tensor:
    tensor = torch.tensor(values, dtype=torch.float32).reshape(-1, 1, 1)
    if len(tensor) not in (1, 3):
        raise ConfigError(f"{name} must be one number or three, not {values!r}.")
    return tensor
