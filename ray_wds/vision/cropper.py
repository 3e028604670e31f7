"""Decodes a batch's images through the decoded cache, and crops each and what follows it."""

from typing import Any

import numpy as np
import PIL
import torch
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError
from ray_wds.base.permutation import derive
from ray_wds.loader.decoding import bad_field
from ray_wds.loader.stages import ArrayCache, Items
from ray_wds.shards.shard import Sample, Shape, describe
from ray_wds.vision import crops
from ray_wds.vision.encoded_image import EncodedImage
from ray_wds.vision.followers import Followers, check_size, field_of
from ray_wds.vision.native import Status, route
from ray_wds.vision.view import View, shape_of

Prepared = tuple[Sample, str, Any]  # a sample, the field of its image, and what goes with that
# Under "image" and each follower's name, a batch for each view. Images are N x 3 x H x W bytes.
Cropped = dict[str, list[Any]]

_SMALL_FILE_BYTES = 8192  # above it, taking a batch from the cache at once only adds a copy
_RULES = 4  # raise it when any decoded byte changes, so that no cache serves the old ones


class Cropper:
    """The cache keeps a lone view's crop if that is the same in every epoch, and else the image."""

    def __init__(self, views: list[View], followers: Followers, white: float | None) -> None:
        self._views, self._followers, self._white = views, followers, white
        self._view = view = views[0]
        has_fixed_crop = not view.is_random or (view.shifts and view.flips)  # see `_shifted`
        self._keeps_crops = has_fixed_crop and len(views) == 1 and not followers.names

    def cache_key(self) -> str:
        view = self._view
        crop = view.resize, view.size, view.share_of_shape, view.interpolation.name
        makers = _RULES, route().kernel is not None, PIL.__version__, torch.__version__
        return f"{crop if self._keeps_crops else 'whole'} {self._white} {makers}"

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
                    field, size = field_of(sample, name), image.size
                    image = self._whole_image(sample, field, cache)
                    check_size(sample, field, image.size, size)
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
