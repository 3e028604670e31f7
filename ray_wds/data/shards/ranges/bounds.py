"""Looks up where samples begin, in our file of offsets or in Energon's, by fetching a few rows."""

import threading
from typing import NamedTuple

import numpy as np

from ray_wds.data.shards.ranges.offsets_file import ROW
from ray_wds.data.shards.tar_plain import TAR_BLOCK
from ray_wds.data.storage.locations import scheme, split_query
from ray_wds.data.storage.storage import Storage

IDX_ROW = np.dtype("<u8")  # Energon and Lhotse write each sample's first byte, and then an end

_PAGE_BYTES = 64
_MOST_PAGES = 1 << 16

_File = tuple[str, str]  # its location and version


class Mismatch(Exception):
    """The offsets do not describe the shard. The message says how that showed."""


class Place(NamedTuple):
    """Where one shard's rows are."""

    url: str
    start: int
    file_size: int  # that the file must have
    is_idx: bool = False

    @classmethod
    def of_idx(cls, shard: str, samples: int) -> "Place":
        return cls(idx_beside(shard), 0, IDX_ROW.itemsize * (samples + 1), is_idx=True)


class Bounds(NamedTuple):
    """A run of samples."""

    starts: list[int]  # each one's first byte, and then the end of the last
    checks: list[int] | None  # Energon has none


def idx_beside(shard: str) -> str:
    path, query = split_query(shard) if scheme(shard) else (shard, "")
    return f"{path}.idx{query}"


def is_idx(url: str, storage: Storage) -> bool:
    """Tell Energon's file from a missing one, and from DALI's text of the same name."""
    stat = storage.stat_if_present(url)
    if stat is None or not stat.size or stat.size % IDX_ROW.itemsize:
        return False
    first = storage.fetcher.read(url, stat, 0, IDX_ROW.itemsize)
    return int.from_bytes(first, "little") % TAR_BLOCK == 0


class RowReader:
    """Fetches rows, and remembers the latest few megabytes of them. Threads may share it."""

    def __init__(self) -> None:
        self._pages: dict[tuple[_File, int], bytes] = {}  # by their start, the oldest first
        self._lock = threading.Lock()

    def bounds(self, place: Place, samples: range, spare_bytes: int, storage: Storage) -> Bounds:
        """Look up a run of samples. The request may bring `spare_bytes` of other rows too."""
        start = place.start + ROW.itemsize * samples.start
        data = self.read(place, start, ROW.itemsize * (len(samples) + 1), spare_bytes, storage)
        if place.is_idx:
            return Bounds(np.frombuffer(data, IDX_ROW).tolist(), None)
        rows = np.frombuffer(data, ROW)
        starts = [TAR_BLOCK * block for block in rows["start"].tolist()]
        return Bounds(starts, rows["check"].tolist()[:-1])

    def read(
        self, place: Place, start: int, length: int, spare_bytes: int, storage: Storage
    ) -> bytes:
        first, stop = start - start % _PAGE_BYTES, start + length
        file = place.url, storage.stat(place.url).version
        pages = [self._pages.get((file, at), b"") for at in range(first, stop, _PAGE_BYTES)]
        data = b"".join(pages)
        if not all(pages):
            unit = max(_PAGE_BYTES, 1 << spare_bytes.bit_length() >> 1)
            first = start - start % unit
            data = read_exactly(place, first, min(stop + -stop % unit, place.file_size), storage)
            self._remember(file, first, data)
        if first + len(data) < stop:
            raise Mismatch("the offsets end early")
        return data[start - first : stop - first]

    def _remember(self, file: _File, start: int, data: bytes) -> None:
        with self._lock:
            if len(self._pages) > _MOST_PAGES:
                self._pages = dict(list(self._pages.items())[-_MOST_PAGES // 2 :])
            for at in range(0, len(data), _PAGE_BYTES):
                self._pages[file, start + at] = data[at : at + _PAGE_BYTES]


def read_exactly(place: Place, start: int, stop: int, storage: Storage) -> bytes:
    stat = storage.stat(place.url)
    if stat.size != place.file_size:
        size = "an unknown number of" if stat.size is None else f"{stat.size:,}"
        raise Mismatch(f"the offsets take {size} bytes instead of {place.file_size:,}")
    if stop > place.file_size:
        raise Mismatch("the offsets end early")
    return storage.fetcher.read(place.url, stat, start, stop)
