"""Shares the node's cache among the loaders that fetch whole shards into it.

While it reads, each loader holds a lock on a file in the cache's `plans`, whose name says what it
reads and how much room that needs. So a rank sees which others share its cache, whatever started
them.
"""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from ray_wds.base import job
from ray_wds.base.errors import ConfigError
from ray_wds.base.locks import Closing, Handle, exclusive, is_held
from ray_wds.base.values import format_size
from ray_wds.loader.options import LoaderOptions
from ray_wds.plan.mixture import MixturePlanner
from ray_wds.plan.one_per_step import BucketPlanner
from ray_wds.plan.planner import Planner, Step
from ray_wds.source.joins import KEPT_BYTES
from ray_wds.source.listing import Listing
from ray_wds.source.ways import Readers, Way
from ray_wds.storage.locations import digest

HEADROOM = 1.1  # an entry also holds its offsets
_ROOM_IF_UNKNOWN = 8_000_000_000  # bytes for a rank
SMALL_BYTES = 1_000_000_000  # Every node may fetch so much, and the first batch may wait for it.
_FIRST_STEPS = 10  # in each of which a rank looks at the plans, and then only now and then
_LOOK_EVERY_S = 1


def room_of_rank(listing: Listing, options: LoaderOptions, world_size: int) -> float:
    """Return the bytes of whole shards that a rank may count on.

    The order follows from this, so all ranks must find the same. Those that cannot ask each other
    do not look at their disks.
    """
    cache = listing.storage.cache
    if cache.is_off:
        return float(options.fetch_memory)
    if job.store() is None and world_size > 1:
        return cache.size / world_size if cache.size else _ROOM_IF_UNKNOWN

    def here() -> str:
        with listing.storage.as_cache_error(listing.urls[0]):
            limit = cache.size or _ROOM_IF_UNKNOWN if cache.is_read_only() else cache.limit()
        return str(limit / _ranks_on_node(world_size))

    return float(job.agree_on(f"room/{cache.size}/{world_size}", here))


def _ranks_on_node(world_size: int) -> int:
    return min(world_size, int(os.environ.get("LOCAL_WORLD_SIZE") or world_size))


class Need(NamedTuple):
    """The shards that one rank reads at a time."""

    shards: int = 0
    usual: float = 0  # the bytes of them all
    largest: float = 0  # the same if each were the largest
    lanes: int = 0  # the shards that it would be with a window of one


class Reading(NamedTuple):
    """What one rank of a loader reads."""

    readers: Readers
    planner: Planner
    options: LoaderOptions
    rank: int
    world_size: int

    @property
    def cached(self) -> list[Listing]:
        return [each for each, way in self.readers.ways.items() if way is Way.CACHED]

    def need(self, folder: str) -> Need:
        """Return its need in a cache folder."""
        planner, order, need = self.planner, self.planner.settings, Need()
        cached = {each for each in self.cached if each.storage.cache.folder == folder}
        streams = math.ceil(order.streams / self.world_size)  # of one rank
        orders: list[tuple[Any, int, int]] = [(self.readers.shards, order.window, order.block)]
        if isinstance(planner, MixturePlanner):
            orders = [(s.view, s.window, s.block) for s in planner.sources.values() if s.weight]
        for shards, window, block in orders:
            if cached.isdisjoint(shards.listings):
                continue
            count = len(shards.urls)
            if not ((block and order.shuffle) or shards.has_buckets):  # these draw on all shards
                count = min(count, streams * min(window, math.ceil(count / order.streams)))
            own = [self.readers.whole[each] for each in cached.intersection(shards.listings)]
            mean = max(sum(each.shard_bytes for each in files) for files in own)
            most = max(mean, *(sum(map(_largest, files)) for files in own))
            need = Need(*np.add(need, (count, count * mean, count * most, streams)).tolist())
        return need._replace(shards=int(need.shards))


def _largest(listing: Listing) -> float:
    return max(listing.shard_bytes, listing.known_sizes.max(initial=0))


def _check_whole_sides(reading: Reading) -> None:
    """Beside a source that is read by range, a side's tar would be fetched anew for each block."""
    readers, order = reading.readers, reading.planner.settings
    for part in readers.shards.parts if order.shuffle and order.block else ():
        if not part.sides or readers.ways[part.listing] is not Way.RANGED:
            continue
        for side in part.sides.used:
            each, cache = side.listing, side.listing.storage.cache
            if each in readers.whole[part.listing] and not side.has_tables:
                size = each.shard_bytes * len(each.urls)
                if size > (KEPT_BYTES if cache.is_read_only() else cache.limit()):
                    raise ConfigError(
                        f"The side {each} cannot be read by byte range: {each.ranges.obstacle}. "
                        f"This order needs all its {format_size(size)} at once, which the cache "
                        "cannot hold. Raise cache_size, or set block_size=0."
                    )


def within_budget(
    steps: Iterator[Step], reading: Reading, beside: Reading | None, check: bool
) -> Generator[Step, None, None]:
    """Cut each step's `wanted` shards down to the rank's share of the cache.

    Args:
        beside: What its validation reads at the same time.
        check: Whether to refuse an order that the node's ranks have no room for.
    """
    if check:
        _check_whole_sides(reading)
    cached, among = reading.cached, reading.readers.among
    cache = cached[0].storage.cache if cached else None
    if cache is None or (cache.is_read_only() and not cache.is_off):
        yield from steps
        return
    need = reading.need(cache.folder)

    def cut(step: Step, most: int) -> Step:
        most = max(most, len(among(step.shards, Way.CACHED)))
        return step._replace(wanted=among(step.wanted, Way.CACHED)[:most])

    if cache.is_off:
        most = _most_in_memory(need, reading.options.fetch_memory)
        yield from (cut(step, most) for step in steps)
        return
    with _Room(reading, need, beside.need(cache.folder) if beside else Need()) as room:
        if check:
            room.check()
        yield from (cut(step, room.most_shards()) for step in steps)


def _most_in_memory(need: Need, fetch_memory: int) -> int:
    """Without a cache, a rank holds `fetch_memory`, or two shards a source if that is more."""
    if need.usual > fetch_memory and need.shards > need.lanes:
        raise ConfigError(
            f"With cache_size=0, a rank holds its {need.shards} shards in memory, about "
            f"{format_size(need.usual)}. Raise fetch_memory, or use a cache, or in a new run lower "
            "shuffle_window."
        )
    return max(2 * int(need.lanes), int(fetch_memory * need.shards / max(1, need.usual)))


class _Room(Closing):
    """One rank's place among the plans."""

    def __init__(self, reading: Reading, need: Need, beside: Need) -> None:
        (readers, planner, _, rank, world_size), listing = reading, reading.cached[0]
        self._planner, self._world_size = planner, world_size
        self._need, self._beside = need, beside
        self._is_small = need.shards >= len(readers.shards.urls) and need.usual <= SMALL_BYTES
        self._folder = f"{listing.storage.cache.folder}/plans"
        self._job = digest(f"{readers.shards.names_fingerprint} {planner.settings} {world_size}")
        self._most_shards, self._asked, self._next_look = need.shards, 0, 0.0
        with listing.storage.as_cache_error(listing.urls[0]):
            self._limit = listing.storage.cache.limit()
            os.makedirs(self._folder, exist_ok=True)
            name = f"{self._job}-{rank}-{int(need.usual + beside.usual)}"
            with exclusive(f"{self._folder}/lock"):
                self._file = Handle(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT)
                self._file.lock(shared=True)

    def check(self) -> None:
        """Refuse an order that the node's ranks have no room for. A restored one only warns."""
        need, beside, order = self._need, self._beside, self._planner.settings
        is_chosen = not self._planner.is_restored or isinstance(self._planner, BucketPlanner)
        if not is_chosen and order.streams < self._world_size and not self._is_small:
            warnings.warn(
                f"The restored order has {order.streams} streams for {self._world_size} ranks, so "
                "several ranks fetch each shard. Only a new run chooses its streams again.",
                stacklevel=3,
            )
        seen = len({rank for name, rank, _ in self._plans() if name == self._job})
        if seen * (need.usual + beside.usual) <= self._limit:
            return
        ranks = max(seen, _ranks_on_node(self._world_size))  # the others may not have begun yet
        who = "A rank reads" if ranks == 1 else f"Each of {ranks} ranks on a node reads"
        too = f", and {beside.shards} to validate" if beside.shards else ""
        fitting = format_size(HEADROOM * ranks * (need.largest + beside.largest))
        message = (
            f"{who} {need.shards} shards of about {format_size(need.usual / need.shards)} at a "
            f"time{too}, but the cache may hold {format_size(self._limit)}. "
            f'cache_size="{fitting}" would fit, and twice that lets them be fetched ahead'
        )
        if not is_chosen:
            warnings.warn(f"{message}. Until then, shards are fetched many times.", stacklevel=3)
            return
        room = self._limit / (HEADROOM * ranks) - beside.largest
        window = int(room / (need.largest / need.shards * need.lanes))
        advice = f"; or set shuffle_window={window}" if window > 0 and order.shuffle else ""
        if isinstance(self._planner, BucketPlanner):
            advice = ". Buckets span all shards; plain tars could be read by range instead"
        raise ConfigError(f"{message}{advice}.")

    def most_shards(self) -> int:
        """Return how many shards this rank may hold: those it reads, and its share of the rest."""
        self._asked += 1
        if self._asked == 1 and self._world_size > 1:  # the other ranks may not have begun yet
            return self._most_shards
        if self._asked < _FIRST_STEPS or time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY_S
            plans = self._plans()
            own = sum(name == self._job for name, _, _ in plans)
            to_come = max(0, int(os.environ.get("LOCAL_WORLD_SIZE") or 1) - own)
            needed = sum(size for _, _, size in plans) + to_come * self._need.usual
            spare = max(0, self._limit / HEADROOM - needed) / max(1, len(plans) + to_come)
            ahead = int(spare * self._need.shards / max(1, self._need.usual))
            self._most_shards = self._need.shards + ahead
        return self._most_shards

    def close(self) -> None:
        self._file.close()

    def _plans(self) -> list[tuple[str, str, int]]:
        """Return the job, rank and bytes of each loader that is reading, and remove the others'."""
        plans = []
        with contextlib.suppress(OSError), exclusive(f"{self._folder}/lock"):
            for name in os.listdir(self._folder):
                if name.count("-") != 2:
                    continue
                if is_held(f"{self._folder}/{name}"):
                    its_job, rank, size = name.split("-")
                    plans.append((its_job, rank, int(size)))
                else:
                    os.unlink(f"{self._folder}/{name}")
        return plans
