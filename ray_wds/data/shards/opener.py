"""Opens a shard wherever it is: a plain local tar in place, any other through the cache."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ray_wds.base.errors import ShardError
from ray_wds.base.locks import Handle
from ray_wds.data.shards.compression import UnpackError, is_compressed, unpacked
from ray_wds.data.shards.offsets import Summary, build_index, read_summary
from ray_wds.data.shards.shard import Shard
from ray_wds.data.shards.tar import TAR_BLOCK
from ray_wds.data.storage.cache import Cache, Draft, NoRoom
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import digest, redact, scheme
from ray_wds.data.storage.stores.base import Stat
from ray_wds.data.storage.stores.local import stat_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opener:
    cache: Cache
    fetcher: Fetcher
    stats: dict[str, Stat] = field(default_factory=dict)  # remote shards are asked about once

    def open(self, url: str, *, counted: bool = False, urgent: bool = True) -> Shard:
        """Open a shard, first indexing or fetching it if need be.

        `counted` says that the caller will check the number of samples. Unless `urgent`, it
        raises NoRoom instead of waiting for room or taking another loader's.
        """
        with self._blaming_cache(url):
            if not scheme(url) and (shard := self._open_in_place(url)):
                return shard
            return self._open_through_cache(url, counted, urgent)

    def open_cached(self, url: str, key: str) -> Shard | None:
        """Open a cache entry if it is still there. This never uses the network."""
        if (entry := self.cache.open(key)) is None:
            return None
        return self._shard_in(entry, url, key)

    def key(self, url: str) -> str:
        """Return the name in the cache of the shard's current version."""
        return digest(f"{url}\0{self.stat(url).version}")

    def recall(self, url: str) -> Summary | None:
        """Return what an earlier scan found, if the shard has not changed since."""
        version = _version(self.stat(url))
        with contextlib.suppress(OSError), Handle(self.cache.index_path(digest(url))) as index:
            return read_summary(index.fd, version)
        return None

    def summarize(self, url: str) -> Summary:
        """Count a shard's samples, reading it only if no earlier scan has."""
        if summary := self.recall(url):
            return summary
        with self.open(url) as shard:
            if not shard.summary.in_place:
                self.keep_count(url, shard.summary)
            return shard.summary

    def keep_count(self, url: str, summary: Summary) -> None:
        """Record a fetched shard's count, which outlives its entry in the cache."""
        self.keep_index(url, summary._replace(index_bytes=0).footer())

    def stored_index(self, url: str) -> bytes:
        with open(self.cache.index_path(digest(url)), "rb") as file:
            return file.read()

    def keep_index(self, url: str, data: bytes) -> None:
        with self._blaming_cache(url), self.cache.writing_index(digest(url)):
            self.cache.write_index(digest(url), data)

    def stat(self, url: str) -> Stat:
        if not scheme(url):
            return self.fetcher.stat(url)
        if url not in self.stats:
            self.stats[url] = self.fetcher.stat(url)
        return self.stats[url]

    def _open_in_place(self, path: str) -> Shard | None:
        """Open a local tar with its index, or return None if it is compressed."""
        log.debug("Opening %s", path)
        try:
            tar = Handle(path)
            if is_compressed(os.pread(tar.fd, TAR_BLOCK, 0)):
                return None
        except OSError as error:
            raise ShardError(f"Cannot read {path}: {error.strerror}.") from None
        stat, key = os.fstat(tar.fd), digest(path)
        version = _version(stat_of(stat))

        def indexed() -> Shard | None:
            with contextlib.suppress(FileNotFoundError):
                index = Handle(self.cache.index_path(key))
                if summary := read_summary(index.fd, version):
                    return Shard(path, summary, tar, index)
            return None

        if shard := indexed():
            return shard
        with self.cache.writing_index(key):
            if shard := indexed():
                return shard
            try:
                _, index = build_index(tar.fd, stat.st_size, path, version, in_place=True)
            except OSError as error:
                raise ShardError(f"Cannot read {path}: {error.strerror}.") from None
            self.cache.write_index(key, index)
            return indexed()

    def _open_through_cache(self, url: str, counted: bool, urgent: bool) -> Shard:
        stat, key = self.stat(url), self.key(url)
        room = stat.size or 0
        while True:
            found = self.cache.open_or_begin(key, room, urgent, self.fetcher.cancel)
            try:
                entry = self._fill(found, url, stat, counted) if isinstance(found, Draft) else found
            except NoRoom as short:
                # It outgrew its room. Waiting with half a shard could block another such writer,
                # so begin again and wait for the room first.
                if not urgent:
                    raise
                room = max(short.size, min(2 * short.size, self.cache.limit()))
                time.sleep(0.05)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if not self.cache.evict_unwanted():
                    raise (error if urgent else NoRoom(room)) from None
            else:
                if shard := self._shard_in(entry, url, key):
                    return shard

    def _fill(self, draft: Draft, url: str, stat: Stat, counted: bool) -> Handle:
        name = redact(url)
        try:
            with contextlib.closing(self.fetcher.chunks(url, stat)) as chunks:
                for chunk in unpacked(chunks):
                    draft.write(chunk)
            summary, index = build_index(draft.handle.fd, draft.size, name, _version(stat), False)
            if not summary.closed and stat.size is None and not counted:
                raise ShardError(
                    f"{name} has no end blocks and came with no length, so it is probably "
                    "truncated. If it is whole, declare its samples with counts=."
                )
            draft.write(index)
            return draft.finish()
        except BaseException as error:
            draft.abandon()
            if isinstance(error, UnpackError):
                raise ShardError(f"{name} is {error}. Fetch or write the shard again.") from None
            raise

    def _shard_in(self, entry: Handle, url: str, key: str) -> Shard | None:
        if summary := read_summary(entry.fd, None, holds_tar=True):
            return Shard(redact(url), summary, entry, entry)
        entry.close()
        self.cache.discard(key)
        return None

    @contextlib.contextmanager
    def _blaming_cache(self, url: str) -> Iterator[None]:
        """The stores raise errors of their own, so an OSError here is the cache's."""
        try:
            yield
        except OSError as error:
            raise ShardError(
                f"Cannot use the cache in {self.cache.folder} for {redact(url)}: {error.strerror}. "
                "Make room, or set cache_dir or RAY_WDS_CACHE to another folder."
            ) from error


def _version(stat: Stat) -> bytes:
    return digest(stat.version).encode()
