"""A loader's arguments, checked, and the order that follows from those left open."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_count, as_number, as_optional_count, as_seed, as_truth
from ray_wds.data.plan.exact import ExactPlanner
from ray_wds.data.plan.mixture import Ingredient, MixturePlanner
from ray_wds.data.plan.order import OrderSettings
from ray_wds.data.plan.planner import Planner, Sizes
from ray_wds.data.plan.resampled import CountSamples, ResampledPlanner
from ray_wds.data.samples.batching import Collate, Transform
from ray_wds.data.samples.stages import StagedTransform
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.source.mix import Mix

FETCHED_WINDOW = 4  # shards


def _as_function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be a function or another callable, not {value!r}.")
    if isinstance(value, type) and issubclass(value, StagedTransform):
        raise ConfigError(f"{name} is the class {value.__name__}. Pass {value.__name__}(...).")
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "batch_size": as_optional_count,
    "global_batch_size": as_optional_count,
    "shuffle": as_truth,
    "seed": as_seed,
    "transform": _as_function,
    "collate_fn": _as_function,
    "drop_last": as_truth,
    "num_workers": partial(as_count, least=0),
    "max_skip_share": partial(as_number, most=1),
    "shuffle_window": as_optional_count,
    "streams": as_optional_count,
    "resampled": as_truth,
    "steps_per_epoch": as_optional_count,
    "rank": partial(as_optional_count, least=0),
    "world_size": as_optional_count,
    "micro_batches": as_optional_count,
    "max_micro_batch": as_optional_count,
    "with_keys": as_truth,
    "repeat_singles": as_truth,
    "allow_changed_data": as_truth,
    "stall_timeout_s": as_number,
}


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
    max_micro_batch: int | None = None
    with_keys: bool = False
    repeat_singles: bool = False
    allow_changed_data: bool = False
    stall_timeout_s: float = 600

    def __post_init__(self) -> None:
        for name, read in _READERS.items():
            object.__setattr__(self, name, read(name, getattr(self, name)))
        if self.on_error not in ("raise", "skip"):
            raise unknown("on_error", self.on_error, ("raise", "skip"))
        if self.max_micro_batch and not self.micro_batches:
            raise ConfigError("max_micro_batch cuts a step into a list, so it needs micro_batches.")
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
        is_windowed = self.resampled or source.catalog.is_fetched
        return OrderSettings(
            shuffle=self.shuffle,
            seed=self.seed,
            streams=self.streams or (world_size if is_windowed else 1),
            window=self._window(source),
        )

    def planner(self, source: DataSource, order: OrderSettings, count: CountSamples) -> Planner:
        """`count` gives the samples of shards without a scan, which only `resampled` needs."""
        if isinstance(source, Mix):
            if self.resampled:
                raise ConfigError("A mixture never runs out, so it does not take resampled=True.")
            sources = {
                name: Ingredient(each.view, weight, self._window(each), each.catalog.is_fetched)
                for (name, each), weight in zip(
                    source.sources.items(), source.weights.values(), strict=True
                )
            }
            return MixturePlanner(sources, self.sizes(), order)
        view, catalog = source.view, source.catalog
        if not self.resampled:
            return ExactPlanner(view, self.sizes(), order)
        shards = len(catalog.urls)
        if view.is_whole:
            return ResampledPlanner(
                shards, lambda: catalog.names_fingerprint, count, self.sizes(), order
            )

        def count_items(window: list[int], _: list[int]) -> list[int]:
            return view.counts[window].tolist()

        return ResampledPlanner(shards, lambda: view.fingerprint, count_items, self.sizes(), order)

    def _window(self, source: DataSource) -> int:
        shards = len(source.catalog.urls)
        usual = FETCHED_WINDOW if self.resampled or source.catalog.is_fetched else shards
        return min(self.shuffle_window or usual, shards) if self.shuffle else 1
