"""Cuts the order into steps and deals each step out to the ranks. Arithmetic only."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ray_wds.base.errors import ConfigError
from ray_wds.plan.order import OrderSettings


class Cursor(NamedTuple):
    """A point between two steps. With the order's settings, it is a loader's whole state."""

    epoch: int
    step: int  # batches handed out in this epoch
    position: int  # samples handed out, over all ranks and passes


class Span(NamedTuple):
    """One global batch: `size` positions from `start`."""

    start: int
    size: int
    after: Cursor


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The steps of every epoch, at one global batch size and world size."""

    total: int  # samples in one pass
    global_batch: int
    world_size: int
    drop_last: bool = False
    steps_per_epoch: int | None = None

    @property
    def steps(self) -> int:
        """The steps of a whole epoch."""
        if self.steps_per_epoch:
            return self.steps_per_epoch
        full, last = self._cut(self.total)
        return full + len(last)

    @property
    def epoch_samples(self) -> int:
        """The samples that a whole epoch hands out, over all ranks."""
        if self.steps_per_epoch or self.drop_last:
            return self.steps * self.global_batch
        return self.total

    @property
    def most_ranks(self) -> int:
        """The largest world size that has the same steps, with two samples for each rank."""
        _, last = self._cut(self.epoch_samples)
        return max(1, min([self.global_batch, *last]) // 2)

    def epoch_start(self, epoch: int) -> Cursor:
        positions_per_epoch = self.epoch_samples if self.steps_per_epoch else self.total
        return Cursor(epoch, 0, epoch * positions_per_epoch)

    def before_step(self, epoch: int, step: int) -> Cursor:
        if step >= self.steps:
            raise ConfigError(f"step is {step}, but an epoch has steps 0 to {self.steps - 1}.")
        return Cursor(epoch, step, self.position_before(epoch, step))

    def position_before(self, epoch: int, step: int) -> int:
        return next(itertools.islice(self.spans(self.epoch_start(epoch)), step, None)).start

    def settle(self, cursor: Cursor) -> Cursor:
        """Move a restored cursor on to the next epoch if, at these sizes, its own has no step."""
        if next(self.spans(cursor), None):
            return cursor
        rest = 0 if self.steps_per_epoch else self._left_in_pass(cursor)
        return Cursor(cursor.epoch + 1, 0, cursor.position + rest)

    def spans(self, cursor: Cursor) -> Iterator[Span]:
        """Yield the steps from `cursor` to the end of its epoch."""
        epoch, step, position = cursor
        last: list[int] = []
        if self.steps_per_epoch:
            full = max(0, self.steps_per_epoch - step)
            end = position + full * self.global_batch
        else:
            rest = self._left_in_pass(cursor)
            end = position + rest
            if rest < self.world_size and not self.drop_last:
                # If fewer samples remain than ranks, they go into the next epoch's first batch.
                joined = next(self.spans(Cursor(epoch + 1, 0, end)))
                yield Span(position, rest + joined.size, joined.after)
                return
            full, last = self._cut(rest)
        steps = full + len(last)
        for i in range(steps):
            size = self.global_batch if i < full else last[i - full]
            after = Cursor(epoch, step + i + 1, position + size)
            yield Span(position, size, after if i + 1 < steps else Cursor(epoch + 1, 0, end))
            position += size

    def _left_in_pass(self, cursor: Cursor) -> int:
        return self.total - cursor.position % self.total

    def _cut(self, samples: int) -> tuple[int, list[int]]:
        """Return the number of full steps, and the sizes of the steps after them."""
        batch = self.global_batch
        full, tail = divmod(samples, batch)
        if self.drop_last or not tail:
            return full, []
        if not full:
            return 0, [tail]
        both = batch + tail
        # A tail under half a batch shares evenly with the step before it.
        last = [both - both // 2, both // 2] if 2 * tail < batch else [batch, tail]
        # BatchNorm cannot train on one sample, so a step that would give a rank one is joined.
        enough = last[-1] // self.world_size >= min(2, batch // self.world_size)
        return full - 1, last if enough else [both]


def even_share(size: int, rank: int, world_size: int) -> range:
    """Return a rank's part of range(size). The first ranks take the remainder."""
    each, remainder = divmod(size, world_size)
    start = rank * each + min(rank, remainder)
    return range(start, start + each + (rank < remainder))


def deal(span: Span, total: int, order: OrderSettings, rank: int, world_size: int) -> np.ndarray:
    """Return the positions of a global batch that are one rank's: those of a few streams."""
    if order.streams == 1:
        share = even_share(span.size, rank, world_size)
        return np.arange(span.start + share.start, span.start + share.stop)
    positions = np.arange(span.start, span.start + span.size)
    return positions[deal_streams(positions % total % order.streams, order, rank, world_size)]


def deal_streams(
    stream: np.ndarray, order: OrderSettings, rank: int, world_size: int
) -> np.ndarray:
    """Given the stream of each sample of a global batch, return the indexes of one rank's."""
    streams = order.streams
    if order.is_in_blocks:
        # In turns, so that a block stays with one rank although a step has only some streams.
        stream = stream % world_size * (stream.max() + 1) + stream
    elif streams % world_size == 0:
        # Deal whole streams if that is even, so that no rank fetches a shard for a single sample.
        owner = stream // (streams // world_size)
        sizes = np.bincount(owner, minlength=world_size)
        if sizes.max() - sizes.min() <= 1:
            return np.flatnonzero(owner == rank)
    share = even_share(len(stream), rank, world_size)
    return np.sort(np.argsort(stream, kind="stable")[share.start : share.stop])
