"""The node's cache of whole blobs, shared by processes through file locks.

    shards/NAME        an entry: a shard, a side's table or `records`. Readers hold a shared lock
    shards/NAME.part   being written: locked by its writer, and as long as the room it reserved
    shards.ledger      the bytes of the entries
    shards.queue       the entries, the least recently used first
    claims/NAME        locked, shared, by loaders that will read the shard soon
    jobs/NAME          locked, shared, while a job runs whose entries are only for itself
    plans/             the room that running loaders need; see `loader.cache_budget`
    index/AB/KEY       a small blob: a shard's offsets, its mark, or a view's selection from it

Decoded images have a limit of their own, and so `decoded` in place of `shards`.

No wait lasts for ever, because readers close their entries after each batch, and nobody waits for
room while holding any. A claim may be held for long. So an "urgent" request, for a shard that a
batch needs now, evicts claimed entries if it finds no other room.
"""

import contextlib
import errno
import glob
import json
import os
import shutil
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
from xxhash import xxh3_64_digest

from ray_wds.base.errors import ConfigError
from ray_wds.base.locks import LONGEST_WAIT_S, Handle, exclusive, is_held
from ray_wds.base.values import format_size
from ray_wds.base.waits import WaitTimer

DEFAULT_SHARE = 0.5  # of the disk's free space, counting the cache itself as free
_POLL_S = 0.05
_LARGE_DRAFT_BYTES = 16 << 20
_DISK_LEFT_FREE = 0.02  # by records, which the run can do without
_DRAFT = ".part"


class Ledger:
    """What the folder of entries holds. Use it as a context, and only under the cache's lock.

    It spares listing the folder, and is made anew if anyone else has changed that: a process that
    was killed, a user, an older release.
    """

    def __init__(self, folder: str) -> None:
        self._entries, self._path, self._queue_path = folder, f"{folder}.ledger", f"{folder}.queue"
        self._entry_bytes = 0
        self._drafts: list[str] = []
        self._queue_at: int | None = None  # a byte in the queue's file; None if there is no queue

    def __enter__(self) -> "Ledger":
        try:
            with open(self._path, encoding="ascii") as file:
                changed_ns, self._entry_bytes, self._drafts, self._queue_at = json.load(file)
        except (FileNotFoundError, ValueError):
            changed_ns = None
        if changed_ns != os.stat(self._entries).st_mtime_ns:
            self.recount()
        return self

    def __exit__(self, *_: object) -> None:
        changed_ns = os.stat(self._entries).st_mtime_ns
        record = json.dumps([changed_ns, self._entry_bytes, self._drafts, self._queue_at])
        try:
            # It is not emptied first, since ext4 answers that by writing it to the disk at once.
            with Handle(self._path, os.O_WRONLY | os.O_CREAT) as file:
                os.ftruncate(file.fd, os.write(file.fd, record.encode()))
        except OSError:  # On a full disk the record is lost, which only costs the next a listing.
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def used_bytes(self) -> int:
        """Return the bytes of entries and drafts, after removing drafts whose writer is gone."""
        used = self._entry_bytes
        for name in list(self._drafts):
            path = f"{self._entries}/{name}"
            with contextlib.suppress(FileNotFoundError):
                if is_held(path):
                    used += os.stat(path).st_size
                    continue
                os.unlink(path)
            self._drafts.remove(name)
        return used

    def add_draft(self, path: str) -> None:
        self._drafts.append(os.path.basename(path))

    def publish(self, draft: str, entry: str) -> None:
        os.replace(draft, entry)
        self._entry_bytes += os.stat(entry).st_size

    def grow(self, fd: int, size: int, more: int) -> None:
        """Lengthen an entry without a hole: to read one from a full tmpfs kills the process."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, size, more)
        os.ftruncate(fd, size + more)
        self._entry_bytes += more

    def remove(self, entry: str) -> int:
        """Remove an entry if it is there, and return the bytes that this frees."""
        try:
            size = os.stat(entry).st_size
            os.unlink(entry)
        except FileNotFoundError:
            return 0
        self._entry_bytes -= size
        return size

    def recount(self) -> list[tuple[int, str]]:
        """List the folder. Return each entry's time of last use and its name, the oldest first."""
        entries, self._entry_bytes, self._drafts, self._queue_at = [], 0, [], None
        for file in list(os.scandir(self._entries)):
            if file.name.endswith(_DRAFT):
                self._drafts.append(file.name)
            elif file.name != "lock":
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat()
                    self._entry_bytes += status.st_size
                    entries.append((status.st_mtime_ns, file.name))
        return sorted(entries)

    def queued(self) -> Iterator[str]:
        """Take entries off the queue. Those used since it was made are the newest, and left out."""
        if self._queue_at is None:
            return
        with contextlib.suppress(FileNotFoundError), open(self._queue_path, "rb") as queue:
            queue.seek(self._queue_at)
            for line in queue:
                self._queue_at += len(line)
                used_ns, _, name = line.rstrip().partition(b" ")
                path = f"{self._entries}/{os.fsdecode(name)}"
                with contextlib.suppress(FileNotFoundError):
                    if os.stat(path).st_mtime_ns == int(used_ns):
                        yield path

    def queue_all(self) -> None:
        lines = [b"%d %s\n" % (used_ns, os.fsencode(name)) for used_ns, name in self.recount()]
        with open(self._queue_path, "wb") as queue:
            queue.writelines(lines)
        self._queue_at = 0


class NoRoom(Exception):
    """Room for `size` bytes cannot be made right now."""

    def __init__(self, size: int) -> None:
        self.size = size


class Cancelled(Exception):
    """The shard is no longer wanted."""


class Cache:
    """One process's view of the cache folder. `size` bounds its entries; 0 turns it off."""

    def __init__(self, folder: str | None, size: int | None, entries: str = "shards") -> None:
        folder = folder or os.environ.get("RAY_WDS_CACHE") or platformdirs.user_cache_dir("ray_wds")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.size = size
        self.is_off = size == 0
        self._entries = os.path.join(self.folder, entries)
        self._claims = os.path.join(self.folder, "claims")

    def limit(self) -> int:
        """Return the most bytes that entries may take."""
        if self.size is not None:
            return self.size
        with self.locked() as ledger:
            return self._limit(ledger.used_bytes())

    def is_read_only(self) -> bool:
        """Tell whether the cache can only serve what it holds already."""
        if self.is_off:
            return True
        folder = self._entries if os.path.exists(self._entries) else self.folder
        return os.path.exists(folder) and not os.access(folder, os.W_OK, effective_ids=True)

    def blob_path(self, key: str) -> str:
        return f"{self.folder}/index/{key[:2]}/{key}"

    @contextlib.contextmanager
    def blob_lock(self, key: str) -> Iterator[None]:
        """Hold the lock under which `replace_blob` may be called, so that one process scans."""
        folder = os.path.dirname(self.blob_path(key))
        os.makedirs(folder, exist_ok=True)
        with exclusive(f"{folder}/lock"):
            yield

    def replace_blob(self, key: str, data: bytes) -> None:
        path = self.blob_path(key)
        draft = f"{os.path.dirname(path)}/draft"  # the next writer replaces what a kill left
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def read_blob(self, key: str) -> bytes | None:
        """Return what `write_blob` kept, unless it is gone or damaged."""
        with contextlib.suppress(OSError), open(self.blob_path(key), "rb") as file:
            checksum, data = file.read(8), file.read()
            return data if checksum == xxh3_64_digest(data) else None
        return None

    def write_blob(self, key: str, data: bytes) -> None:
        """Keep what can be made again, unless the cache is off, read-only or full."""
        if not self.is_read_only():
            with contextlib.suppress(OSError), self.blob_lock(key):
                self.replace_blob(key, xxh3_64_digest(data) + data)

    def alone(self, key: str, work: str) -> contextlib.ExitStack:
        """Keep the node's other processes from doing the same work meanwhile, if that can be."""
        held = contextlib.ExitStack()
        with contextlib.suppress(OSError):
            os.makedirs(f"{self.folder}/{work}", exist_ok=True)
            held.enter_context(exclusive(f"{self.folder}/{work}/{key[:3]}.lock"))
        return held

    def join_job(self, job: str) -> Handle:
        """Return a lock that keeps the entries named *-JOB, and remove those of ended jobs."""
        jobs = f"{self.folder}/jobs"
        with self.locked() as ledger:
            os.makedirs(jobs, exist_ok=True)
            lock = Handle(f"{jobs}/{job}", os.O_RDWR | os.O_CREAT)
            lock.lock(shared=True)
            for ended in [name for name in os.listdir(jobs) if not is_held(f"{jobs}/{name}")]:
                for path in glob.glob(f"{glob.escape(self._entries)}/*-{ended}*"):
                    if not path.endswith(_DRAFT):
                        self._evict(ledger, path)
                os.unlink(f"{jobs}/{ended}")
        return lock

    def open(self, name: str) -> Handle | None:
        """Open a whole entry, which stays until the handle is closed."""
        try:
            entry = Handle(f"{self._entries}/{name}")
        except FileNotFoundError:
            return None
        entry.lock(shared=True)
        if os.fstat(entry.fd).st_nlink == 0:  # evicted between the two calls
            entry.close()
            return None
        with contextlib.suppress(OSError):  # the cache may be read-only
            os.utime(entry.fd)
        return entry

    def holds(self, name: str) -> bool:
        return os.path.exists(f"{self._entries}/{name}")

    def claim(self, name: str) -> Handle | None:
        """Ask that an entry be kept, where that can be asked. Call it while the entry is open."""
        try:
            os.makedirs(self._claims, exist_ok=True)
            claim = Handle(f"{self._claims}/{name}", os.O_RDWR | os.O_CREAT)
        except OSError:  # the cache is read-only or full
            return None
        claim.lock(shared=True)
        return claim

    def open_or_begin(
        self, name: str, size: int, urgent: bool, cancel: threading.Event
    ) -> "Handle | Draft":
        """Open an entry, waiting for whoever writes it, or else begin it with `size` bytes."""
        path, written_ns = f"{self._entries}/{name}{_DRAFT}", None
        others = f"other processes that fill or read the cache in {self.folder}"
        timer = WaitTimer(lambda: others, LONGEST_WAIT_S)
        while True:
            entry = self.open(name)
            if entry is not None:
                return entry
            with self.locked() as ledger:
                if self.holds(name):
                    continue
                if not is_held(path):
                    try:
                        self.make_room(ledger, size, urgent)
                        ledger.add_draft(path)
                        return Draft(self, path, size, urgent)
                    except NoRoom:
                        if not urgent:
                            raise
                elif os.stat(path).st_mtime_ns != written_ns:  # its writer is making progress
                    written_ns = os.stat(path).st_mtime_ns
                    timer.restart()
            if timer.has_run_out():
                cause = f"another process has blocked it for {LONGEST_WAIT_S:g} s"
                raise TimeoutError(errno.ETIMEDOUT, cause)
            if cancel.wait(_POLL_S):
                raise Cancelled

    def open_or_write(
        self,
        name: str,
        size: int,
        urgent: bool,
        cancel: threading.Event,
        fill: Callable[["Draft"], None],
    ) -> Handle:
        """Open an entry, and first write it unless somebody else does. It may outgrow `size`."""
        while True:
            try:
                found = self.open_or_begin(name, size, urgent, cancel)
                return found.filled(fill) if isinstance(found, Draft) else found
            except NoRoom as shortage:
                # The entry outgrew its room. Two writers that each waited with half a shard could
                # block each other, so begin again, and wait for the room before writing.
                if not urgent:
                    raise
                size = max(shortage.size, min(2 * shortage.size, self.limit()))
                time.sleep(_POLL_S)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if not self.evict_unwanted():
                    raise (error if urgent else NoRoom(size)) from None

    def discard(self, name: str) -> None:
        """Remove a damaged entry."""
        with self.locked() as ledger:
            ledger.remove(f"{self._entries}/{name}")
            ledger.recount()  # damage may have changed its size

    def evict_unwanted(self) -> bool:
        """Remove all that nobody reads or claims, for a full disk. Return whether any went."""
        with self.locked() as ledger:
            entries = [f"{self._entries}/{name}" for _, name in ledger.recount()]
            idle = [path for path in entries if not is_held(self._claim_of(path))]
            return sum(self._evict(ledger, path) for path in idle) > 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[Ledger]:
        """Hold the lock under which entries are begun, published and removed."""
        os.makedirs(self._entries, exist_ok=True)
        with exclusive(f"{self._entries}/lock"), Ledger(self._entries) as ledger:
            yield ledger

    def make_room(self, ledger: Ledger, size: int, urgent: bool, already: int = 0) -> None:
        """Evict until a draft that has `already` bytes can have `size`."""
        used = ledger.used_bytes()
        limit = self._limit(used)
        if size > limit:
            raise ConfigError(
                f"A shard needs at least {format_size(size)}, but the cache in {self.folder} may "
                f"hold {format_size(limit)}. Raise cache_size to a few times a shard's size, or "
                "set cache_dir to a larger disk."
            )
        allowed = limit - size + already
        if used <= allowed or self._evict_queued(ledger, used - allowed, []) <= 0:
            return
        ledger.queue_all()  # once for as many evictions as there are entries
        claimed: list[str] = []
        excess = self._evict_queued(ledger, ledger.used_bytes() - allowed, claimed)
        for path in claimed:
            freed = self._evict(ledger, path) if urgent and excess > 0 else 0
            if freed:
                excess -= freed
                warnings.warn(
                    f"The cache in {self.folder} is too small for the loaders that share it, so "
                    "shards are fetched more than once. Raise cache_size, or lower shuffle_window.",
                    stacklevel=1,
                )
        if excess > 0:
            raise NoRoom(size)

    def open_to_grow(self, name: str) -> Handle:
        """Open or begin an entry that is written in place. Call it under the lock."""
        entry = Handle(f"{self._entries}/{name}", os.O_RDWR | os.O_CREAT)
        os.utime(entry.fd)
        entry.lock(shared=True)
        return entry

    def grow(self, ledger: Ledger, entry: Handle, size: int, idle_since_ns: int) -> None:
        """Lengthen an entry to `size`, evicting only what nobody has used since a time."""
        used, before = ledger.used_bytes(), os.fstat(entry.fd).st_size
        disk = shutil.disk_usage(self.folder)
        room = min(self._limit(used) - used, int(disk.free - _DISK_LEFT_FREE * disk.total))
        excess = self._evict_queued(ledger, size - before - room, [], idle_since_ns)
        if excess > 0:
            ledger.queue_all()
            excess = self._evict_queued(ledger, excess, [], idle_since_ns)
        if excess > 0:
            raise NoRoom(size)
        if size > before:
            ledger.grow(entry.fd, before, size - before)

    def _evict_queued(
        self, ledger: Ledger, excess: int, claimed: list[str], idle_since_ns: int | None = None
    ) -> int:
        """Evict the oldest entries, add those passed over to `claimed`, and return the excess."""
        queued = ledger.queued()
        while excess > 0:
            path = next(queued, None)
            if path is None or (idle_since_ns and os.stat(path).st_mtime_ns >= idle_since_ns):
                break
            if is_held(self._claim_of(path)):
                claimed.append(path)
            else:
                excess -= self._evict(ledger, path)
        return excess

    def _evict(self, ledger: Ledger, path: str) -> int:
        """Remove an entry unless it is being read, and return the bytes that this frees."""
        with contextlib.suppress(FileNotFoundError), Handle(path, os.O_RDWR) as handle:
            if handle.lock(wait=False):
                Path(self._claim_of(path)).unlink(missing_ok=True)
                return ledger.remove(path)
        return 0

    def _limit(self, used: int) -> int:
        return self.size or int(DEFAULT_SHARE * (shutil.disk_usage(self.folder).free + used))

    def _claim_of(self, entry_path: str) -> str:
        return f"{self._claims}/{os.path.basename(entry_path)}"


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
        with self._cache.locked() as ledger:
            ledger.publish(self.handle.path, self.handle.path.removesuffix(_DRAFT))
            self.handle.lock(shared=True)
        return self.handle

    def filled(self, fill: Callable[["Draft"], None]) -> Handle:
        try:
            fill(self)
            return self.finish()
        except BaseException:
            with self.handle, self._cache.locked():
                Path(self.handle.path).unlink(missing_ok=True)
            raise

    def _grow(self, needed: int) -> None:
        with self._cache.locked() as ledger:
            # Growing takes the lock, so a large draft grows ahead where there is room to spare.
            size = needed + needed // 4 if needed > _LARGE_DRAFT_BYTES else needed
            try:
                self._cache.make_room(ledger, size, urgent=False, already=self._reserved)
            except (NoRoom, ConfigError):
                size = needed
                self._cache.make_room(ledger, size, self._urgent, already=self._reserved)
            os.ftruncate(self.handle.fd, size)
        self._reserved = size
