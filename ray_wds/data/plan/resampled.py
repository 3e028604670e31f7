"""The planner for `resampled=True`: each rank draws shards with replacement, as in webdataset."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ray_wds.base.errors import ShardError
from ray_wds.base.permutation import derive, derive_each, permute
from ray_wds.data.plan.order import COLLATE, DRAWS, SAMPLES, OrderSettings
from ray_wds.data.plan.planner import Planner, Sizes, Step
from ray_wds.data.plan.schedule import Cursor, Schedule, even_share
from ray_wds.data.plan.state import Identity

# Given the shards of this window and of the next, return the counts of this one's.
CountSamples = Callable[[list[int], list[int]], list[int]]

_MAX_EMPTY_DRAWS = 1000


class ResampledPlanner(Planner):
    """Draws a window of shards at a time, and counts a shard's samples only once it is drawn.

    The draws depend on where an iteration starts, so a resumed run repeats none of its past.
    """

    def __init__(
        self,
        shards: int,
        fingerprint: Callable[[], str],
        count: CountSamples,
        sizes: Sizes,
        settings: OrderSettings,
    ) -> None:
        super().__init__(sizes, settings)
        self._shards, self._fingerprint, self._count = shards, fingerprint, count

    def schedule(self, world_size: int) -> Schedule:
        return self.sizes.schedule(0, world_size)  # steps_per_epoch is set, so no total is needed

    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        """`Step.wanted` is always given, since counting fetches the shards in any case."""
        key = derive(self.settings.seed, DRAWS, cursor.epoch, cursor.step, rank)
        draws = self._draw_samples(key)
        for span in self.schedule(world_size).spans(cursor):
            share = even_share(span.size, rank, world_size)
            shards, samples, upcoming = zip(*itertools.islice(draws, len(share)), strict=True)
            seeds = derive_each(derive(key, SAMPLES), span.start + np.array(share)).tolist()
            collate_seed = derive(key, COLLATE, span.start)
            wanted = [*shards, *upcoming[-1]]
            yield Step(span, list(shards), list(samples), seeds, collate_seed, wanted)

    def identity(self) -> Identity:
        return Identity(fingerprint=self._fingerprint(), shards=self._shards, samples=None)

    def _draw_window(self, key: int, turn: int) -> list[int]:
        draws = derive_each(derive(key, turn), np.arange(self.settings.window))
        return (draws % np.uint64(self._shards)).tolist()

    def _draw_samples(self, key: int) -> Iterator[tuple[int, int, list[int]]]:
        """Yield (shard, sample, the shards of this window and the next) without end."""
        empty_draws = 0
        for turn in itertools.count():
            window, following = self._draw_window(key, turn), self._draw_window(key, turn + 1)
            counts = self._count(window, following)
            empty_draws = 0 if any(counts) else empty_draws + len(window)
            if empty_draws > _MAX_EMPTY_DRAWS:
                raise ShardError(f"{empty_draws:,} shards drawn in a row held no samples.")
            starts = np.cumsum([0, *counts])
            indexes = np.arange(starts[-1])  # of samples, with the window's shards end to end
            if self.settings.shuffle:
                indexes = permute(indexes, len(indexes), derive(key, turn, SAMPLES))
            shard_indexes = np.searchsorted(starts, indexes, side="right") - 1
            samples = indexes - starts[shard_indexes]
            upcoming = window + following
            for shard_index, sample in zip(shard_indexes.tolist(), samples.tolist(), strict=True):
                yield window[shard_index], sample, upcoming
