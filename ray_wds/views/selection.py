"""What a view takes from one shard, in about a bit per sample, and the hash that names it."""

import functools
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_wds.base.permutation import derive_each
from ray_wds.views.grouping import Rule, as_tuples, label_id, length_classes, split_into_rows
from ray_wds.views.kinds import as_texts

WHOLE = 0  # the digest of a shard that is taken as it is

_LONGEST_HASHED_HERE = 128  # bytes; a longer text would widen every row


class Entries(NamedTuple):
    """A selection, unpacked. An entry is a selected row, or after `repeat` one of its parts."""

    rows: np.ndarray  # in rising order
    parts: np.ndarray  # each one's __part__ and __parts__, in two columns; without `repeat`, none
    rule: Rule | None
    measures: np.ndarray  # for the rule: lengths, or the numbers of labels or shapes
    labels: Sequence[Any]

    def take(self, which: np.ndarray) -> "Entries":
        measures = self.measures[which] if self.rule else self.measures
        return self._replace(rows=self.rows[which], parts=self.parts[which], measures=measures)

    def repeated(self, counts: np.ndarray) -> "Entries":
        """Return each entry so many times. The parts of each row are numbered anew."""
        entries = self.take(np.repeat(np.arange(len(counts)), counts))
        firsts = np.searchsorted(entries.rows, entries.rows, "left")
        stops = np.searchsorted(entries.rows, entries.rows, "right")
        parts = np.arange(len(firsts)) - firsts, stops - firsts
        return entries._replace(parts=np.stack(parts, axis=1))

    def marks(self) -> dict[str, np.ndarray]:
        """Return what the entries' raw samples carry."""
        return dict(zip(("__part__", "__parts__"), self.parts.T, strict=False))


class Selection(NamedTuple):
    """Some rows of a shard. A row is a sample of the tar, or else one of the table beside it.

    View files hold these as lists, so a new field goes last and has a default.
    """

    rows: int
    in_table: bool
    items: int  # the entries, or their groups
    digest: int  # of their keys and of what the rule does with them, in any order
    bits: bytes  # one for each row; empty if all are selected, or none
    rule: Rule | None = None  # that groups or buckets them
    measures: bytes = b""  # of the entries, so that fewer of them can be grouped again
    groups: bytes = b""
    dropped: int = 0  # for being too long
    found: tuple[str, ...] = ()  # the columns that were asked for, by whether any row had them
    missing: tuple[str, ...] = ()
    splits: int = 0  # that it has been through
    versions: tuple[str, str] = ("", "")  # of the table, and of the tar and its offsets if read
    # What only all shards together can tell is wrong. View files leave these two out.
    lacks_end_blocks: bool = False
    notes: Sequence[Any] = ()  # for `Operation.review`, one for each operation
    labels: Sequence[Any] = ()  # of `batch_by`, sorted by their ids
    parts: bytes = b""  # after `repeat`, each entry's row, __part__ and __parts__

    @classmethod
    def whole(cls, rows: int, in_table: bool = False) -> "Selection":
        return cls(rows, in_table, rows, WHOLE, b"")

    @classmethod
    def of(cls, keys: pa.Array, in_table: bool, entries: Entries) -> "Selection":
        """Select among the rows that have these keys, and group them if the rule says so."""
        rule, groups, items = entries.rule, None, len(entries.rows)
        if rule and rule.makes_groups:
            groups, items = rule.group(entries.measures)
        selection = cls(len(keys), in_table, items, WHOLE, b"").holding(entries, groups)
        is_whole = items == len(keys) and not (rule or selection.parts)
        return selection if is_whole else selection._replace(digest=selection.digest_with(keys))

    @classmethod
    def from_list(cls, values: Sequence[Any]) -> "Selection":
        read = cls(*values)
        names = "found", "missing", "versions", "labels"
        tuples = {name: as_tuples(getattr(read, name)) for name in names}
        return read._replace(rule=read.rule and Rule.from_list(read.rule), **tuples)

    def as_list(self) -> list[Any]:
        return [tuple(value) if isinstance(value, Rule) else value for value in self]

    def selected(self) -> np.ndarray:
        """Return the selected rows, in rising order."""
        if not self.bits:
            return np.arange(self.rows if self.items else 0)
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.rows))

    def entries(self) -> Entries:
        rows = self.selected()
        parts = np.empty((len(rows), 0), np.int64)
        if self.parts:
            columns = unpacked(self.parts).reshape(3, -1)
            rows, parts = np.cumsum(columns[0]), columns[1:].T
        return Entries(rows, parts, self.rule, self.measure_of_each(), self.labels)

    def measure_of_each(self) -> np.ndarray:
        return unpacked(self.measures) if self.rule else np.empty(0)

    def group_of_each(self) -> np.ndarray | None:
        return unpacked(self.groups) if self.rule and self.rule.makes_groups else None

    def digest_with(self, keys: pa.Array) -> int:
        """Compute `digest`, given the keys of all rows."""
        entries, groups, rule = self.entries(), self.group_of_each(), self.rule
        hashes = hash_values(keys.take(entries.rows))
        tags = [*entries.parts.T, *([] if groups is None else [groups])]
        if rule and rule.kind == "value":
            ids = pa.array(list(map(label_id, self.labels)), pa.string())
            tags.append(hash_values(ids)[entries.measures])
        elif rule and (groups is None or rule.too_long == "split"):
            of_rule = np.uint64(zlib.crc32(repr((rule.budget, rule.shapes)).encode()))
            tags.append(entries.measures.astype("<f8").view("<u8") ^ of_rule)
        return int(functools.reduce(derive_each, tags, hashes).sum(dtype=np.uint64))

    def in_tar(self, sample_of_row: np.ndarray) -> "Selection":
        """Return the same selection by the tar's numbers, given each table row's."""
        entries, groups = self.entries(), self.group_of_each()
        entries = entries._replace(rows=sample_of_row[entries.rows])
        order = np.argsort(entries.rows, kind="stable")
        moved = self.holding(entries.take(order), None if groups is None else groups[order])
        return moved._replace(in_table=False)

    def holding(self, entries: Entries, groups: np.ndarray | None) -> "Selection":
        """Return it with these entries packed. They must come to the same items."""
        parts = [np.diff(entries.rows, prepend=0), *entries.parts.T]
        return self._replace(
            bits=_bits(entries.rows, self.rows),
            rule=entries.rule,
            measures=packed(entries.measures) if entries.rule else b"",
            groups=b"" if groups is None else packed(groups),
            labels=tuple(entries.labels),
            parts=packed(np.concatenate(parts)) if len(parts) > 1 else b"",
        )


class Items(NamedTuple):
    """What the plan counts in one shard, unpacked for reading.

    An item is a piece, or a group of them. A piece is a sample, or a part or a span of one.
    """

    samples: np.ndarray  # of each piece, by their numbers in the tar
    starts: np.ndarray | None  # of each group among the pieces, and the end of the last
    marks: dict[str, np.ndarray]  # what each piece carries, such as __part__
    by_bucket: np.ndarray | None  # the items in the plan's order, if that is another

    @classmethod
    def of(cls, selection: Selection) -> "Items":
        entries, groups = selection.entries(), selection.group_of_each()
        rule, marks, starts, by_bucket = selection.rule, {}, None, None
        if rule and groups is not None:
            order = np.argsort(groups, kind="stable")
            entries, groups = entries.take(order), groups[order]
            if rule.too_long == "split":
                pieces, groups, marks["__span__"] = split_into_rows(entries.measures, rule.budget)
                entries = entries.take(pieces)
            starts = _narrow(np.concatenate([[0], np.cumsum(np.bincount(groups))]))
        elif rule:
            keys = length_classes(entries.measures) if rule.kind == "length" else entries.measures
            by_bucket = _narrow(np.argsort(_narrow(keys), kind="stable"))
        marks |= {name: _narrow(values) for name, values in entries.marks().items()}
        return cls(_narrow(entries.rows), starts, marks, by_bucket)

    @property
    def nbytes(self) -> int:
        arrays = self.samples, self.starts, *self.marks.values(), self.by_bucket
        return sum(array.nbytes for array in arrays if array is not None)

    def planned(self, item: int) -> slice:
        """Return the pieces of the item that has this number in the plan."""
        return self.pieces(item if self.by_bucket is None else int(self.by_bucket[item]))

    def pieces(self, item: int) -> slice:
        if self.starts is None:
            return slice(item, item + 1)
        return slice(*self.starts[item : item + 2])

    def marks_of(self, pieces: slice) -> list[dict[str, Any]]:
        marks: list[dict[str, Any]] = [{} for _ in range(pieces.start, pieces.stop)]
        for name, values in self.marks.items():
            for own, value in zip(marks, values[pieces].tolist(), strict=True):
                own[name] = tuple(value) if values.ndim > 1 else value
        return marks


def _narrow(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _bits(selected: np.ndarray, rows: int) -> bytes:
    mask = np.zeros(rows, bool)
    mask[selected] = True
    return np.packbits(mask).tobytes() if mask.any() and not mask.all() else b""


def packed(numbers: np.ndarray) -> bytes:
    if numbers.dtype.kind == "f":
        return b"f" + zlib.compress(numbers.astype("<f8").tobytes(), 1)
    return zlib.compress(numbers.astype("<u4").tobytes(), 1)


def unpacked(data: bytes) -> np.ndarray:
    if data.startswith(b"f"):  # as no zlib stream does
        return np.frombuffer(zlib.decompress(data[1:]), "<f8")
    return np.frombuffer(zlib.decompress(data), "<u4").astype(np.int64)


def _fixed_width(texts: pa.Array) -> np.ndarray:
    """Return bytes as a NumPy array whose width is a multiple of 8. A missing one is empty."""
    texts = as_texts(texts).fill_null(b"")
    if (pc.max(pc.binary_length(texts)).as_py() or 0) > _LONGEST_HASHED_HERE:
        texts = pa.array(list(map(_shortened, texts.to_pylist())), pa.large_binary())
    ends = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    lengths = np.diff(ends)
    width = 8 * max(1, -(-int(lengths.max(initial=0)) // 8))
    matrix = np.zeros((len(texts), width), np.uint8)
    if lengths.any():
        data = np.frombuffer(texts.buffers()[2], np.uint8)[ends[0] : ends[-1]]
        matrix[np.arange(width) < lengths[:, None]] = data
    return matrix.view(f"S{width}").reshape(-1)


def hash_values(values: pa.Array, seed: int = 0) -> np.ndarray:
    """Return 64 bits for each value, which depend on nothing but that value and the seed.

    Splits and stored states rely on the result, so it must never change.
    """
    texts = _fixed_width(values)
    words = texts.view("<u8").reshape(len(texts), texts.itemsize // 8)
    hashes = derive_each(seed & ((1 << 64) - 1), words[:, 0])
    for word in words.T[1:]:
        hashes = np.where(word != 0, derive_each(hashes, word), hashes)  # zeros only pad
    return hashes


def _shortened(text: bytes) -> bytes:
    is_long = len(text) > _LONGEST_HASHED_HERE
    return hashlib.blake2b(text, digest_size=32).hexdigest().encode() if is_long else text
