"""Turns planned steps into batches, in this process or in workers that run ahead."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ray_wds.base.fork_pool import WorkerPool
from ray_wds.data.loader.bad_samples import StandIn
from ray_wds.data.loader.devices import DeviceCopier
from ray_wds.data.loader.options import LoaderOptions
from ray_wds.data.loader.prefetch import Prefetcher
from ray_wds.data.loader.reader import Evicted, Reader, Tickets
from ray_wds.data.plan.planner import Step
from ray_wds.data.samples.batching import Batcher, Collated
from ray_wds.data.source.catalog import Catalog


class Task(NamedTuple):
    """The work of one step."""

    step: Step
    parts: int  # micro-batches
    tickets: Tickets
    iteration: int | None  # the loader's, for a worker; the main process closes its own files


class BatchMaker:
    """Reads and collates steps. Each worker has its own, and so has the main process."""

    def __init__(self, catalog: Catalog, batcher: Batcher) -> None:
        self.reader = Reader(catalog)
        self._batcher = batcher
        self._iteration: int | None = None

    def __call__(self, task: Task) -> Collated:
        if task.iteration != self._iteration:  # open the shards anew, to notice a changed one
            self._iteration = task.iteration
            self.reader.close()
        step = task.step
        if self._batcher.is_raw and task.parts == 1:
            columns = self.reader.mapped.read(step.shards, step.samples)
            if columns:  # already what collating would give
                return Collated([columns], [len(step.samples)], [])
        samples = self.reader.read(step.shards, step.samples, task.tickets)
        return self._batcher.make(samples, step.seeds, step.collate_seed, task.parts)


class Pipeline:
    """Owns a loader's processes, threads and open files. None exists until it is needed."""

    def __init__(self, catalog: Catalog, options: LoaderOptions) -> None:
        self._catalog, self._options = catalog, options
        self._batcher = Batcher(
            options.transform,
            options.collate_fn,
            skip=options.on_error == "skip",
            repeat_singles=options.repeat_singles,
        )
        self._maker = BatchMaker(catalog, self._batcher)
        self.stand_in = StandIn(catalog)
        self._copier = None if options.device is None else DeviceCopier(options.device)
        self._pool: WorkerPool | None = None
        self._prefetcher: Prefetcher | None = None
        self._with_workers: deque[Task] = deque()  # sent and not yet received, the oldest first
        self._iteration = 0

    def run(self, steps: Iterator[Step], world_size: int) -> Iterator[tuple[Step, Collated]]:
        """Yield each step with its batch, in order."""
        self._iteration += 1
        workers = int(self._options.num_workers)
        if workers and self._pool is None:  # fork before any thread of ours starts
            self._pool = WorkerPool(BatchMaker(self._catalog, self._batcher), workers)
        pool, with_workers = self._pool, self._with_workers
        for step in steps:
            tickets: Tickets | None = {}
            if step.wanted:
                # Hand out what the workers have made before waiting for the network.
                while not self._prefetch(step.wanted).is_ready(step.shards) and with_workers:
                    yield self._receive()
                tickets = self._prefetch(step.wanted).tickets(step.shards)
            if pool is None or tickets is None:
                while with_workers:
                    yield self._receive()
                yield step, self.make_here(step, world_size)
                continue
            task = Task(step, self._parts(step, world_size), tickets, self._iteration)
            pool.send(task)
            with_workers.append(task)
            if len(with_workers) == pool.capacity:
                yield self._receive()
        while with_workers:
            yield self._receive()

    def make_here(self, step: Step, world_size: int) -> Collated:
        """Make a step's batch in this process, which may fetch its shards."""
        return self._make_here(step, self._parts(step, world_size))

    def finish(self, step: Step, collated: Collated) -> Any:
        """Return what the loader yields: the finished batch on its device, or a list of them."""
        batches = []
        for batch, size in zip(collated.batches, collated.sizes, strict=True):
            if size == 0:
                batch = self.stand_in.batch(step, self._make_here, collated.skipped[0])
            if self._copier:
                batch = self._copier(batch)
            batches.append(self._batcher.finish(batch))
        return batches if self._options.micro_batches else batches[0]

    def count_samples(self, window: list[int], following: list[int]) -> list[int]:
        """Count the samples of shards that were never scanned, and start on the next ones."""
        prefetcher = self._prefetch(window + following)
        return [prefetcher.count(shard) for shard in window]

    def end_epoch(self) -> None:
        """Let go of files and cache entries. The workers stay."""
        self._maker.reader.close()
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None

    def close(self) -> None:
        self.end_epoch()
        self._with_workers = deque()
        if self._pool:
            self._pool.close()
            self._pool = None

    def _parts(self, step: Step, world_size: int) -> int:
        """Return the number of micro-batches, which the rank with the fewest samples limits."""
        return min(self._options.micro_batches or 1, step.span.size // world_size)

    def _make_here(self, step: Step, parts: int = 1) -> Collated:
        return self._maker(Task(step, parts, tickets={}, iteration=None))

    def _prefetch(self, shards: list[int]) -> Prefetcher:
        """Want these shards, after those that the workers are still reading."""
        self._prefetcher = self._prefetcher or Prefetcher(self._catalog)
        being_read = (task.step.shards for task in self._with_workers)
        self._prefetcher.want(itertools.chain(*being_read, shards))
        return self._prefetcher

    def _receive(self) -> tuple[Step, Collated]:
        assert self._pool is not None
        task = self._with_workers.popleft()
        try:
            return task.step, self._pool.receive()
        except Evicted:
            return task.step, self._make_here(task.step, task.parts)
