"""Counts the samples of many shards in parallel. Each finished shard is kept, so it restarts."""

import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ray_wds.base.fork_pool import WorkerPool, usable_cores
from ray_wds.data.shards.offsets import Summary
from ray_wds.data.shards.opener import Opener
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import scheme

log = logging.getLogger(__name__)

_THREADS = 8
_WORTH_FORKING_S = 0.5
_PROGRESS_EVERY_S = 5


class Progress:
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


def scan(urls: Sequence[str], opener: Opener, progress: Progress) -> list[Summary]:
    found = {}
    local = [url for url in urls if not scheme(url)]
    remote = [url for url in urls if scheme(url)]
    for part, summaries in ((local, _scan_local), (remote, _scan_remote)):
        for url, summary in zip(part, summaries(part, opener), strict=True):
            found[url] = summary
            progress.advance()
    return [found[url] for url in urls]


def _scan_local(urls: list[str], opener: Opener) -> Iterator[Summary]:
    """Parsing headers holds the GIL, so a scan that proves long moves to processes."""
    deadline, done = time.monotonic() + _WORTH_FORKING_S, 0
    while done < len(urls) and (time.monotonic() < deadline or len(urls) - done < 2):
        yield opener.summarize(urls[done])
        done += 1
    if not (rest := urls[done:]):
        return
    pool = WorkerPool(opener.summarize, min(max(2, usable_cores()), _THREADS, len(rest)))
    try:
        for url in rest[: pool.capacity]:
            pool.send(url)
        for following in range(pool.capacity, pool.capacity + len(rest)):
            yield pool.receive()
            if following < len(rest):
                pool.send(rest[following])
    finally:
        pool.close()


def _scan_remote(urls: list[str], opener: Opener) -> Iterator[Summary]:
    cancel = threading.Event()
    fetcher = Fetcher(opener.fetcher.timeout_s, opener.fetcher.retries, cancel)
    with ThreadPoolExecutor(_THREADS, "ray_wds-scan") as pool:
        try:
            yield from pool.map(dataclasses.replace(opener, fetcher=fetcher).summarize, urls)
        finally:
            cancel.set()
