"""`ray-wds demo`."""

import os
from dataclasses import dataclass

from ray_wds.cli import train
from ray_wds.cli.output import say
from ray_wds.cli.parsing.flags import parse
from ray_wds.cli.parsing.options import TrainOptions
from ray_wds.launch.hosts.names import new_run_name
from ray_wds.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class Options:
    """Pack handwritten digits into uneven shards, and train a small network on two workers."""

    folder: str = "ray-wds-demo"
    """Where the shards, the cache and the run go."""
    address: str | None = None
    """Ray cluster to join; by default RAY_ADDRESS, or else Ray starts on this machine."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "demo", arguments)
    from ray_wds.tools.demo_data import CREDIT, write_digits

    train_shards, val_shards, counts = write_digits(os.path.join(options.folder, "digits"))
    say(f"Data: {CREDIT}")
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
