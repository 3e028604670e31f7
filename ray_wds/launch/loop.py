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
    from ray_wds.launch.hosts.plain import FolderHost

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
        _refuse_lost_paths(config)
        config = TrainConfig.from_dict(config)
    return train_here(config)


def train_here(config: TrainConfig, backend: str | None = None) -> dict[str, Any]:
    from ray_wds.base.seeding import preserved_globals
    from ray_wds.training.preflight import check_names
    from ray_wds.training.trainer import Trainer

    check_names(config)
    show_progress()
    with preserved_globals(), _host(config, backend) as host:
        try:
            return Trainer(config, host).train()
        except KeyboardInterrupt as interrupt:
            if host.is_first:
                interrupt.add_note(f"To continue, run it again with name={host.name!r}.")
            raise
        finally:
            host.upload_logs()


def show_progress() -> None:
    """Send our INFO lines to stderr, unless the program has arranged its logging otherwise."""
    ours = logging.getLogger("ray_wds")
    if ours.level == logging.NOTSET and ours.getEffectiveLevel() > logging.INFO:
        ours.setLevel(logging.INFO)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())


@contextlib.contextmanager
def _host(config: TrainConfig, backend: str | None) -> Iterator["FolderHost"]:
    from ray_wds.launch.hosts.plain import PlainHost, plain_device

    session = reporting.current_session()
    with tempfile.TemporaryDirectory(prefix="ray_wds-", dir=session and session.scratch) as scratch:
        if session or reporting.in_train_worker():
            from ray_wds.launch.hosts.ray_hosts import TrainHost, TrialHost

            if not session:  # PBT copies a config to a trial that keeps its own workers
                _check_ranks(config)
            yield TrialHost(session, scratch) if session else TrainHost(scratch)
        else:
            with plain_device(config, backend) as device:
                _check_ranks(config)
                yield PlainHost(config, device, scratch)


def _check_ranks(config: TrainConfig) -> None:
    import torch.distributed as dist

    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if config.num_workers not in (None, ranks):
        raise ConfigError(
            f"The config has num_workers={config.num_workers}, but the world size is {ranks}. "
            "num_workers means ranks, which ScalingConfig or torchrun sets. For loader processes, "
            "use loader_workers."
        )


def _refuse_lost_paths(config: Mapping[str, Any]) -> None:
    """Explain why a relative path, which was right on the driver, is not found on a worker."""
    from ray_wds.data.storage.locations import scheme

    if not (reporting.current_session() or reporting.in_train_worker()):
        return
    for key in ("train_shards", "val_shards", "resume_from", "init_from"):
        if isinstance(config.get(key), str | os.PathLike):
            path = os.fspath(config[key])
            first = path.split("/")[0]
            is_plain_name = not scheme(path) and not set(first) & set("~${*?[")
            if first and is_plain_name and not os.path.exists(first):
                raise ConfigError(
                    f"{key} is the relative path {path!r}, but Ray's workers run in another "
                    f"directory ({os.getcwd()}). Make it absolute, as "
                    "TrainConfig(...).to_dict() does."
                )
