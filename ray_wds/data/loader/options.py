"""Checks a loader's arguments and settles those left open: ranks, batch size and the order."""

import os
import warnings
from dataclasses import dataclass

import torch.distributed as dist

from ray_wds.base.errors import ConfigError, check_count
from ray_wds.base.sizes import format_size
from ray_wds.data.plan.order import OrderSettings
from ray_wds.data.plan.schedule import Schedule
from ray_wds.data.source.catalog import Catalog

FETCHED_WINDOW = 4  # shards


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of a loader whose meaning depends on the number of ranks."""

    batch_size: int | None
    global_batch_size: int | None
    drop_last: bool
    steps_per_epoch: int | None
    shuffle: bool
    seed: int
    streams: int | None
    window: int | None
    resampled: bool

    def schedule(self, catalog: Catalog, world_size: int) -> Schedule:
        schedule = Schedule(
            global_batch=global_batch(self.batch_size, self.global_batch_size, world_size),
            total=0 if self.resampled else int(catalog.ends[-1]),
            world_size=world_size,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch and int(self.steps_per_epoch),
        )
        if not self.resampled:
            check_enough(schedule, catalog)
        return schedule

    def order(self, catalog: Catalog, world_size: int) -> OrderSettings:
        everything = catalog.in_place and not self.resampled
        window = self.window or (len(catalog.urls) if everything else FETCHED_WINDOW)
        return OrderSettings(
            shuffle=bool(self.shuffle),
            seed=int(self.seed),
            streams=int(self.streams or (1 if everything else world_size)),
            window=min(int(window), len(catalog.urls)) if self.shuffle else 1,
        )


def place_in_job() -> tuple[int, int] | None:
    """Return the rank and world size of torch.distributed's job, if there is one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    found = place_in_job() or (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    check_count("rank", rank, least=0)
    check_count("world_size", world_size)
    world_size = int(world_size or found[1])
    if rank is None:
        rank = found[0] if world_size > 1 else 0
    if rank >= world_size:
        raise ConfigError(f"rank is {rank}, but world_size is {world_size}.")
    return int(rank), world_size


def global_batch(batch_size: int | None, global_batch_size: int | None, world_size: int) -> int:
    check_count("batch_size", batch_size)
    check_count("global_batch_size", global_batch_size)
    if batch_size and global_batch_size:
        raise ConfigError(
            f"Give batch_size ({batch_size}, per rank) or global_batch_size "
            f"({global_batch_size}, over all ranks), not both."
        )
    size = int(global_batch_size or (batch_size or 1) * world_size)
    if size < world_size:
        raise ConfigError(
            f"global_batch_size is {size}, which leaves some of the {world_size} ranks without a "
            "sample. Raise it, or use fewer ranks."
        )
    return size


def check_enough(schedule: Schedule, catalog: Catalog) -> None:
    have = f"{catalog} holds {schedule.total:,} samples"
    if schedule.total == 0:
        raise ConfigError(f"{have}. A sample's files are named KEY.FIELD, like 0001.jpg.")
    if schedule.total < schedule.world_size:
        raise ConfigError(f"{have}, fewer than the {schedule.world_size} ranks. Use fewer ranks.")
    if schedule.steps == 0:
        raise ConfigError(
            f"{have}, under one global batch of {schedule.global_batch:,}, so drop_last=True "
            "leaves no step. Lower the batch size or keep the last step."
        )


def check_cache(
    catalog: Catalog, settings: OrderSettings, world_size: int, first: int, restored: bool
) -> None:
    """Refuse a window that the cache cannot hold. A restored order must run, so it only warns."""
    if restored and settings.streams < world_size:
        warnings.warn(
            f"The restored order has {settings.streams} streams for {world_size} ranks, so "
            "several ranks fetch each shard. Only a new run chooses its streams again.",
            stacklevel=3,
        )
    sizes = catalog.sizes
    if len(sizes):
        usual, largest = float(sizes.mean()), float(sizes.max())
    else:
        with catalog.open(first) as shard:
            usual = largest = shard.summary.tar_bytes
    streams = -(-settings.streams // world_size)
    shards = min(settings.window, -(-len(catalog.urls) // settings.streams)) * streams
    limit = catalog.opener.cache.limit()
    if shards * usual <= limit:
        return
    fitting = int(limit / (1.1 * largest * streams))
    message = (
        f"A rank reads {shards} shards of about {format_size(usual)} at a time, but the cache may "
        f'hold {format_size(limit)}. cache_size="{format_size(1.1 * shards * largest)}" per rank '
        "on the node would fit, and twice that lets it fetch ahead"
    )
    if restored:
        warnings.warn(f"{message}. Until then, shards are fetched many times.", stacklevel=3)
    else:
        raise ConfigError(message + (f"; or set shuffle_window={fitting}." if fitting else "."))
