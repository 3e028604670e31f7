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

from ray_wds.data.shards.offsets import Summary
from ray_wds.data.shards.opener import Opener
from ray_wds.data.source.scan import Progress, scan
from ray_wds.data.storage.locations import digest

_PARTS_PER_RANK = 4
_PATIENCE_S = 1800  # after this a rank scans a missing part itself, in case its taker is gone
# Other nodes need the offset index of a plain tar, and not only its count. Rank 0 holds the store.
_MAX_INDEX_BYTES, _MAX_SHARED_BYTES = 4 << 20, 512 << 20

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = _forked or _job() is not None  # the store's socket is the parent's


os.register_at_fork(after_in_child=_note_fork)


def scan_together(urls: Sequence[str], opener: Opener) -> list[Summary]:
    progress = Progress(len(urls))
    if _forked or (dist := _job()) is None or len(urls) < 2:
        return scan(urls, opener, progress)
    store = dist.group.WORLD.get_group_store()
    name = digest("\n".join(urls))
    # A later scan must see changed shards, and a restarted job must not wait for dead ranks.
    # The count lives in the store, since a process may serve one job after another.
    turn = store.add(f"ray_wds/{name}/rank{dist.get_rank()}", 1)
    prefix = f"ray_wds/{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{turn}"
    count = min(len(urls), _PARTS_PER_RANK * dist.get_world_size())
    parts = [urls[len(urls) * i // count : len(urls) * (i + 1) // count] for i in range(count)]

    found: dict[int, list[Summary]] = {}
    while (taken := store.add(f"{prefix}/taken", 1) - 1) < count:
        try:
            found[taken] = scan(parts[taken], opener, progress)
            _share_indexes(store, prefix, parts[taken], found[taken], opener)
        finally:  # after a failure the others scan the part too, and meet the error themselves
            rows = [(summary.version.decode(), *summary[1:]) for summary in found.get(taken, [])]
            store.set(f"{prefix}/{taken}", json.dumps(rows))
    for i, part in enumerate(parts):
        if i not in found:
            found[i] = _collect(store, prefix, i, part, opener) or scan(part, opener, Progress(0))
            progress.advance(len(part))
    return [summary for i in range(count) for summary in found[i]]


def _job() -> Any:
    dist = sys.modules.get("torch.distributed")
    active = dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist if active else None


def _share_indexes(
    store: Any, prefix: str, urls: Sequence[str], summaries: list[Summary], opener: Opener
) -> None:
    for url, summary in zip(urls, summaries, strict=True):
        if (
            summary.in_place
            and summary.index_bytes <= _MAX_INDEX_BYTES
            and store.add("ray_wds/shared_bytes", summary.index_bytes) <= _MAX_SHARED_BYTES
        ):
            store.set(f"{prefix}/{digest(url)}", opener.stored_index(url))


def _collect(
    store: Any, prefix: str, part: int, urls: Sequence[str], opener: Opener
) -> list[Summary]:
    deadline = time.monotonic() + _PATIENCE_S
    while not store.check([f"{prefix}/{part}"]):
        if time.monotonic() > deadline:
            return []
        time.sleep(0.02)
    rows = json.loads(store.get(f"{prefix}/{part}"))
    summaries = [Summary(version.encode(), *rest) for version, *rest in rows]
    for url, summary in zip(urls, summaries, strict=False):
        key = f"{prefix}/{digest(url)}"
        if not summary.in_place:
            opener.keep_count(url, summary)
        elif opener.recall(url) is None and store.check([key]):
            opener.keep_index(url, store.get(key))
    return summaries
