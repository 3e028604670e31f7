"""Files on this machine."""

import os
from collections.abc import Generator

from ray_wds.data.storage.stores.base import CHANGED, NotFound, PermanentError, Stat, Store


def stat_of(result: os.stat_result) -> Stat:
    return Stat(result.st_size, f"{result.st_size} {result.st_mtime_ns} {result.st_ctime_ns}")


class LocalStore(Store):
    def stat(self) -> Stat:
        try:
            return stat_of(os.stat(self.url))
        except OSError as error:
            raise NotFound(error.strerror) from None

    def read(self, offset: int, stat: Stat) -> Generator[bytes, None, None]:
        try:
            with open(self.url, "rb") as file:
                file.seek(offset)
                yield from iter(lambda: file.read(1 << 20), b"")
                if stat_of(os.fstat(file.fileno())) != stat:
                    raise PermanentError(CHANGED)
        except OSError as error:
            raise NotFound(error.strerror) from None
