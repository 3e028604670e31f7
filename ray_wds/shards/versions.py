"""A shard's version: these bytes, here. An epoch must not read two versions of one shard.

Each reader checks after every batch that its open files are unchanged, and opens them anew if not.
The main process then holds what all its readers opened against the first version that it saw.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_wds.base.errors import ShardError
from ray_wds.storage.locations import redact

_MOST_PINNED_AT_ONCE = 4096  # shards; on a network file system each costs a round trip

# A local file's size, time of its last write, time of its last change of any kind, and inode.
FileVersion = tuple[int, int, int, int]


class Version(NamedTuple):
    """What tells one version of a shard from another. A part that is not known is None."""

    file: FileVersion | None
    layout: tuple[int, int] | None  # the tar's bytes, and a checksum of its offsets and its middle

    def is_same_as(self, other: "Version") -> bool:
        if self.layout and other.layout and self.layout != other.layout:
            return False
        if self.file is None or other.file is None:
            return True
        size, written, changed, inode = (a == b for a, b in zip(self.file, other.file, strict=True))
        # chmod and ln alter the time of change, and FUSE mounts renumber their inodes.
        return size and written and (changed or inode)


class ChangedInUse(ShardError):
    """A shard is not what it was when it was opened, or when the epoch began."""


def changed_in_use(name: str) -> ChangedInUse:
    return ChangedInUse(
        f"{name} was rewritten or replaced while it was being read. "
        "Start again once nothing writes to it."
    )


def file_version(status: os.stat_result) -> FileVersion:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def version_at(url: str) -> FileVersion | None:
    """Return a local file's version, or None for a remote or a missing one."""
    try:
        return file_version(os.stat(url)) if url.startswith("/") else None
    except OSError:
        return None


class PinnedVersions:
    """The version of each shard that one epoch reads."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = urls
        self._began_ns = time.time_ns()
        pinned = urls if len(urls) <= _MOST_PINNED_AT_ONCE else []
        self._versions = {shard: Version(version_at(url), None) for shard, url in enumerate(pinned)}

    def check(self, versions: Mapping[int, Version | None]) -> None:
        """Raise `ShardError` unless these shards are as they were."""
        for shard, version in versions.items():
            pinned = self._versions.get(shard)
            if version is None or pinned == version:
                continue
            is_same = pinned.is_same_as(version) if pinned else not self._is_new(version)
            if not is_same:
                raise changed_in_use(redact(self._urls[shard]))
            self._versions[shard] = version

    def _is_new(self, version: Version) -> bool:
        """Judge a shard that was not pinned by the time of its last write."""
        return version.file is not None and self._began_ns < version.file[1] <= time.time_ns()
