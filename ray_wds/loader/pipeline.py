"""Turns planned steps into batches: fetch ahead, read, transform, collate, and move to the device.

Reading, transforming and collating are done by workers that run ahead, or else in this process.
"""

import contextlib
import copy
import functools
import itertools
import math
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_wds.base.fork_pool import DEPTH, WorkerPool, answering
from ray_wds.loader.batching import Batcher, Collated
from ray_wds.loader.cache_budget import Reading, within_budget
from ray_wds.loader.device import DeviceCopier
from ray_wds.loader.fetch_process import FetchProcess, Spool
from ray_wds.loader.options import LoaderOptions
from ray_wds.loader.planning import warn_if_fetched_whole
from ray_wds.loader.prefetch import Prefetcher
from ray_wds.loader.reader import StepReader
from ray_wds.loader.stages import ArrayCache, Transform
from ray_wds.loader.stalls import IDLE, OWN_SLOT, READING, StallWatch, StandIn
from ray_wds.plan.mixture import MixturePlanner
from ray_wds.plan.order import OrderSettings
from ray_wds.plan.planner import Planner, Step
from ray_wds.plan.schedule import Cursor
from ray_wds.shards.readers import NotFetched
from ray_wds.shards.shard import Sample
from ray_wds.shards.versions import PinnedVersions, Version
from ray_wds.source.shard_list import ShardList
from ray_wds.source.ways import Readers, Way
from ray_wds.storage.cache import Cache
from ray_wds.storage.locations import digest, unsigned
from ray_wds.storage.records import HashedRecords, RecordCache

_POLL_S = 0.002  # between looks at the prefetcher, while a worker is waited for too
_LEAST_DECODED_BYTES = 2048  # of a record, for which the decoded cache's table is sized

Made = tuple[Collated, dict[int, Version | None]]  # with the shards that were opened for it


class Task(NamedTuple):
    """The work of one step."""

    step: Step
    micro_batches: int
    run: int  # counts the calls of `Pipeline.run`
    slot: int  # in the `StallWatch`'s rows


@dataclass
class BatchMaker:
    """Reads and collates steps. Each worker has its own, and so has the main process."""

    reader: StepReader
    batcher: Batcher
    rows: memoryview  # the `StallWatch`'s
    spool: Spool
    run: int = 0

    def __call__(self, task: Task) -> Made:
        self.begin(task)
        if self.batcher.is_raw and task.micro_batches == 1 and not task.step.marks:
            columns, size = self.reader.read_mapped(task.step), len(task.step.samples)
            if columns:  # already what collating would give
                return Collated([columns], [size], [], [], [size]), {}
        return self.collate(task, self.read(task.step)), self.reader.take_versions()

    def begin(self, task: Task) -> None:
        self.rows[task.slot] = READING
        if task.run != self.run:  # each epoch opens the shards anew
            self.run = task.run
            self.reader.close()

    def read(self, step: Step) -> list[Sample]:
        samples = self.reader.read(self.spool.get(step))
        return list(map(operator.or_, samples, step.marks)) if step.marks else samples

    def collate(self, task: Task, samples: list[Sample]) -> Collated:
        step, at_row = task.step, functools.partial(self.rows.__setitem__, task.slot)
        seeds = step.seeds, step.collate_seed
        made = self.batcher.make(samples, *seeds, task.micro_batches, at_row, step.groups)
        if step.is_stand_in:  # Another rank counts the sample, also if it is bad.
            return Collated(made.batches, [0], [], [], [0])
        return made

    def close(self) -> None:
        self.reader.close()


class Pipeline:
    """Owns a loader's processes, threads and open files. None exists until it is needed."""

    def __init__(self, shards: ShardList, options: LoaderOptions) -> None:
        self._shards, self._options = shards, options
        self._batcher = self._new_batcher(options.transform)
        self._wants_decoded_cache = bool(options.decoded_cache)
        self._copier = None if options.device is None else DeviceCopier(options.device)
        self.stand_in = StandIn(shards)
        self._beside: Callable[[], Reading] | None = None
        self._checked_order: OrderSettings | None = None
        self._maker: BatchMaker | None = None
        self._watch: StallWatch | None = None
        self._pool: WorkerPool | None = None
        self._child: FetchProcess | None = None
        self._prefetcher: Prefetcher | None = None  # if this process fetches
        self._pins: PinnedVersions | None = None
        self._keeps_pins = False
        self._sent: deque[Task] = deque()  # to workers, and not yet received
        self._runs = 0

    def run(
        self, planner: Planner, cursor: Cursor, rank: int, world_size: int
    ) -> Iterator[tuple[Step, Collated]]:
        """Yield each of a rank's steps to the end of the epoch, with its batch."""
        self._runs += 1
        self._connect_decoded_cache()
        reading = self.reading(planner, rank, world_size)
        if not (self._pool or self._child):
            self._start(reading, may_fork=True)
        self._pin_versions()
        is_first, pool, sent = self._is_new_order(reading), self._pool, self._sent
        if self._child:
            self._child.begin(cursor, is_first)
        prefetcher = self._child or self._new_prefetcher(reading, cursor, is_first)
        slots = itertools.cycle(range(1, 1 + self._options.num_workers * DEPTH))
        # A new loader's first batch does not share the network with those after it.
        holds_back = is_first and Way.RANGED in reading.readers.ways.values()
        while prefetcher.look_ahead(in_use=len(sent)):
            if pool and sent and not prefetcher.is_ready():  # hand out what is made meanwhile
                if answering([pool], _POLL_S) or not self._child or not self._child.is_asked:
                    yield self._receive()
                continue
            step = prefetcher.take()
            micro_batches = self._micro_batches(step, world_size)
            if pool is None:
                yield step, self._make_here(step, micro_batches)
                continue
            assert self._watch
            sent.append(Task(step, micro_batches, self._runs, next(slots)))
            self._watch.rows[sent[-1].slot] = IDLE
            pool.send(sent[-1])
            if len(sent) == pool.capacity or holds_back:
                holds_back = False
                yield self._receive()
        while sent:
            yield self._receive()

    def finish(self, step: Step, collated: Collated) -> Any:
        """Return what the loader yields: the finished batch on its device, or a list of them."""
        batches = []
        for batch, size in zip(collated.batches, collated.sizes, strict=True):
            if size == 0 and not collated.skip_reasons:  # another rank has more samples
                batch = collated.batches[0]
            if size == 0 and (collated.skip_reasons or batch is None):
                batch = self.stand_in.batch(step, self._make_here, collated.skip_reasons)
            if self._copier:
                batch = self._copier(batch)
            batches.append(self._batcher.finish(batch))
        return batches if self._options.micro_batches else batches[0]

    def peek(self, reading: Reading, cursor: Cursor) -> Any:
        """Return the batch at a cursor. An iteration that is under way goes on undisturbed."""
        outer = self._prefetcher
        is_idle = not (outer or self._pool or self._child)
        if is_idle:
            self._start(reading, may_fork=False)
        self._pins = self._pins or PinnedVersions(self._shards.urls)
        is_first = self._is_new_order(reading)
        try:
            with self._new_prefetcher(reading, cursor, is_first, ahead=False) as prefetcher:
                prefetcher.look_ahead()
                step = prefetcher.take()
                collated = self._make_here(step, self._micro_batches(step, reading.world_size))
                return self.finish(step, collated)
        finally:
            self._prefetcher = outer
            if is_idle:
                self.close()

    def reading(self, planner: Planner, rank: int, world_size: int) -> Reading:
        """Choose the shards' readers. An order of whole shards would cost a request a sample."""
        self._shards.check_present()
        self._shards.check_ends()
        options, in_blocks = self._options, planner.settings.block > 0
        readers = Readers(self._shards, in_blocks, bool(options.block_size), options.resampled)
        return Reading(readers, planner, options, rank, world_size)

    def leave_room_for(self, beside: Callable[[], Reading]) -> None:
        self._beside, self._checked_order = beside, None

    def count_samples(self, window: list[int], following: list[int]) -> list[int]:
        assert self._prefetcher is not None
        return self._prefetcher.count(window, following)

    def end_epoch(self) -> None:
        """Let go of files, cache entries and large buffers. The processes stay."""
        for part in (self._maker, self._watch, self._prefetcher):
            if part is not None:
                part.close()
        self._prefetcher = None
        if self._child:
            self._child.end_epoch()
        if self._pool:
            self._pool.release_memory()

    def close(self) -> None:
        for processes in (self._pool, self._child):
            if processes is not None:
                processes.close()
        self._pool, self._child, self._pins, self._sent = None, None, None, deque()
        self.end_epoch()

    def _start(self, reading: Reading, may_fork: bool) -> None:
        """Make what fetches, reads and collates. Fork now, before any thread of ours starts."""
        readers, planner, workers = reading.readers, reading.planner, self._options.num_workers
        # A view holds for the shards as they were, and some epochs go on with the same pass.
        carries_on = self._options.steps_per_epoch or isinstance(planner, MixturePlanner)
        self._keeps_pins = bool(carries_on) or not self._shards.is_whole
        fetched = readers.fetched
        fetches_apart = may_fork and fetched and all(each.works_in_a_fork for each in fetched)
        # These are new, since a forked copy of this loader must not write in its parent's.
        spool = Spool(steps=3 + workers * DEPTH if fetches_apart else 0)
        self._watch = StallWatch(readers, spool, 1 + workers * DEPTH, self._options.stall_timeout_s)
        shuffled, rows = planner.settings.shuffle, self._watch.rows
        self._maker, theirs = (
            BatchMaker(StepReader(readers, shuffled, may_fetch), self._batcher, rows, spool)
            for may_fetch in (True, False)
        )

        def begin(cursor: Cursor, is_first: bool) -> Prefetcher:
            self._pin_versions()
            return self._new_prefetcher(reading, cursor, is_first)

        if may_fork and workers:
            self._pool = self._fork(theirs, workers)
        if fetches_apart:
            self._child = FetchProcess(begin, spool, [each.storage for each in fetched])

    def _pin_versions(self) -> None:
        if self._pins is None or not self._keeps_pins:
            self._pins = PinnedVersions(self._shards.urls)

    def _is_new_order(self, reading: Reading) -> bool:
        order = reading.planner.settings
        is_new, self._checked_order = self._checked_order != order, order
        if is_new and reading.rank == 0:
            warn_if_fetched_whole(self._shards, self._options, reading.planner)
        return is_new

    def _new_prefetcher(
        self, reading: Reading, cursor: Cursor, is_first: bool, ahead: bool = True
    ) -> Prefetcher:
        _, planner, _, rank, world_size = reading
        steps = planner.steps(cursor, rank, world_size, look_ahead=bool(reading.cached))
        if not ahead:
            steps = (step._replace(wanted=step.wanted and step.shards) for step in steps)
        steps = within_budget(steps, reading, self._beside and self._beside(), is_first)
        assert self._pins is not None
        self._prefetcher = Prefetcher(steps, reading, self._pins)
        return self._prefetcher

    def _fork(self, work: Callable[[Any], Any], size: int) -> WorkerPool:
        return WorkerPool(work, size, self._copier.own_copy if self._copier else None)

    def _receive(self) -> tuple[Step, Collated]:
        assert self._pool and self._watch
        task = self._sent.popleft()
        try:
            return task.step, self._pinned(*self._watch.receive(self._pool, task.step, task.slot))
        except NotFetched:
            return task.step, self._make_here(task.step, task.micro_batches)

    def _make_here(self, step: Step, micro_batches: int = 1) -> Collated:
        """Make a batch without the workers, and fetch whatever it lacks.

        With workers, the user's code runs in a fork. Its threads here could hang later ones.
        """
        maker, watch = self._maker, self._watch
        assert maker and watch
        task = Task(step, micro_batches, self._runs, OWN_SLOT)
        watch.watch(step)
        try:
            if self._batcher.is_raw or not self._options.num_workers:
                return self._pinned(*maker(task))
            maker.begin(task)
            samples, versions = maker.read(step), maker.reader.take_versions()
        finally:
            watch.watch(None)
        with contextlib.closing(self._fork(lambda _: maker.collate(task, samples), 1)) as fork:
            fork.send(None)
            return self._pinned(watch.receive(fork, step, OWN_SLOT), versions)

    def _pinned(self, collated: Collated, versions: dict[int, Version | None]) -> Collated:
        if versions and self._pins:
            self._pins.check(versions)
        return collated

    def _micro_batches(self, step: Step, world_size: int) -> int:
        """Return the number of micro-batches, which is the same on all ranks."""
        options, size = self._options, step.span.size
        number = min(options.micro_batches or 1, max(1, size // world_size))
        if options.max_micro_batch:
            return max(number, math.ceil(size / (world_size * options.max_micro_batch)))
        return number

    def _new_batcher(self, transform: Transform | None) -> Batcher:
        options = self._options
        return Batcher(
            transform,
            options.collate_fn,
            skip=options.on_error == "skip",
            repeat_singles=options.repeat_singles,
            with_keys=options.with_keys,
            grouped=self._shards.is_grouped,
        )

    def _connect_decoded_cache(self) -> None:
        """Take a copy of the transform that keeps what it decodes. This may read from the shards.

        A record's key is its content, so a shard that changes can never get another's pixels. The
        file's name only lets a data set's room be given back whole, once it is gone or rewritten.
        """
        if not self._wants_decoded_cache:
            return
        shards, limit = self._shards, self._options.decoded_cache
        folders = sorted({os.path.dirname(unsigned(each.urls[0])) for each in shards.listings})
        data = f"{folders} {shards.names_fingerprint} {shards.content.sample(patient=False).marks}"
        most = count = limit // _LEAST_DECODED_BYTES
        if not shards.is_whole:
            count = sum(max(selection.rows, selection.items) for selection in shards.selections)
        elif not self._options.resampled:
            count = int(shards.counts.sum())
        cache = RecordCache(Cache(shards.storage.cache.folder, limit, "decoded"))
        transform: Any = copy.copy(self._options.transform)
        name, count = digest(f"{data} {transform.cache_key()}"), count * transform.arrays_per_sample
        transform.decoded_cache = ArrayCache(HashedRecords(cache, name, min(most, count)))
        self._batcher, self._wants_decoded_cache = self._new_batcher(transform), False
