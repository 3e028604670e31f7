"""Chooses between whole shards and blocks, and how long the blocks of a new order are."""

import math

from ray_wds.data.source.catalog import Catalog
from ray_wds.data.source.data_source import DataSource

DEFAULT_BLOCK_BYTES = 1_000_000
# A block's samples come in consecutive turns of its stream. If they are alike, as in shards that
# are sorted by label, long blocks skew many steps in a row. These bound the default.
_MOST_SAMPLES = 32
_LEAST_BLOCKS_PER_STREAM = 4
_LEAST_STREAMS = 128  # so that the blocks of a small batch take turns


def ranged_parts(source: DataSource, on_request: bool) -> list[Catalog]:
    """List the parts that blocks are meant for: the fetched ones, or on request all."""
    return [part for part in source.catalog.parts if on_request or part.is_fetched]


def first_obstacle(parts: list[Catalog]) -> str | None:
    """Say why the first of these that cannot be read by range cannot."""
    for part in parts:
        if part.ranges.obstacle:
            return f"The shards of {part} cannot be read by byte range: {part.ranges.obstacle}."
    return None


def block_items(source: DataSource, block_size: int | None, streams: int | None) -> int:
    """Return how many samples, or groups, make a block. `streams` is None if not shuffling."""
    counts = source.view.counts
    if not counts.any():
        return 1
    parts = source.catalog.parts
    total_bytes = sum(part.ranges.sample_bytes * int(part.counts.sum()) for part in parts)
    item_bytes = total_bytes / int(source.catalog.counts.sum()) * source.view.samples_per_item
    items = round((block_size or DEFAULT_BLOCK_BYTES) / item_bytes)
    if streams and not block_size:
        items = min(items, _MOST_SAMPLES, int(counts.sum()) // (streams * _LEAST_BLOCKS_PER_STREAM))
    return max(1, min(items, int(counts.sum())))


def block_streams(source: DataSource, block: int, global_batch: int) -> int:
    """Return the streams of a shuffled order. Each sample of a batch has its own."""
    room = int(source.view.counts.sum()) // (global_batch * block * _LEAST_BLOCKS_PER_STREAM)
    return global_batch * max(1, min(math.ceil(_LEAST_STREAMS / global_batch), room))
