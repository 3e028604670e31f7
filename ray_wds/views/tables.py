"""The Parquet table that img2dataset writes beside each tar."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ray_wds.base.errors import ShardError
from ray_wds.base.locks import cached_property
from ray_wds.storage.fetcher import Fetcher, RemoteFile
from ray_wds.storage.locations import has_neighbours, redact, scheme, split_query
from ray_wds.storage.storage import Storage
from ray_wds.storage.store import NoRanges, Stat
from ray_wds.views.kinds import as_texts, plain

_SUFFIX = re.compile(r"\.(tar(\.\w+)?|t[gbxz]\w+)$", re.IGNORECASE)
_KEY, _STATUS = "key", "status"
_IMG2DATASET_STATUSES = {"success", "failed_to_download", "failed_to_resize"}
_MAX_REMOTE_BYTES = 1 << 30  # without ranges, a table is read into memory
_READ_WHOLE_BYTES = 16 << 20  # of a larger remote table, only the wanted columns are fetched
_LEAST_GROUP_BYTES = 8 << 20  # unless its row groups are smaller: each costs a request a column


class Table:
    """A row for each sample of one tar, in any order. `count` gives the tar's samples."""

    def __init__(self, url: str, stat: Stat, fetcher: Fetcher, count: Callable[[], int]) -> None:
        self.name, self.version = redact(url), stat.version
        self._url, self._stat, self._fetcher, self._count = url, stat, fetcher, count
        self._columns: dict[str, pa.Array] = {}

    @classmethod
    def beside(cls, shard: str, storage: Storage, count: Callable[[], int]) -> "Table | None":
        """Look for a shard's table, without reading it."""
        path, query = split_query(shard)
        if not has_neighbours(shard) or not _SUFFIX.search(path):
            return None
        url = _SUFFIX.sub(".parquet", path) + query
        stat = storage.stat_if_present(url)
        return None if stat is None else cls(url, stat, storage.fetcher, count)

    @cached_property
    def names(self) -> list[str]:
        """The columns. A table without a `key` is about something else, and counts as none."""
        names = self._file.schema_arrow.names
        return names if _KEY in names else []

    @property
    def is_empty(self) -> bool:
        return not self._file.metadata.num_rows

    @cached_property
    def keys(self) -> pa.Array:
        return as_texts(self.column(_KEY))

    def read(self, names: list[str]) -> None:
        """Read these columns and the keys at once, which is quicker than one by one."""
        wanted = [name for name in dict.fromkeys([_KEY, *names]) if name not in self._columns]
        if not wanted:
            return
        has_status = _STATUS in self.names
        columns = list(dict.fromkeys([*wanted, _STATUS])) if has_status else wanted
        with self._as_shard_error():
            table = self._file.read(columns, use_threads=False)
            arrays = {name: plain(table[name].combine_chunks()) for name in columns}
        kept = self._in_tar(arrays[_STATUS]) if has_status else None
        for name in wanted:
            self._columns[name] = arrays[name] if kept is None else arrays[name].filter(kept)

    def _in_tar(self, status: pa.Array) -> pa.Array | None:
        """Return the rows that are samples, or None for all.

        img2dataset lists failures that its tar lacks. video2dataset keeps them in the tar, and
        other tables mean other things by `status`. The tar's count tells which it is, but is not
        worth a download where the table is plainly img2dataset's.
        """
        statuses, names = set(status.unique().to_pylist()), self.names
        is_img2datasets = statuses <= _IMG2DATASET_STATUSES and (
            "original_width" in names or "error_message" not in names
        )
        if statuses == {"success"} or not (is_img2datasets or "success" in statuses):
            return None
        is_plain = is_img2datasets and scheme(self._url)
        return pc.equal(status, "success") if is_plain or self._count() != len(status) else None

    def column(self, name: str) -> pa.Array:
        self.read([name])
        return self._columns[name]

    def sample_of_each_row(self, tar_keys: pa.Array, shard: str) -> np.ndarray:
        """Join the rows to a tar's samples by key, or raise unless they match one to one."""
        if self.keys.equals(tar_keys):
            return np.arange(len(tar_keys))
        samples = pc.index_in(self.keys, value_set=tar_keys)
        if not samples.null_count and len(pc.unique(samples)) == len(samples) == len(tar_keys):
            return samples.to_numpy().astype(np.int64)
        unmatched = set(self.keys.to_pylist()) ^ set(tar_keys.to_pylist())
        example = min((key or b"" for key in unmatched), default=b"").decode(errors="replace")
        difference = f"only one has the key {example}" if unmatched else "a key comes twice"
        raise ShardError(
            f"{self.name} does not match {shard}: it lists {len(self.keys):,} samples and the tar "
            f"holds {len(tar_keys):,}; {difference}. Fetch both again, or move the table away to "
            "select by the samples themselves."
        )

    @cached_property
    def _file(self) -> pq.ParquetFile:
        with self._as_shard_error():
            return open_parquet(self._url, self._stat, self._fetcher)

    @contextmanager
    def _as_shard_error(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise ShardError(
                f"Cannot read the table {self.name}: {str(error).rstrip('.')}. Fetch it again, or "
                "move it away to select by the samples themselves."
            ) from None


def open_parquet(url: str, stat: Stat, fetcher: Fetcher, buffer_size: int = 0) -> pq.ParquetFile:
    """With a `buffer_size`, a local file's columns are read in pieces of that size."""
    if not scheme(url):
        return pq.ParquetFile(url, pre_buffer=False, buffer_size=buffer_size)
    if (stat.size or 0) > _MAX_REMOTE_BYTES:
        raise ShardError(f"{redact(url)} is over the limit of {_MAX_REMOTE_BYTES:,} bytes.")
    if (stat.size or 0) > _READ_WHOLE_BYTES:
        with suppress(NoRanges):
            file = pq.ParquetFile(RemoteFile(url, stat, fetcher), pre_buffer=False)
            if file.num_row_groups * _LEAST_GROUP_BYTES <= (stat.size or 0):
                return file
    return pq.ParquetFile(pa.BufferReader(b"".join(fetcher.chunks(url, stat))), pre_buffer=False)
