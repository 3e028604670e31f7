"""The planners whose steps each draw on one bucket, or on one source of a mixture."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError
from ray_wds.plan.buckets import BucketOrder, Draw, Recut
from ray_wds.plan.mixture import Anchor, Ingredient, MixturePlanner
from ray_wds.plan.order import OrderSettings
from ray_wds.plan.planner import (
    Planner,
    Sizes,
    Step,
    View,
    cut_into_steps,
    identity_of,
    in_groups,
    steps_in_order,
)
from ray_wds.plan.schedule import Cursor, Schedule, Span, even_share
from ray_wds.plan.shares import Shares
from ray_wds.plan.state import Identity


@dataclass(frozen=True, kw_only=True)
class BucketSchedule(Schedule):
    """The steps of every epoch, where the buckets decide their sizes."""

    order: BucketOrder

    @property
    def steps(self) -> int:
        return self.steps_per_epoch or self.order.steps

    @property
    def epoch_samples(self) -> int:
        """With `steps_per_epoch`, the mean."""
        return self.steps * self.order.samples // self.order.steps

    def epoch_start(self, epoch: int) -> Cursor:
        steps = epoch * (self.steps_per_epoch or 0)
        return Cursor(epoch, 0, self.order.after(0, steps) if steps else epoch * self.total)

    def position_before(self, epoch: int, step: int) -> int:
        return self.order.after(self.epoch_start(epoch).position, step)

    def spans(self, cursor: Cursor) -> Iterator[Span]:
        return (span for span, _ in self.draws(cursor))

    def draws(self, cursor: Cursor) -> Iterator[tuple[Span, Draw]]:
        """Yield the steps from `cursor` to the end of its epoch."""
        epoch, step, position = cursor
        end, most = position + self._left_in_pass(cursor), self.steps_per_epoch
        for draw in self.order.draws(position):
            step += 1
            is_beyond = step > most if most else draw.start >= end
            if is_beyond:
                return
            is_last = step == most if most else draw.end == end
            after = Cursor(epoch + 1, 0, draw.end) if is_last else Cursor(epoch, step, draw.end)
            yield Span(draw.start, draw.size, after), draw


class BucketPlanner(Planner):
    """Plans a source that has buckets.

    Attributes:
        recut: Applies to the pass in which the batch size has changed.
    """

    def __init__(self, view: View, sizes: Sizes, settings: OrderSettings) -> None:
        super().__init__(sizes, settings)
        self._view, self.recut = view, Recut()

    def order(self, world_size: int) -> BucketOrder:
        batch = self.sizes.global_batch(world_size)
        return _bucket_order(self._view, self.sizes, batch, self.settings, self.recut)

    def schedule(self, world_size: int) -> BucketSchedule:
        order = self.order(world_size)
        return BucketSchedule(
            order=order,
            total=order.total,
            global_batch=order.samples // order.steps,
            world_size=world_size,
            steps_per_epoch=self.sizes.steps_per_epoch,
        )

    def largest_step(self, world_size: int) -> int:
        return int(self.order(world_size).batches.max())

    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        schedule = self.schedule(world_size)
        all_shards = np.flatnonzero(self._view.counts).tolist()
        for group in in_groups(schedule.draws(cursor), schedule.global_batch / world_size):
            for step in _steps_in_buckets(schedule.order, group, rank, world_size):
                yield step._replace(wanted=step.shards + all_shards) if look_ahead else step

    def identity(self) -> Identity:
        return identity_of(self._view)

    def restore(self, settings: OrderSettings) -> None:
        """The rest only says how shards are fetched, which is for this loader to choose."""
        shuffle, seed = settings.shuffle, settings.seed
        super().restore(dataclasses.replace(self.settings, shuffle=shuffle, seed=seed))

    def go_on_from(self, stored: Mapping[str, Any] | None, position: int, world_size: int) -> None:
        """Continue an order that may have had other sizes, given its `dump`."""
        self.recut = self.order(world_size).recut_for(stored, position)

    def prepare_jump(self, epoch: int, step: int, world_size: int) -> bool:
        had_recut, self.recut = self.recut != Recut(), Recut()
        return had_recut


class OnePerStepPlanner(MixturePlanner):
    """Gives each step to one source, whose weight is its share of the steps.

    Its positions count steps. An `Anchor` holds each source's position in its own order.

    Args:
        by_size: Whether the weights are to give each source as many passes as the others.
    """

    def __init__(
        self,
        sources: Mapping[str, Ingredient],
        sizes: Sizes,
        settings: OrderSettings,
        by_size: bool,
    ) -> None:
        super().__init__(sources, sizes, settings)
        self._by_size = by_size
        self.recuts: dict[str, Recut] = {}

    def bucket_orders(self, global_batch: int) -> dict[str, BucketOrder]:
        """Return the orders of the sources that have buckets."""
        orders = {}
        for name, source in self.sources.items():
            if source.view.buckets:
                settings, recut = self._settings_of(name), self.recuts.get(name, Recut())
                orders[name] = _bucket_order(source.view, self.sizes, global_batch, settings, recut)
        return orders

    def schedule(self, world_size: int) -> Schedule:
        batch = self.sizes.global_batch(world_size)
        steps = self.sizes.steps_per_epoch or max(1, int(sum(self._steps_a_pass(batch).values())))
        return Schedule(total=self._total, global_batch=1, world_size=1, steps_per_epoch=steps)

    def epoch_samples(self, world_size: int) -> int:
        """The mean, since steps may differ in size."""
        batch = self.sizes.global_batch(world_size)
        orders, weights = self.bucket_orders(batch), self._weights_for(batch)
        sizes = [orders[n].samples / orders[n].steps if n in orders else batch for n in weights]
        mean = np.average(sizes, weights=list(weights.values()))
        return round(self.schedule(world_size).steps * mean)

    def largest_step(self, world_size: int) -> int:
        batch = self.sizes.global_batch(world_size)
        orders = self.bucket_orders(batch)
        return max(int(orders[n].batches.max()) if n in orders else batch for n in self.sources)

    def drawn_at(self, position: int, global_batch: int) -> tuple[int, np.ndarray]:
        shares, orders = self._shares(global_batch), self.bucket_orders(global_batch)
        steps = shares.draws_before(position) - shares.draws_before(self.anchor.position)
        drawn = np.zeros((len(self.sources), self.settings.streams), np.int64)
        for index, (name, own) in enumerate(zip(self.sources, steps[:, 0].tolist(), strict=True)):
            then = sum(self.anchor.drawn.get(name, ()))
            if own and name in orders:
                drawn[index, 0] = orders[name].after(then, own)
            else:
                drawn[index, 0] = then + own * global_batch
        return position, drawn

    def prepare_jump(self, epoch: int, step: int, world_size: int) -> bool:
        if self.schedule(world_size).epoch_start(epoch).position + step >= self.anchor.position:
            return False
        self.anchor, self.recuts = Anchor(), {}
        return True

    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        batch, names = self.sizes.global_batch(world_size), list(self.sources)
        shares, orders = self._shares(batch), self.bucket_orders(batch)
        positions = self.drawn_at(cursor.position, batch)[1][:, 0].tolist()
        draws = [
            orders[name].draws(position) if name in orders else _full_draws(position, batch)
            for name, position in zip(names, positions, strict=True)
        ]
        wanted: dict[str, list[int]] = {}  # of each source, also while others have their turns
        spans = self.schedule(world_size).spans(cursor)
        for group in in_groups(spans, self.largest_step(world_size) / world_size):
            by_source: defaultdict[str, list[tuple[Span, Draw]]] = defaultdict(list)
            turns = [int(np.diff(shares.firsts(span.start)).argmax()) for span in group]
            for span, index in zip(group, turns, strict=True):
                draw = next(draws[index])
                by_source[names[index]].append((span._replace(size=draw.size), draw))
            steps = {
                name: self._steps_from(name, orders.get(name), own, rank, world_size, look_ahead)
                for name, own in by_source.items()
            }
            for index in turns:
                step = next(steps[names[index]])
                wanted[names[index]] = step.wanted
                ahead = [*step.shards, *itertools.chain(*wanted.values())] if look_ahead else []
                yield step._replace(wanted=ahead)

    def _steps_from(
        self,
        name: str,
        buckets: BucketOrder | None,
        draws: list[tuple[Span, Draw]],
        rank: int,
        world_size: int,
        look_ahead: bool,
    ) -> Iterator[Step]:
        """Yield one source's steps, with its shards numbered among the mixture's."""
        source, first = self.sources[name], self._first_shards[name]
        look_ahead &= source.is_fetched
        if buckets is None:
            spans = [span for span, _ in draws]
            drawn = [span._replace(start=draw.start) for span, draw in draws]
            steps = steps_in_order(self._order(name), spans, drawn, rank, world_size, look_ahead)
        else:
            every = np.flatnonzero(source.view.counts).tolist() if look_ahead else []
            steps = _steps_in_buckets(buckets, draws, rank, world_size)
            steps = (step._replace(wanted=every) for step in steps)
        for step in steps:
            shards, wanted = ([first + s for s in each] for each in (step.shards, step.wanted))
            marks = step.marks or [{"__bucket__": name}] * len(shards)  # the source is its bucket
            yield step._replace(shards=shards, wanted=wanted, marks=marks)

    def _steps_a_pass(self, batch: int) -> dict[str, float]:
        orders = self.bucket_orders(batch)
        return {
            name: orders[name].steps if name in orders else int(source.view.counts.sum()) / batch
            for name, source in self.sources.items()
        }

    def _weights_for(self, batch: int) -> dict[str, float]:
        return self._steps_a_pass(batch) if self._by_size else self._weights

    def _shares(self, batch: int) -> Shares:
        return Shares(list(self._weights_for(batch).values()), global_batch=1, streams=1)


def _bucket_order(
    view: View, sizes: Sizes, batch: int, settings: OrderSettings, recut: Recut
) -> BucketOrder:
    buckets = view.buckets
    assert buckets is not None
    if buckets.most.all() and not (sizes.batch_size or sizes.global_batch_size):
        batch = 0
    order = BucketOrder(buckets, settings, batch, sizes.drop_last, recut)
    if not order.steps:
        raise ConfigError(
            f"No bucket of {view} fills a step, so drop_last=True leaves none. Lower the batch "
            "size or keep the last steps."
        )
    return order


def _full_draws(position: int, batch: int) -> Iterator[Draw]:
    return (Draw(start, start + batch, batch) for start in itertools.count(position, batch))


def _steps_in_buckets(
    order: BucketOrder, draws: list[tuple[Span, Draw]], rank: int, world_size: int
) -> Iterator[Step]:
    """A step may have fewer samples than ranks. Those without get a stand-in from among them."""
    shares = [even_share(draw.size, rank, world_size) for _, draw in draws]
    numbers = [
        [draw.first + index for index in share or [rank % draw.size]]
        for (_, draw), share in zip(draws, shares, strict=True)
    ]
    counts, total = list(map(len, numbers)), order.total
    passes, buckets = np.repeat([(d.start // total, d.bucket) for _, d in draws], counts, 0).T
    located = order.locate(passes, buckets, np.concatenate(numbers))
    steps = cut_into_steps([span for span, _ in draws], numbers, located, order.settings, rank)
    for step, (_, draw), share in zip(steps, draws, shares, strict=True):
        marks = [{"__bucket__": order.buckets.names[draw.bucket]}] * len(step.samples)
        yield step._replace(marks=marks, is_stand_in=not share)
