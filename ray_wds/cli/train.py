"""`ray-wds train`."""

import os
from dataclasses import dataclass

from ray_wds.base.sigterm import Preempted
from ray_wds.cli.flags import parse_with_config
from ray_wds.cli.output import say
from ray_wds.launch.driver.cluster_options import ClusterOptions
from ray_wds.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class Options(ClusterOptions):
    """Train a model from shards. It starts Ray, joins a cluster, or runs as a torchrun rank."""


def main(arguments: list[str]) -> None:
    run(*parse_with_config(Options, "train", arguments))


def run(options: Options, config: TrainConfig, way_on: str | None = None) -> None:
    from ray_wds.launch.driver.jobs import how_to_continue, train, under_torchrun

    way_on = way_on or how_to_continue(config)
    try:
        outcome = train(config, options, way_on)
    except KeyboardInterrupt:
        if os.environ.get("RANK", "0") == "0":
            say(f"Interrupted. {way_on}")
        raise
    except Preempted:
        if not under_torchrun():  # There the loop has said it.
            say(f"Stopped by SIGTERM. {way_on}")
        raise
    if outcome:
        metrics = outcome.metrics
        names = ("train_loss", "train_acc", "val_loss", "val_acc")
        scores = ", ".join(f"{name} {metrics[name]:.4f}" for name in names if name in metrics)
        say(f"Finished at epoch {metrics['epoch']}, step {metrics['step']:,}: {scores}")
        say(f"Checkpoint: {outcome.checkpoint}")
