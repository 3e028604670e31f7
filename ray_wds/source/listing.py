"""`Listing`: the shards that some patterns name, with their counts, found when first needed.

A shard goes by its number: its index in `Listing.urls`.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.locks import cached_property
from ray_wds.shards.offsets import Summary
from ray_wds.shards.readers import Shard, any_is_fetched
from ray_wds.source import count_formats
from ray_wds.source.count_files import check_listing, discover
from ray_wds.source.count_formats import CountFile, Match
from ray_wds.source.ranges import Ranges
from ray_wds.source.scan import (
    UNKNOWN,
    Census,
    missing_files,
    overstated,
    scan,
    summarize,
    warn_of_repeated_keys,
)
from ray_wds.source.splits import shards_by_name
from ray_wds.storage.fetcher import works_in_a_fork
from ray_wds.storage.locations import file_name, redact
from ray_wds.storage.patterns import COMPRESSED_SUFFIXES, expand
from ray_wds.storage.storage import Storage

Counts = str | Mapping[str, int] | bool  # `DataSource`'s argument of that name


class Listing:
    """Lists and counts shards, and holds them to their counts when they are opened.

    Args:
        listed: Gives the shards, if a view's file names them.
        is_whole: Whether all samples are wanted. A view may do without a scan of the tars.

    Attributes:
        unclosed: The shards that were found to lack end blocks.
        is_vouched_for: Whether a view's file or a loaded state has counted these shards before.
    """

    def __init__(
        self,
        patterns: tuple[str, ...],
        counts: Counts,
        storage: Storage,
        listed: Callable[[], list[str]] | None = None,
        is_whole: bool = True,
    ) -> None:
        self.patterns, self._given, self.storage, self._listed = patterns, counts, storage, listed
        self._listing_files: dict[int, CountFile] = {}  # among the patterns, by their first shard
        self._declared: Census | None = None
        self._census: Census | None = None  # the same object, once the scan has completed it
        self._lock, self._is_whole = threading.RLock(), is_whole and listed is None
        self._all_are_present = self._repeats_keys = False
        self.unclosed: set[int] = set()
        self.is_view_file = self.is_vouched_for = listed is not None

    def __str__(self) -> str:
        more = f" and {len(self.patterns) - 1:,} more" if len(self.patterns) > 1 else ""
        return redact(self.patterns[0]) + more

    @cached_property
    def urls(self) -> list[str]:
        self.storage.agree_on_job(self.patterns)
        urls = self._listed() if self._listed else self._list()
        self.storage.agree_on_commits(urls)
        return urls

    def _list(self) -> list[str]:
        urls: list[str] = []
        for pattern in self.patterns:
            found = expand(pattern, self.storage.fetcher, shards_by_name)
            check_listing(pattern, found, self.storage, trust_counts=self._given is True)
            for url in found:
                if ".json" in url and count_formats.is_count_file(url):
                    listing = count_formats.load(url, self.storage.fetcher, locate=True)
                    self._listing_files[len(urls)] = listing
                    urls += listing.names
                else:
                    urls.append(url)
        if not urls:
            raise ShardError(f"{self} names no shards.")
        return urls

    @property
    def counts(self) -> np.ndarray:
        """The samples in each shard. Those that nobody declared are found by a scan."""
        if self._census is None:
            self._census = self._take_census()
        return self._census.counts

    @property
    def declared(self) -> Census:
        """What files say about the shards, with whatever a scan has added. This scans nothing."""
        with self._lock:
            if self._declared is None:
                census = Census(len(self.urls))
                if self._given is not False:
                    self._read_declarations(census)
                self._declared = census
            return self._declared

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.urls, self.declared, self.storage, may_look=self._given is not False)

    @property
    def known_sizes(self) -> np.ndarray:
        """The bytes of those shards whose size is known without asking."""
        if self._declared is None:
            return np.zeros(0, np.int64)
        return self._declared.sizes[self._declared.sizes > 0]

    @cached_property
    def is_fetched(self) -> bool:
        """Whether shards go through the cache, because they are remote or compressed."""
        return any_is_fetched(self.urls)

    @cached_property
    def is_remote(self) -> bool:
        return not all(url.startswith("/") for url in self.urls)

    @cached_property
    def works_in_a_fork(self) -> bool:
        return all(map(works_in_a_fork, self.urls))

    @cached_property
    def obstacle(self) -> str | None:
        """Why the shards cannot be read by range, with declared offsets or with a scan's."""
        found = self.ranges.obstacle
        is_scanned = self._is_whole and not self.declared.origins.any()
        if found and is_scanned and self.is_remote and not self.storage.cache.is_off:
            return found if self.ranges.obstacle_after_scan(self.counts) else None
        return found

    @cached_property
    def shard_bytes(self) -> float:
        """The mean size of a shard, unpacked. Where none is declared, the first stands for all."""
        if self.declared.sizes.any():
            return float(self.known_sizes.mean())
        url = self.urls[0]
        is_packed = url.endswith(COMPRESSED_SUFFIXES) or (self.is_fetched and not self.is_remote)
        size = None if is_packed else self.storage.stat(url).size
        return size or summarize(self.storage, url).tar_bytes

    @cached_property
    def sample_bytes(self) -> float:
        """The mean size of a sample in its tar."""
        counts, sizes = self.counts, self.declared.sizes
        known = (counts > 0) & (sizes > 0)
        if known.any():
            return float(sizes[known].sum() / counts[known].sum())
        shard = int(np.argmax(counts))
        return (self.storage.stat(self.urls[shard]).size or 0) / max(1, counts[shard]) or 1

    def sample_bytes_in(self, shard: int) -> float:
        count, size = self.counts[shard], self.declared.sizes[shard]
        return float(size / count) if count > 0 and size else self.sample_bytes

    def shard(self, number: int, storage: Storage, source: str | None) -> Shard:
        check = functools.partial(self._check, number)
        return Shard(self.urls[number], storage, source, check, self._census is not None)

    def check_present(self, shards: Iterable[int] | None = None) -> None:
        """Refuse local shards that are missing, now and not late in a scan or an epoch.

        Without `shards` this checks all, and once they were all found it does nothing.
        """
        if self._all_are_present:
            return
        missing = missing_files(self.urls if shards is None else (self.urls[i] for i in shards))
        if len(missing) == len(self.urls) and not self._listing_files:
            raise ShardError(f"{self} matches nothing: there is no {missing[0]}.")
        if missing:
            has_range = any(".." in pattern and "{" in pattern for pattern in self.patterns)
            way_out = (
                "check the ends of the pattern's range" if has_range else "take it off the list"
            )
            raise ShardError(
                f"{missing[0]} does not exist ({len(missing):,} of the {len(self.urls):,} shards "
                f"of {self} are missing). Fetch what is missing, or {way_out}."
            )
        self._all_are_present = shards is None

    def check_ends(self) -> None:
        """Refuse shards that may have been cut between two samples, unless a count is declared."""
        found = [] if self.is_vouched_for else sorted(self.unclosed)
        urls = [self.urls[shard] for shard in found if self.declared.origins[shard] is None]
        if urls:
            raise ShardError(
                f"{without_end_blocks(urls)} Fetch it again. If it is whole, declare its count "
                "with counts=, or with `ray-wds index` and an --output beside it."
            )

    def wrong_count(self, shard: int, found: int) -> ShardError:
        """Build the error for a shard that does not have the count in `counts`."""
        assert self._declared is not None
        what = f"{redact(self.urls[shard])} holds {found:,} samples, but"
        origin, expected = self._declared.origins[shard], int(self._declared.counts[shard])
        if origin:
            return ShardError(
                f"{what} {origin} declares {expected:,}. Fetch the shard again, correct the count, "
                "or pass counts=False to count the samples instead."
            )
        return ShardError(f"{what} held {expected:,} when it was counted. It changed; start again.")

    def _check(self, shard: int, summary: Summary) -> None:
        if self._census is not None and summary.samples != self._census.counts[shard]:
            raise self.wrong_count(shard, summary.samples)
        self._note(shard, summary)
        if not summary.closed:
            self.check_ends()

    def _note(self, shard: int, summary: Summary) -> None:
        if summary.repeats_keys and not self._repeats_keys:
            self._repeats_keys = True
            warn_of_repeated_keys(self.urls[shard])
        if not summary.closed:
            self.unclosed.add(shard)

    def _take_census(self) -> Census:
        urls, census = self.urls, self.declared
        # A shard that is declared empty would never be opened, so a wrong zero would go unnoticed.
        unsure = np.flatnonzero(census.counts <= 0).tolist() + overstated(urls, census.counts)
        self.check_present(unsure)
        undeclared = [urls[shard] for shard in unsure if census.counts[shard] == UNKNOWN]
        summaries = scan([urls[shard] for shard in unsure], self.storage, undeclared)
        for shard, summary in zip(unsure, summaries, strict=True):
            if census.counts[shard] not in (UNKNOWN, summary.samples):
                raise self.wrong_count(shard, summary.samples)
            census.counts[shard] = summary.samples
            census.sizes[shard] = summary.tar_bytes
            census.is_contiguous[shard] = summary.is_contiguous and summary.is_plain
            self._note(shard, summary)
        return census

    def _read_declarations(self, census: Census) -> None:
        for first, listing in self._listing_files.items():
            census.declare(slice(first, first + len(listing.names)), listing)
        rest = np.flatnonzero(census.counts == UNKNOWN).tolist()
        if self._given is True:
            for match in discover(self.urls, rest, self.storage):
                census.declare(*match)
        else:
            census.declare(*self._match_given(rest))

    def _match_given(self, shards: list[int]) -> Match:
        if isinstance(self._given, Mapping):
            given = count_formats.for_look_up(dict(self._given), "counts=", self.storage.fetcher)
        else:
            given = count_formats.load(str(self._given), self.storage.fetcher)
        names = [file_name(self.urls[shard]) for shard in shards]
        matched, facts = given.match(shards, names, file_name)
        if len(set(names)) < len(names):  # their folders may tell them apart
            longer = [_with_folder(self.urls[shard]) for shard in shards]
            by_folder = given.match(shards, longer, _with_folder)
            if by_folder[0] == shards:
                return by_folder
        if names and not matched:
            raise ConfigError(f"{given.origin} has no count for {names[0]} or any other shard.")
        return matched, facts


def _with_folder(url: str) -> str:
    return f"{file_name(redact(url).rpartition('/')[0])}/{file_name(url)}"


def without_end_blocks(urls: list[str]) -> str:
    others = f" (and {len(urls) - 1:,} more)" if len(urls) > 1 else ""
    return (
        f"{redact(urls[0])}{others} has no end blocks: its writer was never closed, or it was "
        "truncated between two samples."
    )
