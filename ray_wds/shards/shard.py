"""A raw sample, and the open tar from which it is read."""

import zlib
from collections.abc import Container, Mapping
from os import fstat, pread
from typing import Any, NamedTuple

from ray_wds.base.errors import ShardError, listed, printable, shortened
from ray_wds.base.locks import Closing, Handle
from ray_wds.shards.offsets import Offsets
from ray_wds.shards.versions import FileVersion, Version, changed_in_use

Sample = dict[str, Any]

_VERSION_BYTES = 4096  # from the middle of a tar


class Shape(NamedTuple):
    """The `__bucket__` that `batch_by_shape` gives a sample."""

    height: int
    width: int


class Turn(NamedTuple):
    """How stored pixels are shown: first transposed, and then mirrored."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False


def describe(sample: Mapping[str, Any], field: str | None = None) -> str:
    """Name a sample, or one of its members, and its shard."""
    key, shard = sample.get("__key__", "?"), sample.get("__url__", "an unknown shard")
    key = shortened(str(key), 200)
    if field:
        return f"{printable(f'{key}.{field}')} in {shard}"
    members = listed(f"{key}.{name}" for name in sample if not str(name).startswith("__"))
    return printable(f"sample {key} ({members})" if members else f"sample {key}") + f" in {shard}"


class OpenTar(Closing):
    """An open tar with its offsets. Reads use no file position, so a forked process may share it.

    Args:
        name: The shard's location without its secrets, as samples and messages show it.
        source: The name of its source in a mixture, which its samples then carry.
        in_place: True for the shard's own file, which others may write to. False for a copy.
    """

    def __init__(
        self,
        name: str,
        source: str | None,
        file: Handle,
        offsets: Offsets,
        file_version: FileVersion | None,
        in_place: bool,
    ) -> None:
        self.name, self.source, self.file = name, source, file
        self.offsets, self.summary = offsets, offsets.summary
        size = self.summary.tar_bytes
        middle = file.read(min(_VERSION_BYTES, size // 2), size // 2)
        self.version = Version(file_version, (size, zlib.crc32(middle, self.summary.checksum)))
        self._times = file_version[1:3] if in_place and file_version else None

    def read(self, sample: int, fields: Container[str] | None = None) -> Sample:
        """Read the sample with this number: all its fields, or those among `fields`."""
        key, names, extents = self.offsets.look_up(sample)
        result: Sample = {"__key__": key, "__url__": self.name}
        if self.source is not None:
            result["__source__"] = self.source
        fd, i = self.file.fd, 0
        for field in names:
            offset, size = extents[i], extents[i + 1]
            i += 2
            if fields is not None and field not in fields:
                continue
            try:
                data = pread(fd, size, offset)
            except OSError as error:
                raise self._unreadable(key, field, error.strerror) from error
            if len(data) != size:
                data = self._read_rest(key, field, data, offset, size)
            result[field] = data
        return result

    def check_unchanged(self) -> None:
        """Raise `ChangedInUse` if the samples that were just read may not be those of `offsets`."""
        if self._times is not None:  # this runs for each shard of each batch, so it is kept short
            status = fstat(self.file.fd)
            if (status.st_mtime_ns, status.st_ctime_ns) != self._times:
                raise changed_in_use(self.name)

    def _read_rest(self, key: str, field: str, data: bytes, offset: int, size: int) -> bytes:
        """Network and FUSE file systems may return less than was asked for."""
        while len(data) < size:
            more = pread(self.file.fd, size - len(data), offset + len(data))
            if not more:
                now = fstat(self.file.fd).st_size
                raise self._unreadable(key, field, f"it was truncated to {now:,} bytes in use")
            data += more
        return data

    def _unreadable(self, key: str, field: str, cause: str | None) -> ShardError:
        return ShardError(f"Cannot read {printable(f'{key}.{field}')} from {self.name}: {cause}.")

    def close(self) -> None:
        self.file.close()
        self.offsets.close()
