"""Crops and resizes that agree with torchvision's. Pixels are height x width x channels."""

import math
import random

import numpy as np
import torch
from torch.nn.functional import interpolate

from ray_wds.vision.codecs.encoded_image import Box, EncodedImage

Size = tuple[int, int]  # height, width
_AREA, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_LOG_RATIO = (math.log(_RATIO[0]), math.log(_RATIO[1]))
_EVALUATION_ZOOM = 256 / 224
_MOST_ZOOMED_PIXELS = 1 << 24
PADDING = 4


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize bilinearly with antialiasing. torch is fast only on contiguous bytes."""
    if pixels.shape[:2] == size:
        return pixels
    batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return interpolate(batch, size, mode="bilinear", antialias=True).numpy()[0].transpose(1, 2, 0)


def random_box(height: int, width: int, rng: random.Random) -> Box:
    """Draw (top, left, height, width) from the distribution of RandomResizedCrop."""
    for _ in range(10):
        area = height * width * rng.uniform(*_AREA)
        ratio = math.exp(rng.uniform(*_LOG_RATIO))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width / _RATIO[0])), min(width, round(height * _RATIO[1]))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def random_resized_crop(image: EncodedImage, size: Size, seed: int) -> np.ndarray:
    box = random_box(*image.size(), random.Random(seed))
    return resize(image.pixels(box), size)


def zoom_and_centre_crop(image: EncodedImage, size: Size) -> np.ndarray:
    """Resize the shorter side to 256/224 of the crop, and take the centre."""
    height, width = image.size()
    short = round(max(size) * _EVALUATION_ZOOM)
    long = int(short * max(height, width) / min(height, width))
    if short * long > _MOST_ZOOMED_PIXELS:
        # A thin strip would grow to gigabytes, nearly all of it outside the crop.
        height, width, long = min(height, 9 * width), min(width, 9 * height), 9 * short
        pixels = _centre(image.pixels(), (height, width))
        return _centre(resize(pixels, (short, long) if height <= width else (long, short)), size)
    zoomed = (short, long) if height <= width else (long, short)
    # A resize is two passes. Each is run only on the rows or columns that the crop draws on.
    top, bottom = _drawn_on(height, zoomed[0], size[0])
    rows = resize(image.pixels((top, 0, bottom - top, width)), (bottom - top, zoomed[1]))
    columns = np.empty((height, size[1], rows.shape[2]), np.uint8)
    columns[top:bottom] = _centre(rows, (bottom - top, size[1]))
    return _centre(resize(columns, (zoomed[0], size[1])), size)


def _drawn_on(side: int, zoomed: int, cropped: int) -> tuple[int, int]:
    """Return the span of a side that its centre crop depends on, with the filter's reach."""
    scale = side / zoomed
    margin = int((zoomed - cropped) / 2 * scale - 2 * max(1, scale) - 1)
    return max(0, margin), side - max(0, margin)


def padded_random_crop(pixels: np.ndarray, size: Size, seed: int) -> np.ndarray:
    """Pad with black, and crop at a place that `seed` picks."""
    height, width, channels = pixels.shape
    padded = np.zeros((height + 2 * PADDING, width + 2 * PADDING, channels), np.uint8)
    padded[PADDING:-PADDING, PADDING:-PADDING] = pixels
    rest, top = divmod(seed, len(padded) - size[0] + 1)
    left = rest % (padded.shape[1] - size[1] + 1)
    return padded[top : top + size[0], left : left + size[1]]


def _centre(pixels: np.ndarray, size: Size) -> np.ndarray:
    top, left = round((pixels.shape[0] - size[0]) / 2), round((pixels.shape[1] - size[1]) / 2)
    return pixels[top : top + size[0], left : left + size[1]]
