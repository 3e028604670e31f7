"""Checks that the node's cache can hold the shards that a rank reads at a time."""

import math
import warnings

import numpy as np

from ray_wds.base.errors import ConfigError
from ray_wds.base.sizes import format_size
from ray_wds.data.plan.mixture import MixturePlanner
from ray_wds.data.plan.planner import Planner
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.source.joined_catalog import AnyCatalog
from ray_wds.data.source.mix import Mix

_HEADROOM = 1.1  # an entry also holds its offsets


def check_cache(source: DataSource, planner: Planner, world_size: int, first: list[int]) -> None:
    """Refuse a window that the cache cannot hold. A restored order must run, so it only warns.

    `first` are the shards of the first step.
    """
    order, restored = planner.settings, planner.is_restored
    windows = _windows(source, planner)
    if not windows:
        return
    catalog = windows[0][0]
    if restored and order.streams < world_size:
        warnings.warn(
            f"The restored order has {order.streams} streams for {world_size} ranks, so "
            "several ranks fetch each shard. Only a new run chooses its streams again.",
            stacklevel=3,
        )
    if catalog.storage.cache.is_read_only():
        return
    streams = math.ceil(order.streams / world_size)  # of one rank
    shards, usual, largest = 0, 0.0, 0.0  # the last two in bytes, of all those shards
    for each, window in windows:
        number = streams * min(window, math.ceil(len(each.urls) / order.streams))
        mean, most = _shard_sizes(each, {source.catalog.urls[shard] for shard in first})
        shards, usual, largest = shards + number, usual + number * mean, largest + number * most
    with catalog.storage.blaming_cache(catalog.urls[0]):
        limit = catalog.storage.cache.limit()
    if usual <= limit:
        return
    message = (
        f"A rank reads {shards} shards of about {format_size(usual / shards)} at a time, but the "
        f'cache may hold {format_size(limit)}. cache_size="{format_size(_HEADROOM * largest)}" per '
        "rank on the node would fit, and twice that lets it fetch ahead"
    )
    if restored:
        warnings.warn(f"{message}. Until then, shards are fetched many times.", stacklevel=3)
        return
    window = int(limit / (_HEADROOM * largest / shards * streams * len(windows)))
    raise ConfigError(f"{message}; or set shuffle_window={window}." if window else f"{message}.")


def _windows(source: DataSource, planner: Planner) -> list[tuple[AnyCatalog, int]]:
    """Return the catalogs that go through the cache, each with its window."""
    if not (isinstance(source, Mix) and isinstance(planner, MixturePlanner)):
        return [(source.catalog, planner.settings.window)]
    used = {name: each for name, each in planner.sources.items() if each.is_fetched and each.weight}
    return [(source.sources[name].catalog, each.window) for name, each in used.items()]


def _shard_sizes(catalog: AnyCatalog, needed: set[str]) -> tuple[float, float]:
    """Return the mean and the largest size. Where none is known, a needed shard stands for all."""
    sizes = np.concatenate([part.known_sizes for part in catalog.parts])
    if len(sizes):
        return float(sizes.mean()), float(sizes.max())
    for shard, url in enumerate(catalog.urls):
        if url in needed:
            with catalog.open(shard) as opened:
                return opened.summary.tar_bytes, opened.summary.tar_bytes
    return 0, 0
