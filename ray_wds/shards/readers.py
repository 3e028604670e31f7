"""A shard's reader, and the two that read a whole tar: in place, or from a copy in the cache.

Reading has two halves. `fetch` may use the network, and runs ahead of the steps. `read` takes what
that returned, and never waits for a store.
"""

import contextlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ray_wds.base.errors import ShardError
from ray_wds.base.locks import Closing, Handle
from ray_wds.shards import compression
from ray_wds.shards.offsets import Offsets, Summary, scan_tar, version_of
from ray_wds.shards.offsets_file import Names
from ray_wds.shards.shard import OpenTar, Sample
from ray_wds.shards.tar_plain import TAR_BLOCK
from ray_wds.shards.versions import Version, changed_in_use, file_version, version_at
from ray_wds.storage.cache import Draft
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import digest, redact, scheme, unsigned
from ray_wds.storage.patterns import COMPRESSED_SUFFIXES
from ray_wds.storage.storage import Storage
from ray_wds.storage.store import Chunks, NoRanges, Stat, stat_of

log = logging.getLogger(__name__)

Map = Callable[..., Iterator]  # `map`, or a thread pool's
Fields = Collection[str] | None  # None means all
Samples = dict[int, Sample]  # by their numbers

_SHARDS_TO_LOOK_INTO = 32

# A request must spare this much of a download. One costs as much time as a few megabytes do, but
# several shards are scanned at once, and they share the bandwidth and not the latency.
_WORTH_A_REQUEST_BYTES = 256 << 10
_REQUESTS_ON_TRUST = 4
_LEAST_SHARD_BYTES = 2 << 20
_LEAST_READ_BYTES = 4096  # which usually covers a sample's small members


class Shard(NamedTuple):
    """One tar, as its reader knows it."""

    url: str
    storage: Storage
    source: str | None = None  # its source's name in a mixture
    check: Callable[[Summary], None] = lambda summary: None  # raises if the tar is not as declared
    is_counted: bool = False  # whether `check` knows how many samples to expect


class NotFetched(Exception):
    """`read` would need the network: the cache had no room for the shard, or has evicted it."""


class ShardReader(Closing, ABC):
    """Reads one shard's samples, by their numbers in the tar. Making one uses no network."""

    may_stay_open = True

    def __init__(self, shard: Shard) -> None:
        self.shard, self.url, self.storage = shard, shard.url, shard.storage
        self.name = redact(shard.url)

    @abstractmethod
    def offsets(self) -> Offsets | Names:
        """Return the keys and members, reading the shard only if nothing else has them."""

    @abstractmethod
    def fetch(self, samples: Sequence[int], each: Map = map) -> Any:
        """Return what `read` needs, which pickles. `each` may make several requests at once."""

    @abstractmethod
    def read(self, fetched: Any, samples: Sequence[int], fields: Fields = None) -> list[Sample]:
        """Return samples without using the network, or raise `NotFetched`."""

    @abstractmethod
    def load(self, samples: Sequence[int], fields: Fields = None) -> Iterator[Sample]:
        """Fetch and read in one, for a caller that needs the samples now."""

    @property
    @abstractmethod
    def version(self) -> Version | None:
        """The version of the shard that was read, where it could have changed."""

    def tars_in_place(self) -> list[OpenTar]:
        """Return the local files that it has open, and that are not copies in the cache."""
        return []

    def _about(self) -> Sample:
        about = {"__key__": None, "__url__": self.name}
        return about if self.shard.source is None else about | {"__source__": self.shard.source}

    def _from_samples(
        self, fetched: Samples, samples: Sequence[int], fields: Fields
    ) -> list[Sample]:
        about = self._about()
        batch = [about | fetched[number] for number in samples]
        for sample in batch:
            sample |= {name: bytes(v) for name, v in sample.items() if type(v) is memoryview}
        if fields is None:
            return batch
        return [{name: each[name] for name in (*about, *fields) if name in each} for each in batch]


class TarReader(ShardReader):
    """Has the whole tar in one file, which stays open until `close`."""

    _tar: OpenTar | None = None

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard)
        self._kept = KeptOffsets(shard.url, shard.storage)

    @abstractmethod
    def offsets(self) -> Offsets: ...

    @abstractmethod
    def open(self) -> OpenTar:
        """Return the open tar, first fetching or scanning it if need be."""

    def read(self, fetched: Any, samples: Sequence[int], fields: Fields = None) -> list[Sample]:
        tar = self.open()
        batch = [tar.read(sample, fields) for sample in samples]
        tar.check_unchanged()
        return batch

    def load(self, samples: Sequence[int], fields: Fields = None) -> Iterator[Sample]:
        tar = self.open()
        if len(samples) > len(tar.offsets) // 4:  # which saves two reads a sample
            tar.offsets.load()
        for sample in samples:
            yield tar.read(sample, fields)
        tar.check_unchanged()

    @property
    def version(self) -> Version | None:
        return self._tar.version if self._tar else None

    def close(self) -> None:
        if self._tar is not None:
            self._tar.close()
            self._tar = None


class InPlaceReader(TarReader):
    """Reads a plain local tar where it is. Only its offsets go into the cache."""

    def __init__(self, shard: Shard, file: Handle) -> None:
        super().__init__(shard)
        self._file, self._status = file, os.fstat(file.fd)

    def offsets(self) -> Offsets:
        stat = stat_of(self._status)
        offsets = self._kept.open(stat)
        if offsets is not None:
            return offsets
        with self.storage.as_cache_error(self.url), self.storage.cache.blob_lock(self._kept.key):
            return self._kept.open(stat) or self._scan(stat)  # another process may have been first

    def fetch(self, samples: Sequence[int], each: Map = map) -> None:
        self.open()  # which scans it, so that no worker has to

    def open(self) -> OpenTar:
        if self._tar is None:
            offsets, version = self.offsets(), file_version(self._status)
            self.shard.check(offsets.summary)
            self._tar = OpenTar(self.name, self.shard.source, self._file, offsets, version, True)
        return self._tar

    def tars_in_place(self) -> list[OpenTar]:
        return [self._tar] if self._tar else []

    def _scan(self, stat: Stat) -> Offsets:
        try:
            _, data = scan_tar(self._file.read, stat.size or 0, self.url, version_of(stat))
        except OSError as error:
            raise ShardError(f"Cannot read {self.url}: {error.strerror}.") from None
        if os.fstat(self._file.fd).st_mtime_ns != self._status.st_mtime_ns:
            raise changed_in_use(self.url)
        cache = self.storage.cache
        cache.replace_blob(self._kept.key, data)
        offsets = Offsets.in_file(Handle(cache.blob_path(self._kept.key)))
        assert offsets is not None
        return offsets


class Copy(Closing):
    """Names a shard's entry in the cache, and asks that it be kept there until this is closed.

    If the cache is off, it holds the `tar` itself, in memory. Other processes get samples of that.
    """

    def __init__(self, name: str, claim: Handle | None = None, tar: OpenTar | None = None) -> None:
        self.name, self._claim, self.tar = name, claim, tar

    def close(self) -> None:
        for held in (self._claim, self.tar):
            if held is not None:
                held.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Copy, (self.name,)


class CachedReader(TarReader):
    """Copies a remote or compressed shard into a cache entry, which ends with its offsets.

    If the cache is off, the entry is made in memory, and lasts only while the reader is open.
    """

    may_stay_open = False  # an open entry cannot be evicted

    def offsets(self) -> Offsets:
        stat = self.storage.stat(self.url)
        offsets = self._kept.open(stat)
        if offsets is None:
            if not self.has_copy():
                offsets = _scan_headers(self.url, stat, self.storage.fetcher)
            offsets = offsets or self._open(urgent=True).offsets
            self._kept.keep(offsets.summary, offsets.table())
        return offsets

    def fetch(self, samples: Sequence[int], each: Map = map) -> Copy:
        """Raises `NoRoom` where `open` would wait for room, or take another loader's."""
        name = self._entry_name()
        self._tar = self._tar or self._open(urgent=False)
        if self.storage.cache.is_off:
            tar, self._tar = self._tar, None
            return Copy(name, tar=tar)
        with self.storage.as_cache_error(self.url):
            return Copy(name, self.storage.cache.claim(name))

    def read(
        self, fetched: Copy | Samples | None, samples: Sequence[int], fields: Fields = None
    ) -> list[Sample]:
        if isinstance(fetched, dict):
            return self._from_samples(fetched, samples, fields)
        if self._tar is None and fetched is not None:
            self._tar = self._open_copy(fetched.name)
        if self._tar is None and (fetched is not None or scheme(self.url)):
            raise NotFetched
        return super().read(fetched, samples, fields)

    def open(self) -> OpenTar:
        self._tar = self._tar or self._open(urgent=True)
        return self._tar

    def has_copy(self) -> bool:
        return not self.storage.cache.is_off and self.storage.cache.holds(self._entry_name())

    def open_copy(self) -> OpenTar | None:
        """Open the shard if it is in the cache, and fetch nothing."""
        return self._open_copy(self._entry_name())

    def _entry_name(self) -> str:
        return f"{self.storage.entry_name(self.url)}.tar"

    def _open_copy(self, name: str) -> OpenTar | None:
        with self.storage.as_cache_error(self.url):
            entry = self.storage.cache.open(name)
            return None if entry is None else self._tar_in(entry, name)

    def _open(self, urgent: bool) -> OpenTar:
        stat, name, tar = self.storage.stat(self.url), self._entry_name(), None
        with self.storage.as_cache_error(self.url):
            while tar is None:  # a damaged entry is discarded, and then fetched again
                tar = self._tar_in(self._entry(name, stat, urgent), name)
        return tar

    def _entry(self, name: str, stat: Stat, urgent: bool) -> Handle:
        """Open the shard's cache entry, and first write it unless somebody else does."""
        cache, cancel, room = self.storage.cache, self.storage.fetcher.cancel, stat.size or 0
        if cache.is_off:
            entry = Handle.in_memory(self._tar_chunks(stat))
            entry.append([self._scan(entry, entry.size(), stat)])
            return entry
        return cache.open_or_write(name, room, urgent, cancel, partial(self._fill, stat))

    def _fill(self, stat: Stat, draft: Draft) -> None:
        with contextlib.closing(self._tar_chunks(stat)) as chunks:
            for chunk in chunks:
                draft.write(chunk)
        draft.write(self._scan(draft.handle, draft.size, stat))

    def _tar_chunks(self, stat: Stat) -> Chunks:
        try:
            with contextlib.closing(self.storage.fetcher.chunks(self.url, stat)) as chunks:
                yield from compression.decompressed(chunks)
        except compression.DecompressionError as error:
            is_bomb = isinstance(error, compression.OverUnpackLimit)
            advice = "Store it uncompressed" if is_bomb else "Fetch or write the shard again"
            raise ShardError(f"{self.name} is {error}. {advice}.") from None

    def _scan(self, tar: Handle, size: int, stat: Stat) -> bytes:
        summary, offsets = scan_tar(tar.read, size, self.name, version_of(stat), size == stat.size)
        if not summary.closed and stat.size is None and not self.shard.is_counted:
            raise ShardError(
                f"{self.name} has no end blocks and came with no length, so it is probably "
                "truncated. If it is whole, declare its samples with counts=."
            )
        return offsets

    def _tar_in(self, entry: Handle, name: str) -> OpenTar | None:
        offsets = Offsets.in_file(entry, after_tar=True)
        if offsets is None or not offsets.is_sound(self.storage.checked_offsets):
            entry.close()
            self.storage.cache.discard(name)
            return None
        try:
            self.shard.check(offsets.summary)
        except ShardError:  # its transfer may have been cut short
            entry.close()
            if not self.storage.cache.is_read_only():
                self.storage.cache.discard(name)
            raise
        return OpenTar(self.name, self.shard.source, entry, offsets, version_at(self.url), False)


def tar_reader(shard: Shard) -> TarReader:
    """Return the reader of a whole tar. A local one is known as compressed by its content."""
    if scheme(shard.url):
        return CachedReader(shard)
    log.debug("Opening %s", shard.url)
    try:
        file = Handle(shard.url)
        is_compressed = compression.is_compressed(file.read(TAR_BLOCK, 0))
    except OSError as error:
        raise ShardError(f"Cannot read {shard.url}: {error.strerror}.") from None
    return CachedReader(shard) if is_compressed else InPlaceReader(shard, file)


class KeptOffsets:
    """The place in the cache for one shard's offsets, or for only their summary."""

    def __init__(self, url: str, storage: Storage) -> None:
        self._url, self._storage = url, storage
        self.key = digest(unsigned(url))

    def open(self, stat: Stat) -> Offsets | None:
        """Return the offsets, if they are here and describe this version of the shard."""
        found = self._open(version_of(stat))
        checked = self._storage.checked_offsets
        return found if found and found.summary.offsets_bytes and found.is_sound(checked) else None

    def summary(self) -> Summary | None:
        """Return what an earlier scan found, if the shard has not changed since."""
        found = self._open(version_of(self._storage.stat(self._url)))
        return found.summary if found else None

    def holds(self, version: bytes) -> bool:
        return self._open(version) is not None

    def keep(self, summary: Summary, table: bytes = b"") -> None:
        """Store a shard's summary, with its table if that is given."""
        cache = self._storage.cache
        if cache.is_read_only():
            return
        footer = summary._replace(offsets_bytes=len(table)).footer()
        with self._storage.as_cache_error(self._url), cache.blob_lock(self.key):
            cache.replace_blob(self.key, table + footer)

    def _open(self, version: bytes) -> Offsets | None:
        try:
            found = Offsets.in_file(Handle(self._storage.cache.blob_path(self.key)))
        except OSError:
            return None
        return found if found and found.summary.version == version else None


class _SmallMembers(Exception):
    """A download would be quicker."""


class _Walk:
    """Serves the tar parser's reads, for as long as they skip most of the shard."""

    def __init__(self, url: str, stat: Stat, fetcher: Fetcher) -> None:
        self._url, self._stat, self._fetcher = url, stat, fetcher
        self._pieces: dict[int, bytes] = {}  # by their start; the parser may go back
        self._latest = self._farthest = self._fetched = 0

    def read(self, length: int, at: int) -> bytes:
        stop = min(at + length, self._stat.size or 0)
        for start in (self._latest, at):
            piece = self._pieces.get(start, b"")
            if start <= at and stop <= start + len(piece):
                self._latest = start
                return piece[at - start : stop - start]
        self._farthest = max(self._farthest, at)
        cost = (len(self._pieces) - _REQUESTS_ON_TRUST) * _WORTH_A_REQUEST_BYTES
        if cost >= self._farthest - self._fetched:
            raise _SmallMembers
        end = min(max(stop, at + _LEAST_READ_BYTES), self._stat.size or 0)
        self._pieces[at] = piece = self._fetcher.read(self._url, self._stat, at, end)
        self._latest, self._fetched = at, self._fetched + len(piece)
        return piece[:length]


def _scan_headers(url: str, stat: Stat, fetcher: Fetcher) -> Offsets | None:
    """Scan a remote tar of large members by its headers. None means that it must be fetched."""
    if scheme(url) in (None, "pipe") or stat.size is None or stat.size < _LEAST_SHARD_BYTES:
        return None
    walk = _Walk(url, stat, fetcher)
    try:
        if compression.is_compressed(walk.read(TAR_BLOCK, 0)):
            return None
        _, data = scan_tar(walk.read, stat.size, redact(url), version_of(stat))
    except (NoRanges, _SmallMembers):
        return None
    return Offsets.in_memory(data)


def any_is_fetched(urls: Sequence[str]) -> bool:
    """Tell whether a data set has remote or compressed shards, which go through the cache.

    Opening a million files would take minutes. So this looks into the first that are named like
    compressed files, and into a few that are spread over the whole set.
    """
    if not all(url.startswith("/") for url in urls):
        return True
    named = [url for url in urls if url.endswith(COMPRESSED_SUFFIXES)]
    spread = urls[:: 1 + len(urls) // _SHARDS_TO_LOOK_INTO]
    return any(map(_is_compressed_file, [*named[:_SHARDS_TO_LOOK_INTO], *spread]))


def _is_compressed_file(path: str) -> bool:
    try:
        with Handle(path) as file:
            return compression.is_compressed(file.read(TAR_BLOCK, 0))
    except OSError:  # whoever reads the shard will say what is wrong
        return path.endswith(COMPRESSED_SUFFIXES)
