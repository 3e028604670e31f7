"""The global order: a pure function from a position to a sample.

A pass shuffles the shards, lays them end to end, cuts that into `streams` equal parts, and permutes
each part inside windows of `window` shards. Position p of a pass belongs to stream p mod `streams`.
Positions go on from pass to pass. Memory grows with the shards, not the samples.
"""

from dataclasses import dataclass

import numpy as np

from ray_wds.base.permutation import derive, derive_each, permute

# Keep the uses of one seed apart.
SHARDS, WINDOWS, SAMPLES, COLLATE, DRAWS = range(5)


@dataclass(frozen=True, kw_only=True)
class OrderSettings:
    shuffle: bool
    seed: int
    streams: int
    window: int


class Order:
    def __init__(self, counts: np.ndarray, settings: OrderSettings) -> None:
        self.settings = settings
        self.total = int(counts.sum())
        self._counts = counts
        self._passes: dict[int, _Pass] = {}

    def streams(self, positions: np.ndarray) -> np.ndarray:
        return positions % self.total % self.settings.streams

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each position's shard, its sample in that shard, and its random seed."""
        shards, samples = np.empty_like(positions), np.empty_like(positions)
        seeds = np.empty(len(positions), np.uint64)
        passes, offsets = np.divmod(positions, self.total)
        for number in np.unique(passes).tolist():
            here = passes == number
            shards[here], samples[here] = self._pass(number).locate(offsets[here])
            seeds[here] = derive_each(derive(self.settings.seed, SAMPLES, number), offsets[here])
        return shards, samples, seeds

    def windows(self, position: int, ahead: int) -> list[int]:
        """List the shards of the window that is `ahead` windows on in this position's stream."""
        number, offset = divmod(position, self.total)
        return self._pass(number).window(offset, ahead)

    def _pass(self, number: int) -> "_Pass":
        if number not in self._passes:
            if len(self._passes) > 1:
                del self._passes[next(iter(self._passes))]
            self._passes[number] = _Pass(self._counts, self.settings, number)
        return self._passes[number]


class _Pass:
    """A "slot" is a shard's place in the laid-out line, and a "spot" is a sample's."""

    def __init__(self, counts: np.ndarray, settings: OrderSettings, number: int) -> None:
        self._settings = settings
        self._key = derive(settings.seed, WINDOWS, number)
        self._shards = np.flatnonzero(counts)
        if settings.shuffle:
            slots = np.arange(len(self._shards))
            key = derive(settings.seed, SHARDS, number)
            self._shards = self._shards[permute(slots, len(slots), key)]
        self._starts = np.concatenate([[0], np.cumsum(counts[self._shards])])
        length, longer = divmod(int(self._starts[-1]), settings.streams)
        streams = np.arange(settings.streams + 1)
        self._cuts = streams * length + np.minimum(streams, longer)
        self._first_slots = self._slot(self._cuts)

    def locate(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        turn, stream = np.divmod(offsets, self._settings.streams)
        spots = self._cuts[stream] + turn
        if self._settings.shuffle:
            start, end = self._window_bounds(stream, spots, 0)
            spots = start + permute(spots - start, end - start, derive_each(self._key, start))
        slots = self._slot(spots)
        return self._shards[slots], spots - self._starts[slots]

    def window(self, offset: int, ahead: int) -> list[int]:
        turn, stream = divmod(offset, self._settings.streams)
        start, end = self._window_bounds(stream, self._cuts[stream] + turn, ahead)
        if start >= end:
            return []
        return self._shards[self._slot(start) : self._slot(end - 1) + 1].tolist()

    def _slot(self, spots: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, spots, side="right") - 1

    def _window_bounds(
        self, stream: np.ndarray | int, spots: np.ndarray, ahead: int
    ) -> tuple[np.ndarray, np.ndarray]:
        width, first, last = self._settings.window, self._first_slots[stream], len(self._shards)
        slot = first + ((self._slot(spots) - first) // width + ahead) * width
        start = np.maximum(self._starts[np.minimum(slot, last)], self._cuts[stream])
        end = np.minimum(self._starts[np.minimum(slot + width, last)], self._cuts[stream + 1])
        return start, end
