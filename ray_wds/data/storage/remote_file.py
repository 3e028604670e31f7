"""A remote object as a file that can seek, for readers that need only parts of it."""

import io
from typing import Any

from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.stores.base import Stat


class RemoteFile(io.RawIOBase):
    """Each read is a request, and may raise `NoRanges`."""

    def __init__(self, url: str, stat: Stat, fetcher: Fetcher) -> None:
        self._url, self._stat, self._fetcher = url, stat, fetcher
        self._size, self._position = stat.size or 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = self._fetcher.read(self._url, self._stat, self._position, stop)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
