"""`SideTable`: a table whose rows are found by key, and read as Python values.

A node parses a table once, into an entry of its cache that all its processes map:

    Arrow's stream of the rows, two indexes of two parts each, a JSON footer, and its length
"""

import bisect
import io
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.locks import Handle
from ray_wds.storage.cache import Draft
from ray_wds.storage.locations import redact
from ray_wds.storage.patterns import table_format
from ray_wds.storage.storage import Storage
from ray_wds.views.key_index import ABSENT, KeyIndex
from ray_wds.views.kinds import TEXT, as_texts, kind_of, plain
from ray_wds.views.table_formats import LINE, BadQuotes, TableFile, check_rows

MAX_TABLE_BYTES = 16 << 30

_RULES = 2  # raise it when an entry's layout or content changes
_EXTENSION = r"\.[^/]*[A-Za-z][^/]*$"  # from the first dot, as a member's key ends there
_FROM_CELL: dict[str, Callable[[str], Any]] = {"int": int, "float": float}
_FROM_CELL["bool"] = lambda cell: cell.lower() == "true"


class SideTable:
    """Reads the table's entry, and first writes it if need be.

    Args:
        columns: The only ones that are needed, besides `key`.

    Attributes:
        names: All the table's columns.
        kinds: For each column of a CSV, the types that all its cells spell, the narrowest first.
    """

    def __init__(
        self, url: str, storage: Storage, key: str, columns: Collection[str] | None
    ) -> None:
        self.name, self._key = redact(url), key
        if (storage.stat(url).size or 0) > MAX_TABLE_BYTES:
            raise ShardError(
                f"{self.name} is over the limit of {MAX_TABLE_BYTES:,} bytes for a table. Write "
                "one for each shard."
            )
        try:
            entry = _entry(url, storage, key, columns)
        except ConfigError:
            raise
        except (ValueError, pa.ArrowException) as error:
            is_encoding = isinstance(error, UnicodeError) or "UTF8" in str(error)
            advice = "Save it as UTF-8." if is_encoding else ""
            cause = str(error).rstrip(".")
            raise ShardError(
                f"Cannot read the table {self.name}: {cause}. {advice}".strip()
            ) from None
        # Arrow's map keeps no file open, so the entry stays free to be evicted.
        with entry, pa.memory_map(f"/dev/fd/{entry.fd}") as file:
            data = memoryview(file.read_buffer()).cast("B")
        footer = json.loads(bytes(data[-8 - int.from_bytes(data[-8:]) : -8]))
        rows, *indexes = (data[start:end] for start, end in footer["parts"])
        self.names: list[str] = footer["names"]
        self.memory_bytes = len(data) if entry.path == "memory" else 0
        self._index, self._by_name = KeyIndex(*indexes[:2]), KeyIndex(*indexes[2:])
        self.kinds: dict[str, list[str]] = footer["kinds"]
        self._from_cell: dict[str, Callable[[str], Any]] = {}
        batches = list(pa.ipc.open_stream(rows)) if len(rows) else []
        self._batches = [dict(zip(b.schema.names, b.columns, strict=True)) for b in batches]
        self._firsts = list(itertools.accumulate(map(len, batches), initial=0))
        if footer["doubled"]:
            raise self._doubled(footer["doubled"], "the same key")

    def __len__(self) -> int:
        return self._firsts[-1]

    def read_as(self, column: str, kind: str) -> None:
        """Have a CSV's column give the type that it has in the side's other files."""
        if kind not in self.kinds[column]:
            raise ShardError(
                f"The column {column} of {self.name} has a cell that is no {kind}, unlike in the "
                "side's other files. Correct the cell, or take the column as text with "
                f"fields={{'{column}.txt': '{column}'}}."
            )
        self._from_cell[column] = _FROM_CELL[kind]

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """Return each key's row. Failing that, take the row of a file of its name in a folder."""
        rows = self._index.find(keys)
        if not len(self._by_name.words):
            return rows
        for at in [at for at, row in enumerate(rows) if row == ABSENT]:
            found = list(itertools.islice(self._by_name.rows_of(keys[at]), 2))
            if len(found) > 1:
                raise self._doubled(found, f"the name of the sample {keys[at].decode()}")
            rows[at] = found[0] if found else ABSENT
        return rows

    def key(self, row: int) -> Any:
        return self.values(row, [self._key])[self._key]

    def values(self, row: int, names: Collection[str]) -> dict[str, Any]:
        """Return those of these columns that a row has."""
        batch = bisect.bisect_right(self._firsts, row) - 1
        columns, at = self._batches[batch], row - self._firsts[batch]
        if LINE in columns:
            try:
                line = json.loads(columns[LINE][at].as_py())
            except ValueError as error:
                raise ShardError(f"Row {row + 1:,} of {self.name} is bad: {error}.") from None
            return {name: line[name] for name in names if name in line}
        values = {name: columns[name][at].as_py() for name in names}
        for name in self._from_cell.keys() & values.keys():
            values[name] = self._from_cell[name](values[name]) if values[name] else None
        return values

    def _doubled(self, rows: list[int], what: str) -> ShardError:
        one, other = (f"{row + 1:,} ({self.key(row)!r})" for row in rows)
        return ShardError(
            f"The rows {one} and {other} of {self.name} have {what}, and a key that comes twice "
            "has no one meaning. Remove a row, or name another column with key=."
        )


def _entry(url: str, storage: Storage, key: str, columns: Collection[str] | None) -> Handle:
    kind = f"table {_RULES} {key!r} {columns and sorted(columns)}"
    name, cache = f"{storage.entry_name(url, kind)}.table", storage.cache

    def written(has_quotes: bool) -> Handle:
        def chunks() -> Iterator[Any]:
            return _chunks(TableFile(url, storage, key, columns, has_quotes))

        def fill(draft: Draft) -> None:
            for chunk in chunks():
                draft.write(chunk)

        if cache.is_read_only():
            return (None if cache.is_off else cache.open(name)) or Handle.in_memory(chunks())
        return cache.open_or_write(name, 0, True, storage.fetcher.cancel, fill)

    with storage.as_cache_error(url):
        try:
            return written(has_quotes=True)
        except BadQuotes:
            if table_format(url) != "tsv":
                raise
        return written(has_quotes=False)


def _chunks(table: TableFile) -> Iterator[Any]:
    index, by_name, rows, size = KeyIndex(), KeyIndex(), 0, 0
    written, stream = io.BytesIO(), None
    for keys, batch in table.batches():
        check_rows(rows + len(keys))
        _index_keys(plain(keys), table.key, rows, index, by_name)
        stream = stream or pa.ipc.new_stream(written, batch.schema)
        stream.write_batch(batch)
        yield written.getvalue()
        rows, size = rows + len(keys), size + written.tell()
        written.truncate(written.seek(0))
    index.sort()
    by_name.sort()
    parts = [(0, size)]
    for part in (index.words, index.checks, by_name.words, by_name.checks):
        parts.append((size, size + len(part)))
        yield from (part, bytes(-len(part) % 8))
        size += len(part) + -len(part) % 8
    about = {"names": list(table.names), "kinds": table.kinds, "doubled": index.doubled()}
    footer = json.dumps(about | {"parts": parts}).encode()
    yield footer + len(footer).to_bytes(8)


def _index_keys(keys: pa.Array, key: str, first: int, index: KeyIndex, by_name: KeyIndex) -> None:
    """A key may be a file's name, with its extension and its folder."""
    texts = as_texts(keys).fill_null(b"")
    blank = pc.index(pc.binary_length(texts), 0).as_py()
    if blank >= 0:
        raise ValueError(
            f"its row {first + blank + 1:,} has no {key}. Fill it in, or remove the row"
        )
    if kind_of(keys.type) != TEXT or not pc.match_substring(texts, ".").true_count:
        return index.add(texts, first)
    stems = pc.replace_substring_regex(texts, _EXTENSION, "")
    index.add(stems, first)
    if pc.match_substring(stems, "/").true_count:
        names = pc.replace_substring_regex(stems, "^.*/", "")
        by_name.add(pc.if_else(pc.equal(stems, texts), stems, names), first)
