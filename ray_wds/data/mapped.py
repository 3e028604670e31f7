"""Reads small samples through a memory map, where a system call would cost more than the copy."""

import mmap

import numpy as np

from ray_wds.data.index import ROW
from ray_wds.data.shard import Sample, Shard

_SMALL_SAMPLE_BYTES = 16 << 10


class MappedShard:
    """A shard whose samples all have the same fields, with its index as columns."""

    @classmethod
    def if_it_pays(cls, shard: Shard, index: bytes) -> "MappedShard | None":
        count = shard.summary.samples
        if not count or shard.summary.tar_bytes > count * _SMALL_SAMPLE_BYTES:
            return None
        fields = shard.look_up(0)[1]
        names = "".join(f"\0{field}" for field in fields).encode("utf-8", "surrogateescape")
        rows = np.frombuffer(index, [("start", "<u8"), ("members", "<u4")], count + 1)
        starts = rows["start"].astype(np.int64)
        if (rows["members"][:-1] != len(fields)).any() or np.diff(starts).min() <= len(names):
            return None
        if (
            _gather(index, starts[1:] - len(names), len(names)) != np.frombuffer(names, np.uint8)
        ).any():
            return None
        try:
            memory = mmap.mmap(shard.tar.fd, shard.summary.tar_bytes, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # some file systems cannot, and the shard may have shrunk
            return None
        return cls(shard.name, memory, index, fields, starts, len(names))

    def __init__(
        self,
        name: str,
        memory: mmap.mmap,
        index: bytes,
        fields: list[str],
        starts: np.ndarray,
        names_bytes: int,
    ) -> None:
        self._name, self._memory, self._index = name, memory, index
        numbers_bytes = ROW.size * len(fields)  # an extent is as long as a row
        extents = _gather(index, starts[:-1], numbers_bytes).view([("at", "<u8"), ("size", "<u4")])
        self._columns = [
            (field, (at := column["at"].astype(np.int64)).data, (at + column["size"]).data)
            for field, column in zip(fields, extents.T, strict=True)
        ]
        self._key_starts, self._key_ends = (
            (starts[:-1] + numbers_bytes).data,
            (starts[1:] - names_bytes).data,
        )

    def is_whole(self) -> bool:
        """Ask before each batch: touching a page past the file's end would kill the process."""
        return self._memory.size() >= len(self._memory)

    def read(self, number: int) -> Sample:
        key = self._index[self._key_starts[number] : self._key_ends[number]]
        sample: Sample = {"__key__": key.decode("utf-8", "surrogateescape"), "__url__": self._name}
        memory = self._memory
        for field, starts, ends in self._columns:
            sample[field] = memory[starts[number] : ends[number]]
        return sample


def _gather(data: bytes, starts: np.ndarray, length: int) -> np.ndarray:
    """Return `length` bytes from each start, as rows."""
    return np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), length)[starts]
