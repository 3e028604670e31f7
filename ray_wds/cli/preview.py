"""Draws a labelled sheet of samples, cropped and augmented as a model will see them."""

import math
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageOps

from ray_wds.base.errors import ConfigError, SampleError, printable
from ray_wds.loader.loader import Loader
from ray_wds.source.data_source import DataSource

_COLUMNS, _ROWS, _TILE, _CAPTION, _GAP = 8, 4, 160, 16, 6


def draw_preview(source: DataSource, transform: Any, path: str) -> int:
    """Write the sheet, passing over bad samples, and return how many it shows."""
    if "mean" not in transform.options:
        raise ConfigError("--preview draws images and videos, and not sounds.")
    tiles, failure = [], None
    loader = Loader(source, 2 * _COLUMNS * _ROWS, shuffle=True, collate_fn=list, world_size=1)
    as_pixels = transform.with_options(mean=0, std=1 / 255)
    samples = loader.peek()
    if isinstance(samples[0], list):  # groups
        samples = [sample for group in samples for sample in group][: 2 * _COLUMNS * _ROWS]
    torch.manual_seed(0)  # for the same crops each time
    for sample in samples:
        try:
            made = as_pixels(sample)
        except SampleError as error:
            failure = error
            continue
        pixels, label = (made["video"], "") if isinstance(made, dict) else (made[0], f"{made[1]}: ")
        pixels = pixels[0] if isinstance(pixels, list) else pixels  # of several views or clips
        pixels = pixels[:, pixels.shape[1] // 2] if pixels.ndim == 4 else pixels
        image = Image.fromarray(pixels.round().byte().permute(1, 2, 0).numpy())
        tiles.append((image, label + printable(sample["__key__"])[-20:]))
    if failure and not tiles:
        raise failure
    tiles = tiles[: _COLUMNS * _ROWS]

    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    columns, rows = min(len(tiles), _COLUMNS), math.ceil(len(tiles) / _COLUMNS)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for index, (image, caption) in enumerate(tiles):
        x, y = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        method = Image.Resampling.NEAREST if max(image.size) < _TILE else Image.Resampling.BILINEAR
        sheet.paste(ImageOps.contain(image, (_TILE, _TILE), method), (x, y))
        ImageDraw.Draw(sheet).text((x, y + _TILE + 2), caption, fill="black")
    try:
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {path}: {error}.") from None
    return len(tiles)
