"""The order in which every step draws on one bucket. Stored states rely on every rule here.

In each pass, a bucket's samples are shuffled and cut into S steps. Its step i gets the time
(i + u) / S, for a random u under 1, and the steps of all buckets follow each other by their times.
So each bucket is spread over the whole pass, and how far it has come at any time is a formula.
"""

import bisect
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ray_wds.base.permutation import derive, derive_each, permute
from ray_wds.plan.order import BUCKETS, SAMPLES, OrderSettings

_STEPS_A_SLICE = 1024  # of a pass, which are listed at once


@dataclass(frozen=True, kw_only=True)
class Buckets:
    """A source's buckets. A cell is the items that one bucket has in one shard.

    The plan numbers a shard's items bucket by bucket. The cells are sorted by bucket, then shard.
    """

    names: list[Any]  # what samples carry as __bucket__
    sizes: np.ndarray
    most: np.ndarray  # the samples of a step that a budget allows; 0 where there is none
    cell_shards: np.ndarray
    cell_firsts: np.ndarray  # the number of each cell's first item in its shard
    cell_starts: np.ndarray  # of all cells, laid end to end

    @property
    def checksum(self) -> int:
        return zlib.crc32(np.stack([self.sizes, self.most]).astype("<i8").tobytes())


class Draw(NamedTuple):
    """A step: `size` samples of a bucket's shuffled pass, from its `first`."""

    start: int  # the position before the step
    end: int  # and after it, which is past the samples that a pass drops
    size: int
    bucket: int = 0
    first: int = 0


class Recut(NamedTuple):
    """Where in a pass the batch size changed, and what each bucket had given by then."""

    position: int = 0
    drawn: tuple[int, ...] = ()


@dataclass(frozen=True)
class BucketOrder:
    """Maps positions to steps, over any number of passes. A position counts samples."""

    buckets: Buckets
    settings: OrderSettings
    batch: int  # over all ranks; 0 leaves it to the budget
    drop_last: bool
    recut: Recut

    @property
    def total(self) -> int:
        return int(self.buckets.sizes.sum())

    @property
    def batches(self) -> np.ndarray:
        """The samples of each bucket's full step."""
        most = self.buckets.most
        return np.where(most > 0, np.minimum(most, self.batch or most), self.batch)

    @property
    def steps(self) -> int:
        """The steps of a whole pass."""
        return int(_steps(self.buckets.sizes, self.batches, self.drop_last).sum())

    @property
    def samples(self) -> int:
        """The samples that a whole pass hands out."""
        dropped = self.buckets.sizes % self.batches if self.drop_last else 0
        return int((self.buckets.sizes - dropped).sum())

    def draws(self, position: int) -> Iterator[Draw]:
        """Yield the steps from a position on, without end."""
        while True:
            current = _Pass(self, position)
            yield from current.draws(position)
            position = current.end

    def after(self, position: int, steps: int) -> int:
        """Return the position that is so many steps later."""
        current = _Pass(self, position)
        step = current.step_at(position) + steps
        if step >= current.steps:
            passes, step = divmod(step - current.steps, self.steps)
            current = _Pass(self, current.end + passes * self.total)
        return current.position_of(step)

    def locate(
        self, passes: np.ndarray, buckets: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the shard, item and seed of each of these places in the buckets' passes."""
        table, seed = self.buckets, self.settings.seed
        starts = (np.cumsum(table.sizes) - table.sizes)[buckets]
        seeds = derive_each(derive_each(derive(seed, SAMPLES), passes), starts + numbers)
        if self.settings.shuffle:
            keys = derive_each(derive_each(derive(seed, BUCKETS), passes), buckets)
            numbers = permute(numbers, table.sizes[buckets], keys)
        cells = np.searchsorted(table.cell_starts, starts + numbers, side="right") - 1
        items = table.cell_firsts[cells] + starts + numbers - table.cell_starts[cells]
        return table.cell_shards[cells], items, seeds

    def dump(self, position: int) -> dict[str, Any]:
        """Return what a position means nothing without."""
        recut = _Pass(self, position).recut
        cutting = {"batch": self.batch, "drop_last": self.drop_last, "sizes": self.buckets.checksum}
        return cutting | {"since": recut.position, "drawn": list(recut.drawn)}

    def recut_for(self, stored: Mapping[str, Any] | None, position: int) -> Recut:
        """Return the `recut` with which this order goes on from another's `dump`."""
        if stored is None or stored["sizes"] != self.buckets.checksum:  # the data has changed
            ends = itertools.accumulate(self.buckets.sizes.tolist(), initial=0)
            drawn = np.diff([end * (position % self.total) // self.total for end in ends])
        else:
            recut = Recut(stored["since"], tuple(stored["drawn"]))
            old = replace(self, batch=stored["batch"], drop_last=stored["drop_last"], recut=recut)
            if (old.batches == self.batches).all() and old.drop_last == self.drop_last:
                return recut
            drawn = _Pass(old, position).drawn_at(position)
        return Recut(position, tuple(drawn.tolist())) if drawn.any() else Recut()


def _steps(samples: np.ndarray, batches: np.ndarray, drop_last: bool) -> np.ndarray:
    return samples // batches if drop_last else -(-samples // batches)


class _Pass:
    """The pass that a position is in, or its rest since a `Recut`. Its time is cut into slices."""

    def __init__(self, order: BucketOrder, position: int) -> None:
        number, sizes = position // order.total, order.buckets.sizes
        is_recut = number * order.total < order.recut.position <= position
        self.recut = order.recut if is_recut else Recut()
        self._start = max(number * order.total, self.recut.position)
        self.end = (number + 1) * order.total
        self._drawn = np.array(self.recut.drawn or np.zeros_like(sizes))
        self._left, self._batches = sizes - self._drawn, order.batches
        self._steps = _steps(self._left, self._batches, order.drop_last)
        self.steps = int(self._steps.sum())
        self._slices = range(max(1, math.ceil(self.steps / _STEPS_A_SLICE)))
        # As in `Schedule`, a tail under half a batch shares evenly with the step before it.
        tail = self._left % self._batches * (not order.drop_last)
        shares = (self._steps > 1) & (tail > 0) & (2 * tail < self._batches)
        shared = self._left - (self._batches + tail) // 2
        self._last_firsts = np.where(shares, shared, (self._steps - 1) * self._batches)
        self._all = np.arange(len(sizes))
        self._keys = derive_each(derive(order.settings.seed, BUCKETS, number, 1), self._all)
        self._is_shuffled = order.settings.shuffle

    def draws(self, position: int) -> Iterator[Draw]:
        for number in self._slices[self._slice_at(position) :]:
            for draw in map(Draw._make, self._listed(number).T.tolist()):
                if draw.start >= position:
                    yield draw

    def step_at(self, position: int) -> int:
        number = self._slice_at(position)
        return int(self._done(number).sum() + (self._listed(number)[0] < position).sum())

    def position_of(self, step: int) -> int:
        number = bisect.bisect_right(self._slices, step, key=lambda n: self._done(n).sum()) - 1
        return int(self._listed(number)[0][step - self._done(number).sum()])

    def drawn_at(self, position: int) -> np.ndarray:
        """Return how many samples each bucket has given in this pass."""
        number = self._slice_at(position)
        starts, _, _, buckets, _ = self._listed(number)
        done = self._done(number) + np.bincount(buckets[starts < position], None, len(self._all))
        return self._drawn + self._taken(self._all, done)

    def _slice_at(self, position: int) -> int:
        return bisect.bisect_right(self._slices, position, key=self._position_before) - 1

    def _position_before(self, number: int) -> int:
        return self._start + int(self._taken(self._all, self._done(number)).sum())

    def _done(self, number: int) -> np.ndarray:
        """Return how many of each bucket's steps come before a slice."""
        whole, rest = np.divmod(self._steps * number, len(self._slices))
        return whole + (self._offsets(self._all, whole) < rest / len(self._slices))

    def _listed(self, number: int) -> np.ndarray:
        """Return a slice's steps in order, with a row for each field of `Draw`."""
        done = self._done(number)
        counts = self._done(number + 1) - done
        buckets = np.repeat(self._all, counts)
        steps = np.arange(len(buckets)) + (done - np.cumsum(counts) + counts)[buckets]
        times = (steps + self._offsets(buckets, steps)) / self._steps[buckets]
        by_time = np.argsort(times, kind="stable")
        buckets, steps = buckets[by_time], steps[by_time]
        firsts = self._taken(buckets, steps)
        sizes = self._taken(buckets, steps + 1) - firsts
        ends = self._position_before(number) + np.cumsum(sizes)
        listed = np.stack([ends - sizes, ends, sizes, buckets, self._drawn[buckets] + firsts])
        if done.sum() + len(buckets) == self.steps:
            listed[1, -1:] = self.end
        return listed

    def _offsets(self, buckets: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if not self._is_shuffled:
            return np.full(len(buckets), 0.5)
        return (derive_each(self._keys[buckets], steps) >> np.uint64(11)) / (1 << 53)

    def _taken(self, buckets: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the samples in the first so many steps of each of these buckets."""
        usual = np.minimum(steps * self._batches[buckets], self._left[buckets])
        return np.where(steps == self._steps[buckets] - 1, self._last_firsts[buckets], usual)
