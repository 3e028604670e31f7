"""The shards of a data source and their counts, found when first needed."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.data.shards.compression import is_compressed
from ray_wds.data.shards.opener import Opener
from ray_wds.data.shards.shard import Shard
from ray_wds.data.shards.tar import TAR_BLOCK
from ray_wds.data.source import count_files as declared
from ray_wds.data.source.shared_scan import scan_together
from ray_wds.data.storage.locations import digest, file_name, redact, scheme, split_query
from ray_wds.data.storage.patterns import COMPRESSED_SUFFIXES, expand

Counts = str | Mapping[str, int] | bool
_UNKNOWN = -1


class Catalog:
    def __init__(self, patterns: tuple[str, ...], counts: Counts, opener: Opener) -> None:
        self.opener = opener
        self._patterns, self._given = patterns, counts
        self._indexes: dict[int, declared.Declared] = {}  # by the number of their first shard
        self._origins = np.empty(0, object)  # who declared each count, or None
        self._counts: np.ndarray | None = None
        self._sizes = np.zeros(0, np.int64)
        self._scanned_packed = False

    def __str__(self) -> str:
        more = f" and {len(self._patterns) - 1:,} more" if len(self._patterns) > 1 else ""
        return redact(self._patterns[0]) + more

    @cached_property
    def urls(self) -> list[str]:
        urls: list[str] = []
        for pattern in self._patterns:
            for url in expand(pattern, self.opener.fetcher):
                if ".json" in url and split_query(url)[0].endswith(".json"):
                    index = declared.load(url, self.opener.fetcher, locate=True)
                    self._indexes[len(urls)] = index
                    urls += index.names
                else:
                    urls.append(url)
        if not urls:
            raise ShardError(f"{self} names no shards.")
        return urls

    @property
    def counts(self) -> np.ndarray:
        """The samples in each shard. Those that nobody declared are found by a scan."""
        if self._counts is None:
            self._counts = self._count()
        return self._counts

    @cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.counts)

    @property
    def sizes(self) -> np.ndarray:
        """The bytes of the shards whose size is known without asking."""
        return self._sizes[self._sizes > 0]

    @cached_property
    def in_place(self) -> bool:
        """Whether the shards are plain local tars, as far as is known without opening them all."""
        if self._scanned_packed:
            return False
        if any(not url.startswith("/") or url.endswith(COMPRESSED_SUFFIXES) for url in self.urls):
            # A scan has seen the content, which counts for more than the name.
            return self._origins.size > 0 and not any(self._origins)
        try:
            with open(self.urls[0], "rb") as file:
                return not is_compressed(file.read(TAR_BLOCK))
        except OSError:
            return True  # whoever reads the shard will say what is wrong

    def fingerprint(self, with_counts: bool) -> str:
        """Digest the shards' file names and counts, which stay when the data moves."""
        names = digest("\0".join(map(file_name, self.urls)))
        counts = self.counts.astype("<i8").tobytes().hex() if with_counts else ""
        return digest(names + counts)[:16]

    def write_index(self, path: str) -> None:
        """Write the shards' counts as a wids index."""
        counts, stat = self.counts.tolist(), self.opener.stat
        # An index can hold no command or signature, so those shards go by their file names.
        names = [file_name(u) if scheme(u) == "pipe" else u for u in self.urls]
        sizes = [stat(url).size or 0 for url in self.urls]
        try:
            declared.write_wids(path, zip(names, counts, sizes, strict=True))
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None

    def open(self, number: int, opener: Opener | None = None, urgent: bool = True) -> Shard:
        """Open a shard, and hold it to its count."""
        counted = self._counts is not None
        shard = (opener or self.opener).open(self.urls[number], counted=counted, urgent=urgent)
        if self._counts is not None and shard.summary.samples != self._counts[number]:
            shard.close()
            if not shard.summary.in_place:  # it may be a cut transfer, so the next run fetches anew
                self.opener.cache.discard(self.opener.key(self.urls[number]))
            raise self.wrong_count(number, shard.summary.samples, int(self._counts[number]))
        return shard

    def wrong_count(self, number: int, found: int, expected: int) -> ShardError:
        what = f"{redact(self.urls[number])} holds {found:,} samples, but"
        if origin := self._origins[number]:
            return ShardError(
                f"{what} {origin} declares {expected:,}. Fetch the shard again, correct the count, "
                "or pass counts=False to count the samples instead."
            )
        return ShardError(f"{what} held {expected:,} when it was counted. It changed; start again.")

    def _count(self) -> np.ndarray:
        urls = self.urls
        counts = np.full(len(urls), _UNKNOWN, np.int64)
        self._sizes = np.zeros(len(urls), np.int64)
        self._origins = np.full(len(urls), None, object)
        if self._given is not False:
            self._fill_declared(counts)
        # A shard declared empty would never be opened, so a wrong zero would go unnoticed.
        todo = np.flatnonzero(counts <= 0).tolist()
        self.check_present(todo)
        summaries = scan_together([urls[i] for i in todo], self.opener)
        for i, summary in zip(todo, summaries, strict=True):
            if counts[i] == 0 and summary.samples:
                raise self.wrong_count(i, summary.samples, 0)
            counts[i], self._sizes[i] = summary.samples, summary.tar_bytes
            self._scanned_packed |= not summary.in_place
        if unclosed := [
            i for i, summary in zip(todo, summaries, strict=True) if not summary.closed
        ]:
            others = f" (and {len(unclosed) - 1:,} more)" if len(unclosed) > 1 else ""
            warnings.warn(
                f"{redact(urls[unclosed[0]])}{others} has no end blocks: its writer was never "
                "closed, or it was truncated between two samples. If it is whole, declare its "
                "count with `ray-wds index`.",
                stacklevel=2,
            )
        return counts

    def _fill_declared(self, counts: np.ndarray) -> None:
        def fill(where: slice | list[int], facts: declared.Declared | declared.Match) -> None:
            counts[where], self._sizes[where] = facts.counts, facts.sizes
            self._origins[where] = facts.origin

        for first, index in self._indexes.items():
            fill(slice(first, first + len(index.names)), index)
        rest = np.flatnonzero(counts == _UNKNOWN).tolist()
        if self._given is True:
            matches = list(declared.discover(self.urls, rest, self.opener.fetcher))
        else:
            matches = [self._match_given(rest)]
        for match in matches:
            fill(match.numbers, match)

    def _match_given(self, numbers: list[int]) -> declared.Match:
        if isinstance(self._given, str):
            given = declared.load(self._given, self.opener.fetcher)
        else:
            assert isinstance(self._given, Mapping)
            given = declared.from_mapping(self._given)
        names = [file_name(self.urls[number]) for number in numbers]
        match = given.match(numbers, names, file_name)
        if names and not match.numbers:
            raise ConfigError(f"{given.origin} has no count for {names[0]} or any other shard.")
        return match

    def check_present(self, numbers: Iterable[int]) -> None:
        """A range that is one too long should fail now, not at the end of a long scan."""
        local = (self.urls[i] for i in numbers if not scheme(self.urls[i]))
        if missing := [path for path in local if not os.path.exists(path)]:
            if len(missing) == len(self.urls):
                raise ShardError(f"{self} matches nothing: there is no {missing[0]}.")
            raise ShardError(
                f"{missing[0]} does not exist ({len(missing):,} of the {len(self.urls):,} shards "
                f"of {self} are missing). Check the ends of the pattern's range."
            )
