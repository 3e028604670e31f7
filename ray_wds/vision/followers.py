"""What follows an image's crop and flip: masks, boxes, paired images, and the crop's numbers."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError, SampleError
from ray_wds.loader.decoding import bad_field, decode_field
from ray_wds.loader.fields import read_field
from ray_wds.loader.stages import ArrayCache
from ray_wds.shards.shard import Sample, describe
from ray_wds.vision import crops
from ray_wds.vision.crops import Crop, Size
from ray_wds.vision.encoded_image import stored_values

Names = str | Sequence[str] | None
CROP = "__crop__"


class Followers:
    """The names of each kind. `Cropper` takes the paired images as it does the image."""

    def __init__(
        self, masks: Names = None, boxes: Names = None, paired: Names = None, crop: bool = False
    ) -> None:
        self.masks, self._boxes = _names("masks", masks), _names("boxes", boxes)
        self.paired, self._has_crop = _names("paired", paired), crop
        self.masks_boxes_or_pairs = [*self.masks, *self._boxes, *self.paired]
        self.names = self.masks_boxes_or_pairs + ([CROP] if crop else [])

    def follow(
        self, sample: Sample, size: Size, chosen: list[Crop], cache: ArrayCache
    ) -> dict[str, list[Any]]:
        """Return a sample's values under each of the crops of its image, which has this size."""
        values: dict[str, list[Any]] = {}
        for name in self.masks:
            field = field_of(sample, name)
            mask = _read_mask(sample, field, cache)
            check_size(sample, field, mask.shape, size)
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


def field_of(sample: Sample, name: str) -> str:
    if name.lower() not in sample:
        raise SampleError(f"{describe(sample)} has no field {name}.")
    return name.lower()


def check_size(sample: Sample, field: str, size: Sequence[int], of_image: Size) -> None:
    if tuple(size) != of_image:
        sizes = f"{size[1]} x {size[0]} pixels, and its image {of_image[1]} x {of_image[0]}"
        raise bad_field(sample, field, f"it has {sizes}, so it cannot follow the image's crop")


def _names(argument: str, names: Names) -> list[str]:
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
