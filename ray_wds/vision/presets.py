"""The image presets: what each decodes, which random crop it takes, and how it normalises."""

from collections.abc import Sequence

import numpy as np
import torch

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_count, as_real, as_truth
from ray_wds.vision import crops
from ray_wds.vision.buffers import empty_floats
from ray_wds.vision.codecs.encoded_image import EncodedImage

Channels = float | Sequence[float]

_DEFAULTS: dict[str, tuple[int | None, Channels, Channels]] = {  # size, mean, deviation
    "imagenet": (224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": (32, 0.5, 0.5),
    "plain": (None, 0.5, 0.5),
}
_NORMALISED_AT_ONCE = 1 << 16  # values: the floats stay in the CPU's cache between the passes


def normalising_of(preset: str) -> dict[str, Channels]:
    _, mean, std = _DEFAULTS[preset]
    return {"mean": mean, "std": std}


class Preset:
    """One image pipeline. Its arguments are those of `ImageClassification`."""

    def __init__(
        self,
        preset: str,
        train: bool,
        size: int | Sequence[int] | None,
        mean: Channels | None,
        std: Channels | None,
    ) -> None:
        if preset not in _DEFAULTS:
            raise unknown("preset", preset, _DEFAULTS)
        usual_size, usual_mean, usual_std = _DEFAULTS[preset]
        self._name = preset
        self._is_random = as_truth("train", train) and preset != "plain"
        self._size = _pair(usual_size if size is None else size)
        self._size_was_given = size is not None
        means = _channels("mean", usual_mean if mean is None else mean)
        deviations = _channels("std", usual_std if std is None else std)
        if not (deviations > 0).all():
            raise ConfigError(f"std must be positive, not {std!r}.")
        self._scale_and_shift = 1 / (255 * deviations), -means / deviations
        self._on_device: dict[torch.device, list[torch.Tensor]] = {}

    def decode(self, data: bytes) -> EncodedImage | np.ndarray:
        """Return the pixels as far as they are the same in every epoch.

        For a random resized crop that is the whole image. It stays encoded, since decoding only
        the crop is much quicker.
        """
        image, size = EncodedImage(data), self._size
        if size is None:
            return image.pixels()
        if self._name == "imagenet":
            return image if self._is_random else crops.zoom_and_centre_crop(image, size)
        return crops.resize(image.pixels(), size) if self._size_was_given else image.pixels()

    def crop(self, image: EncodedImage | np.ndarray, seed: int) -> np.ndarray:
        """Return height x width x 3 bytes. The seed's lowest bit decides the flip."""
        if isinstance(image, EncodedImage):
            assert self._size is not None
            pixels = crops.random_resized_crop(image, self._size, seed >> 1)
        elif self._is_random:
            pixels = crops.padded_random_crop(image, self._padded_crop_size(image), seed >> 1)
        else:
            return image[..., :3]
        return pixels[:, ::-1, :3] if seed & 1 else pixels[..., :3]

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Turn N x 3 x height x width bytes into floats, on their device."""
        if not images.is_cpu:
            if images.device not in self._on_device:
                self._on_device[images.device] = [
                    t.to(images.device) for t in self._scale_and_shift
                ]
            scale, shift = self._on_device[images.device]
            return torch.addcmul(shift, images, scale)
        scale, shift = self._scale_and_shift
        result = empty_floats(images.shape)
        count = max(1, _NORMALISED_AT_ONCE // images[0].numel())
        for floats, part in zip(result.split(count), images.split(count), strict=True):
            floats.copy_(part).mul_(scale).add_(shift)
        return result

    def _padded_crop_size(self, pixels: np.ndarray) -> crops.Size:
        """An image that is smaller than the crop, even when padded, keeps its own size."""
        assert self._size is not None
        height, width, _ = pixels.shape
        return (
            (height, width)
            if min(height, width) + 2 * crops.PADDING < min(self._size)
            else self._size
        )


def _pair(size: int | Sequence[int] | None) -> crops.Size | None:
    if size is None:
        return None
    sides = list(np.array(size, object)) if np.ndim(size) else [size, size]
    if len(sides) != 2:
        raise ConfigError(f"size must be one number or (height, width), not {size!r}.")
    return as_count("size", sides[0]), as_count("size", sides[1])


def _channels(name: str, values: float | Sequence[float]) -> torch.Tensor:
    numbers = [as_real(name, value) for value in np.array(values, object).flat]
    tensor = torch.tensor(numbers, dtype=torch.float32).reshape(-1, 1, 1)
    if len(tensor) not in (1, 3):
        raise ConfigError(f"{name} must be one number or three, not {values!r}.")
    return tensor
