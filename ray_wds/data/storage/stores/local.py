"""Files on this machine."""

import os

from ray_wds.data.storage.stores.base import (
    CHANGED,
    Chunks,
    NotFound,
    PermanentError,
    Stat,
    Store,
    read_file,
)

_CHUNK_BYTES = 1 << 20


def stat_of(result: os.stat_result) -> Stat:
    return Stat(result.st_size, f"{result.st_size} {result.st_mtime_ns} {result.st_ctime_ns}")


class LocalStore(Store):
    """A file at an absolute path."""

    def stat(self) -> Stat:
        try:
            return stat_of(os.stat(self.url))
        except OSError as error:
            raise NotFound(error.strerror) from None

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        try:
            with open(self.url, "rb") as file:
                file.seek(start)
                yield from read_file(file, None if stop is None else stop - start, _CHUNK_BYTES)
                if stat_of(os.fstat(file.fileno())) != stat:
                    raise PermanentError(CHANGED)
        except OSError as error:
            raise NotFound(error.strerror) from None
