"""`ray-wds demo`, on scikit-learn's handwritten digits in shards of very different sizes."""

import itertools
import os
from dataclasses import dataclass

import numpy as np

from ray_wds.base.errors import ConfigError
from ray_wds.cli import train
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say
from ray_wds.cli.settings import TrainOptions
from ray_wds.launch.names import new_run_name
from ray_wds.training.train_config import TrainConfig

_CREDIT = (
    "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak "
    "(UCI Machine Learning Repository, CC BY 4.0), as shipped with scikit-learn."
)
_TRAIN_COUNTS = (420, 31, 260, 7, 345, 118, 256)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Pack handwritten digits, and train a small network on two workers."""

    folder: str = "ray-wds-demo"
    """Where the shards, the cache and the run go."""
    address: str | None = None
    """Ray cluster to join; by default RAY_ADDRESS, or else Ray starts on this machine."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "demo", arguments)
    train_shards, val_shards = _write_digits(os.path.join(options.folder, "digits"))
    counts = _TRAIN_COUNTS
    say(f"Data: {_CREDIT}")
    say(f"It is packed into {len(counts)} uneven shards of {min(counts)} to {max(counts)} images.")
    config = TrainConfig(
        train_shards=train_shards,
        val_shards=val_shards,
        model="small_cnn",
        num_classes=10,
        preset="plain",
        epochs=8,
        global_batch_size=64,
        lr=0.05,
        lr_schedule="cosine",
        warmup_epochs=1,
        num_workers=2,
        use_gpu=False,
        loader_workers=0,
        keep_checkpoints=1,
        cache_dir=os.path.join(options.folder, "cache"),
        storage_path=os.path.join(options.folder, "runs"),
        name=new_run_name("demo"),
    )
    train.run(TrainOptions(address=options.address), config, "Run the demo again to start over.")


def _write_digits(folder: str) -> tuple[str, str]:
    """Write the shards. Return the training and validation patterns."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise ConfigError(
            "The demo needs scikit-learn: install ray_wds with its `demo` extra, or run "
            "`pip install scikit-learn`."
        ) from None
    from PIL import Image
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
    return f"{folder}/train-{{0..{len(_TRAIN_COUNTS) - 1}}}.tar", f"{folder}/val-0.tar"
