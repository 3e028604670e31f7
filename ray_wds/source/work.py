"""`for_each_shard`: the one way to spread work on many shards, over cores, ranks or a cluster."""

import functools
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from ray_wds.base import job
from ray_wds.base.fork_pool import WorkerPool, usable_cores
from ray_wds.base.progress import Task
from ray_wds.base.waits import WaitTimer
from ray_wds.storage.locations import scheme
from ray_wds.storage.storage import Storage

T = TypeVar("T")
Work = Callable[[Storage, int], T]  # is given a shard's index

_THREADS = 8
_WORTH_FORKING_S = 0.5
_PARTS_PER_RANK = 4
_PATIENCE_S = 1800  # after this a rank does a missing part itself, in case its taker is gone
_PIECE_BYTES = 4 << 20  # the store refuses a value of twice that
_MOST_EXTRA_BYTES = 512 << 20  # they all lie in the memory of rank 0
_DONE, _FAILED = b"done", b"failed"


def for_each_shard(
    what: str,
    urls: Sequence[str],
    storage: Storage,
    work: Work[T],
    executor: "Executor | None" = None,
    total_bytes: int = 0,
) -> Iterator[T]:
    """Yield `work(storage, index)` for each shard, in order, and show the progress as `what`."""
    executor = executor or Executor()
    progress = Task(what, len(urls), "shards", total_bytes=total_bytes, ranks=executor.ranks)
    return executor.map(range(len(urls)), urls, storage, work, progress)


class Executor:
    """Works on this node: on local shards in processes, and on remote ones in threads."""

    rank, ranks = 0, 1

    def map(
        self, indexes: range, urls: Sequence[str], storage: Storage, work: Work[T], progress: Task
    ) -> Iterator[T]:
        local = _in_processes([i for i in indexes if not scheme(urls[i])], storage, work)
        counting = storage.reporting_to(progress.add_bytes)
        remote = _in_threads([i for i in indexes if scheme(urls[i])], counting, work)
        with closing(remote), closing(local):
            for index in indexes:
                yield next(remote if scheme(urls[index]) else local)
                progress.advance()


class OneByOne(Executor):
    """Works in the calling thread, for work that remembers what came before."""

    def map(
        self, indexes: range, urls: Sequence[str], storage: Storage, work: Work[T], progress: Task
    ) -> Iterator[T]:
        for index in indexes:
            yield work(storage, index)
            progress.advance()


class AmongRanks(Executor):
    """Shares the work with the job's other ranks, or outside a job works on this node.

    Ranks take parts from a counter in the job's store, so that each shard is read once. That is no
    collective: a rank that asks for `len(source)` alone takes every part, and waits for nobody.

    Args:
        name: Tells this work from the job's other work.
        adopt: Is given the index, result and extra of each shard that another rank has done.
        extra: Gives bytes that would spare the other ranks work later. They get them if they fit.
    """

    def __init__(
        self,
        name: str,
        adopt: Callable[[int, Any, bytes], None],
        extra: Callable[[int], bytes] = lambda index: b"",
    ) -> None:
        self._adopt, self._extra = adopt, extra
        self._store = job.store()
        if self._store is not None:
            self._prefix = f"ray_wds/{job.next_turn(name)}"
            self.rank, self.ranks = job.rank_and_size()

    def map(
        self, indexes: range, urls: Sequence[str], storage: Storage, work: Work[T], progress: Task
    ) -> Iterator[T]:
        here = functools.partial(
            super().map, urls=urls, storage=storage, work=work, progress=progress
        )
        if self._store is None or len(indexes) < 2:
            yield from here(indexes)
            return
        size, count = len(indexes), min(len(indexes), _PARTS_PER_RANK * self.ranks)
        parts = [indexes[size * i // count : size * (i + 1) // count] for i in range(count)]
        own: dict[int, list[T]] = {}
        while (part := self._store.add(f"{self._prefix}/taken", 1) - 1) < count:
            try:
                own[part] = list(map(self._post, here(parts[part]), parts[part]))
            finally:  # after a failure the others do the part too, and meet the error themselves
                self._store.set(f"{self._prefix}/part{part}", _DONE if part in own else _FAILED)
        for part, shards in enumerate(parts):
            if part in own:
                yield from own.pop(part)
            elif self._wait_for(part):
                yield from map(self._collect, shards)
                progress.advance(len(shards))
            else:
                yield from here(shards)

    def _post(self, result: T, index: int) -> T:
        """Store a result in pieces, of which only the last is short."""
        extra = self._extra(index)
        fits = self._store.add("ray_wds/extra_bytes", len(extra)) <= _MOST_EXTRA_BYTES
        data = pickle.dumps((result, extra if fits else b""))
        for piece, start in enumerate(range(0, len(data) + 1, _PIECE_BYTES)):
            self._store.set(f"{self._prefix}/{index}/{piece}", data[start : start + _PIECE_BYTES])
        self._store.add(f"{self._prefix}/posts", 1)
        return result

    def _collect(self, index: int) -> Any:
        pieces: list[bytes] = []
        while not pieces or len(pieces[-1]) == _PIECE_BYTES:
            pieces.append(self._store.get(f"{self._prefix}/{index}/{len(pieces)}"))
        result, extra = pickle.loads(b"".join(pieces))
        self._adopt(index, result, extra)
        return result

    def _wait_for(self, part: int) -> bool:
        """Wait while any rank makes progress, and return whether the part was done."""
        key, posts = f"{self._prefix}/part{part}", 0
        timer = WaitTimer(lambda: "another rank to finish its share of the shards", _PATIENCE_S)
        pause = 0.002
        while not self._store.check([key]):
            if self._store.add(f"{self._prefix}/posts", 0) > posts:
                posts = self._store.add(f"{self._prefix}/posts", 0)
                timer.restart()
            if timer.has_run_out():
                return False
            time.sleep(pause)
            pause = min(2 * pause, 0.2)
        return bool(self._store.get(key) == _DONE)


def _in_processes(indexes: list[int], storage: Storage, work: Work[T]) -> Generator[T, None, None]:
    """The work holds the GIL, so once it proves long it moves to processes."""
    deadline, done = time.monotonic() + _WORTH_FORKING_S, 0
    while done < len(indexes) and (time.monotonic() < deadline or len(indexes) - done < 2):
        yield work(storage, indexes[done])
        done += 1
    rest = indexes[done:]
    processes = min(max(2, usable_cores()), _THREADS, len(rest))
    with closing(WorkerPool(functools.partial(work, storage), processes)) as pool:
        yield from pool.map(rest)


def _in_threads(indexes: list[int], storage: Storage, work: Work[T]) -> Generator[T, None, None]:
    cancel = threading.Event()
    with ThreadPoolExecutor(_THREADS, "ray_wds-scan") as pool:
        try:
            yield from pool.map(functools.partial(work, storage.cancelled_by(cancel)), indexes)
        finally:
            cancel.set()
