"""Counts the samples of many shards. Each result is kept, so a scan can resume."""

from collections.abc import Sequence

import msgpack

from ray_wds.data.shards.access import access_to
from ray_wds.data.shards.kept_offsets import KeptOffsets
from ray_wds.data.shards.offsets import Summary
from ray_wds.data.source.work.in_parallel import ShardProgress, for_each_shard
from ray_wds.data.source.work.over_ranks import Board
from ray_wds.data.storage.locations import digest
from ray_wds.data.storage.storage import Storage

# Offsets spare other nodes a scan of their own, but they all lie in the memory of rank 0.
_MAX_OFFSETS_BYTES = 4 << 20  # of one shard
_MAX_SHARED_BYTES = 512 << 20


def scan(urls: Sequence[str], storage: Storage) -> list[Summary]:
    """Scan shards, together with the other ranks of the job if there is one."""
    progress = ShardProgress("Counting samples, which is needed only once", len(urls))
    board = Board.of_job(digest("\n".join(urls))) if len(urls) > 1 else None

    def compute(shards: range) -> list[Summary]:
        part, summaries = [urls[shard] for shard in shards], []
        found = for_each_shard(part, storage, lambda used, i: summarize(used, part[i]), progress)
        for shard, summary in zip(shards, found, strict=True):
            summaries.append(summary)
            if board is not None:
                board.put(str(shard), msgpack.packb([summary, _table(urls[shard], storage, board)]))
        return summaries

    def collect(shards: range) -> list[Summary]:
        assert board is not None
        summaries = []
        for shard in shards:
            fields, table = msgpack.unpackb(board.get(str(shard)))
            summaries.append(Summary(*fields))
            kept = KeptOffsets(urls[shard], storage)
            if not kept.holds(summaries[-1].version):
                kept.keep(summaries[-1], table)
        progress.advance(len(shards))
        return summaries

    return (
        compute(range(len(urls))) if board is None else board.in_parts(len(urls), compute, collect)
    )


def summarize(storage: Storage, url: str) -> Summary:
    """Count a shard's samples, reading it only if no earlier scan has."""
    summary = KeptOffsets(url, storage).summary()
    if summary is not None:
        return summary
    with access_to(url, storage).offsets() as offsets:
        return offsets.summary


def _table(url: str, storage: Storage, board: Board) -> bytes:
    """Return a shard's offsets, if they are at hand and the board has room for them."""
    offsets = KeptOffsets(url, storage).open(storage.stat(url))
    if offsets is None:
        return b""
    with offsets:
        size = offsets.summary.offsets_bytes
        fits = size <= _MAX_OFFSETS_BYTES and board.reserve(size, _MAX_SHARED_BYTES)
        return offsets.table() if fits else b""
