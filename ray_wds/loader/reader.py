"""Reads the samples of a step, within a fixed budget of open files and memory."""

import itertools
import mmap
import operator
import os
from collections import defaultdict
from typing import Any

import numpy as np

from ray_wds.base.locks import most_open_files
from ray_wds.plan.planner import Step
from ray_wds.shards.offsets import EXTENT, ROW
from ray_wds.shards.readers import InPlaceReader, NotFetched, ShardReader
from ray_wds.shards.shard import OpenTar, Sample
from ray_wds.shards.versions import ChangedInUse, Version
from ray_wds.source.ways import Readers

Columns = dict[str, list]  # a batch of raw samples, by field

_MOST_OPEN_SHARDS = 2048
_REOPENINGS = 8  # for one step, while something like `chmod -R` goes through its shards
_OFFSETS_BUDGET_BYTES = 32 << 20  # beyond it, offsets are read through the shared page cache
_SMALL_SAMPLE_BYTES = 16 << 10
_LONGEST_KEY_BYTES = 256  # since one long key widens every row


class StepReader:
    """Asks each shard's reader for its samples, and keeps open those readers that may stay so.

    Args:
        may_fetch: Whether to fetch what a step lacks. A worker raises `NotFetched` instead.
    """

    def __init__(self, readers: Readers, shuffled: bool, may_fetch: bool) -> None:
        self._readers, self._shuffled, self._may_fetch = readers, shuffled, may_fetch
        self._mapped = MappedShards(shuffled)
        self._open: dict[int, ShardReader] = {}  # the oldest first
        self._tars: dict[int, OpenTar] = {}  # of those that read in place
        self._new_versions: dict[int, Version | None] = {}
        share = 8 * readers.shards.files_per_shard
        self._most_open = min(most_open_files(share), _MOST_OPEN_SHARDS)

    def read(self, step: Step) -> list[Sample]:
        columns = self.read_mapped(step)
        if columns:
            rows = zip(*columns.values(), strict=True)
            return list(map(dict, map(zip, itertools.repeat(columns), rows)))
        for _ in range(_REOPENINGS):
            try:
                return self._read_in_place(step) or self._read_by_shard(step)
            except ChangedInUse:  # perhaps by chmod alone; the new version will tell
                self.close()
        return self._read_by_shard(step)

    def read_mapped(self, step: Step) -> Columns | None:
        """Read samples by field, or return None unless all their shards are mapped."""
        try:
            return self._mapped.read(step.shards, step.samples)
        except ChangedInUse:
            self.close()
            return None

    def take_versions(self) -> dict[int, Version | None]:
        """Return the versions of the shards that were opened since the last call."""
        versions, self._new_versions = self._new_versions, {}
        return versions

    def close(self) -> None:
        self._mapped, self._tars = MappedShards(self._shuffled), {}
        while self._open:
            self._open.popitem()[1].close()

    def _read_in_place(self, step: Step) -> list[Sample] | None:
        """A shuffled step has a sample or so from each shard, so grouping them would only cost."""
        tars, distinct = self._tars, set(step.shards)
        if not tars.keys() >= distinct:
            return None
        batch = list(map(OpenTar.read, map(tars.__getitem__, step.shards), step.samples))
        for shard in distinct:
            tars[shard].check_unchanged()
        return batch

    def _read_by_shard(self, step: Step) -> list[Sample]:
        numbers: defaultdict[int, list[int]] = defaultdict(list)
        for shard, sample in zip(step.shards, step.samples, strict=True):
            numbers[shard].append(sample)
        fetched = step.fetched or {}
        found = {s: iter(self._read(s, fetched.get(s), own)) for s, own in numbers.items()}
        return [next(found[shard]) for shard in step.shards]

    def _read(self, shard: int, fetched: Any, samples: list[int]) -> list[Sample]:
        is_new = shard not in self._open
        reader = self._open_reader(shard) if is_new else self._open[shard]
        try:
            return reader.read(fetched, samples)
        except NotFetched:
            if not self._may_fetch:
                raise
            return list(reader.load(samples))
        finally:
            if is_new:
                self._new_versions[shard] = reader.version
                for tar in () if shard in self._tars else reader.tars_in_place():  # of a join
                    self._speed_up(tar)
            if not reader.may_stay_open:
                reader.close()

    def _open_reader(self, shard: int) -> ShardReader:
        reader = self._readers.get(shard)
        if isinstance(reader, InPlaceReader):
            tar = self._tars[shard] = reader.open()
            if self._speed_up(tar):
                self._mapped.add_if_small(shard, tar)
        if reader.may_stay_open:
            if len(self._open) >= self._most_open:
                oldest = next(iter(self._open))
                self._tars.pop(oldest, None)
                self._open.pop(oldest).close()
            self._open[shard] = reader
        return reader

    def _speed_up(self, tar: OpenTar) -> bool:
        """Return whether there was room to keep its offsets in memory."""
        if self._shuffled and hasattr(os, "posix_fadvise"):
            # A sample's members follow each other, which the kernel takes as a cue to read ahead.
            os.posix_fadvise(tar.file.fd, 0, 0, os.POSIX_FADV_RANDOM)
        shards = self._readers.shards
        in_all = tar.summary.offsets_bytes * len(shards.urls) * shards.files_per_shard
        has_room = len(shards.urls) <= self._most_open and in_all <= _OFFSETS_BUDGET_BYTES
        if has_room:
            tar.offsets.load()
        return has_room


class MappedShards:
    """Reads small samples through memory maps, where a system call would cost more than the copy.

    All its samples have the same fields, so one table says where everything lies.
    """

    def __init__(self, shuffled: bool) -> None:
        self._shuffled = shuffled
        self._fields: list[str] = []
        self._table, self._row = bytearray(), _row_type(0, 1)
        self._tars: dict[int, OpenTar] = {}  # this and the next three, by shard
        self._names: dict[int, str] = {}
        self._memories: dict[int, mmap.mmap] = {}
        self._first_rows: dict[int, int] = {}

    def add_if_small(self, shard: int, tar: OpenTar) -> None:
        """Map a shard, if its samples are small and have the usual fields."""
        count = tar.summary.samples
        if not count or tar.summary.tar_bytes > count * _SMALL_SAMPLE_BYTES:
            return
        fields = self._fields or tar.offsets.look_up(0)[1]
        rows = _rows(tar.offsets.table(), count, fields, self._row["key"].itemsize)
        if rows is None:
            return
        try:
            memory = mmap.mmap(tar.file.fd, tar.summary.tar_bytes, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # some file systems cannot, and the shard may have shrunk
            return
        if self._shuffled:  # or the kernel reads up to megabytes around each sample
            memory.madvise(mmap.MADV_RANDOM)
        if self._table and rows.dtype != self._row:  # its keys are longer
            self._table = bytearray(np.frombuffer(self._table, self._row).astype(rows.dtype))
        self._fields, self._row = fields, rows.dtype
        self._tars[shard], self._names[shard], self._memories[shard] = tar, tar.name, memory
        self._first_rows[shard] = len(self._table) // rows.itemsize
        self._table += rows.tobytes()

    def read(self, shards: list[int], samples: list[int]) -> Columns | None:
        """Read a batch, or return None unless all its shards are mapped and whole."""
        distinct = set(shards)
        for memory in map(self._memories.get, distinct):
            # Touching a page past the file's end would kill the process.
            if memory is None or memory.size() < len(memory):
                return None
        numbers = map(operator.add, map(self._first_rows.get, shards), samples)
        rows = np.frombuffer(self._table, self._row).take(np.fromiter(numbers, int, len(samples)))
        keys = b"\0".join(rows["key"].tolist()).decode("utf-8", "surrogateescape").split("\0")
        columns: Columns = {"__key__": keys, "__url__": list(map(self._names.get, shards))}
        if self._tars[shards[0]].source is not None:
            columns["__source__"] = [self._tars[shard].source for shard in shards]
        memories = list(map(self._memories.__getitem__, shards))
        for field, bounds in zip(self._fields, rows["at"].transpose(1, 2, 0).tolist(), strict=True):
            extents = zip(memories, *bounds, strict=True)
            columns[field] = [memory[start:end] for memory, start, end in extents]
        for shard in distinct:
            self._tars[shard].check_unchanged()
        return columns


def _row_type(fields: int, key_bytes: int) -> np.dtype:
    return np.dtype([("at", np.int64, (fields, 2)), ("key", f"S{key_bytes + -key_bytes % 8}")])


def _rows(offsets: bytes, count: int, fields: list[str], least_key_bytes: int) -> np.ndarray | None:
    """Return a shard's part of the table, or None unless each sample has exactly these fields."""
    names = "".join(f"\0{field}" for field in fields).encode("utf-8", "surrogateescape")
    stored = np.frombuffer(offsets, ROW, count + 1)
    starts, extents_bytes = stored["start"].astype(np.int64), EXTENT.size * len(fields)
    key_bytes = np.diff(starts) - extents_bytes - len(names)
    if (stored["members"][:-1] != len(fields)).any() or key_bytes.min() <= 0:
        return None
    ends = _gather(offsets, starts[1:] - len(names), len(names))
    if ends.tobytes() != names * count or key_bytes.max() > _LONGEST_KEY_BYTES:
        return None
    rows = np.empty(count, _row_type(len(fields), max(least_key_bytes, int(key_bytes.max()))))
    extents = _gather(offsets, starts[:-1], extents_bytes).view([("at", "<u8"), ("size", "<u4")])
    rows["at"][..., 0], rows["at"][..., 1] = extents["at"], extents["at"] + extents["size"]
    width = rows["key"].itemsize
    keys = _gather(offsets + bytes(width), starts[:-1] + extents_bytes, width)
    keys *= np.tri(width + 1, width, -1, np.uint8).take(key_bytes, axis=0)  # clears what follows
    rows["key"] = keys.view(f"S{width}")[:, 0]
    return rows


def _gather(data: bytes, starts: np.ndarray, length: int) -> np.ndarray:
    """Return `length` bytes from each start, as rows."""
    windows = np.ndarray(len(data) - length + 1, f"V{length}", data, strides=(1,))
    return windows[starts].view(np.uint8).reshape(-1, length)
