"""The columns of one shard: from the table beside it where that has them, else from its samples."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_wds.base.errors import ConfigError, ShardError, listed, tidy
from ray_wds.base.locks import cached_property
from ray_wds.shards.field_values import follow, locate, plain_value
from ray_wds.shards.media import facts_of, fields_among
from ray_wds.shards.offsets import Offsets
from ray_wds.shards.offsets_file import Names
from ray_wds.shards.ranged import RangedReader
from ray_wds.shards.readers import Shard, ShardReader
from ray_wds.shards.shard import Sample, describe
from ray_wds.storage.locations import digest, redact, scheme
from ray_wds.views.selection import WHOLE, Selection
from ray_wds.views.tables import Table

log = logging.getLogger(__name__)

_SIZE = re.compile(r"size\(\s*['\"]?([^()]+?)['\"]?\s*\)")
_SAMPLES_DESCRIBED = 100


class Column(NamedTuple):
    """A column's name, split at its dots. With `is_size`, it is a member's bytes."""

    path: tuple[str, ...]
    is_size: bool = False

    @classmethod
    def named(cls, what: str, name: Any) -> "Column":
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"{what} must name a column, such as 'json.width', not {name!r}.")
        size = _SIZE.fullmatch(name.strip())
        return cls(tuple((size[1] if size else name.strip()).split(".")), is_size=bool(size))

    @property
    def columns(self) -> list["Column"]:
        """As an `Expression` has them."""
        return [self]

    def __str__(self) -> str:
        name = ".".join(self.path)
        return f"size({name})" if self.is_size else name


KEY, URL = Column(("__key__",)), Column(("__url__",))
_DURATION = Column(("duration",))


class ShardColumns(contextlib.ExitStack):
    """Reads as little of one shard as the columns that are asked for allow. Close it afterwards."""

    def __init__(
        self, shard: Shard, reader_for: Callable[[Shard], ShardReader], declared: int | None
    ) -> None:
        """`declared` is a remote shard's count, if that is known without reading it."""
        super().__init__()
        self._shard, self._reader_for, self._declared = shard, reader_for, declared
        self.url, self.name, self._storage = shard.url, redact(shard.url), shard.storage

    @cached_property
    def table(self) -> Table | None:
        return Table.beside(self.url, self._storage, self._count)

    @property
    def lacks_end_blocks(self) -> bool:
        """Tell whether the tar was read, and has none."""
        offsets = vars(self).get("_offsets")
        return isinstance(offsets, Offsets) and not offsets.summary.closed

    def check_table(self) -> None:
        """Join the table to the tar. A remote one is fetched only if there is cause for doubt."""
        is_doubtful = not scheme(self.url) or self._declared not in (None, len(self._table.keys))
        if self._table.is_empty or is_doubtful:
            self._table.sample_of_each_row(self._tar_keys, self.name)

    def versions(self, in_table: bool) -> tuple[str, str]:
        """Return what a result was computed from. One from the table asks nothing of the tar."""
        table = digest(self.table.version)[:16] if self.table else ""
        if in_table:
            return table, ""
        reader = self._reader if scheme(self.url) else None
        offsets = reader.offsets_version if isinstance(reader, RangedReader) else ""
        return table, digest(f"{self._storage.stat(self.url).version}\0{offsets}")[:16]

    def table_has(self, columns: Sequence[Column]) -> bool:
        names = self.table.names if self.table else []
        return bool(names) and all(each in (KEY, URL) or str(each) in names for each in columns)

    def read_ahead(self, columns: Sequence[Column]) -> None:
        """Read the table's columns together with its keys."""
        self._table.read([str(column) for column in columns if column not in (KEY, URL)])

    def keys(self, in_table: bool) -> pa.Array:
        return self._table.keys if in_table else self._tar_keys

    @cached_property
    def sample_of_each_row(self) -> np.ndarray:
        if not self.table_has([]):
            raise self._changed("the table beside it is gone")
        return self._table.sample_of_each_row(self._tar_keys, self.name)

    def checked(self, selection: Selection, in_table: bool) -> Selection:
        """Return a selection by the table's or the tar's rows, if those still have its keys."""
        must_move = selection.in_table and not in_table
        rows = len(self.sample_of_each_row if must_move else self.keys(in_table))
        if rows != selection.rows:
            raise self._changed(f"it holds {rows:,} samples, and held {selection.rows:,}")
        if must_move:
            selection = selection.in_tar(self.sample_of_each_row)
        stored = selection.digest
        if stored != WHOLE and stored != selection.digest_with(self.keys(in_table)):
            raise self._changed("its keys or their order differ")
        return selection

    def read(self, columns: Sequence[Column], rows: np.ndarray, in_table: bool) -> list[Any]:
        """Return an array or a list for each column, in these rows of the table or the tar."""
        values: dict[Column, Any] = {}
        of_table = [each for each in columns if each not in (KEY, URL) and self.table_has([each])]
        if of_table:
            self.read_ahead(of_table)
            in_the_table = rows if in_table else np.argsort(self.sample_of_each_row)[rows]
            values = {each: self._table.column(str(each)).take(in_the_table) for each in of_table}
        if KEY in columns:
            values[KEY] = self.keys(in_table).take(rows)
        if URL in columns:
            values[URL] = pa.repeat(self.name.encode(errors="surrogateescape"), len(rows))
        rest = [each for each in dict.fromkeys(columns) if each not in values]
        if rest:
            values |= zip(rest, self._from_samples(rest, rows), strict=True)
        return [values[each] for each in columns]

    def samples(self, rows: np.ndarray, fields: Sequence[str] | None) -> Iterator[Sample]:
        """Yield raw samples: with all their fields, or with those among `fields`."""
        return self._own_samples(rows, fields)

    def _own_samples(self, rows: np.ndarray, fields: Sequence[str] | None) -> Iterator[Sample]:
        reader = self._reader
        if fields is None and isinstance(reader, RangedReader):  # which streams them from a disk
            reader = reader.whole
        return reader.load(rows.tolist(), fields)

    def names(self) -> list[str]:
        """List the columns that this shard has, as far as its first samples show."""
        names = dict.fromkeys(self.table.names if self.table else [])
        for row in range(min(len(self._offsets), _SAMPLES_DESCRIBED)):
            fields = self._offsets.look_up(row)[1]
            names |= dict.fromkeys(fields)
            if "json" in fields:
                with contextlib.suppress(ValueError):
                    (sample,) = self._own_samples(np.array([row]), ["json"])
                    about = plain_value("json", sample["json"])
                    names |= dict.fromkeys(about if isinstance(about, dict) else [])
        return [*names, str(KEY), str(URL)]

    def _count(self) -> int:
        return len(self._offsets) if self._declared is None else self._declared

    def _changed(self, how: str) -> ShardError:
        return ShardError(
            f"{self.name} has changed since it was selected from: {how}. Select again."
        )

    @property
    def _table(self) -> Table:
        assert self.table is not None
        return self.table

    @cached_property
    def _reader(self) -> ShardReader:
        return self.enter_context(self._reader_for(self._shard))

    @cached_property
    def _offsets(self) -> Offsets | Names:
        return loaded_offsets(self._reader)

    @cached_property
    def _tar_keys(self) -> pa.Array:
        return keys_of(self._offsets)

    def _fields_for(self, columns: list[Column], rows: np.ndarray) -> list[str]:
        """List the fields whose content these columns need."""
        layouts = {tuple(self._offsets.look_up(row)[1]) for row in rows.tolist()}
        places = (locate(column.path, fields) for column in columns for fields in layouts)
        return list({field for field, _ in places if field is not None})

    def _fill_durations(self, durations: list[Any], rows: np.ndarray) -> None:
        """A sample that states none has that of its sound or video."""
        lacking: dict[str, list[int]] = {}  # by the field that has it
        for index in (index for index, duration in enumerate(durations) if duration is None):
            key, fields, _ = self._offsets.look_up(int(rows[index]))
            media = fields_among(fields)
            if len(media) > 1:
                raise ConfigError(
                    f"{describe({'__key__': key, '__url__': self.name})} states no duration, and "
                    f"has {listed(media)}. Name one, as in {media[0]}.duration."
                )
            for field in media:
                lacking.setdefault(field, []).append(index)
        for field, indexes in lacking.items():
            (found,) = self._from_samples([Column((*field.split("."), "duration"))], rows[indexes])
            for index, duration in zip(indexes, found, strict=True):
                durations[index] = duration

    def _from_samples(self, columns: list[Column], rows: np.ndarray) -> list[list[Any]]:
        values = {each: self._sizes(each, rows) for each in columns if each.is_size}
        read = [each for each in columns if not each.is_size]
        needed = self._fields_for(read, rows) if read else []
        samples = self._own_samples(rows, needed) if needed else ({} for _ in rows)
        values |= zip(read, self.decoded(read, samples), strict=True)
        if _DURATION in values:
            self._fill_durations(values[_DURATION], rows)
        return [values[each] for each in columns]

    def _sizes(self, column: Column, rows: np.ndarray) -> list[Any]:
        sizes = []
        for _, fields, extents in map(self._offsets.look_up, rows.tolist()):
            field, path = locate(column.path, fields)
            sizes.append(None if field is None or path else extents[2 * fields.index(field) + 1])
        return sizes

    def decoded(self, columns: list[Column], samples: Iterable[Sample]) -> list[list[Any]]:
        """Return each column's values in some raw samples. A path in a sound or video is a fact."""
        values: list[list[Any]] = [[] for _ in columns]
        unreadable = []
        for sample in samples:
            contents: dict[str, Any] = {}  # by field
            facts: dict[str, Any] = {}
            for column, found in zip(columns, values, strict=True):
                field, path = locate(column.path, sample)
                if field is None:
                    found.append(None)
                    continue
                wants_fact = bool(path and fields_among([field]))
                known = facts if wants_fact else contents
                if field not in known:
                    try:
                        known[field] = plain_value(field, sample[field])
                        if wants_fact and isinstance(known[field], bytes):
                            known[field] = facts_of(field, known[field])
                    except ConfigError:
                        raise
                    except ValueError as error:
                        known[field] = None
                        unreadable.append(f"{sample['__key__']}.{field} ({error})")
                found.append(_follow(known[field], path))
        if unreadable:
            lost = f"{len(unreadable):,} members of {self.name} cannot be decoded"
            log.warning("%s", tidy(f"{lost}, and count as missing. The first: {unreadable[0]}."))
        return values


def loaded_offsets(reader: ShardReader) -> Offsets | Names:
    offsets = reader.offsets()
    if isinstance(offsets, Offsets):
        with offsets:  # its file may be a cache entry, whose room another shard needs
            offsets.load()
    return offsets


def keys_of(offsets: Offsets | Names) -> pa.Array:
    ends, data = offsets.keys()
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)


def _follow(value: Any, path: Sequence[str]) -> Any:
    try:
        value = follow(value, path)
    except KeyError:
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
