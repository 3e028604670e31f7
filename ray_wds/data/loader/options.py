"""A loader's arguments, checked, and the order that follows from those left open."""

from dataclasses import dataclass

import torch

from ray_wds.base.errors import ConfigError, check_count, unknown
from ray_wds.data.plan.exact import ExactPlanner
from ray_wds.data.plan.order import OrderSettings
from ray_wds.data.plan.planner import Planner, Sizes
from ray_wds.data.plan.resampled import CountSamples, ResampledPlanner
from ray_wds.data.samples.batching import Collate, Transform
from ray_wds.data.source.data_source import DataSource

FETCHED_WINDOW = 4  # shards


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """The arguments of `Loader` other than its source. Its docstring says what they mean."""

    batch_size: int | None = None
    global_batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    transform: Transform | None = None
    collate_fn: Collate | None = None
    drop_last: bool = False
    num_workers: int = 0
    device: torch.device | str | int | None = None
    on_error: str = "raise"
    max_skip_share: float = 0.05
    shuffle_window: int | None = None
    streams: int | None = None
    resampled: bool = False
    steps_per_epoch: int | None = None
    rank: int | None = None
    world_size: int | None = None
    micro_batches: int | None = None
    repeat_singles: bool = False

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=-(1 << 63))
        for name in ("num_workers", "rank"):
            check_count(name, getattr(self, name), least=0)
        for name in ("shuffle_window", "streams", "world_size", "micro_batches"):
            check_count(name, getattr(self, name))
        if self.on_error not in ("raise", "skip"):
            raise unknown("on_error", self.on_error, ("raise", "skip"))
        if not 0 <= self.max_skip_share <= 1:
            raise ConfigError(f"max_skip_share must be from 0 to 1, not {self.max_skip_share!r}.")
        sizes = self.sizes()
        if self.resampled and not sizes.steps_per_epoch:
            raise ConfigError("resampled=True never runs out, so it needs steps_per_epoch.")

    def sizes(self) -> Sizes:
        return Sizes(
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch,
        )

    def order(self, source: DataSource, world_size: int) -> OrderSettings:
        """Shuffle plain local tars as a whole. Otherwise each rank reads a few shards at a time."""
        shards = len(source.catalog.urls)
        if self.resampled or source.catalog.is_fetched:
            streams, window = world_size, FETCHED_WINDOW
        else:
            streams, window = 1, shards
        return OrderSettings(
            shuffle=bool(self.shuffle),
            seed=int(self.seed),
            streams=int(self.streams or streams),
            window=min(int(self.shuffle_window or window), shards) if self.shuffle else 1,
        )

    def planner(self, source: DataSource, order: OrderSettings, count: CountSamples) -> Planner:
        if self.resampled:
            return ResampledPlanner(source.catalog, count, self.sizes(), order)
        return ExactPlanner(source.view, self.sizes(), order)
