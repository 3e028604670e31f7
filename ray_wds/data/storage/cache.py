"""The node's cache of fetched and decompressed shards, shared by processes through file locks.

    shards/KEY.part    being written: locked by its writer, and as long as the room it reserved
    shards/KEY.tar     whole: its readers hold a shared lock, and it is never evicted under them
    shards/KEY.claim   locked, shared, by loaders that will read the shard soon
    index/AB/KEY       the offsets of a shard that was scanned

No wait lasts for ever, because readers close their entries after each batch, and nobody waits for
room while holding any. A claim may be held for long. So an "urgent" request, for a shard that a
batch needs now, evicts claimed entries if it finds no other room.
"""

import contextlib
import os
import shutil
import threading
import warnings
from collections.abc import Iterator

import platformdirs

from ray_wds.base.errors import ConfigError
from ray_wds.base.locks import Handle, exclusive
from ray_wds.base.sizes import format_size

DEFAULT_SHARE = 0.5  # of the disk's free space, counting the cache itself as free
_POLL_S = 0.05
_LARGE_DRAFT_BYTES = 16 << 20


class NoRoom(Exception):
    """Room for `size` bytes cannot be made right now."""

    def __init__(self, size: int) -> None:
        self.size = size


class Cancelled(Exception):
    """The shard is no longer wanted."""


class Cache:
    """One process's view of the cache folder. `size` bounds the shards in it."""

    def __init__(self, folder: str | None, size: int | None) -> None:
        folder = folder or os.environ.get("RAY_WDS_CACHE") or platformdirs.user_cache_dir("ray_wds")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self._size = size
        self._shards = os.path.join(self.folder, "shards")

    def limit(self) -> int:
        """Return the most bytes that shards may take."""
        if self._size is not None:
            return self._size
        with self.locked():
            return self._limit(sum(stat.st_size for stat in self._contents().values()))

    def offsets_path(self, key: str) -> str:
        return f"{self.folder}/index/{key[:2]}/{key}"

    @contextlib.contextmanager
    def writing_offsets(self, key: str) -> Iterator[None]:
        """Hold the lock under which `write_offsets` may be called, so that one process scans."""
        folder = os.path.dirname(self.offsets_path(key))
        os.makedirs(folder, exist_ok=True)
        with exclusive(f"{folder}/lock"):
            yield

    def write_offsets(self, key: str, data: bytes) -> None:
        path = self.offsets_path(key)
        draft = f"{os.path.dirname(path)}/draft"  # the next writer replaces what a kill left
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, path)

    def open(self, key: str) -> Handle | None:
        """Open a whole entry, which stays until the handle is closed."""
        try:
            entry = Handle(f"{self._shards}/{key}.tar")
        except FileNotFoundError:
            return None
        entry.lock(shared=True)
        if os.fstat(entry.fd).st_nlink == 0:  # evicted between the two calls
            entry.close()
            return None
        with contextlib.suppress(PermissionError):
            os.utime(entry.fd)
        return entry

    def holds(self, key: str) -> bool:
        return os.path.exists(f"{self._shards}/{key}.tar")

    def claim(self, key: str) -> Handle:
        """Ask that an entry be kept. Call it while the entry is open."""
        claim = Handle(f"{self._shards}/{key}.claim", os.O_RDWR | os.O_CREAT)
        claim.lock(shared=True)
        return claim

    def open_or_begin(
        self, key: str, size: int, urgent: bool, cancel: threading.Event
    ) -> "Handle | Draft":
        """Open an entry, waiting for whoever writes it, or else begin it with `size` bytes."""
        while True:
            entry = self.open(key)
            if entry is not None:
                return entry
            with self.locked():
                path = f"{self._shards}/{key}.part"
                if self.holds(key):
                    continue
                if not _is_held(path):
                    try:
                        self.make_room(size, urgent)
                        return Draft(self, path, size, urgent)
                    except NoRoom:
                        if not urgent:
                            raise
            if cancel.wait(_POLL_S):
                raise Cancelled

    def discard(self, key: str) -> None:
        """Remove a damaged entry."""
        with self.locked():
            _remove(f"{self._shards}/{key}.tar")

    def evict_unwanted(self) -> bool:
        """Remove all that nobody reads or claims, for a full disk. Return whether any went."""
        with self.locked():
            idle = [path for path in self._contents() if not _is_held(_claim_of(path))]
            return sum(map(_evict, idle)) > 0

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Hold the lock under which entries are begun, published and removed."""
        os.makedirs(self._shards, exist_ok=True)
        return exclusive(f"{self._shards}/lock")

    def _contents(self) -> dict[str, os.stat_result]:
        """List the entries and drafts, after removing drafts whose writer died."""
        contents = {}
        for file in list(os.scandir(self._shards)):
            if file.name.endswith(".part") and not _is_held(file.path):
                _remove(file.path)
            elif file.name.endswith((".tar", ".part")):
                with contextlib.suppress(FileNotFoundError):
                    contents[file.path] = file.stat()
        return contents

    def _limit(self, used: int) -> int:
        return self._size or int(DEFAULT_SHARE * (shutil.disk_usage(self.folder).free + used))

    def make_room(self, size: int, urgent: bool, already: int = 0) -> None:
        """Evict until a draft that has `already` bytes can have `size`. Needs the cache's lock."""
        contents = self._contents()
        used = sum(stat.st_size for stat in contents.values())
        limit = self._limit(used)
        if size > limit:
            raise ConfigError(
                f"A shard needs at least {format_size(size)}, but the cache in {self.folder} may "
                f"hold {format_size(limit)}. Raise cache_size to a few times a shard's size, or "
                "set cache_dir to a larger disk."
            )
        excess = used - already + size - limit
        entries = [path for path in contents if path.endswith(".tar")]
        claimed = []
        for path in sorted(entries, key=lambda path: contents[path].st_mtime_ns):
            if excess <= 0:
                return
            if _is_held(_claim_of(path)):
                claimed.append(path)
            elif _evict(path):
                excess -= contents[path].st_size
        for path in claimed:
            if urgent and excess > 0 and _evict(path):
                excess -= contents[path].st_size
                warnings.warn(
                    f"The cache in {self.folder} is too small for the loaders that share it, so "
                    "shards are fetched more than once. Raise cache_size, or lower shuffle_window.",
                    stacklevel=1,
                )
        if excess > 0:
            raise NoRoom(size)


class Draft:
    """An entry being written. It reserves room by its length, and vanishes unless finished."""

    def __init__(self, cache: Cache, path: str, size: int, urgent: bool) -> None:
        self._cache, self._urgent, self._reserved = cache, urgent, size
        self.handle = Handle(path, os.O_RDWR | os.O_CREAT)
        self.handle.lock()
        os.ftruncate(self.handle.fd, size)
        self.size = 0

    def write(self, data: bytes) -> None:
        needed = self.size + len(data)
        if needed > self._reserved:
            self._grow(needed)
        view = memoryview(data)
        while view:
            written = os.pwrite(self.handle.fd, view, self.size)
            self.size += written
            view = view[written:]

    def finish(self) -> Handle:
        """Publish the entry, and return it open for reading."""
        os.ftruncate(self.handle.fd, self.size)
        os.fsync(self.handle.fd)
        path = self.handle.path.removesuffix(".part") + ".tar"
        with self._cache.locked():
            os.replace(self.handle.path, path)
            self.handle.lock(shared=True)
        return self.handle

    def abandon(self) -> None:
        _remove(self.handle.path)
        self.handle.close()

    def _grow(self, needed: int) -> None:
        with self._cache.locked():
            # Growing takes the lock, so a large draft grows ahead where there is room to spare.
            size = needed + needed // 4 if needed > _LARGE_DRAFT_BYTES else needed
            try:
                self._cache.make_room(size, urgent=False, already=self._reserved)
            except (NoRoom, ConfigError):
                size = needed
                self._cache.make_room(size, self._urgent, already=self._reserved)
            os.ftruncate(self.handle.fd, size)
        self._reserved = size


def _claim_of(path: str) -> str:
    return os.path.splitext(path)[0] + ".claim"


def _is_held(path: str) -> bool:
    try:
        with Handle(path, os.O_RDWR) as handle:
            return not handle.lock(wait=False)
    except FileNotFoundError:
        return False


def _evict(path: str) -> bool:
    """Remove an entry unless it is being read or written."""
    with contextlib.suppress(FileNotFoundError), Handle(path, os.O_RDWR) as handle:
        if not handle.lock(wait=False):
            return False
        _remove(path)
        _remove(_claim_of(path))
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
