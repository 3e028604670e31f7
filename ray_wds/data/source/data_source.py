"""`DataSource`: a set of shards, as a sequence of samples."""

import operator
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, check_count
from ray_wds.base.sizes import parse_size
from ray_wds.data.shards.opener import Opener
from ray_wds.data.shards.shard import Sample
from ray_wds.data.source.catalog import Catalog, Counts
from ray_wds.data.storage.cache import Cache
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import redact
from ray_wds.data.storage.patterns import Shards, absolute, absolute_patterns


class DataSource:
    """The samples of WebDataset tar shards, wherever they are. Cheap to make and to pickle.

        source = DataSource("s3://bucket/train-{000000..001281}.tar")
        len(source)  # exact
        source[0]    # {"__key__": ..., "__url__": ..., "jpg": b"...", "cls": b"3"}

    Args:
        shards: A pattern, glob, folder, URL, `pipe:` command or JSON index, or a list of them.
        cache_dir: Where indexes and fetched shards go. None means `RAY_WDS_CACHE` or the user's
            cache folder, looked up by each process that reads.
        cache_size: The most that fetched shards may take on a node, in bytes or like "50GB".
            None means half of the free disk.
        counts: True looks beside the shards for a file of their counts and scans the rest; False
            always scans. Or name such a file, or map file names to counts.
        timeout_s: How long a transfer may be silent before it is tried again.
        retries: How often a transfer that makes no progress is tried again.
    """

    def __init__(
        self,
        shards: Shards,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        *,
        counts: Counts | os.PathLike[str] = True,
        timeout_s: float = 30,
        retries: int = 6,
    ) -> None:
        check_count("retries", retries, least=0)
        if timeout_s <= 0:
            raise ConfigError(f"timeout_s must be positive, not {timeout_s!r}.")
        if isinstance(counts, str | os.PathLike):
            counts = absolute(os.fspath(counts))
        elif not isinstance(counts, bool | Mapping):
            raise ConfigError(f"counts must be True, False, a file or a dict, not {counts!r}.")
        self._patterns = absolute_patterns(shards)
        self._cache_dir = None if cache_dir is None else absolute(os.fspath(cache_dir))
        self._cache_size = None if cache_size is None else parse_size("cache_size", cache_size)
        self._counts = counts
        self._timeout_s, self._retries = timeout_s, retries

    @cached_property
    def _catalog(self) -> Catalog:
        cache = Cache(self._cache_dir, self._cache_size)
        opener = Opener(cache, Fetcher(self._timeout_s, self._retries))
        return Catalog(self._patterns, self._counts, opener)

    def __len__(self) -> int:
        return int(self._catalog.ends[-1])

    def __bool__(self) -> bool:
        return True  # asking for the length would start a scan

    def __getitem__(self, index: int) -> Sample:
        total, ends = len(self), self._catalog.ends
        if not -total <= operator.index(index) < total:
            raise IndexError(f"Sample {index:,} is outside the {total:,} of {self._catalog}.")
        index %= total
        number = int(np.searchsorted(ends, index, side="right"))
        with self._catalog.open(number) as shard:
            return shard.read(int(index - ends[number]) + shard.summary.samples)

    def __iter__(self) -> Iterator[Sample]:
        for number, count in enumerate(self._catalog.counts.tolist()):
            for first in range(0, count, 64):  # no cache entry is held while the caller works
                with self._catalog.open(number) as shard:
                    samples = [shard.read(i) for i in range(first, min(first + 64, count))]
                yield from samples

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_catalog"}

    def __repr__(self) -> str:
        return f"DataSource({'::'.join(map(redact, self._patterns))!r})"
