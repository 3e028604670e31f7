"""A shard's offsets: which members make each sample, and where their bytes lie.

They are stored as a table of rows, then a record per sample, then a footer. They end a file, which
in the cache may begin with the shard itself. Any sample can be looked up with two small reads.

    row      u64 start of the record, u32 number of members (one more row closes the table)
    record   (u64 offset, u32 size) per member, then key and field names, joined by NUL
"""

import functools
import itertools
import os
import struct
import zlib
from os import pread
from typing import NamedTuple

import numpy as np

from ray_wds.base.system.locks import Handle
from ray_wds.data.shards.members import EXTENT, group_members
from ray_wds.data.shards.tar import list_tar
from ray_wds.data.shards.tar_plain import ReadAt

_ROW = struct.Struct("<QI")
_ROW_AND_NEXT_START = struct.Struct("<QIQ")
_FOOTER = struct.Struct("<8s32sQQQ??")
_CHECKED_BYTES = 4096
# The magic tells whether keys repeat and whether there are links. The first release, which may
# share the cache, knows only the first, and scans the other shards again.
_MAGICS = {
    (False, False): b"rwdsidx1",
    (True, False): b"rwdsidr1",
    (False, True): b"rwdsidl1",
    (True, True): b"rwdsidb1",
}
_FLAGS = {magic: flags for flags, magic in _MAGICS.items()}

# `look_up` runs once per sample, so it is spared these attribute look-ups.
_ROW_BYTES, _EXTENT_BYTES, _unpack_row = _ROW.size, EXTENT.size, _ROW_AND_NEXT_START.unpack_from


class Summary(NamedTuple):
    """What the footer says about a shard."""

    version: bytes  # a digest of the store's version of the shard when it was read
    samples: int
    tar_bytes: int
    offsets_bytes: int  # of the rows and records; 0 if only the footer was kept
    in_place: bool  # only the first release reads this, and it may share the cache with us
    closed: bool  # whether the tar has its end blocks
    repeats_keys: bool = False  # whether several samples have one key
    has_links: bool = False

    def footer(self) -> bytes:
        return _FOOTER.pack(_MAGICS[self.repeats_keys, self.has_links], *self[:-2])


class Offsets:
    """A shard's offsets in an open file, which is either their own or the shard's."""

    def __init__(self, file: Handle, summary: Summary, after_tar: bool) -> None:
        self.summary = summary
        self._file = file
        self._start = summary.tar_bytes if after_tar else 0
        self._loaded: bytes | None = None

    @classmethod
    def in_file(cls, file: Handle, after_tar: bool = False) -> "Offsets | None":
        """Return the offsets that end a file, or None if it is damaged."""
        size = os.fstat(file.fd).st_size
        if size < _FOOTER.size:
            return None
        magic, *fields = _FOOTER.unpack(pread(file.fd, _FOOTER.size, size - _FOOTER.size))
        if magic not in _FLAGS:
            return None
        summary = Summary._make([*fields, *_FLAGS[magic]])
        start = summary.tar_bytes if after_tar else 0
        if size != start + summary.offsets_bytes + _FOOTER.size:
            return None
        return cls(file, summary, after_tar)

    @classmethod
    def in_memory(cls, data: bytes) -> "Offsets":
        """Return the offsets that `scan_tar` made, without any file on a disk."""
        offsets = cls.in_file(Handle.in_memory([data]))
        assert offsets is not None
        return offsets

    def __len__(self) -> int:
        return self.summary.samples

    def __bool__(self) -> bool:
        return True

    def table(self) -> bytes:
        """Return the rows and records."""
        return self._loaded or pread(self._file.fd, self.summary.offsets_bytes, self._start)

    def load(self) -> bytes:
        """Keep the table in memory, which saves two reads per sample, and return it."""
        self._loaded = self.table()
        if self._start == 0:  # the file holds nothing else
            self._file.close()
        return self._loaded

    def checksum(self) -> int:
        """Return a checksum of the last records, which shows most changes to a shard's layout."""
        size = min(self.summary.offsets_bytes, _CHECKED_BYTES)
        end = self._start + self.summary.offsets_bytes
        return zlib.crc32(pread(self._file.fd, size, end - size))

    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all keys at once: where each starts and the last one ends, and their bytes."""
        table = np.frombuffer(self.table(), np.uint8)
        rows = np.frombuffer(table, [("start", "<u8"), ("members", "<u4")], self.summary.samples)
        starts = rows["start"].astype(np.int64) + _EXTENT_BYTES * rows["members"].astype(np.int64)
        zeros = np.flatnonzero(table == 0)
        lengths = zeros[np.searchsorted(zeros, starts)] - starts
        ends = np.concatenate([[0], np.cumsum(lengths)])
        return ends, table[np.repeat(starts - ends[:-1], lengths) + np.arange(ends[-1])]

    def look_up(self, sample: int) -> tuple[str, list[str], tuple[int, ...]]:
        """Return a sample's key, its fields, and the offset and size of each field in turn."""
        data = self._loaded
        if data is not None:
            start, members, end = _unpack_row(data, _ROW_BYTES * sample)
        else:
            fd, base = self._file.fd, self._start
            row = pread(fd, _ROW_AND_NEXT_START.size, base + _ROW_BYTES * sample)
            start, members, end = _unpack_row(row)
            data = pread(fd, end - start, base + start)
            start, end = 0, len(data)
        text = data[start + _EXTENT_BYTES * members : end].decode("utf-8", "surrogateescape")
        names = text.split("\0")
        return names.pop(0), names, _extents(members).unpack_from(data, start)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "Offsets":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def scan_tar(
    read: ReadAt, size: int, shard: str, version: bytes, in_place: bool
) -> tuple[Summary, bytes]:
    """Scan a tar of `size` bytes. Return its summary and its offsets."""
    listing = list_tar(read, size, shard)
    keys, samples, repeats = group_members(listing, shard)
    records = [
        b"".join(fields.values()) + "\0".join((key, *fields)).encode("utf-8", "surrogateescape")
        for key, fields in zip(keys, samples, strict=True)
    ]
    rows_bytes = _ROW.size * (len(records) + 1)
    starts = list(itertools.accumulate(map(len, records), initial=rows_bytes))
    rows = map(_ROW.pack, starts, [*map(len, samples), 0])
    flags = in_place, listing.closed, repeats, listing.has_links
    summary = Summary(version, len(samples), size, starts[-1], *flags)
    return summary, b"".join([*rows, *records, summary.footer()])


@functools.lru_cache(maxsize=256)
def _extents(members: int) -> struct.Struct:
    """Return the layout of the numbers that begin a record."""
    return struct.Struct("<" + "QI" * members)
