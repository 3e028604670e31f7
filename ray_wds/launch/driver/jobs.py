"""Runs `train_loop` for the command line: under a TorchTrainer, or here under torchrun."""

import logging
import os
import tempfile
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.launch.driver.cluster import cluster_for
from ray_wds.launch.driver.cluster_options import ClusterOptions
from ray_wds.launch.hosts.folders import Folder
from ray_wds.launch.loop import train_here, train_loop
from ray_wds.training.config import TrainConfig
from ray_wds.training.errors import USER_ERRORS


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]
    checkpoint: str


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def train(config: TrainConfig, options: ClusterOptions) -> Outcome | None:
    """Train to the end. Under torchrun, only rank 0 gets the outcome."""
    folder = Folder.at(config.storage_path) / str(config.name)
    if not under_torchrun():
        return _train_on_ray(config, folder, options)
    if options.address or options.max_failures:
        raise ConfigError(
            "Under torchrun, --address and --max-failures do not apply; it has its own."
        )
    metrics = train_here(config, options.backend)
    return Outcome(metrics, str(folder.latest_checkpoint())) if os.environ["RANK"] == "0" else None


def check_checkpoints(config: TrainConfig, folder: Folder) -> None:
    """See that the checkpoint to start from is there, unless the run has one of its own."""
    if (start := config.resume_from or config.init_from) and not folder.latest_checkpoint():
        Folder.at(start).checkpoint_file()


def quiet_train_loop(config: dict[str, Any]) -> dict[str, Any]:
    """`train_loop` without Ray's commentary. The driver shows a failure once, at the end."""
    for name in ("ray.train", "ray.tune"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Ray logs each report under a logger named for its file, which no level of its own reaches.
    ours = logging.getLogger("ray_wds")
    ours.setLevel(ours.level or os.environ.get("RAY_WDS_LOG", "INFO").upper())
    logging.root.setLevel(logging.WARNING)
    return train_loop(config)


def _train_on_ray(config: TrainConfig, folder: Folder, options: ClusterOptions) -> Outcome:
    backend = options.backend
    check_checkpoints(config, folder)
    with cluster_for(config, options) as workers, tempfile.TemporaryDirectory() as scratch:
        import ray.train
        from ray.train.torch import TorchConfig, TorchTrainer

        from ray_wds.launch.driver.file_rendezvous import FileTorchConfig

        _drop_broken_snapshot(folder)
        quiet = {}
        if hasattr(ray.train, "LoggingConfig"):
            quiet["logging_config"] = ray.train.LoggingConfig("CRITICAL")
        trainer = TorchTrainer(
            quiet_train_loop,
            train_loop_config=config.to_dict(),
            torch_config=FileTorchConfig(backend, folder=scratch)
            if workers.on_this_machine
            else TorchConfig(backend),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers.count,
                use_gpu=workers.use_gpu,
                resources_per_worker={"CPU": workers.cpus_each},
            ),
            run_config=ray.train.RunConfig(
                name=config.name,
                storage_path=folder.path.removesuffix(f"/{config.name}"),
                storage_filesystem=folder.filesystem,
                failure_config=ray.train.FailureConfig(max_failures=options.max_failures),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=config.keep_checkpoints),
                **quiet,
            ),
        )
        try:
            result = trainer.fit()
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(failure, USER_ERRORS):
                    raise failure from None
            raise
        except SystemExit:  # Ray Train's answer to Ctrl-C
            raise KeyboardInterrupt from None
        return Outcome(result.metrics, str(Folder.at(result.checkpoint)))


def _drop_broken_snapshot(folder: Folder) -> None:
    """Remove Ray's list of checkpoints where Ray would refuse it. The loop needs no list."""
    from ray_wds.launch.ray_private import SNAPSHOT_FILE, snapshot_folders

    if (snapshot := folder / SNAPSHOT_FILE).is_file():
        names = snapshot_folders(snapshot.read())
        if names is None or not all((folder / name).exists() for name in names):
            folder.filesystem.delete_file(snapshot.path)
