"""`train_loop`: finds out where it runs, and trains there."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ray_wds.base.errors import ConfigError
from ray_wds.launch import reporting
from ray_wds.training.config import TrainConfig

if TYPE_CHECKING:
    from ray_wds.launch.hosts.folder_host import FolderHost

log = logging.getLogger(__name__)


def train_loop(config: Mapping[str, Any] | TrainConfig) -> dict[str, Any]:
    """Train a model from shards, resuming if the run has a checkpoint. Return the last metrics.

    It runs as it is under a `TorchTrainer`, in a `DistributedTrainableCreator`, under torchrun,
    and in plain Python. `TrainConfig` lists the keys.

        TorchTrainer(
            train_loop,
            train_loop_config={"train_shards": "/data/train", "model": "resnet18", "epochs": 10},
            scaling_config=ScalingConfig(num_workers=8, use_gpu=True),
        ).fit()
    """
    if not isinstance(config, TrainConfig):
        _check_relative_paths(config)
        config = TrainConfig.from_dict(config)
    return train_here(config)


def train_here(config: TrainConfig, backend: str | None = None) -> dict[str, Any]:
    """Run the loop in this process. `backend` is for the process group under torchrun."""
    from ray_wds.base.seeding import preserved_globals
    from ray_wds.training.preflight import check_names
    from ray_wds.training.trainer import Trainer

    check_names(config)
    _enable_progress_logging()
    with preserved_globals(), _open_host(config, backend) as host:
        try:
            return Trainer(config, host).train()
        except KeyboardInterrupt as interrupt:
            if host.is_rank_zero:
                interrupt.add_note(f"To continue, run it again with name={host.name!r}.")
            raise
        finally:
            host.upload_logs()


def _enable_progress_logging() -> None:
    """Send our INFO lines to stderr, unless the program has arranged its logging otherwise."""
    ours = logging.getLogger("ray_wds")
    if ours.level == logging.NOTSET and ours.getEffectiveLevel() > logging.INFO:
        ours.setLevel(logging.INFO)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())


@contextlib.contextmanager
def _open_host(config: TrainConfig, backend: str | None) -> Iterator["FolderHost"]:
    """Yield the host for wherever this process runs, with a temporary folder of its own."""
    with tempfile.TemporaryDirectory(prefix="ray_wds-", dir=reporting.trial_scratch()) as scratch:
        if reporting.is_distributed_trainable():
            from ray_wds.launch.hosts.tune_trial import TrialHost

            # The world size is not checked here. PBT copies a config, with its num_workers, to a
            # trial that keeps the workers it has.
            yield TrialHost(scratch)
        elif reporting.in_ray_worker():
            from ray_wds.launch.hosts.ray_train import TrainHost

            _check_world_size(config)
            yield TrainHost(scratch)
        else:
            from ray_wds.launch.hosts.plain import PlainHost, plain_device

            with plain_device(config, backend) as device:
                _check_world_size(config)
                yield PlainHost(config, device, scratch)


def _check_world_size(config: TrainConfig) -> None:
    import torch.distributed as dist

    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if config.num_workers not in (None, ranks):
        raise ConfigError(
            f"The config has num_workers={config.num_workers}, but the world size is {ranks}. "
            "num_workers means ranks, which ScalingConfig or torchrun sets. For loader processes, "
            "use loader_workers."
        )


def _check_relative_paths(config: Mapping[str, Any]) -> None:
    """Explain why a relative path, which was right on the driver, is not found on a worker."""
    if not reporting.in_ray_worker():
        return
    for key in ("train_shards", "val_shards", "resume_from", "init_from"):
        if not isinstance(config.get(key), str | os.PathLike):
            continue
        path = os.fspath(config[key])
        if _is_missing_relative_path(path):
            raise ConfigError(
                f"{key} is the relative path {path!r}, but Ray's workers run in another "
                f"directory ({os.getcwd()}). Make it absolute, as "
                "TrainConfig(...).to_dict() does."
            )


def _is_missing_relative_path(path: str) -> bool:
    """Tell whether a path starts with a plain name that the current directory does not hold."""
    from ray_wds.data.storage.locations import scheme

    if scheme(path):
        return False
    first_part = path.split("/")[0]
    is_absolute = first_part == ""
    needs_expanding = any(character in first_part for character in "~${*?[")
    return not (is_absolute or needs_expanding or os.path.exists(first_part))
