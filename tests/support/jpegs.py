"""JPEGs of every kind that the kernel takes, and of many that it leaves alone."""

import io
import itertools
import sys
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from tests.support.shard_cases import encode

SAMPLINGS = ("444", "422", "420", "440", "Gray")


def picture(height, width, seed=0):
    """Saturated patches with sharp edges, under noise that grows from left to right."""
    rng = np.random.default_rng(seed)
    patches = rng.choice([0, 90, 255], (height // 5 + 1, width // 7 + 1, 3))
    pixels = patches.repeat(5, 0).repeat(7, 1)[:height, :width]
    noise = rng.normal(0, 1, pixels.shape) * np.linspace(0, 80, width)[:, None]
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def jpeg_of(pixels, sampling, quality=90, **options):
    if sampling in ("440", "411"):  # which Pillow cannot write
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, "RGB", sampling)
    image = Image.fromarray(pixels)
    if sampling == "Gray":
        return encode(image.convert("L"), quality=quality, **options)
    return encode(image, quality=quality, subsampling=SAMPLINGS.index(sampling), **options)


def by_libjpeg(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).transpose(2, 0, 1)


def write_seeds(folder):
    """Write the fuzzer's first inputs: 16 bytes that choose a crop, and then a file."""
    rng = np.random.default_rng(0)
    Path(folder).mkdir(parents=True, exist_ok=True)
    kinds = [{}, {"optimize": True}, {"restart_marker_blocks": 2}, {"progressive": True}]
    cases = itertools.product(SAMPLINGS, [(1, 9), (16, 16), (35, 51), (9, 200)], kinds, [5, 100])
    for number, (sampling, size, options, quality) in enumerate(cases):
        data = jpeg_of(picture(*size, number), sampling, quality, **options)
        Path(folder, f"seed-{number}").write_bytes(rng.bytes(16) + data)


if __name__ == "__main__":
    write_seeds(sys.argv[1])
