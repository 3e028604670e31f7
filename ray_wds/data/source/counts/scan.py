"""Counts the samples of many shards in parallel. Each result is kept, so a scan can resume."""

import functools
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ray_wds.base.fork_pool import WorkerPool, usable_cores
from ray_wds.data.shards.access import access_to
from ray_wds.data.shards.kept_offsets import KeptOffsets
from ray_wds.data.shards.offsets import Summary
from ray_wds.data.storage.locations import scheme
from ray_wds.data.storage.storage import Storage

log = logging.getLogger(__name__)

_THREADS = 8
_WORTH_FORKING_S = 0.5
_PROGRESS_EVERY_S = 5


class ScanProgress:
    """Says how far a scan is, once it has lasted long enough for anyone to wonder."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._due = time.monotonic() + _PROGRESS_EVERY_S

    def advance(self, shards: int = 1) -> None:
        self._done += shards
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PROGRESS_EVERY_S
        line = f"Counting samples: {self._done:,} of {self._total:,} shards (needed only once)"
        if log.isEnabledFor(logging.INFO):
            log.info(line)
        elif sys.stderr.isatty():
            sys.stderr.write(line + "\n")


def scan(urls: Sequence[str], storage: Storage, progress: ScanProgress) -> list[Summary]:
    found = {}
    local = [url for url in urls if not scheme(url)]
    remote = [url for url in urls if scheme(url)]
    for part, scan_part in ((local, _scan_local), (remote, _scan_remote)):
        for url, summary in zip(part, scan_part(part, storage), strict=True):
            found[url] = summary
            progress.advance()
    return [found[url] for url in urls]


def summarize(storage: Storage, url: str) -> Summary:
    """Count a shard's samples, reading it only if no earlier scan has."""
    summary = KeptOffsets(url, storage).summary()
    if summary is not None:
        return summary
    with access_to(url, storage).offsets() as offsets:
        return offsets.summary


def _scan_local(urls: list[str], storage: Storage) -> Iterator[Summary]:
    """Parsing headers holds the GIL, so a scan that proves long moves to processes."""
    deadline, done = time.monotonic() + _WORTH_FORKING_S, 0
    while done < len(urls) and (time.monotonic() < deadline or len(urls) - done < 2):
        yield summarize(storage, urls[done])
        done += 1
    rest = urls[done:]
    if not rest:
        return
    processes = min(max(2, usable_cores()), _THREADS, len(rest))
    pool = WorkerPool(functools.partial(summarize, storage), processes)
    try:
        yield from pool.map(rest)
    finally:
        pool.close()


def _scan_remote(urls: list[str], storage: Storage) -> Iterator[Summary]:
    cancel = threading.Event()
    with ThreadPoolExecutor(_THREADS, "ray_wds-scan") as pool:
        try:
            yield from pool.map(functools.partial(summarize, storage.cancelled_by(cancel)), urls)
        finally:
            cancel.set()
