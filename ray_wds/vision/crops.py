"""Chooses crops as torchvision does, and takes them where the kernel does not."""

import enum
import functools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from ray_wds.shards.shard import Turn

Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # top, left, height, width
Range = tuple[float, float]
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_MOST_ZOOMED_PIXELS = 1 << 24
_PADDING = 4


class Interpolation(enum.IntEnum):
    """The antialiased filters, numbered as in the kernel."""

    bilinear = 1
    bicubic = 2
    lanczos = 3


class Span(NamedTuple):
    """Along one axis: a part of the image is resized to `zoomed` pixels, of which some are kept.

    Only in a `shifted` crop may the kept ones reach beyond the others.
    """

    start: int
    length: int
    zoomed: int
    first_kept: int
    kept: int

    def mirrored(self, side: int) -> "Span":
        """Return the same pixels in the mirror image, which is `side` long."""
        start, first = side - self.start - self.length, self.zoomed - self.first_kept - self.kept
        return Span(start, self.length, self.zoomed, first, self.kept)

    def nearest(self) -> np.ndarray:
        """Return the image's pixel under the centre of each kept one."""
        twice_centres = np.arange(2 * self.first_kept + 1, 2 * (self.first_kept + self.kept), 2)
        return self.start + twice_centres * self.length // (2 * self.zoomed)

    def place(self, edges: np.ndarray) -> np.ndarray:
        """Turn positions in the image into positions among the kept pixels."""
        zoomed = (edges - self.start) * (self.zoomed / self.length)
        return (zoomed - self.first_kept).clip(0, self.kept)

    def window(self) -> tuple[int, int]:
        """Return where in the image the kept pixels begin, and how much of it they cover."""
        step = self.length / self.zoomed
        return self.start + round(self.first_kept * step), round(self.kept * step)


class Crop(NamedTuple):
    """What is taken from an image."""

    rows: Span
    columns: Span
    flip: bool = False
    interpolation: Interpolation = Interpolation.bilinear

    @classmethod
    def of_box(cls, box: Box, size: Size) -> "Crop":
        top, left, rows, columns = box
        height, width = size
        return cls(Span(top, rows, height, 0, height), Span(left, columns, width, 0, width))

    @property
    def size(self) -> Size:
        return self.rows.kept, self.columns.kept

    @property
    def is_padded(self) -> bool:
        rows, columns = self.rows, self.columns
        return not (
            0 <= rows.first_kept <= rows.zoomed - rows.kept
            and 0 <= columns.first_kept <= columns.zoomed - columns.kept
        )


def random_box(
    height: int, width: int, rng: random.Random, scale: Range = SCALE, ratio: Range = RATIO
) -> Box:
    """Draw (top, left, height, width) as RandomResizedCrop does."""
    logarithms = math.log(ratio[0]), math.log(ratio[1])
    for _ in range(10):
        area = height * width * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(*logarithms))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    rows = min(height, max(1, round(width / ratio[0])))
    columns = min(width, max(1, round(height * ratio[1])))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@functools.lru_cache(maxsize=64)  # for small images, which mostly share a size
def whole(image: Size, size: Size) -> Crop:
    """Resize all of the image."""
    return Crop.of_box((0, 0, *image), size)


def centre(image: Size, size: Size, share: float) -> Crop:
    """Resize a `share` of the sides of the largest middle part with the aspect ratio of `size`."""
    scale = share * min(side / wanted for side, wanted in zip(image, size, strict=True))
    rows, columns = (max(1, round(wanted * scale)) for wanted in size)
    return Crop.of_box(((image[0] - rows) // 2, (image[1] - columns) // 2, rows, columns), size)


def zoomed_centre(image: Size, size: Size, short: int) -> Crop:
    """Resize the shorter side to `short`, and take the centre."""
    height, width = used = image
    long = int(short * max(image) / min(image))
    if short * long > _MOST_ZOOMED_PIXELS and long > 9 * short:
        # A thin strip would grow to gigabytes, nearly all of it outside the crop.
        used, long = (min(height, 9 * width), min(width, 9 * height)), 9 * short
    zoomed = (short, long) if height <= width else (long, short)
    rows, columns = (
        Span(round((side - part) / 2), part, zoom, round((zoom - kept) / 2), kept)
        for side, part, zoom, kept in zip(image, used, zoomed, size, strict=True)
    )
    return Crop(rows, columns)


def as_stored(crop: Crop, size: Size, turn: Turn, out: np.ndarray) -> tuple[Crop, np.ndarray]:
    """Return a crop of a turned image as one of its stored pixels, and `out` turned likewise."""
    rows = crop.rows.mirrored(size[0]) if turn.upside_down else crop.rows
    columns = crop.columns.mirrored(size[1]) if turn.mirrored else crop.columns
    out = out[:, :: -1 if turn.upside_down else 1, :: -1 if turn.mirrored != crop.flip else 1]
    if turn.transposed:
        rows, columns, out = columns, rows, out.transpose(0, 2, 1)
    return Crop(rows, columns, False, crop.interpolation), out


def apply(crop: Crop, pixels: np.ndarray) -> np.ndarray:
    """Take a crop of height x width x channels bytes."""
    rows, columns = crop.rows, crop.columns
    pixels = pixels[rows.start :, columns.start :][: rows.length, : columns.length]
    zoomed = rows.zoomed, columns.zoomed
    if pixels.shape[:2] != zoomed and crop.interpolation == Interpolation.lanczos:
        image = Image.fromarray(pixels[..., :3]).resize(zoomed[::-1], Image.Resampling.LANCZOS)
        pixels = np.asarray(image)
    elif pixels.shape[:2] != zoomed:  # torch is fast only on contiguous bytes
        batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None]
        mode = crop.interpolation.name
        batch = interpolate(batch.permute(0, 3, 1, 2), zoomed, mode=mode, antialias=True)
        pixels = batch.numpy()[0].transpose(1, 2, 0)
    pixels = pixels[rows.first_kept :, columns.first_kept :][: rows.kept, : columns.kept]
    return pixels[:, ::-1] if crop.flip else pixels


def shifted(crop: Crop, size: Size, seed: int) -> Crop:
    """Move a crop of all its zoomed pixels as `padded_random` would move the result."""
    room = [side + 2 * _PADDING for side in crop.size]
    size = crop.size if min(room) < min(size) else size
    (top,), (left,), _ = _draw_places([seed], room[0] - size[0] + 1, room[1] - size[1] + 1)
    return Crop(
        crop.rows._replace(first_kept=int(top) - _PADDING, kept=size[0]),
        crop.columns._replace(first_kept=int(left) - _PADDING, kept=size[1]),
    )


def padded(crop: Crop, take: Callable[[Crop], np.ndarray]) -> np.ndarray:
    """Return a `shifted` crop, from `take` for all the zoomed pixels and zeros around them."""
    rows, columns = (
        span._replace(first_kept=0, kept=span.zoomed) for span in (crop.rows, crop.columns)
    )
    pixels = take(Crop(rows, columns, False, crop.interpolation))
    pixels = np.pad(pixels, [(0, 0)] * (pixels.ndim - 2) + [(_PADDING, _PADDING)] * 2)
    top, left = crop.rows.first_kept + _PADDING, crop.columns.first_kept + _PADDING
    pixels = pixels[..., top : top + crop.rows.kept, left : left + crop.columns.kept]
    return pixels[..., ::-1] if crop.flip else pixels


def padded_random(images: np.ndarray, size: Size, seeds: list[int]) -> np.ndarray:
    """Pad N x 3 x height x width bytes with black, and crop and flip each as its seed says.

    Images that are smaller than the crop, even when padded, keep their own size.
    """
    count, _, height, width = images.shape
    framed = np.zeros((count, 3, height + 2 * _PADDING, width + 2 * _PADDING), np.uint8)
    _windows(framed, (height, width))[:, :, _PADDING, _PADDING] = images.view(f"V{width}")[..., 0]
    size = (height, width) if min(framed.shape[2:]) < min(size) else size
    windows = _windows(framed, size)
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
