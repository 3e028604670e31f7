"""Reads the samples of a batch, within a fixed budget of open files and memory."""

import resource

from ray_wds.data.shards.mapped import MappedShards
from ray_wds.data.shards.shard import Sample, Shard
from ray_wds.data.source.catalog import Catalog
from ray_wds.data.storage.locations import scheme

_INDEX_BUDGET_BYTES = 32 << 20  # beyond it, indexes are read from the page cache, which is shared


class Evicted(Exception):
    """A worker's shard left the cache, and only the main process may fetch it again."""


class Reader:
    """Local tars stay open. Cache entries are let go after each batch, so they can be evicted."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._open: dict[int, Shard] = {}
        self.mapped = MappedShards()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = 2048 if files < 0 else max(1, min(files // 8, 2048))

    def read(
        self, shards: list[int], samples: list[int], cached: dict[int, str] | None = None
    ) -> list[Sample]:
        """Read samples. A worker is given `cached`, the cache keys of the remote shards."""
        if columns := self.mapped.read(shards, samples):
            rows = zip(*columns.values(), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in rows]
        if self._open.keys() >= set(shards):
            held = self._open
            return [held[number].read(i) for number, i in zip(shards, samples, strict=True)]
        places: dict[int, list[int]] = {}
        for place, number in enumerate(shards):
            places.setdefault(number, []).append(place)
        found: list[Sample] = [{}] * len(shards)
        for number, group in places.items():
            shard = self._open.get(number) or self._open_shard(number, cached)
            try:
                for place in group:
                    found[place] = shard.read(samples[place])
            finally:
                if not shard.summary.in_place:
                    shard.close()
        return found

    def close(self) -> None:
        self.mapped = MappedShards()
        while self._open:
            self._open.popitem()[1].close()

    def _open_shard(self, number: int, cached: dict[int, str] | None) -> Shard:
        urls = self._catalog.urls
        if cached is not None and scheme(urls[number]):
            if shard := self._catalog.opener.open_cached(urls[number], cached[number]):
                return shard
            raise Evicted
        shard = self._catalog.open(number)
        if shard.summary.in_place:
            if len(self._open) >= self._most_open:
                self._open.pop(next(iter(self._open))).close()
            all_stay_open = len(urls) <= self._most_open
            if all_stay_open and shard.summary.index_bytes * len(urls) <= _INDEX_BUDGET_BYTES:
                self.mapped.add_if_it_pays(number, shard, shard.load_index())
            self._open[number] = shard
        return shard
