"""Does something to each of many shards, in parallel."""

import functools
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ray_wds.base.system.fork_pool import WorkerPool, usable_cores
from ray_wds.data.source.work.progress import ShardProgress
from ray_wds.data.storage.locations import scheme
from ray_wds.data.storage.storage import Storage

T = TypeVar("T")

_THREADS = 8
_WORTH_FORKING_S = 0.5


def for_each_shard(
    urls: Sequence[str],
    storage: Storage,
    work: Callable[[Storage, int], T],
    progress: ShardProgress,
) -> Iterator[T]:
    """Yield `work(storage, index)` for each shard, in order."""
    is_remote = [bool(scheme(url)) for url in urls]
    local = _in_processes([i for i, remote in enumerate(is_remote) if not remote], storage, work)
    counting = storage.reporting_to(progress.add_bytes)
    remote = _in_threads([i for i, remote in enumerate(is_remote) if remote], counting, work)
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
