"""The planner for a mixture: each source has its own order, and a share of every step."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ray_wds.base.errors import ConfigError
from ray_wds.base.permutation import derive
from ray_wds.plan.order import SOURCES, Order, OrderSettings
from ray_wds.plan.planner import Planner, Sizes, Step, View, cut_into_steps, in_groups
from ray_wds.plan.schedule import Cursor, Schedule, Span, deal_streams
from ray_wds.plan.shares import Shares
from ray_wds.plan.state import Identity

MIXTURE = Identity(fingerprint="mixture", shards=0, samples=0)  # each source has its own
_STEPS_A_TURN = 64  # each turn cuts the blocks under way in two


class Ingredient(NamedTuple):
    """One source of a mixture. The shards of all are numbered in one row."""

    view: View
    weight: float
    window: int
    is_fetched: bool
    block: int = 0
    streams: int = 0  # of its order, if it is in blocks; otherwise the mixture's
    first_window: int = 0


@dataclass(frozen=True)
class Anchor:
    """Where the weights or the global batch last changed, and what had been drawn by then."""

    position: int = 0
    step: int = 0  # over all epochs
    drawn: Mapping[str, list[int]] = field(default_factory=dict)  # by source, for each stream

    def advanced(
        self, weights: Mapping[str, float], global_batch: int, streams: int, position: int
    ) -> tuple[int, np.ndarray]:
        """Return the steps before a later position, and their draws from each source and stream."""
        step = self.step + (position - self.position) // global_batch
        shares = Shares(list(weights.values()), global_batch, streams)
        earlier = np.array([self.drawn.get(name, [0] * streams) for name in weights], np.int64)
        return step, earlier + shares.draws_before(step) - shares.draws_before(self.step)


class MixturePlanner(Planner):
    """A stream's n-th draw from a source is position n x streams + stream of its order.

    In blocks the mixture has one stream, so a source's draws follow each other. Each source's order
    then has streams of its own, by which its samples are dealt to the ranks.

    Attributes:
        takes_turns: Whether a rare source goes to each rank in turn. In the second release's runs
            it does not. The global batches are the same either way.
    """

    def __init__(
        self, sources: Mapping[str, Ingredient], sizes: Sizes, settings: OrderSettings
    ) -> None:
        super().__init__(sizes, settings)
        self.sources = dict(sources)
        self.anchor, self.takes_turns = Anchor(), True
        self._orders: dict[str, Order] = {}
        for name, source in sources.items():
            if source.weight and not source.view.counts.any():
                raise ConfigError(f"The source {name} holds no samples, but has a weight above 0.")
        self._totals = np.array([source.view.counts.sum() for source in sources.values()])
        self._total = int(self._totals.sum())
        if not self._total:
            raise ConfigError("None of the mixture's sources holds a sample.")
        firsts = itertools.accumulate((len(s.view.counts) for s in sources.values()), initial=0)
        self._first_shards = dict(zip(sources, firsts, strict=False))

    def schedule(self, world_size: int) -> Schedule:
        schedule = self.sizes.schedule(self._total, world_size)
        steps = schedule.steps_per_epoch or max(1, self._total // schedule.global_batch)
        return dataclasses.replace(schedule, steps_per_epoch=steps)

    def identity(self) -> Identity:
        return MIXTURE

    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        schedule = self.schedule(world_size)
        shares = Shares(list(self._weights.values()), schedule.global_batch, self.settings.streams)
        step, drawn = self.drawn_at(cursor.position, schedule.global_batch)
        latest: dict[tuple[str, int], int] = {}  # the position, by source and stream
        for spans in in_groups(schedule.spans(cursor), schedule.global_batch / world_size):
            dealt = [
                self._deal(shares, step + i, drawn, rank, world_size) for i in range(len(spans))
            ]
            step += len(spans)
            yield from self._steps_of(spans, dealt, rank, latest if look_ahead else None)

    def drawn_at(self, position: int, global_batch: int) -> tuple[int, np.ndarray]:
        """Return the steps before a position, and their draws from each source and stream."""
        anchor = self.anchor if position >= self.anchor.position else Anchor()
        return anchor.advanced(self._weights, global_batch, self.settings.streams, position)

    @property
    def _weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.sources.items()}

    def _deal(
        self, shares: Shares, step: int, drawn: np.ndarray, rank: int, world_size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the source and position of a rank's samples, and add the step to `drawn`."""
        streams, firsts = self.settings.streams, np.array(shares.firsts(step))
        counts = np.diff(firsts)
        source = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(firsts[0], firsts[-1])
        nth, stream = number - firsts[source], number % streams
        positions = (drawn[source, stream] + nth // streams) * streams + stream
        np.add.at(drawn, (source, stream), 1)
        if self.settings.is_in_blocks:
            own, block = np.array([(s.streams or 1, s.block or 1) for s in self.sources.values()]).T
            stream = positions % self._totals[source] % own[source] + source
            if self.takes_turns:  # Next blocks go to the next ranks, and no source sorts first.
                turn = positions // (own * block)[source] * own[source]
                place = (stream - source) * own.max() // own[source]
                stream = (stream + turn) % world_size + place * world_size
                if len(source) < 4 * world_size:  # A share so small is decided by its borders.
                    rank = (rank + step // _STEPS_A_TURN) % world_size
        # Spreading each source evenly gives every rank and micro-batch about the same mixture.
        spread = np.argsort((nth + 0.5) / counts[source], kind="stable")
        # The turn goes by another number than `Shares`, which decides when a rare source comes.
        shift = int(step * math.sqrt(2) % 1 * len(spread)) if self.takes_turns else 0
        dealt = deal_streams(np.roll(stream[spread], shift), self.settings, rank, world_size)
        mine = spread[np.sort((dealt - shift) % len(spread))]
        return source[mine], positions[mine]

    def _steps_of(
        self,
        spans: list[Span],
        dealt: list[tuple[np.ndarray, np.ndarray]],
        rank: int,
        latest: dict[tuple[str, int], int] | None,
    ) -> Iterator[Step]:
        sources, positions = map(np.concatenate, zip(*dealt, strict=True))
        shards, items = np.empty_like(positions), np.empty_like(positions)
        seeds = np.empty(len(positions), np.uint64)
        for index, name in enumerate(self.sources):
            here = sources == index
            if here.any():
                shards[here], items[here], seeds[here] = self._order(name).locate(positions[here])
                shards[here] += self._first_shards[name]
        own = [its_positions for _, its_positions in dealt]
        steps = cut_into_steps(spans, own, (shards, items, seeds), self.settings, rank)
        for step, (its_sources, its_positions) in zip(steps, dealt, strict=True):
            if latest is not None:
                step.wanted.extend(step.shards + self._upcoming(its_sources, its_positions, latest))
            yield step

    def _upcoming(
        self, sources: np.ndarray, positions: np.ndarray, latest: dict[tuple[str, int], int]
    ) -> list[int]:
        """List this and the next window of each source, also of those too rare for every step."""
        for index, (name, source) in enumerate(self.sources.items()):
            own = positions[sources == index]
            if source.is_fetched and len(own):
                for key in [key for key in latest if key[0] == name]:
                    del latest[key]
                streams = (own % self.settings.streams).tolist()
                latest |= {(name, s): p for s, p in zip(streams, own.tolist(), strict=True)}
        return [
            self._first_shards[name] + shard
            for ahead in (0, 1)
            for (name, _), position in latest.items()
            for shard in self._order(name).windows(position, ahead)
        ]

    def _order(self, name: str) -> Order:
        settings = self._settings_of(name)
        if name not in self._orders or self._orders[name].settings != settings:
            self._orders[name] = Order(self.sources[name].view.counts, settings)
        return self._orders[name]

    def _settings_of(self, name: str) -> OrderSettings:
        """A source's seed comes from its name, so that others may come and go."""
        source, of_name = self.sources[name], zlib.crc32(name.encode(errors="surrogateescape"))
        return dataclasses.replace(
            self.settings,
            seed=derive(self.settings.seed, SOURCES, of_name),
            window=source.window,
            first_window=source.first_window,
            block=source.block,
            streams=source.streams or self.settings.streams,
        )
