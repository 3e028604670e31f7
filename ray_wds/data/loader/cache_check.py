"""Checks that the node's cache can hold the shards that a rank reads at a time."""

import math
import warnings

from ray_wds.base.errors import ConfigError
from ray_wds.base.sizes import format_size
from ray_wds.data.plan.order import OrderSettings
from ray_wds.data.source.catalog import Catalog

_HEADROOM = 1.1  # an entry also holds its offsets


def check_cache(
    catalog: Catalog, order: OrderSettings, world_size: int, first_shard: int, restored: bool
) -> None:
    """Refuse a window that the cache cannot hold. A restored order must run, so it only warns."""
    if restored and order.streams < world_size:
        warnings.warn(
            f"The restored order has {order.streams} streams for {world_size} ranks, so "
            "several ranks fetch each shard. Only a new run chooses its streams again.",
            stacklevel=3,
        )
    if catalog.storage.cache.is_read_only():
        return
    usual, largest = _shard_sizes(catalog, first_shard)
    streams = math.ceil(order.streams / world_size)  # of one rank
    shards = streams * min(order.window, math.ceil(len(catalog.urls) / order.streams))
    with catalog.storage.blaming_cache(catalog.urls[first_shard]):
        limit = catalog.storage.cache.limit()
    if shards * usual <= limit:
        return
    message = (
        f"A rank reads {shards} shards of about {format_size(usual)} at a time, but the cache may "
        f'hold {format_size(limit)}. cache_size="{format_size(_HEADROOM * shards * largest)}" per '
        "rank on the node would fit, and twice that lets it fetch ahead"
    )
    if restored:
        warnings.warn(f"{message}. Until then, shards are fetched many times.", stacklevel=3)
        return
    window = int(limit / (_HEADROOM * largest * streams))
    raise ConfigError(f"{message}; or set shuffle_window={window}." if window else f"{message}.")


def _shard_sizes(catalog: Catalog, first_shard: int) -> tuple[float, float]:
    """Return the mean and the largest size. Where none is known, the first shard stands for all."""
    sizes = catalog.known_sizes
    if len(sizes):
        return float(sizes.mean()), float(sizes.max())
    with catalog.open(first_shard) as shard:
        return shard.summary.tar_bytes, shard.summary.tar_bytes
