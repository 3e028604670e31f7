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
    micro_batches: int
    tickets: Tickets
    run: int | None  # which call of `Pipeline.run` sent it to a worker


class BatchMaker:
    """Reads and collates steps. Each worker has its own, and so has the main process."""

    def __init__(self, catalog: Catalog, batcher: Batcher) -> None:
        self.reader = Reader(catalog)
        self._batcher = batcher
        self._run: int | None = None

    def __call__(self, task: Task) -> Collated:
        if task.run != self._run:  # each epoch opens the shards anew, to notice changes
            self._run = task.run
            self.reader.close()
        step = task.step
        if self._batcher.is_raw and task.micro_batches == 1:
            columns = self.reader.mapped.read(step.shards, step.samples)
            if columns:  # already what collating would give
                return Collated([columns], [len(step.samples)], [])
        samples = self.reader.read(step.shards, step.samples, task.tickets)
        return self._batcher.make(samples, step.seeds, step.collate_seed, task.micro_batches)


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
        self._run = 0

    def run(self, steps: Iterator[Step], world_size: int) -> Iterator[tuple[Step, Collated]]:
        """Yield each step with its batch, in order."""
        self._run += 1
        workers = self._options.num_workers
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
            if pool is None or tickets is None:  # None: a shard must be fetched while it is read
                while with_workers:
                    yield self._receive()
                yield step, self.make_now(step, world_size)
                continue
            task = Task(step, self._micro_batches(step, world_size), tickets, self._run)
            pool.send(task)
            with_workers.append(task)
            if len(with_workers) == pool.capacity:
                yield self._receive()
        while with_workers:
            yield self._receive()

    def make_now(self, step: Step, world_size: int) -> Collated:
        """Make a step's batch in this process, which may fetch its shards."""
        return self._run_task(step, self._micro_batches(step, world_size))

    def finish(self, step: Step, collated: Collated) -> Any:
        """Return what the loader yields: the finished batch on its device, or a list of them."""
        batches = []
        for batch, size in zip(collated.batches, collated.sizes, strict=True):
            if size == 0:
                batch = self.stand_in.batch(step, self._run_task, collated.skip_reasons[0])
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

    def _micro_batches(self, step: Step, world_size: int) -> int:
        """Return the number of micro-batches, which the rank with the fewest samples limits."""
        return min(self._options.micro_batches or 1, step.span.size // world_size)

    def _run_task(self, step: Step, micro_batches: int = 1) -> Collated:
        return self._maker(Task(step, micro_batches, tickets={}, run=None))

    def _prefetch(self, shards: list[int]) -> Prefetcher:
        """Prefetch these shards, and keep those that the workers are still reading."""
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
            return task.step, self._run_task(task.step, task.micro_batches)
