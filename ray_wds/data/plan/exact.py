"""The usual planner, which gives every sample once per epoch."""

import itertools
from collections.abc import Iterator

import numpy as np

from ray_wds.base.errors import ConfigError
from ray_wds.base.permutation import derive
from ray_wds.data.plan.order import COLLATE, Order, OrderSettings
from ray_wds.data.plan.planner import Planner, Sizes, Step
from ray_wds.data.plan.schedule import Cursor, Schedule, Span, deal
from ray_wds.data.plan.state import Identity
from ray_wds.data.plan.view import View, identity_of

_PLANNED_AT_ONCE = 8192  # samples: NumPy's cost per call would swamp a single small batch


class ExactPlanner(Planner):
    """Deals the positions of a view's order out to the ranks, a global batch at a time."""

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
        for spans in in_groups(schedule, cursor):
            yield from self._steps_of(spans, order, rank, world_size, look_ahead)

    def identity(self) -> Identity:
        return identity_of(self._view)

    def _order(self) -> Order:
        if self._built_order is None or self._built_order.settings != self.settings:
            self._built_order = Order(self._view.counts, self.settings)
        return self._built_order

    def _steps_of(
        self, spans: list[Span], order: Order, rank: int, world_size: int, look_ahead: bool
    ) -> Iterator[Step]:
        settings = order.settings
        dealt = [deal(span, order.total, settings, rank, world_size) for span in spans]
        found_in, selected, found_seeds = order.locate(np.concatenate(dealt))
        shards, samples, seeds = found_in.tolist(), selected.tolist(), found_seeds.tolist()
        start = 0
        for span, positions in zip(spans, dealt, strict=True):
            mine = slice(start, start + len(positions))
            start = mine.stop
            wanted = shards[mine] + _upcoming(order, positions) if look_ahead else []
            collate_seed = derive(settings.seed, COLLATE, span.start, rank)
            yield Step(span, shards[mine], samples[mine], seeds[mine], collate_seed, wanted)


def in_groups(schedule: Schedule, cursor: Cursor) -> Iterator[list[Span]]:
    """Yield an epoch's steps in groups that are worth planning at once."""
    spans = schedule.spans(cursor)
    at_once = max(1, _PLANNED_AT_ONCE * schedule.world_size // schedule.global_batch)
    group = list(itertools.islice(spans, 1))  # alone, so that the first batch comes soon
    while group:
        yield group
        group = list(itertools.islice(spans, at_once))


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


def _upcoming(order: Order, positions: np.ndarray) -> list[int]:
    """List the shards of this and the next window of each stream that `positions` draw on."""
    latest = dict(zip(order.streams(positions).tolist(), positions.tolist(), strict=True))
    shards = []
    for ahead in (0, 1):
        for position in latest.values():
            shards += order.windows(position, ahead)
    return shards
