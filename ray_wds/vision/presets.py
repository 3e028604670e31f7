"""The image presets: what each decodes, which random crop it takes, and how it normalises."""

import math
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL
import torch
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_count, as_number, as_real, as_switch
from ray_wds.loader.decoding import bad_field
from ray_wds.loader.stages import ArrayCache, Items
from ray_wds.shards.shard import Sample, Shape, describe
from ray_wds.vision import crops
from ray_wds.vision.encoded_image import EncodedImage
from ray_wds.vision.native import Pixels, Status, route

Channels = float | Sequence[float]
Prepared = tuple[Sample, str, Any]  # a sample, the field of its image, and what goes with that

_DEFAULTS: dict[str, tuple[int | None, Channels, Channels]] = {  # size, mean, deviation
    "imagenet": (224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": (32, 0.5, 0.5),
    "plain": (None, 0.5, 0.5),
}
_SMALL_FILE_BYTES = 8192  # above it, taking a batch from the cache at once only adds a copy
_NORMALISED_AT_ONCE = 1 << 16  # values: the floats stay in the CPU's cache between the passes

# The memory of large float batches is used again, since page faults cost more than normalising.
_LARGE = 1 << 20  # values
_released: deque[np.ndarray] = deque(maxlen=2)

_WHOLE = struct.Struct("<3i4x")  # what precedes a whole image in the cache: its size and layout
_RULES = 3  # raise it when any decoded byte changes, so that no cache serves the old ones


class Preset:
    """One image pipeline. Its arguments are those of `Images`."""

    def __init__(
        self,
        preset: str,
        train: bool,
        size: int | Sequence[int] | None,
        mean: Channels | None,
        std: Channels | None,
        white: float | None,
    ) -> None:
        if preset not in _DEFAULTS:
            raise unknown("preset", preset, _DEFAULTS)
        usual_size, usual_mean, usual_std = _DEFAULTS[preset]
        self._name = preset
        self._white = None if white is None else as_number("white", white, positive=True)
        self.train = as_switch("train", train)
        self._is_random = self.train and preset != "plain"
        self._size = _pair(usual_size if size is None else size)
        self._size_was_given = size is not None
        self._keeps_whole_images = self._is_random and preset == "imagenet"
        means = _channels("mean", usual_mean if mean is None else mean)
        deviations = _channels("std", usual_std if std is None else std)
        if not (deviations > 0).all():
            raise ConfigError(f"std must be positive, not {std!r}.")
        self._means, self._deviations = means, deviations
        self._scale_and_shift = 1 / (255 * deviations), -means / deviations
        scales, shifts = (each.expand(3, 1, 1).numpy() for each in self._scale_and_shift)
        self._factors = scales.tobytes(), shifts.tobytes()
        self._on_device: dict[torch.device, list[torch.Tensor]] = {}

    def cache_key(self) -> str:
        """It keeps what is the same in every epoch: the whole image, or else the fixed crop."""
        is_resized = self._name == "imagenet" or self._size_was_given
        kept = f"{self._name == 'imagenet'} {self._size}" if is_resized else "as is"
        makers = _RULES, route().kernel is not None, PIL.__version__, torch.__version__
        return f"{'whole' if self._keeps_whole_images else kept} {self._white} {makers}"

    def preprocessing(self) -> dict[str, Any]:
        """Describe evaluation to other libraries. `resize` is a shorter side, or both sides."""
        resize: Any = list(self._size) if self._size and self._size_was_given else None
        crop = None
        if self._name == "imagenet" and self._size:
            resize, crop = crops.zoomed_side(self._size), list(self._size)
        mean, std = (
            [round(value, 7) for value in each.flatten().expand(3).tolist()]
            for each in (self._means, self._deviations)
        )
        return {
            "resize": resize,
            "interpolation": "bilinear",
            "crop": crop,
            "mean": mean,
            "std": std,
        }

    def crop_all(self, items: Items, cache: ArrayCache) -> np.ndarray:
        """Decode and crop `Prepared` samples into N x 3 x height x width bytes."""
        shape = self._shape_of(items.values[0][0])
        if self._keeps_whole_images:
            return self._random_resized(items, cache, shape)
        if shape:
            return self._in_shape(items, cache, shape)
        files = [sample[field] for sample, field, _ in items.values]
        are_many_and_small = len(files) > 1 and len(files[0]) < _SMALL_FILE_BYTES
        cached = cache.get_all(files) if are_many_and_small else None
        if cached is not None:
            return self._shifted(cached, items.seeds)
        images = items.each(lambda index: self._fixed(items.values[index], cache))
        if not images:
            return np.empty((0, 3, 0, 0), np.uint8)
        if len({image.shape for image in images}) == 1:
            return self._shifted(np.array(images), items.seeds)
        # Random crops may still bring them to one size.
        images = [self._shifted(i[None], [s])[0] for i, s in zip(images, items.seeds, strict=True)]
        _check_same_size(images, items.values)
        return np.array(images)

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
        result, kernel = _empty_floats(images.shape), route().kernel
        if kernel and kernel.normalise(images.numpy(), self._factors, result.numpy()) == Status.OK:
            return result
        count = max(1, _NORMALISED_AT_ONCE // images[0].numel())
        for floats, part in zip(result.split(count), images.split(count), strict=True):
            floats.copy_(part).mul_(scale).add_(shift)
        return result

    def _shape_of(self, sample: Sample) -> Shape | None:
        """Return the shape that `batch_by_shape` has given a sample, and so its whole step."""
        shape = sample.get("__bucket__")
        if not isinstance(shape, Shape):
            return None
        if self._size_was_given:
            raise ConfigError(
                f"batch_by_shape decides each step's size, so leave out size={self._size} "
                "(image_size in a config)."
            )
        return shape

    def _in_shape(self, items: Items, cache: ArrayCache, shape: Shape) -> np.ndarray:
        images = items.each(lambda index: self._fixed(items.values[index], cache, shape))
        batch = np.array(images, np.uint8).reshape(-1, 3, *shape)
        return (
            crops.padded_random(batch, shape, items.seeds) if self._is_random and images else batch
        )

    def _fixed(
        self, prepared: Prepared, cache: ArrayCache, shape: Shape | None = None
    ) -> np.ndarray:
        """Return an image's 3 x height x width bytes, before any random crop."""
        sample, field, _ = prepared
        key = b"%b %d %d" % (xxh3_128_digest(sample[field]), *shape) if shape else sample[field]
        pixels = cache.get(key)
        if pixels is not None:
            return pixels
        try:
            image = EncodedImage(sample[field], None, self._white)
            crop = crops.centre(image.size, shape) if shape else self._fixed_crop(image.size)
            pixels = np.empty((3, crop.rows.kept, crop.columns.kept), np.uint8)
            image.crop_into(pixels, crop)
        except ValueError as error:
            raise bad_field(sample, field, error) from error
        cache.put(key, pixels)
        return pixels

    def _fixed_crop(self, image: crops.Size) -> crops.Crop:
        if self._name == "imagenet" and self._size:
            return crops.zoomed_centre(image, self._size)
        return crops.whole(image, self._size if self._size_was_given else image)

    def _shifted(self, images: np.ndarray, seeds: list[int]) -> np.ndarray:
        if not (self._is_random and self._size):
            return images
        kernel = route().kernel
        if kernel and images.shape[2:] == self._size:
            out = np.empty(images.shape, np.uint8)
            if kernel.shift_images(images, crops.padded_shifts(seeds), out) == Status.OK:
                return out
        return crops.padded_random(images, self._size, seeds)

    def _random_resized(self, items: Items, cache: ArrayCache, shape: Shape | None) -> np.ndarray:
        """Write each crop straight into the batch. Without a cache, only the crop is decoded."""
        size, aspect = (shape, shape.width / shape.height) if shape else (self._size, 1)
        assert size is not None
        batch = np.empty((len(items), 3, *size), np.uint8)

        def crop(index: int) -> int:
            (sample, field, _), seed = items.values[index], items.seeds[index]
            try:
                image = self._whole_image(sample[field], cache)
                image.crop_into(batch[index], crops.random_resized(image.size, size, seed, aspect))
            except ValueError as error:
                raise bad_field(sample, field, error) from error
            return index

        good = items.each(crop)
        return batch if len(good) == len(batch) else batch[good]

    def _whole_image(self, data: bytes, cache: ArrayCache) -> EncodedImage:
        found = cache.get(data)
        if found is not None:
            height, width, layout = _WHOLE.unpack_from(found.data)
            whole = Pixels(height, width, layout, found[_WHOLE.size :])
            return EncodedImage(data, whole, self._white)
        image = EncodedImage(data, None, self._white)
        pixels = image.decode() if cache.is_taking() else None
        if pixels is not None:
            header = np.frombuffer(_WHOLE.pack(*pixels[:3]), np.uint8)
            cache.put(data, np.concatenate([header, pixels.data]))
        return image


def _check_same_size(images: list[np.ndarray], prepared: list[Prepared]) -> None:
    def named(index: int) -> str:
        _, height, width = images[index].shape
        return f"{describe(prepared[index][0])} is {width} x {height}"

    for index, image in enumerate(images):
        if image.shape != images[0].shape:
            raise ConfigError(
                f"Images differ in size: {named(0)}, and {named(index)}. "
                'Set size (image_size in a config), or use the "imagenet" preset.'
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


def _empty_floats(shape: tuple[int, ...]) -> torch.Tensor:
    """Return a float32 tensor, in memory that is used again only once nothing refers to it."""
    size = math.prod(shape)
    if size < _LARGE:
        return torch.empty(shape, dtype=torch.float32)
    try:
        memory = _released.pop()
    except IndexError:
        memory = None
    if memory is None or len(memory) != size:
        memory = np.empty(size, np.float32)  # unlike torch, NumPy asks for huge pages
    lent = memory.reshape(shape)  # it lives as long as the tensor or any view of it
    weakref.finalize(lent, _released.append, memory).atexit = False
    return torch.from_numpy(lent)
