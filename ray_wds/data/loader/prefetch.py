"""Fetches shards into the cache ahead of the loop, on threads of the main process."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ray_wds.base.locks import Handle
from ray_wds.data.source.catalog import Catalog
from ray_wds.data.storage.cache import NoRoom

_THREADS = 4
_MOST_CLAIMS = 64  # each is an open file


class _Staged(NamedTuple):
    key: str
    samples: int
    claim: Handle


class Prefetcher:
    """Keeps the wanted shards claimed. It takes only spare room: a reader insists, if it must."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._threads = ThreadPoolExecutor(_THREADS, "ray_wds-fetch")
        self._jobs: dict[int, tuple[Future[_Staged | None], threading.Event]] = {}

    def want(self, shards: Iterable[int]) -> None:
        """Fetch these shards, the first ones first, and give up all others."""
        wanted = dict.fromkeys(shards)
        unwanted = self._jobs.keys() - wanted.keys()
        if unwanted:  # which may make room for those that found none
            unwanted |= {n for n, (job, _) in self._jobs.items() if job.done() and not _ok(job)}
        for number in unwanted:
            self._drop(number)
        for number in wanted:
            if number not in self._jobs and len(self._jobs) < _MOST_CLAIMS:
                self._start(number)

    def is_ready(self, shards: Iterable[int]) -> bool:
        return all(self._jobs[n][0].done() for n in set(shards) if n in self._jobs)

    def keys(self, shards: Iterable[int]) -> dict[int, str] | None:
        """Wait for shards, and return their cache keys, or None if the cache lacks one."""
        keys, cache = {}, self._catalog.opener.cache
        for number in dict.fromkeys(shards):
            if number not in self._jobs:  # a window wider than the claims
                self._catalog.open(number).close()
                keys[number] = self._catalog.opener.key(self._catalog.urls[number])
                continue
            staged = self._jobs[number][0].result()
            if staged is None or (staged.key and not cache.holds(staged.key)):
                self._drop(number)  # the next `want` claims it once a reader has fetched it
                return None
            keys[number] = staged.key
        return keys

    def count(self, number: int) -> int:
        """Wait for a shard, and return how many samples it has."""
        if number in self._jobs and (staged := self._jobs[number][0].result()):
            return staged.samples
        with self._catalog.open(number) as shard:
            return shard.summary.samples

    def close(self) -> None:
        self.want([])
        self._threads.shutdown(wait=False)

    def _start(self, number: int) -> None:
        cancel = threading.Event()
        self._jobs[number] = self._threads.submit(self._stage, number, cancel), cancel

    def _drop(self, number: int) -> None:
        job, cancel = self._jobs.pop(number)
        cancel.set()
        job.cancel()
        job.add_done_callback(_release)

    def _stage(self, number: int, cancel: threading.Event) -> _Staged | None:
        opener = self._catalog.opener
        fetcher = dataclasses.replace(opener.fetcher, cancel=cancel)
        opener = dataclasses.replace(opener, fetcher=fetcher)
        with contextlib.suppress(NoRoom), self._catalog.open(number, opener, urgent=False) as shard:
            if shard.summary.in_place:
                return _Staged("", shard.summary.samples, shard.tar)
            key = opener.key(self._catalog.urls[number])
            return _Staged(key, shard.summary.samples, opener.cache.claim(key))
        return None


def _ok(job: Future[_Staged | None]) -> _Staged | None:
    return None if job.cancelled() or job.exception() else job.result()


def _release(job: Future[_Staged | None]) -> None:
    if staged := _ok(job):
        staged.claim.close()
