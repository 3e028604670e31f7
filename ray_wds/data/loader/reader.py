"""Reads the samples of a step, within a fixed budget of open files and memory."""

import resource
from collections.abc import Mapping

from ray_wds.data.shards.mapped import MappedShards
from ray_wds.data.shards.shard import Sample, Shard
from ray_wds.data.source.catalog import Catalog

Tickets = Mapping[int, str]  # shard -> the ticket with which a worker opens it

_MOST_OPEN_SHARDS = 2048
_OFFSETS_BUDGET_BYTES = 32 << 20  # beyond it, offsets are read through the shared page cache


class Evicted(Exception):
    """A worker's shard left the cache, and only the main process may fetch it again."""


class Reader:
    """Keeps local tars open, but closes cache entries after each step, so they can be evicted."""

    def __init__(self, catalog: Catalog) -> None:
        self.mapped = MappedShards()
        self._catalog = catalog
        self._open: dict[int, Shard] = {}  # the oldest first
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = _MOST_OPEN_SHARDS
        if files != resource.RLIM_INFINITY:
            self._most_open = max(1, min(files // 8, _MOST_OPEN_SHARDS))

    def read(self, shards: list[int], samples: list[int], tickets: Tickets) -> list[Sample]:
        """Read samples. Shards that have tickets are opened without the network."""
        columns = self.mapped.read(shards, samples)
        if columns:
            rows = zip(*columns.values(), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in rows]
        held = self._open
        if held.keys() >= set(shards):
            return [held[shard].read(sample) for shard, sample in zip(shards, samples, strict=True)]
        return self._read_by_shard(shards, samples, tickets)

    def close(self) -> None:
        self.mapped = MappedShards()
        while self._open:
            self._open.popitem()[1].close()

    def _read_by_shard(
        self, shards: list[int], samples: list[int], tickets: Tickets
    ) -> list[Sample]:
        rows_of: dict[int, list[int]] = {}
        for row, shard in enumerate(shards):
            rows_of.setdefault(shard, []).append(row)
        batch: list[Sample] = [{}] * len(shards)
        for shard, rows in rows_of.items():
            opened = self._open.get(shard) or self._open_shard(shard, tickets)
            try:
                for row in rows:
                    batch[row] = opened.read(samples[row])
            finally:
                if not opened.may_stay_open:
                    opened.close()
        return batch

    def _open_shard(self, shard: int, tickets: Tickets) -> Shard:
        if shard in tickets:
            opened = self._catalog.open_staged(shard, tickets[shard])
            if opened is None:
                raise Evicted
        else:
            opened = self._catalog.open(shard)
        if opened.may_stay_open:
            self._keep_open(shard, opened)
        return opened

    def _keep_open(self, shard: int, opened: Shard) -> None:
        if len(self._open) >= self._most_open:
            self._open.pop(next(iter(self._open))).close()
        self._open[shard] = opened
        shards = len(self._catalog.urls)
        all_stay_open = shards <= self._most_open
        if all_stay_open and opened.summary.offsets_bytes * shards <= _OFFSETS_BUDGET_BYTES:
            opened.offsets.load()
            self.mapped.add_if_small(shard, opened)
