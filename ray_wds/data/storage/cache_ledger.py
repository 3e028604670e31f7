"""Keeps account of the cache's entries, so that admitting one does not mean listing them all.

    ledger   the bytes of the whole entries, the names of the drafts, and how far `queue` is used
    queue    the entries as of the last listing, the least recently used first

Both are only a record of the folder. The ledger notes when the folder last changed, and is made
anew if anyone else has changed it since: a process that was killed, a user, an older release.
"""

import contextlib
import json
import os
from collections.abc import Iterator

from ray_wds.base.system.locks import Handle, is_held

ENTRY, RANGES, DRAFT = ".tar", ".ranges", ".part"


class Ledger:
    """What the folder of shards holds. Use it as a context, and only under the cache's lock."""

    def __init__(self, cache_folder: str, shards_folder: str) -> None:
        self._path, self._queue_path = f"{cache_folder}/ledger", f"{cache_folder}/queue"
        self._shards = shards_folder
        self._entry_bytes = 0
        self._drafts: list[str] = []
        self._queue_at: int | None = None  # a byte in the queue's file; None if there is no queue

    def __enter__(self) -> "Ledger":
        try:
            with open(self._path, encoding="ascii") as file:
                changed_ns, self._entry_bytes, self._drafts, self._queue_at = json.load(file)
        except (FileNotFoundError, ValueError):
            changed_ns = None
        if changed_ns != os.stat(self._shards).st_mtime_ns:
            self.recount()
        return self

    def __exit__(self, *_: object) -> None:
        changed_ns = os.stat(self._shards).st_mtime_ns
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
            path = f"{self._shards}/{name}"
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

    def grow(self, fd: int, size: int) -> int:
        """Lengthen an entry, and return where the new bytes begin."""
        end = os.fstat(fd).st_size
        os.ftruncate(fd, end + size)
        self._entry_bytes += size
        return end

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
        for file in list(os.scandir(self._shards)):
            if file.name.endswith(DRAFT):
                self._drafts.append(file.name)
            elif file.name.endswith((ENTRY, RANGES)):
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
                path = f"{self._shards}/{os.fsdecode(name)}"
                with contextlib.suppress(FileNotFoundError):
                    if os.stat(path).st_mtime_ns == int(used_ns):
                        yield path

    def queue_all(self) -> None:
        lines = [b"%d %s\n" % (used_ns, os.fsencode(name)) for used_ns, name in self.recount()]
        with open(self._queue_path, "wb") as queue:
            queue.writelines(lines)
        self._queue_at = 0
