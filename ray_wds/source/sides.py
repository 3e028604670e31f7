"""The files of a joined source: which belongs to each shard, and which of them are needed at all.

The source's own tars count as the first side.
"""

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ray_wds.base.errors import ConfigError, ShardError, listed
from ray_wds.base.locks import cached_property
from ray_wds.shards.field_values import extension_of
from ray_wds.shards.readers import CachedReader, ShardReader, tar_reader
from ray_wds.shards.shard import OpenTar
from ray_wds.source.count_files import INDEX_NAME
from ray_wds.source.joins import (
    KEPT_BYTES,
    Join,
    Only,
    Wanted,
    is_reserved,
    lowered,
    wanted_of_each,
)
from ray_wds.source.listing import Listing
from ray_wds.source.splits import shards_by_name
from ray_wds.source.view_file import StoredCall
from ray_wds.storage.locations import file_name, redact, split_query
from ray_wds.storage.patterns import expand, expand_braces, has_wildcard, table_format
from ray_wds.storage.storage import Storage
from ray_wds.views.columns import keys_of, loaded_offsets
from ray_wds.views.key_index import KeyIndex
from ray_wds.views.side_table import SideTable

FILES_PROBED = 16
_LEAST_BYTES = 64 << 10  # that a file counts for, since a process can map only so many
_LOCKS = 64


class SideListing(Listing):
    """Lists shards or tables. Neither is ever counted."""

    @cached_property
    def has_tables(self) -> bool:
        return all(map(table_format, self.urls))

    @cached_property
    def is_fetched(self) -> bool:
        """One table for all is read before any worker starts, and so is as good as local."""
        return self.is_remote and len(self.urls) > 1 if self.has_tables else super().is_fetched

    @cached_property
    def shard_bytes(self) -> float:
        if not self.has_tables:
            return super().shard_bytes
        return self.storage.stat(self.urls[0]).size or 0 if len(self.urls) > 1 else 0

    def _list(self) -> list[str]:
        if any(file_name(pattern) == INDEX_NAME for pattern in self.patterns):
            return super()._list()
        found = [url for pattern in self.patterns for url in self._expanded(pattern)]
        tables = [url for url in found if table_format(url)]
        if tables and len(tables) < len(found):
            other = next(url for url in found if not table_format(url))
            raise ConfigError(
                f"{self} names tables, such as {redact(tables[0])}, and other files, such as "
                f"{redact(other)}. Narrow the pattern to one kind."
            )
        return tables or super()._list()

    def _expanded(self, pattern: str) -> list[str]:
        """A folder stands for its tars, or if it has none, for its tables."""
        fetcher, (path, query) = self.storage.fetcher, split_query(pattern)
        if table_format(pattern) and not has_wildcard(pattern) and not os.path.isdir(pattern):
            return expand_braces(pattern)  # and spare a store the question whether each is a folder
        try:
            return expand(pattern, fetcher, shards_by_name)
        except ShardError:
            with contextlib.suppress(ShardError):
                inside = expand(f"{path.rstrip('/')}/*{query}", fetcher, shards_by_name)
                if tables := list(filter(table_format, inside)):
                    return tables
            raise


class TarKeys:
    """What a process remembers of a tar. With the cache off, that may be the whole `tar`."""

    def __init__(self, reader: ShardReader, keeps_tar: bool) -> None:
        self.name = reader.name
        self.tar: OpenTar | None = None
        if keeps_tar and isinstance(reader, CachedReader) and reader.storage.cache.is_off:
            self.tar = reader.fetch([]).tar
        if self.tar:
            self.tar.offsets.load()
        offsets = self.tar.offsets if self.tar else loaded_offsets(reader)
        self.keys = keys_of(offsets)
        layouts = {tuple(offsets.look_up(row)[1]) for row in range(len(offsets))}
        self.names = list(dict.fromkeys(itertools.chain.from_iterable(sorted(layouts))))
        self.memory_bytes = 2 * self.keys.nbytes + (self.tar.summary.tar_bytes if self.tar else 0)

    def __len__(self) -> int:
        return len(self.keys)

    def key(self, row: int) -> str:
        return str(self.keys[row].as_py().decode(errors="surrogateescape"))

    def find(self, keys: Sequence[bytes]) -> list[int]:
        return self._index.find(keys)

    @cached_property
    def _index(self) -> KeyIndex:
        index = KeyIndex()
        index.add(self.keys)
        index.sort()
        if rows := index.doubled():
            raise ShardError(
                f"{self.name} has the key {self.key(rows[0])} twice, so either sample could be the "
                "one to join. Unpack the shard and pack it again, which keeps the later."
            )
        return index


class Side:
    """The files that one `join` names, or without one the source's own.

    Args:
        numbers: For each of the source's shards, its file's number in the listing.
        check: Raises if a file is not what a view's file has seen.
    """

    def __init__(
        self,
        listing: Listing,
        join: Join | None,
        numbers: Sequence[int],
        check: Callable[[int, Storage], None] = lambda number, storage: None,
    ) -> None:
        self.listing, self.join, self.numbers, self._check = listing, join, numbers, check
        self.fields = join.fields if join else None
        self.has_tables = isinstance(listing, SideListing) and listing.has_tables
        if join and join.key != "key" and not self.has_tables:
            raise ConfigError(
                f"key= names a table's column, but {listing} is shards. Leave it out."
            )
        self.has_ranges = listing.is_remote and not self.has_tables and not listing.ranges.obstacle
        self._kept: dict[tuple[int, str], SideTable | TarKeys] = {}  # the oldest first
        self._kept_bytes, self._keeping = 0, threading.Lock()
        self._opening = [threading.Lock() for _ in range(_LOCKS)]

    def url(self, shard: int) -> str:
        return self.listing.urls[self.numbers[shard]]

    def reader(self, shard: int, storage: Storage, by_range: bool) -> ShardReader:
        number = self.numbers[shard]
        about = self.listing.shard(number, storage, None)
        return self.listing.ranges.reader(number, about) if by_range else tar_reader(about)

    def open(self, shard: int, storage: Storage | None = None) -> SideTable | TarKeys:
        """Return a shard's table, or its tar's keys. Any thread may, and it may use the network."""
        number, storage = self.numbers[shard], storage or self.listing.storage
        file = number, storage.stat(self.url(shard)).version
        with self._opening[number % _LOCKS]:
            opened = self._kept.get(file)
            if opened is None:
                self._check(number, storage)
                opened = self._read(shard, storage)
                self._keep(file, opened)
        return opened

    def names_in(self, opened: SideTable | TarKeys) -> dict[str, str]:
        """Return the fields that a file gives, each with its name there."""
        if self.fields is None:
            key = self.join.key if self.join and self.has_tables else None
            return {name: name for name in opened.names if name != key and not is_reserved(name)}
        names = {new: old if self.has_tables else old.lower() for new, old in self.fields.items()}
        return {new: old for new, old in names.items() if old in opened.names}

    def _read(self, shard: int, storage: Storage) -> SideTable | TarKeys:
        if self.has_tables:
            return self._typed(self._table(self.url(shard), storage))
        with self.reader(shard, storage, self.has_ranges) as reader:
            return TarKeys(reader, keeps_tar=self.join is not None)

    def _table(self, url: str, storage: Storage) -> SideTable:
        assert self.join is not None
        return SideTable(url, storage, self.join.key, self.fields and list(self.fields.values()))

    def _typed(self, table: SideTable) -> SideTable:
        """A CSV's column has one type in all the side's files. An empty column fits any."""
        for column in table.kinds:
            kinds = table.kinds if len(self.listing.urls) == 1 else self._kinds
            fitting = kinds.get(column, [])
            is_empty = "int" in fitting and "bool" in fitting
            if fitting and not is_empty and not self._is_text(column):
                table.read_as(column, fitting[0])
        return table

    @cached_property
    def _kinds(self) -> dict[str, list[str]]:
        """The types that each column of a CSV spells in all the probed files."""
        common: dict[str, list[str]] = {}
        for number in probed(len(self.listing.urls)):
            table = self._table(self.listing.urls[number], self.listing.storage)
            for column, kinds in table.kinds.items():
                common[column] = [kind for kind in common.get(column, kinds) if kind in kinds]
        return common

    def _is_text(self, column: str) -> bool:
        names = [new for new, old in (self.fields or {}).items() if old == column] or [column]
        return any(extension_of(name)[0] in ("txt", "text", "transcript") for name in names)

    def _keep(self, file: tuple[int, str], opened: SideTable | TarKeys) -> None:
        with self._keeping:
            self._kept_bytes += _LEAST_BYTES + opened.memory_bytes
            while self._kept and self._kept_bytes > KEPT_BYTES:
                oldest = self._kept.pop(next(iter(self._kept)))
                self._kept_bytes -= _LEAST_BYTES + oldest.memory_bytes
            self._kept[file] = opened


class Sides:
    """A part's calls of `join` and `only`, with the source's own side and one for each join."""

    def __init__(self, calls: Sequence[Join | Only], sides: Sequence[Side]) -> None:
        self.calls, self.all = calls, sides
        self.wanted = wanted_of_each(calls, None)

    def before(self, operation: int) -> "Sides":
        """Return what one of a view's operations sees."""
        calls = [call for call in self.calls if call.after <= operation]
        return Sides(calls, self.all[: 1 + sum(isinstance(call, Join) for call in calls)])

    def without_only(self) -> "Sides":
        return Sides([call for call in self.calls if isinstance(call, Join)], self.all)

    @property
    def identity(self) -> str:
        """What they do to samples, given the same files."""
        return repr([call.identity for call in self.calls])

    @cached_property
    def used(self) -> list[Side]:
        """Those that give a wanted field. A first table is then ready, for forks to inherit."""
        used = [side for side, names in self._given.items() if names is None or names]
        for side in used:
            side.listing.check_present()
            if side.has_tables:
                side.open(0)
        return used

    @property
    def named(self) -> tuple[str, ...]:
        """The fields that the last `only` names."""
        last = [call.fields for call in self.calls if isinstance(call, Only)][-1:]
        return tuple(name for names in last for name in names if not is_reserved(name))

    @property
    def found(self) -> set[str]:
        """Those of `named` that the first shards have, or that a later join replaces."""
        replaced = lowered(name for side in self.all for name in side.fields or ())
        found = {name for names in self._given.values() for name in names or ()}
        return found if isinstance(self.calls[-1], Only) else found | replaced

    @cached_property
    def _given(self) -> dict[Side, Wanted]:
        """Look into a few shards for the wanted fields of each side, unless `fields` tells them."""
        given: dict[Side, Wanted] = {}
        unsure: dict[Side, frozenset[str]] = {}
        for side, wanted in zip(self.all, self.wanted, strict=True):
            given[side] = wanted
            if side.fields and wanted != frozenset():
                self._check_fields(side)
            elif wanted:
                given[side], unsure[side] = frozenset(), wanted
        for shard in probed(len(self.all[0].numbers)) if unsure else ():
            has_rows = True
            for side, wanted in unsure.items():
                opened = side.open(shard)
                given[side] = wanted & lowered([*side.names_in(opened), *(given[side] or ())])
                has_rows &= len(opened) > 0
            found = {name for names in given.values() for name in names or ()}
            if has_rows and all(wanted <= found for wanted in unsure.values()):
                break
        return given

    def _check_fields(self, side: Side) -> None:
        lacking, names = dict(side.fields or {}), list[str]()
        for shard in probed(len(side.numbers)):
            opened = side.open(shard)
            names = opened.names or names
            lacking = {new: old for new, old in lacking.items() if new not in side.names_in(opened)}
            if not lacking:
                return
        raise ConfigError(
            f"fields= names {listed(lacking.values())}, which {side.listing} lacks. It has "
            f"{listed(names, 40)}."
        )

    def names(self) -> list[str]:
        """List the fields of the first shard, for a message."""
        sides = (side.names_in(side.open(0)) for side in self.all)
        return list(dict.fromkeys(itertools.chain.from_iterable(sides)))


def sides_of(
    own: Listing,
    stored: Sequence[StoredCall],
    calls: Sequence[Join | Only],
    options: dict[str, Any],
    urls_of: Callable[[tuple[str, ...]], list[str]],
) -> Sides:
    """Find the files of the calls in a view's file, and of those after it."""

    def listing(join: Join, listed: Callable[[], list[str]] | None = None) -> SideListing:
        its = options | {"counts": True} | join.options
        storage = Storage.of(its, own.storage.fetcher.session)
        return SideListing(join.patterns, its["counts"], storage, listed, is_whole=False)

    sides = [Side(own, None, range(len(own.urls)))]
    for call, files, numbers in stored:
        if isinstance(call, Join):
            sides.append(Side(listing(call, files.urls.copy), call, numbers, files.check))
    for call in calls:
        if isinstance(call, Join):
            among = [url for patterns in call.among for url in urls_of(patterns)]
            side = listing(call)
            sides.append(Side(side, call, _paired(own, among or own.urls, side)))
    return Sides([*(each.call for each in stored), *calls], sides)


def probed(files: int) -> list[int]:
    """Choose a few files that are spread over all."""
    return sorted({turn * files // FILES_PROBED for turn in range(FILES_PROBED)})


def _paired(own: Listing, among: Sequence[str], side: SideListing) -> list[int]:
    """Return the number of each shard's file. `among` are the shards of all the source's parts."""
    if side.has_tables and len(side.urls) == 1:
        return [0] * len(own.urls)
    shards = list(dict.fromkeys(among))
    if len(shards) != len(side.urls):
        raise ConfigError(
            f"{side} does not match {own}: it has {len(side.urls):,} files for {len(shards):,} "
            "shards. A side needs a file for each shard, or else is one table for all: "
            ".parquet, .jsonl, .json, .csv or .tsv."
        )
    stems = [set(map(_stem, urls)) for urls in (shards, side.urls)]
    has_same_names = stems[0] == stems[1] and len(stems[0]) == len(shards)

    def order(url: str) -> list[Any]:
        """Namesakes go together from any folders, and 10 comes after 9."""
        text = _stem(url) if has_same_names else redact(url)
        return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"(\d+)", text))]

    numbers = sorted(range(len(shards)), key=lambda number: order(side.urls[number]))
    number_of = dict(zip(sorted(shards, key=order), numbers, strict=True))
    return [number_of[url] for url in own.urls]


def _stem(url: str) -> str:
    """Return a file's name without its endings, which begin with a letter."""
    return re.sub(r"(\.[A-Za-z]\w*)+$", "", file_name(url))
