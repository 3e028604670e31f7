"""A pass that is shuffled in blocks: short runs of samples, each of which one request can fetch.

The samples are numbered in stored order, and rotated by an amount that each pass draws. That ring
is cut into blocks, across the shards' borders, and the blocks are permuted. The resulting line is
cut into streams, each of which is read in sequence. Stored states rely on every rule here.
"""

import numpy as np

from ray_wds.base.permutation import derive, permute


class BlockPass:
    """One pass. Position p belongs to stream p mod `streams`."""

    def __init__(self, counts: np.ndarray, streams: int, block: int, key: int) -> None:
        self._shard_starts = np.concatenate([[0], np.cumsum(counts)])
        self._total = int(self._shard_starts[-1])
        self._streams, self._block, self._key = streams, block, key
        self._rotation = derive(key) % self._total

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's shard, and its sample in that shard."""
        within_stream, stream = np.divmod(positions, self._streams)
        length, longer_streams = divmod(self._total, self._streams)
        on_line = stream * length + np.minimum(stream, longer_streams) + within_stream
        blocks, within_block = np.divmod(on_line, self._block)
        whole_blocks = self._total // self._block
        is_whole = blocks < whole_blocks  # the short block stays at the end of the line
        blocks[is_whole] = permute(blocks[is_whole], whole_blocks, self._key)
        stored = (blocks * self._block + within_block + self._rotation) % self._total
        shards = np.searchsorted(self._shard_starts, stored, side="right") - 1
        return shards, stored - self._shard_starts[shards]

    def window(self, position: int, ahead: int) -> list[int]:
        """No shard is worth fetching whole ahead of time."""
        return []
