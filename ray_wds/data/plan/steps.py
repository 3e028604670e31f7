"""Plans one rank's steps: which samples, with which seeds, and which shards come next."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ray_wds.base.errors import ShardError
from ray_wds.base.permutation import derive, derive_each, permute
from ray_wds.data.plan.order import COLLATE, DRAWS, SAMPLES, Order, OrderSettings
from ray_wds.data.plan.schedule import Cursor, Schedule, Span, deal, even_share

_PLANNED_AT_ONCE = 8192  # samples: NumPy's cost per call would swamp a single small batch
_MAX_EMPTY_DRAWS = 1000


@dataclass(frozen=True, slots=True)
class Step:
    span: Span
    shards: list[int]
    samples: list[int]  # each one's number in its shard
    seeds: list[int]
    collate_seed: int
    wanted: list[int]  # shards to have in the cache, the most urgent first


def exact_steps(
    order: Order, schedule: Schedule, cursor: Cursor, rank: int, fetched: bool
) -> Iterator[Step]:
    """Yield a rank's steps from `cursor` to the end of the epoch."""
    settings, world_size = order.settings, schedule.world_size
    spans = schedule.spans(cursor)
    at_once = max(1, _PLANNED_AT_ONCE * world_size // schedule.global_batch)
    for count in itertools.chain([1], itertools.repeat(at_once)):  # the first batch comes soonest
        if not (group := list(itertools.islice(spans, count))):
            return
        dealt = [deal(span, order.total, settings.streams, rank, world_size) for span in group]
        shards, samples, seeds = (part.tolist() for part in order.locate(np.concatenate(dealt)))
        end = 0
        for span, positions in zip(group, dealt, strict=True):
            mine = slice(end, end := end + len(positions))
            wanted = shards[mine] + _upcoming(order, positions) if fetched else []
            collate_seed = derive(settings.seed, COLLATE, span.start, rank)
            yield Step(span, shards[mine], samples[mine], seeds[mine], collate_seed, wanted)


def _upcoming(order: Order, positions: np.ndarray) -> list[int]:
    """List the shards of this and the next window of each stream that `positions` draw on."""
    latest = dict(zip(order.streams(positions).tolist(), positions.tolist(), strict=True)).values()
    return [shard for ahead in (0, 1) for at in latest for shard in order.windows(at, ahead)]


def resampled_steps(
    settings: OrderSettings,
    schedule: Schedule,
    cursor: Cursor,
    rank: int,
    shard_count: int,
    count_samples: Callable[[list[int], list[int]], list[int]],
) -> Iterator[Step]:
    """Yield steps from shards drawn with replacement, a window at a time.

    The draws depend on where the iteration starts, so a resumed run repeats none of its past.
    `count_samples(window, next_window)` returns the counts of the first.
    """
    key = derive(settings.seed, DRAWS, cursor.epoch, cursor.step, rank)

    def draw(turn: int) -> list[int]:
        numbers = derive_each(derive(key, turn), np.arange(settings.window))
        return (numbers % np.uint64(shard_count)).tolist()

    def picks() -> Iterator[tuple[int, int, list[int]]]:
        empty = 0
        for turn in itertools.count():
            window, following = draw(turn), draw(turn + 1)
            counts = count_samples(window, following)
            empty = 0 if any(counts) else empty + len(window)
            if empty > _MAX_EMPTY_DRAWS:
                raise ShardError(f"{empty:,} shards drawn in a row held no samples.")
            starts = np.cumsum([0, *counts])
            spots = np.arange(starts[-1])
            if settings.shuffle:
                spots = permute(spots, len(spots), derive(key, turn, SAMPLES))
            slots = np.searchsorted(starts, spots, side="right") - 1
            wanted = window + following
            for slot, sample in zip(slots.tolist(), (spots - starts[slots]).tolist(), strict=True):
                yield window[slot], sample, wanted

    stream = picks()
    for span in schedule.spans(cursor):
        share = even_share(span.size, rank, schedule.world_size)
        shards, samples, wanted = zip(*itertools.islice(stream, len(share)), strict=True)
        seeds = derive_each(derive(key, SAMPLES), span.start + np.array(share)).tolist()
        collate_seed = derive(key, COLLATE, span.start)
        yield Step(span, list(shards), list(samples), seeds, collate_seed, [*shards, *wanted[-1]])
