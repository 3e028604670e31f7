"""An open shard, from which samples are read by number."""

import os
from os import pread
from typing import Any

from ray_wds.base.errors import ShardError, printable
from ray_wds.base.locks import Handle
from ray_wds.data.shards.offsets import ROW, ROW_AND_NEXT, Summary, extents

Sample = dict[str, Any]

_ROW_BYTES, _unpack_row = ROW.size, ROW_AND_NEXT.unpack_from


class Shard:
    """A tar and its index, which may be one file. Reads use no file position, so they fork well."""

    def __init__(self, name: str, summary: Summary, tar: Handle, index: Handle) -> None:
        self.name = name
        self.summary = summary
        self.tar = tar
        self._index = index
        self._index_start = summary.tar_bytes if index is tar else 0
        self._table: bytes | None = None

    def load_index(self) -> bytes:
        """Hold the index in memory, which saves two reads per sample."""
        self._table = pread(self._index.fd, self.summary.index_bytes, self._index_start)
        if self._index is not self.tar:
            self._index.close()
        return self._table

    def look_up(self, number: int) -> tuple[str, list[str], tuple[int, ...]]:
        """Return a sample's key, its fields, and the offset and size of each field in turn."""
        record = self._table
        if record is not None:
            start, members, end = _unpack_row(record, _ROW_BYTES * number)
        else:
            fd, base = self._index.fd, self._index_start
            row = pread(fd, ROW_AND_NEXT.size, base + _ROW_BYTES * number)
            start, members, end = _unpack_row(row)
            record = pread(fd, end - start, base + start)
            start, end = 0, len(record)
        names = record[start + 12 * members : end].decode("utf-8", "surrogateescape").split("\0")
        return names.pop(0), names, extents(members).unpack_from(record, start)

    def read(self, number: int) -> Sample:
        key, fields, numbers = self.look_up(number)
        sample: Sample = {"__key__": key, "__url__": self.name}
        fd, i = self.tar.fd, 0
        for field in fields:
            size = numbers[i + 1]
            try:
                data = sample[field] = pread(fd, size, numbers[i])
            except OSError as error:
                raise self._unreadable(key, field, error.strerror) from error
            if len(data) != size:
                sample[field] = self._read_rest(key, field, data, numbers[i], size)
            i += 2
        return sample

    def _read_rest(self, key: str, field: str, data: bytes, offset: int, size: int) -> bytes:
        """Network and FUSE file systems may return less than was asked for."""
        while len(data) < size:
            more = pread(self.tar.fd, size - len(data), offset + len(data))
            if not more:
                now = os.fstat(self.tar.fd).st_size
                raise self._unreadable(key, field, f"it was truncated to {now:,} bytes in use")
            data += more
        return data

    def _unreadable(self, key: str, field: str, cause: str | None) -> ShardError:
        return ShardError(f"Cannot read {printable(f'{key}.{field}')} from {self.name}: {cause}.")

    def close(self) -> None:
        self.tar.close()
        self._index.close()

    def __enter__(self) -> "Shard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
