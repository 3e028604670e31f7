"""The cache of records, such as samples fetched by range and decoded images.

A file of records is an entry of a `Cache`: a hash table, and then the records as they came. A slot
holds a key, and its record's position, length and checksum. Records are checked when they are
read, so one that a kill or a power cut has left unfinished counts as missing.

A shuffled order gains nothing by evicting one of its own records for another. So records only take
room that is free, or that of files which nobody has used since this process began to read.
"""

import contextlib
import fcntl
import functools
import logging
import mmap
import os
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ray_wds.base.locks import Closing, Handle, thread_lock
from ray_wds.storage.cache import Cache, Cancelled, NoRoom

log = logging.getLogger(__name__)

_SLOT = struct.Struct("<16sQII")
_SLOT_ARRAY = np.dtype([("key", "<u8", 2), ("position", "<i8"), ("length", "<u4"), ("sum", "<u4")])
_NO_KEY = bytes(16)
_BUCKET_SLOTS = 16
_BUCKET_BYTES = _BUCKET_SLOTS * _SLOT.size
_SLOTS_PER_HASH = 4  # with which one bucket in ten million overflows
_MOST_BYTES_AT_ONCE = 1 << 30
_ALIGNMENT = 64
_PAUSE_WHEN_FULL_S = 30  # since finding that nothing can be evicted means listing the folder
_POLL_S = 0.005


class RecordCache:
    """One reader's use of a `Cache` for records. A failure to keep one is never an error."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.began_ns = cache, time.time_ns()
        self._next_try, self._has_warned = 0.0, False

    def is_taking(self) -> bool:
        return time.monotonic() >= self._next_try and not self.cache.is_read_only()

    @contextlib.contextmanager
    def pausing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (NoRoom, OSError) as error:
            self._next_try = time.monotonic() + _PAUSE_WHEN_FULL_S
            if isinstance(error, OSError) and not self._has_warned:
                self._has_warned = True
                log.warning("Cannot keep records in %s: %s.", self.cache.folder, error.strerror)


class _RecordFile(Closing):
    """Records under keys of 16 bytes, of which the first four choose the bucket."""

    def __init__(self, owner: RecordCache, name: str, buckets: int) -> None:
        self._owner, self._cache, self._buckets = owner, owner.cache, buckets
        self._name, self._table_bytes = f"{name}-{buckets}.records", buckets * _BUCKET_BYTES
        self._file: Handle | None = None

    def is_taking(self) -> bool:
        """Tell whether a `put` may succeed now."""
        return self._owner.is_taking()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _open(self) -> Handle | None:
        """Open the file if it is there, and again in a fork. It is not evicted while it is open."""
        if (self._file is None or self._file.fd < 0) and not self._cache.is_off:
            self._file = None
            with contextlib.suppress(OSError):
                self._file = self._cache.open(self._name)
        return self._file

    def _bucket_at(self, key: bytes) -> int:
        return int.from_bytes(key[:4]) % self._buckets * _BUCKET_BYTES

    def _put(self, records: Mapping[bytes, Any]) -> None:
        if not self.is_taking() or sum(map(len, records.values())) > _MOST_BYTES_AT_ONCE:
            return
        with self._owner.pausing_on_failure(), contextlib.ExitStack() as stack:
            # The first lock queues this process's threads, which would all poll the second.
            with thread_lock("records"), self._cache.locked() as ledger:
                file = stack.enter_context(self._cache.open_to_grow(self._name))
                size = os.fstat(file.fd).st_size
                buckets, writes, end = self._place(file, size, records)
                self._cache.grow(ledger, file, end, self._owner.began_ns)
                for at, bucket in buckets.items():
                    os.pwrite(file.fd, bucket, at)
            for position, data in writes.items():
                os.pwrite(file.fd, data, position)

    def _place(
        self, file: Handle, size: int, records: Mapping[bytes, Any]
    ) -> tuple[dict[int, bytearray], dict[int, Any], int]:
        """Return the buckets with the new slots, the data to write, and the file's new size."""
        buckets: dict[int, bytearray] = {}
        start, appended = max(size, self._table_bytes), bytearray()
        writes = {start: appended}
        for key, record in records.items():
            at, facts = self._bucket_at(key), [len(record), _checksum(key, record)]
            if at not in buckets:
                buckets[at] = bytearray(file.read(_BUCKET_BYTES, at).ljust(_BUCKET_BYTES, b"\0"))
            slot = _find(buckets[at], 0, key)
            if slot >= 0:  # another process is writing the same bytes, or was killed while it did
                _, position, *known = _SLOT.unpack_from(buckets[at], slot)
                if known == facts and self._table_bytes <= position <= size - len(record):
                    writes[position] = record
                    continue
            else:
                slot = _find(buckets[at], 0, _NO_KEY)
            if slot >= 0:
                _SLOT.pack_into(buckets[at], slot, key, start + len(appended), *facts)
                appended += record
                appended += bytes(-len(record) % _ALIGNMENT)
        return buckets, writes, start + len(appended)


class NumberedRecords(_RecordFile):
    """Records under the numbers below `count`. Reading them lets other threads run."""

    def __init__(self, owner: RecordCache, name: str, count: int) -> None:
        super().__init__(owner, name, 1 + count // _BUCKET_SLOTS)

    def get(self, numbers: Iterable[int]) -> dict[int, bytes]:
        """Return those of the records that are here."""
        file, found = self._open(), dict[int, bytes]()
        if file is None:
            return found
        with contextlib.suppress(OSError):
            size, bucket_at = os.fstat(file.fd).st_size, functools.cache(file.read)
            for number in numbers:
                key = _key_of(number)
                bucket = bucket_at(_BUCKET_BYTES, self._bucket_at(key))
                slot = _find(bucket, 0, key) if len(bucket) == _BUCKET_BYTES else -1
                if slot >= 0:
                    _, position, length, checksum = _SLOT.unpack_from(bucket, slot)
                    record = file.read(length, position) if position + length <= size else b""
                    if _checksum(key, record) == checksum:
                        found[number] = record
        return found

    def put(self, records: Mapping[int, bytes]) -> None:
        """Keep records, if there is room."""
        self._put({_key_of(number): record for number, record in records.items()})

    @contextlib.contextmanager
    def fetching(
        self, numbers: range, patience_s: float, cancel: threading.Event
    ) -> Iterator[None]:
        """Wait while another process fetches any of these records, and have the others wait."""
        locks = _lock_file(self._cache.folder, os.getpid()) if self.is_taking() else None
        if locks is None:
            yield
            return
        place = len(numbers), (int(self._name[:7], 16) << 32) + numbers.start
        deadline = time.monotonic() + patience_s
        while not _try_lock(locks, *place) and time.monotonic() < deadline:
            if cancel.wait(_POLL_S):
                raise Cancelled
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(locks.fd, fcntl.LOCK_UN, *place)


class HashedRecords(_RecordFile):
    """About `count` records under keys of 16 random bytes. They are mapped, and checked once."""

    def __init__(self, owner: RecordCache, name: str, count: int) -> None:
        super().__init__(owner, name, 1 << (_SLOTS_PER_HASH * count // _BUCKET_SLOTS).bit_length())
        self._mapped: Handle | None = None  # the `_file` that `_memory` is of

    def get(self, key: bytes) -> np.ndarray | None:
        """Return the record under a key. It must not be changed."""
        slot = _find(self._memory, self._bucket_at(key), key) if self._is_mapped() else -1
        if slot < 0:
            return None
        _, position, length, checksum = _SLOT.unpack_from(self._memory, slot)
        if position + length > len(self._bytes):
            self._map()
        record = self._bytes[position : position + length]
        if not self._is_checked[slot // _SLOT.size]:
            if len(record) != length or _checksum(key, record.data) != checksum:
                return None
            self._is_checked[slot // _SLOT.size] = True
        return record

    def get_all(self, keys: list[bytes]) -> np.ndarray | None:
        """Return records as rows, if they have one length and `get` has returned each before."""
        if not self._is_mapped():
            return None
        joined = b"".join(keys)
        buckets = (np.frombuffer(joined, ">u4")[::4] % self._buckets).astype(np.int64)
        table = self._bytes[: self._table_bytes].view(_SLOT_ARRAY)
        wanted = np.frombuffer(joined, "<u8").reshape(-1, 2)
        in_buckets = table["key"][:, 0].reshape(-1, _BUCKET_SLOTS)[buckets]
        numbers = buckets * _BUCKET_SLOTS + (in_buckets == wanted[:, :1]).argmax(1)
        slots = table[numbers]
        length = int(slots["length"][0])
        is_ready = np.frombuffer(self._is_checked, bool)[numbers] & (slots["length"] == length)
        if not (is_ready.all() and (slots["key"] == wanted).all()):
            return None
        rows = np.ndarray((len(self._bytes) - length + 1, length), np.uint8, self._bytes, 0, (1, 1))
        return rows[slots["position"]]

    def put(self, key: bytes, record: np.ndarray) -> None:
        """Keep a record of bytes, if there is room."""
        if len(record) <= self._cache.limit() // 2:  # or one such would pause all the others
            self._put({key: record.data})

    def _is_mapped(self) -> bool:
        if self._mapped is not None and self._mapped.fd >= 0:
            return True
        file = self._open()
        if file is None or os.fstat(file.fd).st_size < self._table_bytes:
            return False
        self._mapped, self._is_checked = file, bytearray(self._buckets * _BUCKET_SLOTS)
        self._map()
        return True

    def _map(self) -> None:
        assert self._mapped is not None
        # A mapping keeps a copy of its descriptor, which must not be the one that holds the lock.
        with Handle(self._mapped.path) as file:
            self._memory = mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self._memory, np.uint8)


def _key_of(number: int) -> bytes:
    return (number // _BUCKET_SLOTS).to_bytes(4) + (number + 1).to_bytes(12)


def _find(table: Any, bucket: int, key: bytes) -> int:
    """Return the position of the slot with a key, in the bucket at this position, or -1."""
    at = table.find(key, bucket, bucket + _BUCKET_BYTES)
    while at >= 0 and at % _SLOT.size:
        at = table.find(key, at + -at % _SLOT.size, bucket + _BUCKET_BYTES)
    return int(at)


def _checksum(key: bytes, record: Any) -> int:
    return xxh3_64_intdigest(record, int.from_bytes(key[8:])) & 0xFFFFFFFF


@functools.cache
def _lock_file(folder: str, pid: int) -> Handle | None:
    """Closing any handle of a file drops all of a process's record locks, so this stays open."""
    try:
        os.makedirs(folder, exist_ok=True)
        return Handle(f"{folder}/ranges.lock", os.O_RDWR | os.O_CREAT)
    except OSError:
        return None


def _try_lock(file: Handle, length: int, start: int) -> bool:
    try:
        fcntl.lockf(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # the file system has no such locks, which only risks a second fetch
        pass
    return True
