"""`DataSource`: a set of shards, as a sequence of samples."""

import copy
import operator
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.old_pickles import upgrade_source
from ray_wds.base.sizes import parse_size
from ray_wds.base.values import as_number, as_optional_count, as_path, meant_switch
from ray_wds.data.plan.view import View
from ray_wds.data.shards.shard import Sample
from ray_wds.data.shards.stamps import Pins, Stamp
from ray_wds.data.source.catalog import Catalog, Counts
from ray_wds.data.source.views import AllSamples
from ray_wds.data.storage.cache import Cache
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import redact
from ray_wds.data.storage.patterns import Shards, absolute, absolute_patterns
from ray_wds.data.storage.storage import Storage

_READ_AT_ONCE = 64  # samples, when iterating
_DERIVED = ("catalog", "view", "_ends")  # from the arguments, so they are not pickled


class DataSource:
    """The samples of WebDataset tar shards, wherever they are. Cheap to make and to pickle.

        source = DataSource("s3://bucket/train-{000000..001281}.tar")
        len(source)  # exact
        source[0]    # {"__key__": ..., "__url__": ..., "jpg": b"...", "cls": b"3"}

    Args:
        shards: A pattern, glob, folder, URL, `pipe:` command or JSON index, or a list of them.
        cache_dir: Where offsets and fetched shards go. None means `RAY_WDS_CACHE` or the user's
            cache folder, looked up by each process that reads.
        cache_size: The most that fetched shards may take on a node, in bytes or like "50GB".
            None means half of the free disk.
        counts: True looks beside the shards for a file of their counts and scans the rest; False
            always scans. Or name such a file, or map file names to counts.
        timeout_s: How long a transfer may be silent, or only drip, before it is tried again.
        retries: How often a transfer that makes no progress is tried again. None rides out an
            outage of five minutes, but soon gives up on a store that has never answered.
    """

    def __init__(
        self,
        shards: Shards,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        *,
        counts: Counts | os.PathLike[str] = True,
        timeout_s: float = 30,
        retries: int | None = None,
    ) -> None:
        self._patterns = absolute_patterns(shards)
        self._options = _checked_options(cache_dir, cache_size, counts, timeout_s, retries)

    def with_options(self, **changes: Any) -> "DataSource":
        """Return a source of the same samples, with other values for any argument but `shards`.

        local = source.with_options(cache_dir="/scratch/wds", retries=10)
        """
        for name in changes:
            if name not in self._options:
                raise unknown("option", name, self._options)
        changed = copy.copy(self)
        changed.__setstate__({"_options": _checked_options(**self._options | changes)})
        return changed

    @cached_property
    def catalog(self) -> Catalog:
        """The shards. This is for the package's other layers, and no promise to users."""
        options = self._options
        cache = Cache(options["cache_dir"], options["cache_size"])
        fetcher = Fetcher(options["timeout_s"], options["retries"])
        return Catalog(self._patterns, options["counts"], Storage(cache, fetcher))

    @cached_property
    def view(self) -> View:
        """Which of the shards' samples are this source's. Like `catalog`, it is no promise."""
        return AllSamples(self.catalog)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.view.counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __bool__(self) -> bool:
        return True  # asking for the length would start a scan

    def __getitem__(self, index: int) -> Sample:
        total = len(self)
        if not -total <= operator.index(index) < total:
            raise IndexError(f"Sample {index:,} is outside the {total:,} of {self.view}.")
        index %= total
        shard = int(np.searchsorted(self._ends, index, side="right"))
        selected = int(index - self._ends[shard] + self.view.counts[shard])
        return self._read(shard, selected, selected + 1)[0][0]

    def __iter__(self) -> Iterator[Sample]:
        counts = self.view.counts.tolist()
        pins = Pins(self.catalog.urls)
        for shard, count in enumerate(counts):
            for start in range(0, count, _READ_AT_ONCE):
                samples, stamp = self._read(shard, start, min(start + _READ_AT_ONCE, count))
                pins.check({shard: stamp})
                yield from samples

    def _read(self, shard: int, start: int, stop: int) -> tuple[list[Sample], Stamp]:
        """Read some of a shard's selected samples. No cache entry stays open for the caller."""
        numbers = self.view.resolve(np.full(stop - start, shard), np.arange(start, stop))
        with self.catalog.open(shard) as opened:
            samples = [opened.read(number) for number in numbers.tolist()]
            opened.check_untouched()
            return samples, opened.stamp

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_source(state))

    def __repr__(self) -> str:
        return f"DataSource({'::'.join(map(redact, self._patterns))!r})"


def _checked_options(
    cache_dir: str | os.PathLike[str] | None,
    cache_size: int | str | None,
    counts: Counts | os.PathLike[str],
    timeout_s: float,
    retries: int | None,
) -> dict[str, Any]:
    """Check the arguments, and make their paths absolute so that any process reads them alike."""
    return {
        "cache_dir": None if cache_dir is None else absolute(as_path("cache_dir", cache_dir)),
        "cache_size": None if cache_size is None else parse_size("cache_size", cache_size),
        "counts": checked_counts(counts),
        "timeout_s": as_number("timeout_s", timeout_s, positive=True),
        "retries": as_optional_count("retries", retries, least=0),
    }


def checked_counts(counts: Any) -> Counts:
    switch = meant_switch(counts)
    if switch is not None:
        return switch
    if isinstance(counts, Mapping):
        return counts
    if isinstance(counts, str | os.PathLike):
        return absolute(as_path("counts", counts))
    raise ConfigError(f"counts must be True, False, a file or a dict, not {counts!r}.")
