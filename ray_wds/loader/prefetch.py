"""`Prefetcher`: fetches the shards of the coming steps, on threads.

It knows nothing of the order. For shards that are read by range, it joins the items that follow
each other into runs, so a rank fetches exactly its own samples at any world size. Shards that are
cached whole are fetched while a step lists them as `wanted`.
"""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ray_wds.base.errors import ShardError
from ray_wds.base.locks import Closing, most_open_files
from ray_wds.base.waits import result_of
from ray_wds.loader.cache_budget import Reading
from ray_wds.plan.mixture import MixturePlanner
from ray_wds.plan.planner import Planner, Step
from ray_wds.shards.readers import Copy
from ray_wds.shards.versions import PinnedVersions
from ray_wds.source.ways import Way
from ray_wds.storage.cache import NoRoom
from ray_wds.storage.locations import redact

REQUESTS = 32  # for ranges, in flight; as many again may be the pieces of runs that a view thinned
_DOWNLOADS = 4  # of whole shards, in flight
_LONGEST_REACH = 512  # steps that are planned ahead for the sake of longer requests


@dataclass(slots=True, eq=False)
class _Fetch:
    """A run of consecutive items of one shard, or without `items` the whole shard."""

    shard: int
    needed_at: int  # the first step that uses it, counted from the start of the iteration
    first: int = 0
    items: int = 0
    item_bytes: float = 0
    future: Future[Any] = field(init=False)
    cancel: threading.Event | None = None  # once it has begun
    began_at: int = 0

    def has_failed(self) -> bool:
        return self.future.done() and (self.future.cancelled() or bool(self.future.exception()))

    def abandon(self) -> None:
        """End the fetch of a whole shard, and give up the claim on its copy."""
        assert self.cancel is not None
        self.cancel.set()
        self.future.cancel()
        self.future.add_done_callback(self._release)

    def _release(self, future: Future[Copy | None]) -> None:
        if not self.has_failed() and (copy := future.result()):
            copy.close()


class Prefetcher(Closing):
    """Hands out one iteration's steps, each with what its shards' readers have fetched.

    Call `look_ahead` before each `take`. Ranges stay within `fetch_memory`. Whole shards stay
    within the cache, and never evict one that another loader wants: only a blocking read does.
    """

    def __init__(
        self, steps: Generator[Step, None, None], reading: Reading, pins: PinnedVersions
    ) -> None:
        readers, planner, options, _, world_size = reading
        self._steps, self._readers, self._shards, self._pins = steps, readers, readers.shards, pins
        self._has_ranges = Way.RANGED in readers.ways.values()
        self._counts_shards, self._budget = options.resampled, options.fetch_memory
        self._block, self._steps_per_block = _blocks_of(planner, world_size)
        self._downloads = ThreadPoolExecutor(_DOWNLOADS, "ray_wds-fetch")
        self._requests = ThreadPoolExecutor(REQUESTS, "ray_wds-fetch")
        self._pieces = ThreadPoolExecutor(REQUESTS, "ray_wds-fetch-piece")
        self._cancel = threading.Event()  # of all runs
        # A whole shard holds a file, and a joined one two for each side.
        self._most_held = most_open_files(share=3 * (2 * self._shards.files_per_shard - 1))
        self._now = 0  # the number of the next step to hand out
        self._planned: deque[tuple[Step, list[_Fetch | None]]] = deque()  # with each item's run
        self._whole: dict[int, _Fetch] = {}
        self._in_use: deque[list[int]] = deque()  # the cached shards of steps that were handed out
        self._growing: dict[tuple[int, int], _Fetch] = {}  # by shard, and the item that is next
        self._waiting: deque[_Fetch] = deque()  # runs not yet requested, the most urgent first
        self._held_bytes = 0.0  # requested and not yet handed out
        # The first step is fetched alone and sample by sample, so that it waits for nothing else.
        self._lead, self._reach = 0, 1

    def look_ahead(self, in_use: int = 0) -> bool:
        """Begin the fetches that are due, and return whether a step is left.

        The latest `in_use` steps are still being read, so their shards stay in the cache.
        """
        while len(self._in_use) > in_use:
            self._in_use.popleft()
        while len(self._planned) < self._lead + self._reach and (step := next(self._steps, None)):
            self._planned.append((step, self._runs_of(step) if self._has_ranges else []))
        while self._waiting and self._is_due(self._waiting[0]):
            run = self._waiting.popleft()
            if self._growing.get((run.shard, run.first + run.items)) is run:
                del self._growing[run.shard, run.first + run.items]
            self._held_bytes += run.items * run.item_bytes
            self._begin(run)
        if self._planned and self._planned[0][0].wanted:
            self._hold(self._planned[0][0].wanted)
        return bool(self._planned)

    def is_ready(self) -> bool:
        """Tell whether all that the next step needs has arrived."""
        step, runs = self._planned[0]
        whole = [self._whole[shard] for shard in self._whole.keys() & step.shards]
        return all(each.future.done() and not each.has_failed() for each in (*whole, *runs) if each)

    def lacks_room(self) -> bool:
        """Tell whether the next step must wait until earlier ones are done with their shards."""
        fetches = [self._whole[shard] for shard in self._whole.keys() & self._planned[0][0].shards]
        for fetch in fetches if self._in_use else ():
            with contextlib.suppress(ShardError, NoRoom):
                self._result(fetch)
        return bool(self._in_use) and any(fetch.has_failed() for fetch in fetches)

    def take(self) -> Step:
        """Wait for the next step's fetches. Return it with its items resolved to samples."""
        step, runs = self._planned.popleft()
        if not (runs or step.wanted):
            self._now += 1
            return self._shards.resolved(step)
        whole = self._whole_among(step.shards) if step.wanted else []
        copies = {shard: self._copy_of(shard) for shard in whole}
        fetched: dict[int, Any] = dict(copies)
        for run, item in zip(runs, step.samples, strict=False):
            if run is not None:
                samples, own = self._wait(run), fetched.setdefault(run.shard, {})
                own |= {n: samples[n] for n in self._shards.samples_of(run.shard, item)}
                if item == run.first + run.items - 1:  # its samples share one buffer
                    self._held_bytes -= run.items * run.item_bytes
        if runs and self._now == 0:
            self._choose_horizon(runs)
        self._now += 1
        step = self._shards.resolved(step)
        read = self._read_here(step, copies)
        self._in_use.append([shard for shard in copies if shard not in read])
        fetched |= read
        return step._replace(fetched=fetched) if fetched else step

    def count(self, window: list[int], following: list[int]) -> list[int]:
        """For `resampled`: count shards that were never scanned, and start on the next ones."""
        self._hold(window if self._shards.storage.cache.is_off else window + following)
        counts = []
        for shard in window:
            copy = self._copy_of(shard)
            if self._readers.is_put_together(shard):
                with self._readers.get(shard) as joined:
                    counts.append(len(joined.offsets()))
                continue
            with self._shards.tar_reader(shard) as reader:
                counts.append((copy.tar if copy and copy.tar else reader.open()).summary.samples)
        return counts

    def close(self) -> None:
        self._cancel.set()
        while self._whole:
            self._whole.popitem()[1].abandon()
        for pool in (self._downloads, self._requests, self._pieces):
            pool.shutdown(wait=False, cancel_futures=True)
        self._steps.close()

    def _begin(self, fetch: _Fetch) -> _Fetch:
        fetch.began_at, fetch.cancel = self._now, self._cancel if fetch.items else threading.Event()
        pool = self._requests if fetch.items else self._downloads
        fetch.future = pool.submit(self._fetch, fetch)
        return fetch

    def _fetch(self, fetch: _Fetch) -> Any:
        shard, items = fetch.shard, range(fetch.first, fetch.first + fetch.items)
        samples = sorted({n for item in items for n in self._shards.samples_of(shard, item)})
        with self._readers.get(shard, fetch.cancel) as reader:
            fetched = reader.fetch(samples, self._pieces.map)
            if fetch.items:  # whoever opens a whole shard reports its version
                self._pins.check({shard: reader.version})
        if not (fetch.items or self._shards.is_whole):
            self._shards.items(shard)  # which may fetch the table beside it
        return fetched

    def _result(self, fetch: _Fetch) -> Any:
        url = self._shards.urls[fetch.shard]
        return result_of(fetch.future, lambda: f"the shard {redact(url)}")

    def _wait(self, fetch: _Fetch) -> Any:
        try:
            return self._result(fetch)
        except ShardError:
            if fetch.began_at == self._now:
                raise
        return self._wait(self._begin(fetch))  # what went wrong ahead of time may be over

    # Whole shards

    def _whole_among(self, shards: Iterable[int]) -> list[int]:
        if self._counts_shards:
            return list(dict.fromkeys(shards))
        return self._readers.among(shards, Way.CACHED)

    def _hold(self, shards: list[int]) -> None:
        """Fetch these shards, the first ones first, and release all that no step needs."""
        wanted = self._whole_among(itertools.chain(*self._in_use, shards))
        dropped = self._whole.keys() - wanted
        if dropped:  # that frees room, so the fetches that found none get another try
            dropped |= {shard for shard, fetch in self._whole.items() if fetch.has_failed()}
        for shard in dropped:
            self._whole.pop(shard).abandon()
        for shard in wanted:
            if shard not in self._whole and len(self._whole) < self._most_held:
                self._whole[shard] = self._begin(_Fetch(shard, self._now))

    def _copy_of(self, shard: int) -> Copy | None:
        """Return None if the cache had no spare room. The shard is then fetched as it is read."""
        if shard not in self._whole and self._readers.is_put_together(shard):
            return None
        if shard not in self._whole:  # too many are held; this one stays until its room is needed
            with self._shards.tar_reader(shard) as reader:
                reader.open()
                copy = reader.fetch([])
            return copy and Copy(copy.name, tar=copy.tar)
        try:
            return self._wait(self._whole[shard])
        except NoRoom:
            del self._whole[shard]  # the next step claims it, once it has been read
            return None

    def _read_here(self, step: Step, copies: dict[int, Any]) -> dict[int, Any]:
        """Read a step's samples from the whole shards that are in memory, or have sides."""
        numbers: dict[int, list[int]] = {}
        for shard, number in zip(step.shards, step.samples, strict=True) if copies else ():
            numbers.setdefault(shard, []).append(number)
        read = {}
        for shard, copy in copies.items():
            if copy and copy.tar:
                read[shard] = {number: copy.tar.read(number) for number in numbers[shard]}
            elif self._readers.is_put_together(shard):
                opened = contextlib.nullcontext(copy.reader) if copy else self._readers.get(shard)
                with opened as reader:
                    read[shard] = reader.fetch(numbers[shard])
                    self._pins.check({shard: reader.version})
        return read

    # Ranges

    def _runs_of(self, step: Step) -> list[_Fetch | None]:
        """Add each item to a run, or give None for one that does not come by range."""
        number, runs = self._now + len(self._planned), list[_Fetch | None]()
        for shard, item in zip(step.shards, step.samples, strict=True):
            run = self._growing.pop((shard, item), None)
            if run is None or number - run.needed_at >= self._reach:
                if self._readers.way(shard) is not Way.RANGED:
                    runs.append(None)
                    continue
                run = _Fetch(shard, number, item, item_bytes=self._shards.item_bytes(shard))
                self._waiting.append(run)
            run.items += 1
            if run.items < self._block:
                self._growing[shard, item + 1] = run
            runs.append(run)
        return runs

    def _is_due(self, run: _Fetch) -> bool:
        fits = self._held_bytes + run.items * run.item_bytes <= self._budget
        return run.needed_at == self._now or (fits and run.needed_at <= self._now + self._lead)

    def _choose_horizon(self, first_step: list[_Fetch | None]) -> None:
        """A run is requested `_lead` steps before its first use, and spans `_reach` at most."""
        self._reach = self._steps_per_block
        self._lead = max(self._reach, math.ceil(2 * REQUESTS * self._block / len(first_step)))
        fitting = int(self._budget / max(1, sum(run.item_bytes for run in first_step if run)))
        if self._lead + self._reach > fitting:
            self._reach = max(1, min(self._reach, fitting * 2 // 3))
            self._lead = max(1, fitting - self._reach)


def _blocks_of(planner: Planner, world_size: int) -> tuple[int, int]:
    """Return the most items in one request, and the steps over which those are spread."""
    order, batch = planner.settings, planner.sizes.global_batch(world_size)
    block, steps = order.block, order.block * order.streams / batch
    if isinstance(planner, MixturePlanner):
        used = [source for source in planner.sources.values() if source.weight]
        block = max(source.block for source in used)
        steps = max(s.block * (s.streams or order.streams) / (batch * s.weight) for s in used)
    return max(1, block), min(math.ceil(steps) + 1, _LONGEST_REACH)
