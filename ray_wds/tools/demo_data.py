"""The demo's data: scikit-learn's handwritten digits, in shards of very different sizes."""

import itertools
import os

import numpy as np
from PIL import Image

from ray_wds.base.errors import ConfigError

CREDIT = (
    "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak "
    "(UCI Machine Learning Repository, CC BY 4.0), as shipped with scikit-learn."
)
_TRAIN_COUNTS = (420, 31, 260, 7, 345, 118, 256)


def write_digits(folder: str) -> tuple[str, str, tuple[int, ...]]:
    """Write the shards. Return the training and validation patterns, and the former's counts."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise ConfigError(
            "The demo needs scikit-learn: install ray_wds with its `demo` extra, or run "
            "`pip install scikit-learn`."
        ) from None
    from webdataset import TarWriter

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    numbers = np.arange(len(pixels))
    training = iter(numbers[numbers % 5 > 0])
    shards = {
        f"train-{i}.tar": list(itertools.islice(training, n)) for i, n in enumerate(_TRAIN_COUNTS)
    }
    shards["val-0.tar"] = list(numbers[::5])
    os.makedirs(folder, exist_ok=True)
    for name, members in shards.items():
        with open(os.path.join(folder, name), "wb") as file, TarWriter(file, mtime=0) as writer:
            for i in members:
                image = Image.fromarray(pixels[i])
                writer.write({"__key__": f"{i:04d}", "png": image, "cls": int(digits.target[i])})
    return (
        f"{folder}/train-{{0..{len(_TRAIN_COUNTS) - 1}}}.tar",
        f"{folder}/val-0.tar",
        _TRAIN_COUNTS,
    )
