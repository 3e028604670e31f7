"""Writes small real tars, and reads loaders back."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from ray_wds import Loader
from tests.support.shard_cases import encode, files, tar


def write_tar(path, samples):
    """Write (key, {field: bytes}) pairs."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(tar(files(samples)))
    return str(path)


def write_shards(folder, counts, make=None):
    """Write shards whose keys number the samples from 0, and return their pattern."""
    make = make or (lambda number: {"txt": b"sample %d" % number})
    first = 0
    for shard, count in enumerate(counts):
        samples = [(str(number), make(number)) for number in range(first, first + count)]
        write_tar(Path(folder, f"shard-{shard:03d}.tar"), samples)
        first += count
    return f"{folder}/shard-{{000..{len(counts) - 1:03d}}}.tar"


def write_images(folder, counts, seed=0, side=8):
    """Write noisy images whose label is their brightest channel."""
    rng = np.random.default_rng(seed)

    def make(number):
        pixels = rng.integers(0, 200, (side, side, 3), np.uint8)
        pixels[..., number % 3] += 20
        return {"png": encode(Image.fromarray(pixels), "PNG"), "cls": b"%d" % (number % 3)}

    return write_shards(folder, counts, make)


def padded(size):
    return lambda number: {"bin": np.random.default_rng(number).bytes(size)}


def open_image(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def numbers(batch):
    return [int(key) for key in batch["__key__"]]


def ranks(source, world_size, state=None, **options):
    loaders = [Loader(source, rank=r, world_size=world_size, **options) for r in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def global_batches(loaders):
    """Run one epoch on all ranks, which must take equal steps, and return each step's samples."""
    steps = []
    for batches in zip(*loaders, strict=True):
        assert all(numbers(batch) for batch in batches)
        steps.append(sorted(number for batch in batches for number in numbers(batch)))
    return steps


def flat(steps):
    return [number for step in steps for number in step]


def keys(source):
    return [int(sample["__key__"]) for sample in source]
