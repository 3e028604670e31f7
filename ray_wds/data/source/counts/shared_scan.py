"""Spreads a scan over the ranks of a torch.distributed job, so that each shard is read once.

Ranks take parts from a counter in the job's key-value store. That is no collective: a rank that
asks for `len(source)` alone takes every part itself, and waits for nobody.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from ray_wds.base.waits import WaitTimer
from ray_wds.data.shards.kept_offsets import KeptOffsets
from ray_wds.data.shards.offsets import Summary
from ray_wds.data.source.counts.scan import ScanProgress, scan
from ray_wds.data.storage.locations import digest, redact
from ray_wds.data.storage.storage import Storage

_PARTS_PER_RANK = 4
_PATIENCE_S = 1800  # after this a rank scans a missing part itself, in case its taker is gone
# Offsets spare other nodes a scan of their own, but they all lie in the memory of rank 0.
_MAX_OFFSETS_BYTES = 4 << 20  # of one shard
_MAX_SHARED_BYTES = 512 << 20

_forked_from_job = False  # a forked child must not use its parent's socket to the store


def _note_fork() -> None:
    global _forked_from_job
    if _distributed() is not None:
        _forked_from_job = True


os.register_at_fork(after_in_child=_note_fork)


def scan_together(urls: Sequence[str], storage: Storage) -> list[Summary]:
    progress = ScanProgress(len(urls))
    dist = None if _forked_from_job else _distributed()
    if dist is None or len(urls) < 2:
        return scan(urls, storage, progress)
    board = _Board(dist, digest("\n".join(urls)), storage)
    count = min(len(urls), _PARTS_PER_RANK * dist.get_world_size())
    parts = [urls[len(urls) * i // count : len(urls) * (i + 1) // count] for i in range(count)]

    found: dict[int, list[Summary]] = {}
    part = board.take_part()
    while part < count:
        try:
            found[part] = scan(parts[part], storage, progress)
            board.post_offsets(parts[part])
        finally:  # after a failure the others scan the part too, and meet the error themselves
            board.post_summaries(part, found.get(part, []))
        part = board.take_part()
    for part, part_urls in enumerate(parts):
        if part not in found:
            collected = board.collect(part, part_urls)
            found[part] = collected or scan(part_urls, storage, ScanProgress(0))
            progress.advance(len(part_urls))
    return [summary for part in range(count) for summary in found[part]]


def _distributed() -> Any:
    """Return torch.distributed if a job of several ranks is running, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    active = dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist if active else None


class _Board:
    """The keys in the job's store under which the ranks share one scan."""

    def __init__(self, dist: Any, scan_name: str, storage: Storage) -> None:
        self._store = dist.group.WORLD.get_group_store()
        self._storage = storage
        # A later scan must see changed shards, and a restarted job must not wait for dead ranks.
        # So each scan gets new keys. The store counts them, as a process may serve several jobs.
        turn = self._store.add(f"ray_wds/{scan_name}/rank{dist.get_rank()}", 1)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._prefix = f"ray_wds/{scan_name}/{restarts}/{turn}"

    def take_part(self) -> int:
        """Return the number of a part that no other rank has taken."""
        return int(self._store.add(f"{self._prefix}/taken", 1)) - 1

    def post_offsets(self, urls: Sequence[str]) -> None:
        for url in urls:
            offsets = KeptOffsets(url, self._storage).open(self._storage.stat(url))
            if offsets is None:
                continue
            with offsets:
                size = offsets.summary.offsets_bytes
                if size > _MAX_OFFSETS_BYTES:
                    continue
                if self._store.add("ray_wds/shared_bytes", size) <= _MAX_SHARED_BYTES:
                    self._store.set(f"{self._prefix}/{digest(url)}", offsets.table())

    def post_summaries(self, part: int, summaries: list[Summary]) -> None:
        rows = [(summary.version.decode(), *summary[1:]) for summary in summaries]
        self._store.set(f"{self._prefix}/{part}", json.dumps(rows))

    def collect(self, part: int, urls: Sequence[str]) -> list[Summary]:
        """Wait for another rank's part and keep it. The list is empty if that rank failed."""
        timer = WaitTimer(lambda: f"another rank to count {redact(urls[0])} and on", _PATIENCE_S)
        while not self._store.check([f"{self._prefix}/{part}"]):
            if timer.has_run_out():
                return []
            time.sleep(0.02)
        rows = json.loads(self._store.get(f"{self._prefix}/{part}"))
        summaries = [Summary(version.encode(), *rest) for version, *rest in rows]
        for url, summary in zip(urls, summaries, strict=False):
            kept, key = KeptOffsets(url, self._storage), f"{self._prefix}/{digest(url)}"
            if not kept.holds(summary.version):
                kept.keep(summary, self._store.get(key) if self._store.check([key]) else b"")
        return summaries
