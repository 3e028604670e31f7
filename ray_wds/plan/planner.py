"""Planners, which give one rank's steps from a cursor on: each sample once an epoch, or drawn."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.permutation import derive, derive_each, permute
from ray_wds.plan.buckets import Buckets
from ray_wds.plan.order import COLLATE, DRAWS, SAMPLES, Order, OrderSettings
from ray_wds.plan.schedule import Cursor, Schedule, Span, deal, even_share
from ray_wds.plan.state import Identity

_PLANNED_AT_ONCE = 8192  # samples: NumPy's cost per call would swamp a single small batch

# Given the shards of this window and of the next, return the counts of this one's.
CountSamples = Callable[[list[int], list[int]], list[int]]

_MAX_EMPTY_DRAWS = 1000

T = TypeVar("T")


class Step(NamedTuple):
    """One rank's part of one global batch."""

    span: Span
    shards: list[int]  # the shard of each sample
    samples: list[int]  # the number of each item in its shard; once resolved, of each sample
    seeds: list[int]  # for each sample's transform
    collate_seed: int
    wanted: list[int]  # shards to have in the cache, the most urgent first
    groups: list[int] | None = None  # once resolved, the samples in each item of a grouped view
    fetched: dict[int, Any] | None = None  # by shard, what its reader has fetched ahead
    slot: int | None = None  # or where that lies in shared memory
    marks: list[dict[str, Any]] | None = None  # what each sample carries, such as __bucket__
    is_stand_in: bool = False  # whether the rank has no share, and repeats another's sample


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How large steps and epochs were asked to be. The arguments are `Loader`'s."""

    batch_size: int | None = None
    global_batch_size: int | None = None
    drop_last: bool = False
    steps_per_epoch: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size and self.global_batch_size:
            raise ConfigError(
                f"Give batch_size ({self.batch_size}, per rank) or global_batch_size "
                f"({self.global_batch_size}, over all ranks), not both."
            )

    def global_batch(self, world_size: int) -> int:
        size = self.global_batch_size or (self.batch_size or 1) * world_size
        if size < world_size:
            raise ConfigError(
                f"global_batch_size is {size}, which leaves some of the {world_size} ranks without "
                "a sample. Raise it, or use fewer ranks."
            )
        return size

    def schedule(self, total: int, world_size: int) -> Schedule:
        return Schedule(
            total=total,
            global_batch=self.global_batch(world_size),
            world_size=world_size,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch,
        )


class View(Protocol):
    """What a planner knows of a source: a list of items, samples or groups, for each shard.

    `str` gives a name for it that is fit for a message. An order counts a shard's items from 0.
    Their samples are looked up when it is read.
    """

    @property
    def counts(self) -> np.ndarray:
        """How many items each shard has."""

    @property
    def fingerprint(self) -> str:
        """A digest of what is selected, which stays the same when the data moves."""

    @property
    def buckets(self) -> Buckets | None:
        """Those of which each step takes one, if it has any."""


def identity_of(view: View) -> Identity:
    counts = view.counts
    return Identity(fingerprint=view.fingerprint, shards=len(counts), samples=int(counts.sum()))


class Planner(ABC):
    """Decides which samples each step gets. The caller keeps the cursor.

    Attributes:
        is_restored: Whether `settings` came from a state, and so must not be chosen again.
    """

    def __init__(self, sizes: Sizes, settings: OrderSettings) -> None:
        self.sizes = sizes
        self.settings = settings
        self.is_restored = False

    @abstractmethod
    def schedule(self, world_size: int) -> Schedule:
        """Return the sizes of the steps, or raise `ConfigError` if the data is too small."""

    @abstractmethod
    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        """Yield a rank's steps to the end of the epoch. `look_ahead` asks for `Step.wanted`."""

    @abstractmethod
    def identity(self) -> Identity:
        """Describe the data, so that a state from other data can be refused."""

    def epoch_samples(self, world_size: int) -> int:
        return self.schedule(world_size).epoch_samples

    def largest_step(self, world_size: int) -> int:
        return self.sizes.global_batch(world_size)

    def prepare_jump(self, epoch: int, step: int, world_size: int) -> bool:
        """Forget what only holds on from a restored position, and return whether there was any."""
        return False

    def restore(self, settings: OrderSettings) -> None:
        """Take over a state's order."""
        self.settings = settings
        self.is_restored = True


class ExactPlanner(Planner):
    """The usual planner. It deals the positions of a view's order out to the ranks."""

    def __init__(self, view: View, sizes: Sizes, settings: OrderSettings) -> None:
        super().__init__(sizes, settings)
        self._view = view
        self._built_order: Order | None = None

    def schedule(self, world_size: int) -> Schedule:
        schedule = self.sizes.schedule(self._order().total, world_size)
        check_enough(schedule, self._view)
        return schedule

    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        schedule, order = self.schedule(world_size), self._order()
        for spans in in_groups(schedule.spans(cursor), schedule.global_batch / world_size):
            for step in steps_in_order(order, spans, spans, rank, world_size, look_ahead):
                yield step._replace(wanted=step.shards + step.wanted) if look_ahead else step

    def identity(self) -> Identity:
        return identity_of(self._view)

    def _order(self) -> Order:
        if self._built_order is None or self._built_order.settings != self.settings:
            self._built_order = Order(self._view.counts, self.settings)
        return self._built_order


def in_groups(steps: Iterator[T], samples_each: float) -> Iterator[list[T]]:
    """Yield an epoch's steps in groups that are worth planning at once."""
    at_once = max(1, int(_PLANNED_AT_ONCE / max(1, samples_each)))
    group = list(itertools.islice(steps, 1))  # alone, so that the first batch comes soon
    while group:
        yield group
        group = list(itertools.islice(steps, at_once))


def cut_into_steps(
    spans: list[Span],
    dealt: Sequence[Sized],
    located: Sequence[np.ndarray],
    settings: OrderSettings,
    rank: int,
) -> Iterator[Step]:
    """Cut the shards, items and seeds that were located for a group of steps."""
    shards, items, seeds = (column.tolist() for column in located)
    of_steps = derive_each(derive(settings.seed, COLLATE), np.array([span.start for span in spans]))
    collate_seeds, start = derive_each(of_steps, np.array([rank])).tolist(), 0
    for span, own, collate_seed in zip(spans, dealt, collate_seeds, strict=True):
        mine = slice(start, start + len(own))
        start = mine.stop
        yield Step(span, shards[mine], items[mine], seeds[mine], collate_seed, [])


def check_enough(schedule: Schedule, view: View) -> None:
    """Refuse a view that cannot give every rank a batch."""
    if schedule.total >= schedule.world_size and schedule.steps:
        return
    have = f"{view} holds {schedule.total:,} samples"
    if schedule.total == 0:
        raise ConfigError(f"{have}. A sample's files are named KEY.FIELD, like 0001.jpg.")
    if schedule.total < schedule.world_size:
        raise ConfigError(f"{have}, fewer than the {schedule.world_size} ranks. Use fewer ranks.")
    raise ConfigError(
        f"{have}, under one global batch of {schedule.global_batch:,}, so drop_last=True "
        "leaves no step. Lower the batch size or keep the last step."
    )


def steps_in_order(
    order: Order, spans: list[Span], drawn: list[Span], rank: int, world_size: int, look_ahead: bool
) -> Iterator[Step]:
    """Yield a step for each span, with a rank's share of the positions that are `drawn` for it.

    With `look_ahead`, it wants this and the next window of each stream that it draws on.
    """
    dealt = [deal(span, order.total, order.settings, rank, world_size) for span in drawn]
    steps = cut_into_steps(spans, dealt, order.locate(np.concatenate(dealt)), order.settings, rank)
    for step, positions in zip(steps, dealt, strict=True):
        if look_ahead:
            latest = dict(zip(order.streams(positions).tolist(), positions.tolist(), strict=True))
            for ahead, position in itertools.product((0, 1), latest.values()):
                step.wanted.extend(order.windows(position, ahead))
        yield step


class ResampledPlanner(Planner):
    """For `resampled=True`: each rank draws shards with replacement, as in webdataset.

    It draws a window of shards at a time, and counts a shard's samples only once it is drawn.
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
