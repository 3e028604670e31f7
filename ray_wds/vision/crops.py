"""Chooses crops as torchvision does, and takes them where the kernel does not."""

import functools
import math
import random
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # top, left, height, width
_AREA, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_LOG_RATIO = (math.log(_RATIO[0]), math.log(_RATIO[1]))
_EVALUATION_ZOOM = 256 / 224
_MOST_ZOOMED_PIXELS = 1 << 24
_PADDING = 4


class Span(NamedTuple):
    """Along one axis: a part of the image is resized to `zoomed` pixels, of which some are kept."""

    start: int
    length: int
    zoomed: int
    first_kept: int
    kept: int


class Crop(NamedTuple):
    """What is taken from an image."""

    rows: Span
    columns: Span
    flip: bool = False

    @classmethod
    def of_box(cls, box: Box, size: Size, flip: bool = False) -> "Crop":
        top, left, rows, columns = box
        height, width = size
        return cls(Span(top, rows, height, 0, height), Span(left, columns, width, 0, width), flip)


def random_box(height: int, width: int, rng: random.Random, aspect: float = 1) -> Box:
    """Draw (top, left, height, width) as RandomResizedCrop does, with ratios around `aspect`."""
    for _ in range(10):
        area = height * width * rng.uniform(*_AREA)
        ratio = aspect * math.exp(rng.uniform(*_LOG_RATIO))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    rows = min(height, max(1, round(width / (aspect * _RATIO[0]))))
    columns = min(width, max(1, round(height * aspect * _RATIO[1])))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def random_resized(image: Size, size: Size, seed: int, aspect: float = 1) -> Crop:
    """Draw a random resized crop. The seed's lowest bit decides the flip."""
    box = random_box(*image, random.Random(seed >> 1), aspect)
    return Crop.of_box(box, size, flip=bool(seed & 1))


@functools.lru_cache(maxsize=64)  # for small images, which mostly share a size
def whole(image: Size, size: Size) -> Crop:
    """Resize all of the image."""
    return Crop.of_box((0, 0, *image), size)


def centre(image: Size, size: Size) -> Crop:
    """Resize the largest middle part that has the aspect ratio of `size`."""
    scale = min(side / wanted for side, wanted in zip(image, size, strict=True))
    rows, columns = (max(1, round(wanted * scale)) for wanted in size)
    return Crop.of_box(((image[0] - rows) // 2, (image[1] - columns) // 2, rows, columns), size)


def zoomed_side(size: Size) -> int:
    return round(max(size) * _EVALUATION_ZOOM)


def zoomed_centre(image: Size, size: Size) -> Crop:
    """Resize the shorter side to 256/224 of the crop, and take the centre."""
    height, width = used = image
    short = zoomed_side(size)
    long = int(short * max(image) / min(image))
    if short * long > _MOST_ZOOMED_PIXELS:
        # A thin strip would grow to gigabytes, nearly all of it outside the crop.
        used, long = (min(height, 9 * width), min(width, 9 * height)), 9 * short
    zoomed = (short, long) if height <= width else (long, short)
    rows, columns = (
        Span(round((side - part) / 2), part, zoom, round((zoom - kept) / 2), kept)
        for side, part, zoom, kept in zip(image, used, zoomed, size, strict=True)
    )
    return Crop(rows, columns)


def apply(crop: Crop, pixels: np.ndarray) -> np.ndarray:
    """Take a crop of height x width x channels bytes, resizing bilinearly with antialiasing."""
    rows, columns = crop.rows, crop.columns
    pixels = pixels[rows.start :, columns.start :][: rows.length, : columns.length]
    zoomed = rows.zoomed, columns.zoomed
    if pixels.shape[:2] != zoomed:  # torch is fast only on contiguous bytes
        batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None]
        batch = interpolate(batch.permute(0, 3, 1, 2), zoomed, mode="bilinear", antialias=True)
        pixels = batch.numpy()[0].transpose(1, 2, 0)
    pixels = pixels[rows.first_kept :, columns.first_kept :][: rows.kept, : columns.kept]
    return pixels[:, ::-1] if crop.flip else pixels


def padded_random(images: np.ndarray, size: Size, seeds: list[int]) -> np.ndarray:
    """Pad N x 3 x height x width bytes with black, and crop and flip each as its seed says.

    Images that are smaller than the crop, even when padded, keep their own size.
    """
    count, _, height, width = images.shape
    padded = np.zeros((count, 3, height + 2 * _PADDING, width + 2 * _PADDING), np.uint8)
    _windows(padded, (height, width))[:, :, _PADDING, _PADDING] = images.view(f"V{width}")[..., 0]
    size = (height, width) if min(padded.shape[2:]) < min(size) else size
    windows = _windows(padded, size)
    tops, lefts, flips = _draw_places(seeds, *windows.shape[2:4])
    rows = windows[np.arange(count), :, tops, lefts]
    crops = np.ascontiguousarray(rows)[..., None].view(np.uint8)
    flipped = np.flatnonzero(flips)
    words = crops if size[1] % 8 else crops.view(np.uint64)  # eight bytes turn round at once
    words[flipped] = words[flipped, ..., ::-1].byteswap()
    return crops


def padded_shifts(seeds: list[int]) -> np.ndarray:
    """Return the crops of `padded_random` at an image's own size, as rows of top, left and flip."""
    tops, lefts, flips = _draw_places(seeds, 2 * _PADDING + 1, 2 * _PADDING + 1)
    return np.stack([tops - _PADDING, lefts - _PADDING, flips], axis=1)


def _draw_places(seeds: list[int], rows: int, columns: int) -> tuple[np.ndarray, ...]:
    draws, flips = np.divmod(np.array(seeds, np.uint64), np.uint64(2))
    rest, tops = np.divmod(draws.astype(np.int64), rows)
    return tops, rest % columns, flips.astype(np.int64)


def _windows(images: np.ndarray, size: Size) -> np.ndarray:
    """View N x 3 x top x left x rows, with each row as one item, which NumPy copies quickly."""
    count, channels, height, width = images.shape
    shape = count, channels, height - size[0] + 1, width - size[1] + 1, size[0]
    return np.ndarray(shape, f"V{size[1]}", images, strides=(*images.strides, width))
