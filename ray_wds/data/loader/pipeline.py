"""Turns planned steps into batches, in this process or in workers that run ahead."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ray_wds.base.fork_pool import WorkerPool
from ray_wds.data.loader.prefetch import Prefetcher
from ray_wds.data.loader.reader import Evicted, Reader
from ray_wds.data.plan.steps import Step
from ray_wds.data.samples.batching import Batcher
from ray_wds.data.source.catalog import Catalog

Made = tuple[Any, list[str]]  # what `Batcher.make` returns


class _Task(NamedTuple):
    run: int
    step: Step
    cached: dict[int, str]


class Pipeline:
    def __init__(self, catalog: Catalog, batcher: Batcher, num_workers: int) -> None:
        self._catalog, self._batcher, self._num_workers = catalog, batcher, num_workers
        self.reader = Reader(catalog)
        self._pool: WorkerPool | None = None
        self._prefetcher: Prefetcher | None = None
        self._unanswered: deque[Step] = deque()
        self._runs = 0

    def run(self, steps: Iterator[Step]) -> Iterator[tuple[Step, Made]]:
        self._runs += 1
        if self._num_workers and self._pool is None:  # before any thread of ours starts
            work = functools.partial(_work, Reader(self._catalog), self._batcher, [0])
            self._pool = WorkerPool(work, self._num_workers)
        pool, unanswered = self._pool, self._unanswered
        for step in steps:
            cached: dict[int, str] | None = {}
            if step.wanted:
                # Hand out what is made before waiting for the network.
                while not self._claim(step.wanted).is_ready(step.shards) and unanswered:
                    yield self._receive()
                cached = self._claim(step.wanted).keys(step.shards)
            if pool is None or cached is None:
                while unanswered:
                    yield self._receive()
                yield step, self.make_here(step)
                continue
            pool.send(_Task(self._runs, step, cached))
            unanswered.append(step)
            if len(unanswered) == pool.capacity:
                yield self._receive()
        while unanswered:
            yield self._receive()

    def make_here(self, step: Step) -> Made:
        return _make(self.reader, self._batcher, step)

    def count_samples(self, window: list[int], following: list[int]) -> list[int]:
        """Count the samples of shards that were never scanned, and start on the next ones."""
        prefetcher = self._claim(window + following)
        return [prefetcher.count(number) for number in window]

    def rest(self) -> None:
        """Let go of files and cache entries between epochs. The workers stay."""
        self.reader.close()
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None

    def close(self) -> None:
        self.rest()
        self._unanswered = deque()
        if self._pool:
            self._pool.close()
            self._pool = None

    def _claim(self, shards: list[int]) -> Prefetcher:
        self._prefetcher = self._prefetcher or Prefetcher(self._catalog)
        self._prefetcher.want(itertools.chain(*(step.shards for step in self._unanswered), shards))
        return self._prefetcher

    def _receive(self) -> tuple[Step, Made]:
        assert self._pool is not None
        step = self._unanswered.popleft()
        try:
            return step, self._pool.receive()
        except Evicted:
            return step, self.make_here(step)


def _work(reader: Reader, batcher: Batcher, last_run: list[int], task: _Task) -> Made:
    if last_run[0] != task.run:  # each epoch opens the shards anew, and so notices a changed one
        last_run[0] = task.run
        reader.close()
    return _make(reader, batcher, task.step, task.cached)


def _make(
    reader: Reader, batcher: Batcher, step: Step, cached: dict[int, str] | None = None
) -> Made:
    if batcher.is_raw and (columns := reader.mapped.read(step.shards, step.samples)):
        return columns, []  # already what collating would give
    samples = reader.read(step.shards, step.samples, cached)
    return batcher.make(samples, step.seeds, step.collate_seed)
