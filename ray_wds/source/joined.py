"""`JoinedReader`: the reader of a shard that has sides.

If all its files can be read in place, a worker reads them. Otherwise whoever fetches puts whole
samples together, so a worker needs neither the network nor the sides.
"""

import contextlib
import copy
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from ray_wds.base.errors import ConfigError, ShardError, printable
from ray_wds.base.locks import Closing, cached_property
from ray_wds.shards.offsets import Offsets
from ray_wds.shards.offsets_file import Names
from ray_wds.shards.ranged import RangedReader
from ray_wds.shards.readers import (
    CachedReader,
    Copy,
    Fields,
    Map,
    NotFetched,
    Samples,
    Shard,
    ShardReader,
)
from ray_wds.shards.shard import OpenTar, Sample
from ray_wds.shards.versions import Version, changed_in_use, version_at
from ray_wds.source.joins import Wanted, lowered, wanted_of_each
from ray_wds.source.sides import Side, Sides, TarKeys
from ray_wds.storage.storage import Storage
from ray_wds.views.columns import loaded_offsets
from ray_wds.views.key_index import ABSENT
from ray_wds.views.side_table import SideTable

LOADED_AT_ONCE = 512  # samples


class Member(Closing):
    """One side's file for one shard. Nothing is opened before it is needed."""

    def __init__(self, side: Side, shard: int, by_range: bool, cancel: threading.Event) -> None:
        self.side, self._shard, self._by_range, self._cancel = side, shard, by_range, cancel

    @cached_property
    def opened(self) -> SideTable | TarKeys:
        return self.side.open(self._shard, self._storage)

    @cached_property
    def names(self) -> dict[str, str]:
        return self.side.names_in(self.opened)

    @cached_property
    def reader(self) -> ShardReader:
        return self.side.reader(self._shard, self._storage, self._by_range)

    @cached_property
    def _storage(self) -> Storage:
        return self.side.listing.storage.cancelled_by(self._cancel)

    def names_among(self, wanted: Wanted) -> dict[str, str]:
        if wanted is None:
            return self.names
        names = self.names.items() if wanted else ()
        return {new: old for new, old in names if new.lower() in wanted}

    def rows(self, keys: Sequence[bytes], shard: str) -> list[int]:
        """Return the row of each of a shard's keys."""
        opened, join = self.opened, self.side.join
        rows = opened.find(keys)
        if ABSENT in rows and join and join.missing != "keep":
            key = printable(keys[rows.index(ABSENT)].decode(errors="surrogateescape"))
            first = f"its first key is {opened.key(0)!r}" if len(opened) else "it is empty"
            raise ShardError(
                f"{opened.name} is missing the key {key!r} of {shard}; {first}. Check that it is "
                "the right side, and that each of its files has the keys of one shard. If it does "
                'leave samples out, pass missing="drop" or "keep".'
            )
        return rows

    def take(self, rows: Sequence[int], fields: Fields, each: Map | None) -> list[Sample]:
        """Read rows. With `each`, ranges are of whole samples, and else they may be of members."""
        opened = self.opened if self.side.join else None
        if isinstance(opened, SideTable):
            return [opened.values(row, fields or ()) for row in rows]
        if opened is not None and opened.tar:
            return [opened.tar.read(row, fields) for row in rows]
        reader = self.reader
        if isinstance(reader, RangedReader) and each:
            return reader.read(reader.fetch(rows, each), rows, fields)
        if isinstance(reader, CachedReader | RangedReader):
            with self._leaving_the_cache():
                return list(reader.load(rows, fields))
        return reader.read(None, rows, fields)

    def sizes(self, rows: Sequence[int], fields: Fields, each: Map | None) -> list[Sample]:
        """As `take`, but with each field's bytes in place of its value."""
        if self.side.has_tables:
            samples = self.take(rows, fields, each)
            return [{name: _size_of(value) for name, value in s.items()} for s in samples]
        samples = []
        for key, names, extents in map(self.offsets.look_up, rows):
            sizes = dict(zip(names, extents[1::2], strict=True))
            wanted = [name for name in names if fields is None or name in fields]
            samples.append({"__key__": key} | {name: sizes[name] for name in wanted})
        return samples

    def hold(self) -> Copy | None:
        """Fetch the file, and ask that it stay in the cache."""
        is_off, claim = self._storage.cache.is_off, None
        if not self.side.has_tables and not is_off:
            with self._leaving_the_cache():
                claim = self.reader.fetch([])
        if self.side.join:
            _ = self.opened
        elif is_off and isinstance(self.reader, CachedReader):
            self.reader.open()
        return claim

    def close(self) -> None:
        if "reader" in vars(self):
            vars(self).pop("reader").close()

    @cached_property
    def offsets(self) -> Offsets | Names:
        with self._leaving_the_cache():
            return loaded_offsets(self.reader)

    @contextlib.contextmanager
    def _leaving_the_cache(self) -> Iterator[None]:
        """Nobody may have one entry open while waiting for another's room."""
        try:
            yield
        finally:
            if not self._storage.cache.is_off:
                self.close()


Take = Callable[[Member, Sequence[int], Fields, Map | None], list[Sample]]


class JoinedReader(ShardReader):
    """Matches by key, so the sides' files may be in any order.

    Args:
        number: The shard's, in its part.
        used: The sides that are worth a look. If the source's own is not, it may still be read.
        ranged: The sides that are read by range.
        in_place: Whether `read` can do without `fetch`.
    """

    may_clash = False
    _is_passed_on = False  # whether another reader has read the files

    def __init__(
        self,
        shard: Shard,
        number: int,
        sides: Sides,
        used: Container[Side],
        ranged: Container[Side],
        in_place: bool = False,
    ) -> None:
        super().__init__(shard)
        self._arguments = shard, number, sides, used, ranged
        self._sides, self._number, self._used, self._in_place = sides, number, used, in_place
        cancel = shard.storage.fetcher.cancel
        self.members = [Member(side, number, side in ranged, cancel) for side in sides.all]

    def offsets(self) -> Offsets | Names:
        """These are of the shard's own tar."""
        return self.members[0].offsets

    def fetch(self, samples: Sequence[int], each: Map = map) -> "Samples | JoinedCopy | None":
        """Without `samples`, fetch the whole files."""
        if self._in_place:
            return None
        if not samples:
            return JoinedCopy(JoinedReader(*self._arguments))
        return dict(zip(samples, self.join(samples, self._sides.wanted, each), strict=True))

    def read(self, fetched: Any, samples: Sequence[int], fields: Fields = None) -> list[Sample]:
        if isinstance(fetched, dict):
            self._is_passed_on = True
            batch = self._from_samples(fetched, samples, fields)
            return [{name: _unshared(value) for name, value in each.items()} for each in batch]
        if not self._in_place:
            raise NotFetched
        return self.join(samples, self._wanted(fields), map)

    def load(self, samples: Sequence[int], fields: Fields = None) -> Iterator[Sample]:
        wanted, each = self._wanted(fields), map if fields is None else None
        for start in range(0, len(samples), LOADED_AT_ONCE):
            yield from self.join(samples[start : start + LOADED_AT_ONCE], wanted, each)

    @property
    def version(self) -> Version | None:
        """A store checks the version with each request, so this is about local files."""
        if self._is_passed_on:
            return None
        files = (version_at(side.url(self._number)) for side in self._sides.all[1:])
        return Version(version_at(self.url), (0, hash(tuple(f[:2] for f in files if f))))

    def tars_in_place(self) -> list[OpenTar]:
        readers = (member.reader for member in self.members if "reader" in vars(member))
        return [tar for reader in readers for tar in reader.tars_in_place()]

    def close(self) -> None:
        for member in self.members:
            member.close()

    def join(
        self,
        numbers: Sequence[int],
        wanted: Sequence[Wanted],
        each: Map | None,
        take: Take = Member.take,
    ) -> list[Sample]:
        """Put samples together from what is `wanted` of each side."""
        own, about = self.members[0], self._about()
        if wanted[0] is None or own.side in self._used or own.names_among(wanted[0]):
            fields = None if wanted[0] is None else sorted(wanted[0])
            samples = [about | sample for sample in take(own, numbers, fields, each)]
        else:
            samples = [about | {"__key__": own.opened.key(number)} for number in numbers]
        return self.add_sides(samples, wanted, each, take)

    def add_sides(
        self, samples: list[Sample], wanted: Sequence[Wanted], each: Map | None, take: Take
    ) -> list[Sample]:
        keys = [sample["__key__"].encode(errors="surrogateescape") for sample in samples]
        for member, its in zip(self.members[1:], wanted[1:], strict=True):
            if member.side not in self._used or its == frozenset():
                continue
            names, rows = member.names_among(its), member.rows(keys, self.name)
            matched = [sample for sample, row in zip(samples, rows, strict=True) if row != ABSENT]
            rows = [row for row in rows if row != ABSENT]
            found = take(member, rows, names.values(), each) if names else [{}] * len(rows)
            for sample, values in zip(matched, found, strict=True):
                if not member.side.has_tables and names and not _is_same(sample, values):
                    raise changed_in_use(member.opened.name)
                for name in member.side.fields or ():
                    sample.pop(name, None)
                for new, old in names.items():
                    if old in values:
                        if new in sample and not self.may_clash:
                            raise self._clash(member, new)
                        sample[new] = values[old]
        return samples

    def sizes(self, samples: Sequence[int]) -> list[Sample]:
        """Return samples with each field's bytes in place of its value, and read no tar."""
        return self.join(samples, self._sides.wanted, None, Member.sizes)

    def hold(self) -> contextlib.ExitStack:
        """Fetch the files in use, and keep them in the cache until the result is closed."""
        with contextlib.ExitStack() as held:
            held.enter_context(self)
            if self.members[0].side not in self._used:
                _ = self.members[0].opened
            for member in self.members:
                if member.side in self._used and (claim := member.hold()):
                    held.enter_context(claim)
            return held.pop_all()

    def _wanted(self, fields: Fields) -> Sequence[Wanted]:
        if fields is None:
            return self._sides.wanted
        return wanted_of_each(self._sides.calls, lowered(fields))

    def _clash(self, member: Member, name: str) -> ConfigError:
        return ConfigError(
            f"Both {member.opened.name} and the samples of {self.name} have {name}. To replace "
            f"theirs, join with fields={list(member.names)}; a dict there gives it another name."
        )


class JoinedCopy(Copy):
    """Holds a joined shard's files, for as long as steps want its samples."""

    def __init__(self, reader: JoinedReader) -> None:
        super().__init__(reader.name)
        self.reader, self._held = reader, reader.hold()

    def close(self) -> None:
        self._held.close()


def _unshared(value: Any) -> Any:
    """A sample may be repeated, and a transform may change a table's list."""
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _size_of(value: Any) -> int | None:
    value = value.encode(errors="replace") if isinstance(value, str) else value
    return len(value) if isinstance(value, bytes) else None


def _is_same(one: Sample, other: Sample) -> bool:
    return bool(one["__key__"].removeprefix("./") == other["__key__"].removeprefix("./"))
