"""`ray-wds pack`."""

from dataclasses import dataclass

from tyro.conf import Positional

from ray_wds.cli.output import say
from ray_wds.cli.parsing.flags import parse


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write shuffled shards, and an index.json of their counts and class names."""

    source: Positional[str]
    """A folder with a subfolder of images per class, or a torchvision data set such as CIFAR10."""
    folder: Positional[str]
    """Where the shards go."""
    split: str = "train"
    """Which part of a torchvision data set: train, test or val."""
    root: str = "downloads"
    """Where a torchvision data set is, or is downloaded to."""
    classes_from: str | None = None
    """An earlier pack's folder whose class numbers to use, as for a validation set."""
    prefix: str = "shard"
    """The start of each shard's name."""
    max_samples: int = 10_000
    """Samples per shard, at most."""
    max_size: str = "250MB"
    """A shard ends when it reaches this size."""
    shuffle: bool = True
    """Shuffle over all samples."""
    seed: int = 0
    """Decides the shuffled order."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "pack", arguments)
    from ray_wds import DataSource, pack
    from ray_wds.tools.image_folders import open_collection

    samples, classes = open_collection(
        options.source, options.root, options.split, options.classes_from
    )
    keys = ("prefix", "max_samples", "max_size", "shuffle", "seed")
    shards = pack(
        samples, options.folder, classes=classes, **{k: getattr(options, k) for k in keys}
    )
    named = f" of {len(classes):,} classes" if classes else ""
    count = len(DataSource(shards))
    say(f"Wrote {count:,} samples{named} to {len(shards):,} shards in {options.folder}")
