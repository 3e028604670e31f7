"""Chooses a loader's order and its planner, from its options and from where its shards are.

Plain local tars are shuffled as a whole, and so is small fetched data. Remote shards are shuffled
in blocks if they can be read by range, and otherwise as many at a time as the cache holds. Buckets
span all shards, so they are read by range or else need room for all.
"""

import dataclasses
import logging
import math

from ray_wds.base.errors import ConfigError, tidy
from ray_wds.loader.cache_budget import HEADROOM, SMALL_BYTES, room_of_rank
from ray_wds.loader.options import LoaderOptions
from ray_wds.plan.mixture import Ingredient, MixturePlanner
from ray_wds.plan.one_per_step import BucketPlanner, OnePerStepPlanner
from ray_wds.plan.order import OrderSettings
from ray_wds.plan.planner import CountSamples, ExactPlanner, Planner, ResampledPlanner
from ray_wds.source.data_source import DataSource
from ray_wds.source.listing import Listing
from ray_wds.source.mix import Mix, has_weights, sources_of
from ray_wds.source.shard_list import ShardList

log = logging.getLogger(__name__)

FETCHED_WINDOW = 4  # shards that are mixed at first, and at least
_WIDEST_WINDOW = 256  # shards; each that is held costs an open file

DEFAULT_BLOCK_BYTES = 1_000_000
# A block's samples come in consecutive turns of its stream. If they are alike, as in shards that
# are sorted by label, long blocks skew many steps in a row. These bound the default.
_MOST_SAMPLES = 32
_LEAST_BLOCKS_PER_STREAM = 4
_LEAST_STREAMS = 128  # so that the blocks of a small batch take turns


def choose_order(source: DataSource, options: LoaderOptions, world_size: int) -> OrderSettings:
    shards, sources = source.shard_list, [each.shard_list for each in sources_of(source)]
    if all(each.has_buckets for each in sources):
        return _order_of_buckets(shards, options, world_size)
    is_windowed = options.resampled or shards.is_fetched
    streams, block = options.streams or (world_size if is_windowed else 1), 0
    if _takes_blocks(shards, options, world_size):
        batch = options.sizes().global_batch(world_size)
        block = max(_block(each, options, batch) for each in sources)
        if options.shuffle:
            streams = 1 if isinstance(source, Mix) else _streams(shards, options, block, batch)
    elif _is_shuffled_whole(shards, options, world_size):
        streams = 1
    order = OrderSettings(
        shuffle=options.shuffle, seed=options.seed, streams=streams, window=1, block=block
    )
    window, first_window = _window(shards, shards, options, order, world_size)
    return dataclasses.replace(order, window=window, first_window=first_window)


def _order_of_buckets(shards: ShardList, options: LoaderOptions, world_size: int) -> OrderSettings:
    for name in ("shuffle_window", "streams", "resampled"):
        if getattr(options, name):
            raise ConfigError(f"The buckets of {shards} span all shards, so leave out {name}.")
    is_ranged = _takes_blocks(shards, options, world_size)
    block = _block(shards, options, batch=1) if is_ranged else 0
    return OrderSettings(
        shuffle=options.shuffle, seed=options.seed, streams=1, window=len(shards.urls), block=block
    )


def planner_for(
    source: DataSource,
    options: LoaderOptions,
    world_size: int,
    order: OrderSettings | None = None,
    count: CountSamples | None = None,
) -> Planner:
    """Plan `order`, or a new one. With `count`, `resampled` does without a scan."""
    shards, sizes = source.shard_list, options.sizes()
    order = order or choose_order(source, options, world_size)
    if isinstance(source, Mix):
        if options.resampled:
            raise ConfigError("A mixture never runs out, so it does not take resampled=True.")
        batch, sources = sizes.global_batch(world_size), {}
        for name, weight in source.weights.items():
            own = source.sources[name].shard_list
            block = _block(own, options, batch) if order.block else 0
            streams = _streams(own, options, block, batch) if order.is_in_blocks else 0
            window, first = _window(own, shards, options, order, world_size)
            if own.has_buckets:
                streams, window, first = 1, len(own.urls), 0
            sources[name] = Ingredient(own, weight, window, own.is_fetched, block, streams, first)
        if source.one_per_step:
            return OnePerStepPlanner(sources, sizes, order, by_size=not has_weights(source))
        return MixturePlanner(sources, sizes, order)
    if shards.has_buckets:
        return BucketPlanner(shards, sizes, order)
    if not options.resampled:
        return ExactPlanner(shards, sizes, order)
    total = len(shards.urls)
    if shards.is_whole and count:
        return ResampledPlanner(total, lambda: shards.names_fingerprint, count, sizes, order)

    def count_items(window: list[int], _: list[int]) -> list[int]:
        return shards.counts[window].tolist()

    return ResampledPlanner(total, lambda: shards.fingerprint, count_items, sizes, order)


def warn_if_fetched_whole(shards: ShardList, options: LoaderOptions, planner: Planner) -> None:
    """Whole shards make a poor shuffle, so say why they are used unless they were asked for."""
    order = planner.settings
    is_global = order.streams == 1 and order.window >= len(shards.urls) and not order.first_window
    if _asks_for_shards(options) or (not order.block and (planner.is_restored or is_global)):
        return
    is_remote = any(each.is_remote for each in shards.listings)
    after_scan = order.shuffle or order.block > 0
    why = _why_not_blocks(shards, options, after_scan) if is_remote or options.block_size else None
    if why:
        effect = f", and {order.window:,} are mixed at a time" if order.shuffle else ""
        effect = ", which is slow for the restored order" if planner.is_restored else effect
        message = f"Whole shards are fetched{effect}. {why} block_size=0 asks for that silently."
        log.warning("%s", tidy(message))


def _asks_for_shards(options: LoaderOptions) -> bool:
    sets_order = options.shuffle and (options.shuffle_window or options.streams)
    if options.block_size is None:
        return options.resampled or bool(sets_order)
    return options.block_size == 0


def _takes_blocks(shards: ShardList, options: LoaderOptions, world_size: int) -> bool:
    if _asks_for_shards(options) or not (options.block_size or shards.is_fetched):
        return False
    if shards.has_buckets and not options.block_size:  # a sample would cost a request
        is_small = _is_shuffled_whole(shards, options, world_size)
        return not is_small and not _why_not_blocks(shards, options, after_scan=True)
    if not _why_not_blocks(shards, options, after_scan=False):
        return True
    is_needed = options.shuffle and not _is_shuffled_whole(shards, options, world_size)
    return bool(options.block_size or is_needed) and not _why_not_blocks(shards, options, True)


def _why_not_blocks(shards: ShardList, options: LoaderOptions, after_scan: bool) -> str | None:
    for each in shards.listings:
        if options.block_size or each.is_fetched:
            why = each.obstacle if after_scan else each.ranges.obstacle
            if why:
                return f"The shards of {each} cannot be read by byte range: {why}."
    if not (options.block_size or _uncached(shards)) and shards.is_scattered:
        return f"The buckets of {shards} lie all over their shards."
    return None


def _is_shuffled_whole(shards: ShardList, options: LoaderOptions, world_size: int) -> bool:
    """Tell whether fetched data is so small that every node may as well have all of it."""
    if not options.shuffle or options.resampled or options.shuffle_window or options.streams:
        return False
    fetched = [each for each in shards.listings if each.is_fetched]
    if not 0 < sum(len(each.urls) for each in fetched) <= _WIDEST_WINDOW:
        return False
    _ = shards.counts  # a scan tells the sizes
    size = sum(each.shard_bytes * len(each.urls) for each in fetched)
    return size <= min(SMALL_BYTES, room_of_rank(fetched[0], options, world_size) / HEADROOM)


def _uncached(shards: ShardList) -> list[Listing]:
    return [each for each in shards.listings if each.storage.cache.is_off and each.is_fetched]


def _block(shards: ShardList, options: LoaderOptions, batch: int) -> int:
    """Return how many samples, or groups, make a block."""
    items = int(shards.counts.sum())
    if not items:
        return 1
    size = sum(each.sample_bytes * int(each.counts.sum()) for each in shards.listings)
    item_bytes = size / int(shards.sample_counts.sum()) * shards.samples_per_item
    block = round((options.block_size or DEFAULT_BLOCK_BYTES) / item_bytes)
    if options.shuffle and not options.block_size:
        streams = options.streams or batch
        block = min(block, _MOST_SAMPLES, items // (streams * _LEAST_BLOCKS_PER_STREAM))
    return max(1, min(block, items))


def _streams(shards: ShardList, options: LoaderOptions, block: int, batch: int) -> int:
    """Return the streams of an order of shuffled blocks. Each sample of a batch has its own."""
    room = int(shards.counts.sum()) // (batch * block * _LEAST_BLOCKS_PER_STREAM)
    return options.streams or batch * max(1, min(math.ceil(_LEAST_STREAMS / batch), room))


def _window(
    shards: ShardList,
    among: ShardList,
    options: LoaderOptions,
    order: OrderSettings,
    world_size: int,
) -> tuple[int, int]:
    """Return a source's window and its first window. It shares its room with all `among`."""
    total, fetched = len(shards.urls), [each for each in shards.listings if each.is_fetched]
    if not options.shuffle or options.shuffle_window:
        return min(options.shuffle_window or 1, total) if options.shuffle else 1, 0
    if not (fetched or options.resampled) or (
        _is_shuffled_whole(among, options, world_size) and not order.block
    ):
        return total, 0
    if order.block or (options.resampled and not _uncached(shards)):
        return min(FETCHED_WINDOW, total), 0
    sharers = sum(each.is_fetched for each in among.listings) / len(fetched)
    streams = math.ceil(order.streams / world_size)  # of one rank
    room = room_of_rank(fetched[0], options, world_size) / sharers / streams
    # Two windows must fit, since the next is fetched ahead. Powers of two keep the choice steady.
    fitting = room / (2 * HEADROOM * max(1, *(each.shard_bytes for each in fetched)))
    window = min(1 << int(math.log2(max(1, fitting))), _WIDEST_WINDOW)
    window = window if _uncached(shards) else max(window, FETCHED_WINDOW)
    if options.resampled or min(window, total) <= FETCHED_WINDOW:
        return min(window, FETCHED_WINDOW, total), 0
    return min(window, total), FETCHED_WINDOW
