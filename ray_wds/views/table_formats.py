"""Reads a side's table a few megabytes at a time: Parquet, JSON lines, CSV or TSV.

Text stays as it was written. A line of JSON is kept whole, and parsed when its row is read. A CSV's
cells stay text here, and the pass notes which of its columns spell numbers or switches throughout.
"""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from ray_wds.base.errors import ConfigError, listed
from ray_wds.shards.compression import decompressed
from ray_wds.storage.locations import redact
from ray_wds.storage.patterns import table_format
from ray_wds.storage.storage import Storage
from ray_wds.views.key_index import MAX_ROWS
from ray_wds.views.kinds import NUMBER, TEXT, array_of
from ray_wds.views.tables import open_parquet

LINE = "__line__"  # the column that holds lines of JSON

_BLOCK_BYTES = 2 << 20
_BLOCK_ROWS = 1 << 14
_MAX_ROW_BYTES = 64 << 20
# The first row, after any "sep=;" that is meant for Excel.
_HEADER = re.compile(rb'(?:sep=.[\r\n])?[\r\n]*((?:(?<![^,;\t\r\n])"(?:[^"]|"")*+"|[^\r\n])*+)')
_WHOLE = r"-?(0|[1-9]\d*)"
_CELLS = {  # the narrowest first
    "int": _WHOLE,
    "float": _WHOLE + r"(\.\d+)?([eE][-+]?\d+)?",
    "bool": "true|false|True|False|TRUE|FALSE",
}
# Whole rows. A quote is plain text within a cell, or else encloses one.
_ROWS = rb'(?:(?:[^"\r\n]++|(?<=[^%b\r\n])"|"(?:[^"]++|"")*+"(?=[%b\r\n]))*+[\r\n])*+'


class BadQuotes(ValueError):
    """A cell begins with a quote, and does not end with one."""


@dataclass
class TableFile:
    """One pass over a table. What is wrong with it is a `ValueError`, or one of Arrow's errors."""

    url: str
    storage: Storage
    key: str
    columns: Collection[str] | None  # the only ones that are needed, besides `key`
    has_quotes: bool  # whether quotes may enclose a cell. In many a TSV they are only text
    # Known after the last batch: all its columns, and for a CSV's, which of `_CELLS` they fit.
    names: dict[str, None] = field(default_factory=dict)
    kinds: dict[str, list[str]] = field(default_factory=dict)

    def batches(self) -> Iterator[tuple[pa.Array, pa.RecordBatch]]:
        """Yield some rows' keys, and their values."""
        readers = {"parquet": self._parquet, "csv": self._cells, "tsv": self._cells}
        try:
            yield from readers.get(str(table_format(self.url)), self._lines)()
        except (OSError, csv.Error) as error:  # Arrow's OSError is damage, and not the cache's
            raise ValueError(error) from None

    def _parquet(self) -> Iterator[tuple[pa.Array, pa.RecordBatch]]:
        stat, fetcher = self.storage.stat(self.url), self.storage.fetcher
        file = open_parquet(self.url, stat, fetcher, buffer_size=_BLOCK_BYTES)
        check_rows(file.metadata.num_rows)
        if file.metadata.num_rows:
            wanted = self._wanted(file.schema_arrow.names)
            for batch in file.iter_batches(_BLOCK_ROWS, columns=wanted, use_threads=False):
                yield batch[self.key], batch

    def _wanted(self, names: list[str]) -> list[str]:
        self.names = dict.fromkeys(filter(None, names))
        for name in self.names:
            if names.count(name) > 1:
                raise ValueError(f"it has two columns called {name}. Rename one")
        self._check_key()
        for name in set(self.columns or ()) - set(names):
            raise ConfigError(
                f"fields= names {name}, which {redact(self.url)} lacks. It has {listed(names, 40)}."
            )
        return [n for n in self.names if self.columns is None or n in (self.key, *self.columns)]

    def _check_key(self) -> None:
        if self.key not in self.names:
            raise ConfigError(
                f"{redact(self.url)} has no column {self.key!r}. Name its column of keys with "
                f"key=, from: {listed(self.names, 20)}."
            )

    def _text(self) -> Iterator[bytes]:
        """Yield UTF-8 with no byte order mark, and with a line break at its end."""
        stat = self.storage.stat(self.url)
        chunks = decompressed(self.storage.fetcher.chunks(self.url, stat))
        head = _head(chunks)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            yield from map(str.encode, codecs.iterdecode(itertools.chain([head], chunks), "utf-16"))
        else:
            yield head.removeprefix(codecs.BOM_UTF8)
            yield from chunks
        yield b"\n"

    def _lines(self) -> Iterator[tuple[pa.Array, pa.RecordBatch]]:
        lines_before = 0
        for block in _blocks(self._text(), rows=None):
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
            buffers = [None, pa.py_buffer(np.append(0, ends)), pa.py_buffer(block)]
            lines = pa.Array.from_buffers(pa.large_binary(), len(ends), buffers)
            lines = lines.filter(pc.match_substring_regex(lines, r"\S"))
            keys = self._keys_by_arrow(block, len(lines)) or self._keys(block, lines_before)
            lines_before += len(ends)
            if len(lines):
                self._check_key()
                yield keys, pa.record_batch({LINE: lines})

    def _keys_by_arrow(self, block: bytes, rows: int) -> pa.Array | None:
        """This is several times quicker than Python, but needs one type for each column."""
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        for kind in (pa.string(), pa.int64()):
            parsing = pyarrow.json.ParseOptions(pa.schema({self.key: kind}))
            try:
                table = pyarrow.json.read_json(pa.BufferReader(block), whole, parsing)
            except pa.ArrowException:
                continue
            if len(table) == rows and not table[self.key].null_count:
                self.names |= dict.fromkeys(table.column_names)
                return table[self.key].combine_chunks()
        return None

    def _keys(self, block: bytes, lines_before: int) -> pa.Array:
        keys = []
        for number, line in enumerate(block.split(b"\n"), lines_before + 1):
            if line.strip():
                row = _json_object(line, number)
                self.names |= dict.fromkeys(row)
                keys.append(row.get(self.key))
        return array_of(keys, {NUMBER, TEXT})

    def _cells(self) -> Iterator[tuple[pa.Array, pa.RecordBatch]]:
        chunks = self._text()
        separator, names, rest = self._header(_head(chunks))
        if not names:
            return
        wanted = self._wanted(names)
        self.kinds = {name: list(_CELLS) for name in wanted if name != self.key}
        names = [name or f"__{number}__" for number, name in enumerate(names)]
        parsing = pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if self.has_quotes else False,
            newlines_in_values=self.has_quotes,
            invalid_row_handler=lambda row: "error" if row.text.strip(f" {separator}") else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
        )
        rows = re.compile(_ROWS % ((separator.encode(),) * 2)) if self.has_quotes else None
        for block in _blocks(itertools.chain([rest], chunks), rows):
            reading = pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 1, column_names=names
            )
            table = pyarrow.csv.read_csv(pa.BufferReader(block), reading, parsing, converting)
            for batch in map(self._without_blank_rows, table.to_batches()):
                for name, kinds in self.kinds.items():
                    kinds[:] = [kind for kind in kinds if _all_spell(kind, batch[name])]
                yield pc.ascii_trim_whitespace(batch[self.key]), batch

    def _header(self, head: bytes) -> tuple[str, list[str], bytes]:
        """Return the separator, the columns and what follows. Many countries' CSV has ";"."""
        header = _HEADER.match(head)
        assert header is not None
        found = []
        for each in "\t" if table_format(self.url) == "tsv" else ",;\t":
            rows = csv.reader(io.StringIO(header[1].decode(), newline=""), delimiter=each)
            found.append((each, [name.strip() for name in next(rows, [])]))
        separator, names = next((each for each in found if self.key in each[1]), found[0])
        return separator, names, head[header.end() :]

    def _without_blank_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        is_filled = pc.not_equal(batch[self.key], "")
        if is_filled.false_count:
            for column in batch.columns:
                is_filled = pc.or_(is_filled, pc.not_equal(column, ""))
            return batch.filter(is_filled)
        return batch


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"it is over the limit of {MAX_ROWS:,} rows. Write one for each shard")


def _all_spell(kind: str, cells: pa.Array) -> bool:
    return not pc.match_substring_regex(cells, f"^({_CELLS[kind]})?$").false_count


def _head(chunks: Iterator[bytes]) -> bytes:
    head = b""
    while len(head) < _BLOCK_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head


def _json_object(line: bytes, number: int) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError as error:
        row = error
    if not isinstance(row, dict):
        cause = f" ({row})" if isinstance(row, ValueError) else ""
        raise ValueError(f"line {number:,} is no JSON object{cause}. Write one on each line")
    return row


def _blocks(chunks: Iterator[bytes], rows: re.Pattern[bytes] | None) -> Iterator[bytes]:
    """Cut text after whole lines, or after whole `rows` if quotes may enclose a line break."""
    text = b""
    for chunk in itertools.chain(chunks, [None]):
        text += chunk or b""
        if chunk is not None and len(text) < _BLOCK_BYTES:
            continue
        whole = rows.match(text) if rows and b'"' in text else None
        end = whole.end() if whole else text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1
        if end:
            yield text[:end]
        text = text[end:]
        if text and (chunk is None or len(text) > _MAX_ROW_BYTES):
            row = f"the row that begins with {text[:60].decode(errors='replace')!r}"
            if whole:
                raise BadQuotes(
                    f"in {row}, a cell opens with a quote and does not end with one. Enclose such "
                    'a cell in quotes, and write "" for each quote within it'
                )
            raise ValueError(f"{row} is over the limit of {_MAX_ROW_BYTES:,} bytes")
