"""Does something to each of many shards, in parallel, and says how far it is."""

import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ray_wds.base.system.fork_pool import WorkerPool, usable_cores
from ray_wds.data.storage.locations import scheme
from ray_wds.data.storage.storage import Storage

log = logging.getLogger(__name__)
T = TypeVar("T")

_THREADS = 8
_WORTH_FORKING_S = 0.5
_PROGRESS_EVERY_S = 5


class ShardProgress:
    """Says how far the work is, once it has lasted long enough for anyone to wonder."""

    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._began = time.monotonic()
        self._due = self._began + _PROGRESS_EVERY_S

    def advance(self, shards: int = 1) -> None:
        self._done += shards
        now = time.monotonic()
        if now < self._due or self._done > self._total:
            return
        self._due = now + _PROGRESS_EVERY_S
        left = (now - self._began) * (self._total - self._done) / self._done
        line = f"{self._what}: {self._done:,} of {self._total:,} shards, about {left:,.0f} s left"
        if log.isEnabledFor(logging.INFO):
            log.info(line)
        else:
            sys.stderr.write(line + "\n")


def for_each_shard(
    urls: Sequence[str],
    storage: Storage,
    work: Callable[[Storage, int], T],
    progress: ShardProgress,
) -> Iterator[T]:
    """Yield `work(storage, index)` for each shard, in order."""
    is_remote = [bool(scheme(url)) for url in urls]
    local = _in_processes([i for i, remote in enumerate(is_remote) if not remote], storage, work)
    remote = _in_threads([i for i, remote in enumerate(is_remote) if remote], storage, work)
    try:
        for each_is_remote in is_remote:
            yield next(remote if each_is_remote else local)
            progress.advance()
    finally:
        local.close()
        remote.close()


def _in_processes(
    indexes: list[int], storage: Storage, work: Callable[[Storage, int], T]
) -> Generator[T, None, None]:
    """The work holds the GIL, so once it proves long it moves to processes."""
    deadline, done = time.monotonic() + _WORTH_FORKING_S, 0
    while done < len(indexes) and (time.monotonic() < deadline or len(indexes) - done < 2):
        yield work(storage, indexes[done])
        done += 1
    rest = indexes[done:]
    processes = min(max(2, usable_cores()), _THREADS, len(rest))
    pool = WorkerPool(functools.partial(work, storage), processes)
    try:
        yield from pool.map(rest)
    finally:
        pool.close()


def _in_threads(
    indexes: list[int], storage: Storage, work: Callable[[Storage, int], T]
) -> Generator[T, None, None]:
    cancel = threading.Event()
    with ThreadPoolExecutor(_THREADS, "ray_wds-scan") as pool:
        try:
            yield from pool.map(functools.partial(work, storage.cancelled_by(cancel)), indexes)
        finally:
            cancel.set()
