"""Decodes a batch's images through the decoded cache, and crops each and what follows it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL
import torch
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError, SampleError
from ray_wds.base.permutation import derive
from ray_wds.loader.decoding import bad_field, decode_field
from ray_wds.loader.fields import read_field
from ray_wds.loader.stages import ArrayCache, Items
from ray_wds.shards.shard import Sample, Shape, describe
from ray_wds.vision import crops
from ray_wds.vision.crops import Crop, Size
from ray_wds.vision.encoded_image import EncodedImage, stored_values
from ray_wds.vision.native import Status, route
from ray_wds.vision.view import View, shape_of

Prepared = tuple[Sample, str, Any]  # a sample, the field of its image, and what goes with that
# Under "image" and each follower's name, a batch for each view. Images are N x 3 x H x W bytes.
Cropped = dict[str, list[Any]]
Names = str | Sequence[str] | None

CROP = "__crop__"
_SMALL_FILE_BYTES = 8192  # above it, taking a batch from the cache at once only adds a copy
_RULES = 4  # raise it when any decoded byte changes, so that no cache serves the old ones


class Followers:
    """What follows an image's crop and flip: masks, boxes, paired images, and the crop's numbers.

    `Cropper` takes the paired images as it does the image.
    """

    def __init__(self, options: Mapping[str, Any], has_crop: bool) -> None:
        self.masks, self._boxes = _names(options, "masks"), _names(options, "boxes")
        self.paired, self._has_crop = _names(options, "paired"), has_crop
        self.masks_boxes_or_pairs = [*self.masks, *self._boxes, *self.paired]
        self.names = self.masks_boxes_or_pairs + ([CROP] if has_crop else [])

    def follow(
        self, sample: Sample, size: Size, chosen: list[Crop], cache: ArrayCache
    ) -> dict[str, list[Any]]:
        """Return a sample's values under each of the crops of its image, which has this size."""
        values: dict[str, list[Any]] = {}
        for name in self.masks:
            field = _field_of(sample, name)
            mask = _read_mask(sample, field, cache)
            _check_size(sample, field, mask.shape, size)
            values[name] = [_cropped_mask(mask, crop) for crop in chosen]
        for name in self._boxes:
            boxes = _read_boxes(sample, name)
            values[name] = [_cropped_boxes(boxes, crop) for crop in chosen]
        if self._has_crop:
            values[CROP] = [_numbers_of(crop, size) for crop in chosen]
        return values

    def collate(self, rows: list[dict[str, list[Any]]]) -> dict[str, list[Any]]:
        """Join what `follow` gave to a batch for each view."""
        return {
            name: [
                list(values) if name in self._boxes else np.array(values)
                for values in zip(*(row[name] for row in rows), strict=True)
            ]
            for name in rows[0]
        }


class Cropper:
    """The cache keeps a lone view's crop if that is the same in every epoch, and else the image."""

    def __init__(self, views: list[View], followers: Followers, white: float | None) -> None:
        self._views, self._followers, self._white = views, followers, white
        self._view = view = views[0]
        has_fixed_crop = not view.is_random or (view.shifts and view.flips)  # see `_shifted`
        self._keeps_crops = has_fixed_crop and len(views) == 1 and not followers.names

    def cache_key(self) -> str:
        crop = self._view.fixed_crop_key() if self._keeps_crops else "whole"
        makers = _RULES, route().kernel is not None, PIL.__version__, torch.__version__
        return f"{crop} {self._white} {makers}"

    def crop_all(self, items: Items, cache: ArrayCache) -> Cropped:
        """Decode and crop `Prepared` samples. If all are bad, the result is empty."""
        shape = shape_of(items.values[0][0], self._views)  # which a step's samples share
        if self._keeps_crops:
            return self._from_fixed_crops(items, cache, shape)
        return self._from_whole_images(items, cache, shape)

    def _from_whole_images(self, items: Items, cache: ArrayCache, shape: Shape | None) -> Cropped:
        """Write crops straight into the batch. Without a cache, a lone crop decodes no more."""
        batches: Cropped = {}
        followed: list[dict[str, list[Any]]] = []
        good: list[Sample] = []

        def crop(index: int) -> None:
            (sample, field, _), seed = items.values[index], items.seeds[index]
            image = self._whole_image(sample, field, cache)
            chosen = [
                view.crop(image.size, derive(seed, number) if number else seed, shape)
                for number, view in enumerate(self._views)
            ]
            for name in ("image", *self._followers.paired):
                if name != "image":
                    field, size = _field_of(sample, name), image.size
                    image = self._whole_image(sample, field, cache)
                    _check_size(sample, field, image.size, size)
                if not good:
                    batches[name] = [np.empty((len(items), 3, *c.size), np.uint8) for c in chosen]
                for batch, each in zip(batches[name], chosen, strict=True):
                    if batch.shape[2:] != each.size:
                        raise _different_sizes((good[0], batch.shape[2:]), (sample, each.size))
                    try:
                        image.crop_into(batch[len(good)], each)
                    except ValueError as error:
                        raise bad_field(sample, field, error) from error
            followed.append(self._followers.follow(sample, image.size, chosen, cache))
            good.append(sample)

        items.each(crop)
        if not good:
            return {}
        images = {name: [batch[: len(good)] for batch in each] for name, each in batches.items()}
        return images | self._followers.collate(followed)

    def _whole_image(self, sample: Sample, field: str, cache: ArrayCache) -> EncodedImage:
        data = sample[field]
        found = cache.get(data)
        try:
            image = EncodedImage(data, self._white, found)
            record = image.record() if found is None and cache.is_taking() else None
            if len(self._views) > 1:
                image.decode()
        except ValueError as error:
            raise bad_field(sample, field, error) from error
        if record is not None:
            cache.put(data, record)
        return image

    def _from_fixed_crops(self, items: Items, cache: ArrayCache, shape: Shape | None) -> Cropped:
        files = [sample[field] for sample, field, _ in items.values]
        are_many_and_small = len(files) > 1 and len(files[0]) < _SMALL_FILE_BYTES
        cached = cache.get_all(files) if are_many_and_small and not shape else None
        if cached is not None:
            return {"image": [self._shifted(cached, items.seeds)]}
        images = items.each(lambda index: self._fixed(items.values[index], cache, shape))
        if not images:
            return {}
        if len({image.shape for image in images}) == 1:
            return {"image": [self._shifted(np.array(images), items.seeds, shape)]}
        # Random crops may still bring them to one size.
        images = [self._shifted(i[None], [s])[0] for i, s in zip(images, items.seeds, strict=True)]
        sizes = [(each[0], i.shape[1:]) for each, i in zip(items.values, images, strict=True)]
        for other in sizes:
            if other[1] != sizes[0][1]:
                raise _different_sizes(sizes[0], other)
        return {"image": [np.array(images)]}

    def _fixed(self, prepared: Prepared, cache: ArrayCache, shape: Shape | None) -> np.ndarray:
        """Return an image's 3 x height x width bytes, before any random crop."""
        sample, field, _ = prepared
        key = b"%b %d %d" % (xxh3_128_digest(sample[field]), *shape) if shape else sample[field]
        pixels = cache.get(key)
        if pixels is not None:
            return pixels
        try:
            image = EncodedImage(sample[field], self._white)
            pixels = image.crop(self._view.fixed_crop(image.size, shape))
        except ValueError as error:
            raise bad_field(sample, field, error) from error
        cache.put(key, pixels)
        return pixels

    def _shifted(
        self, images: np.ndarray, seeds: list[int], shape: Shape | None = None
    ) -> np.ndarray:
        """Take the padded crop and the flip of a whole batch, which matters for small images."""
        size = shape or self._view.size
        if not (self._view.shifts and size):
            return images
        kernel = route().kernel
        if kernel and images.shape[2:] == size:
            out = np.empty(images.shape, np.uint8)
            if kernel.shift_images(images, crops.padded_shifts(seeds), out) == Status.OK:
                return out
        return crops.padded_random(images, size, seeds)


def _different_sizes(*samples_and_sizes: tuple[Sample, Any]) -> ConfigError:
    one, other = (f"{describe(sample)} is {w} x {h}" for sample, (h, w) in samples_and_sizes)
    return ConfigError(
        f"Images differ in size: {one}, and {other}. "
        'Set size (image_size in a config), or use the "imagenet" preset.'
    )


def _field_of(sample: Sample, name: str) -> str:
    if name.lower() not in sample:
        raise SampleError(f"{describe(sample)} has no field {name}.")
    return name.lower()


def _check_size(sample: Sample, field: str, size: Sequence[int], of_image: Size) -> None:
    if tuple(size) != of_image:
        sizes = f"{size[1]} x {size[0]} pixels, and its image {of_image[1]} x {of_image[0]}"
        raise bad_field(sample, field, f"it has {sizes}, so it cannot follow the image's crop")


def _names(options: Mapping[str, Any], argument: str) -> list[str]:
    names = options.get(argument)
    names = [names] if isinstance(names, str) else [] if names is None else names
    if not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
        raise ConfigError(f"{argument} must be a list of fields' names, not {names!r}.")
    return list(names)


def _read_mask(sample: Sample, field: str, cache: ArrayCache) -> np.ndarray:
    """Return height x width values. Grey that was saved as colour is still grey."""
    key = b"%b mask" % xxh3_128_digest(sample[field])
    mask = cache.get(key)
    if mask is not None:
        return mask
    mask = np.asarray(decode_field(sample, field, open_image=stored_values))
    if mask.ndim == 3 and len(mask) == 1 and mask.shape[2] > 4:  # as torchvision holds one
        mask = mask[0]
    if mask.ndim == 3 and mask.shape[2] in (2, 4) and (mask[..., -1] == 255).all():
        mask = mask[..., :-1]
    if mask.ndim == 3 and 1 <= mask.shape[2] <= 3 and (mask == mask[..., :1]).all():
        mask = mask[..., 0]
    if mask.ndim != 2 or mask.dtype.kind not in "biuf":
        cause = f"a mask has one number for each pixel, and this is {mask.dtype} {list(mask.shape)}"
        raise bad_field(sample, field, f"{cause}. Turn colours into classes with map_shards")
    kind = np.float32 if mask.dtype.kind == "f" else np.int64
    mask = mask.astype(np.uint8 if np.can_cast(mask.dtype, np.uint8) else kind, copy=False)
    cache.put(key, mask)
    return mask


def _cropped_mask(mask: np.ndarray, crop: Crop) -> np.ndarray:
    if crop.is_padded:
        return crops.padded(crop, functools.partial(_cropped_mask, mask))
    columns = crop.columns.nearest()
    return mask.take(crop.rows.nearest(), 0).take(columns[::-1] if crop.flip else columns, 1)


def _read_boxes(sample: Sample, name: str) -> np.ndarray:
    value = read_field(sample, name)
    try:
        boxes = np.array(value, np.float64, ndmin=2)
    except (TypeError, ValueError):
        boxes = np.full(1, np.nan)
    boxes = boxes if boxes.size else np.empty((0, 4))
    is_table = boxes.shape[1:] == (4,) and np.isfinite(boxes).all()
    are_shares = is_table and boxes.max(initial=0) <= 1 and (boxes % 1).any()
    if are_shares or not (is_table and (boxes[:, :2] <= boxes[:, 2:]).all()):
        raise SampleError(
            f"{name} of {describe(sample)} must be a list of [left, top, right, bottom] in pixels, "
            f"and not {value!r:.80}."
        )
    return boxes


def _cropped_boxes(boxes: np.ndarray, crop: Crop) -> torch.Tensor:
    placed = np.empty(boxes.shape, np.float32)
    across, placed[:, 1::2] = crop.columns.place(boxes[:, ::2]), crop.rows.place(boxes[:, 1::2])
    placed[:, ::2] = crop.columns.kept - across[:, ::-1] if crop.flip else across
    return torch.from_numpy(placed)


def _numbers_of(crop: Crop, size: Size) -> list[int]:
    (top, height), (left, width) = crop.rows.window(), crop.columns.window()
    return [top, left, height, width, int(crop.flip), *size]
