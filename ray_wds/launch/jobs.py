"""Trains and predicts for the command line: on Ray's workers, as a torchrun rank, or here."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq
import torch.distributed as dist

from ray_wds.base import sigterm
from ray_wds.base.errors import ConfigError
from ray_wds.base.scratch import Scratch
from ray_wds.launch.claim import claimed
from ray_wds.launch.cluster import ClusterOptions, cluster_for
from ray_wds.launch.devices import rank_device
from ray_wds.launch.loop import train_here, train_loop
from ray_wds.launch.prediction import predict
from ray_wds.training import config_keys as keys
from ray_wds.training.predict_rows import ClassScore, read_metrics, worst_classes
from ray_wds.training.preflight import check_names, check_shards
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.train_config import TrainConfig

_WORST_CLASSES_SHOWN = 10
_PATH_KEYS = ("cache_dir", "counts", "init_from")
_WORKER_KEYS = ("num_workers", "num_cpus_per_worker", "use_gpu")


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_folder(config: TrainConfig) -> StoragePath:
    """Return the folder of a command's run or sweep."""
    return StoragePath.at(config.storage_path) / str(config.name)


@contextlib.contextmanager
def claimed_and_checked(config: TrainConfig, options: ClusterOptions) -> Iterator[None]:
    """Hold a run's or a sweep's name, and find what is wrong before Ray takes its time to start."""
    folder, start = run_folder(config), config.resume_from or config.init_from
    with contextlib.ExitStack() as stack:
        with sigterm.nothing_to_save():
            stack.enter_context(claimed(folder))
            if start and folder.latest_checkpoint() is None:
                StoragePath.at(start).checkpoint_file()  # This raises if there is none.
            check_names(config)
            # On a cluster the samples are not counted here, since the workers share that scan.
            check_shards(config, config.num_workers or 1, count=options.is_local)
        yield


def train(config: TrainConfig, options: ClusterOptions, resume_hint: str) -> dict[str, Any]:
    """Train to the end, and return the last metrics. `resume_hint` is logged under torchrun."""
    if under_torchrun():
        if options.address or options.max_failures:
            raise ConfigError("--address and --max-failures are for Ray, and not for torchrun.")
        return train_here(config, options.backend, resume_hint)
    with claimed_and_checked(config, options), cluster_for(config, options) as workers:
        from ray_wds.launch.torch_trainer import run_on_workers

        function = functools.partial(train_loop, config.to_dict())
        return run_on_workers(function, config, options, workers, run_folder(config))


@dataclass(frozen=True)
class Summary:
    """What a table of predictions holds."""

    output: str
    rows: int
    metrics: dict[str, Any]
    worst_classes: list[ClassScore]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The arguments of `predict`."""

    checkpoint: str | None
    shards: Any
    output: str
    ema: bool | None
    trust: bool
    changes: dict[str, Any]

    def runs_on_ray(self, options: ClusterOptions) -> bool:
        is_asked = options.address or self.changes.get("num_workers") is not None
        return bool(is_asked) and not under_torchrun()

    def run(self, options: ClusterOptions) -> Summary | None:
        """Predict. Under torchrun, only rank 0 gets the summary."""
        of_job = {key: self.changes.get(key) for key in _PATH_KEYS + _WORKER_KEYS}
        config = TrainConfig.from_dict({"train_shards": self.shards, "name": "predict", **of_job})
        if not self.runs_on_ray(options):
            if options.address:
                raise ConfigError("address is for Ray. Under torchrun, pass --address None.")
            with sigterm.nothing_to_save(), rank_device(config.use_gpu, options.backend):
                return self.on_this_rank()
        absolute = dataclasses.replace(  # Ray's workers run in another directory.
            self,
            checkpoint=self.checkpoint and keys.as_location("CHECKPOINT", self.checkpoint),
            shards=config.train_shards,
            output=keys.as_location("output", self.output),
            changes=self.changes | {k: getattr(config, k) for k in _PATH_KEYS if k in self.changes},
        )
        with cluster_for(config, options) as workers, Scratch.new() as scratch:
            from ray_wds.launch.torch_trainer import run_on_workers

            folder = StoragePath.at(scratch) / "predict"
            return run_on_workers(absolute.on_this_rank, config, options, workers, folder)

    def on_this_rank(self) -> Summary | None:
        """Rank 0 reads the table back, since the command's machine may not see it."""
        arguments: dict[str, Any] = {"ema": self.ema, "trust": self.trust, **self.changes}
        predict(self.checkpoint, self.shards, self.output, **arguments)
        if dist.is_initialized() and dist.get_rank() != 0:
            return None
        output = StoragePath.at(keys.as_location("output", self.output))
        with output.as_checkpoint_error("read"):
            file = pq.ParquetFile(output.path, filesystem=output.filesystem)
        with file:
            worst = worst_classes(file, _WORST_CLASSES_SHOWN)
            return Summary(str(output), file.metadata.num_rows, read_metrics(file), worst)
