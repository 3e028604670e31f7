"""Trains `small_cnn` for 2 epochs on Fashion-MNIST packed sorted by label, on 2 Ray workers.

The data, by Zalando Research (MIT licence), comes from `apt-get install dataset-fashion-mnist`.
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import DATA
from ray_wds import pack
from ray_wds.cli.main import main as ray_wds
from tests.support.processes import flags

SOURCE = Path("/usr/share/datasets/fashion-mnist")


def packed(part: str) -> Path:
    folder = DATA / f"fashion_{part}"
    if not (folder / "index.json").exists():
        images = gzip.decompress((SOURCE / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((SOURCE / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
        pixels = np.frombuffer(images, np.uint8).reshape(-1, 28, 28)
        order = sorted(range(len(labels)), key=labels.__getitem__)
        samples = ({"png": Image.fromarray(pixels[i]), "cls": labels[i]} for i in order)
        pack(samples, folder, shuffle=False, max_samples=2500)
    return folder


if __name__ == "__main__":
    if not SOURCE.exists():
        sys.exit(__doc__)
    config = {"train_shards": packed("train"), "val_shards": packed("t10k"), "preset": "plain"}
    config |= {"model": "small_cnn", "num_classes": 10, "epochs": 2, "global_batch_size": 128}
    config |= {"lr": 0.05, "lr_schedule": "cosine", "num_workers": 2, "loader_workers": 0}
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(ray_wds(["train", *flags(config | {"storage_path": folder})]))
