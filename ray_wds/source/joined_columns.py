"""The columns that views see through a join, and the operations that check its keys."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ray_wds.base.errors import ShardError, tidy
from ray_wds.shards.field_values import locate
from ray_wds.shards.readers import Fields, InPlaceReader
from ray_wds.shards.shard import Sample
from ray_wds.source.joined import LOADED_AT_ONCE, JoinedReader, Member, Take
from ray_wds.source.joins import lowered, wanted_of_each
from ray_wds.source.sides import Sides
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import digest, unsigned
from ray_wds.views.columns import KEY, URL, Column, ShardColumns
from ray_wds.views.key_index import ABSENT
from ray_wds.views.operations import Operation, Rows

log = logging.getLogger(__name__)


class JoinedColumns(ShardColumns):
    """Adds the joined fields to a shard's columns. `only` hides fields, but takes no column away.

    Attributes:
        sides: Those that the operation at hand sees.
    """

    sides: Sides

    def __init__(self, number: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._number = number

    def versions(self, in_table: bool) -> tuple[str, str]:
        files = [(side.url(self._number), side.listing.storage) for side in self.sides.all[1:]]
        versions = [f"{unsigned(url)} {storage.stat(url).version}" for url, storage in files]
        table, tar = super().versions(in_table)
        return digest("\0".join([table, *versions]))[:16] if versions else table, tar

    def table_has(self, columns: Sequence[Column]) -> bool:
        """The table's keys will do for a joined column, unless the tar may have to fill a gap."""
        joined = self._joined_fields(columns)
        if joined and any(side.join and side.join.missing == "keep" for side in self.sides.all):
            return False
        return super().table_has([column for column in columns if column not in joined])

    def read_ahead(self, columns: Sequence[Column]) -> None:
        joined = self._joined_fields(columns)
        super().read_ahead([column for column in columns if column not in joined])

    def read(self, columns: Sequence[Column], rows: np.ndarray, in_table: bool) -> list[Any]:
        joined = self._joined_fields(columns)
        own = [column for column in columns if column not in joined]
        values = dict(zip(own, super().read(own, rows, in_table), strict=True))
        if set(own) - {KEY, URL}:
            self._check_empty_sides(rows, in_table)
        decoded = [column for column in joined if not column.is_size]
        if decoded:
            samples = self._joined([joined[each] for each in decoded], rows, in_table, Member.take)
            values |= zip(decoded, self.decoded(decoded, samples), strict=True)
        for column in joined.keys() - decoded:
            samples = self._joined([joined[column]], rows, in_table, Member.sizes)
            values[column] = [sample.get(joined[column]) for sample in samples]
        return [values[column] for column in columns]

    def samples(self, rows: np.ndarray, fields: Sequence[str] | None) -> Iterator[Sample]:
        if not self.sides.calls:
            yield from super().samples(rows, fields)
            return
        with self._joined_reader(self.sides, fields) as reader:
            yield from reader.load(rows.tolist(), fields)

    def names(self) -> list[str]:
        joined = [name for member in self._members[1:] for name in member.names]
        return list(dict.fromkeys([*joined, *super().names()]))

    def is_matched(self, rows: np.ndarray, in_table: bool) -> np.ndarray:
        """Tell for each row whether the last side has its key."""
        keys = self._keys(rows, in_table)
        return np.array(self._members[-1].opened.find(keys)) != ABSENT

    def check_keys(self, rows: np.ndarray) -> None:
        keys = self._keys(rows, in_table=False)
        with self._joined_reader(self.sides, None) as reader:
            for member in reader.members[1:]:
                if member.side in self.sides.used:
                    member.rows(keys, self.name)
            reader.sizes(rows[:1].tolist())  # which shows a name that two sides have

    def kept_matches(self) -> list[tuple[bool, str]]:
        """For each side with missing="keep", tell whether it has any of the tar's keys."""
        found = []
        for member in self._members[1:]:
            join = member.side.join
            is_kept = join and join.missing == "keep" and len(join.among) < 2
            if is_kept and member.side in self.sides.used:
                side = member.opened
                is_matched = max(side.find(self.keys(False).to_pylist()), default=ABSENT) != ABSENT
                example = f"{side.name} begins with {side.key(0)!r}" if len(side) else ""
                found.append((is_matched, example))
        return found

    def _check_empty_sides(self, rows: np.ndarray, in_table: bool) -> None:
        """A file with no rows has no columns either, so its samples would only lack a value."""
        for member in self._members[1:]:
            if not member.side.fields and not len(member.opened):
                member.rows(self._keys(rows[:1], in_table), self.name)

    def _keys(self, rows: np.ndarray, in_table: bool) -> list[bytes]:
        return self.keys(in_table).take(rows).to_pylist()

    @property
    def _members(self) -> list[Member]:
        """Asking these for keys and names leaves nothing open."""
        return self._joined_reader(self.sides, ()).members

    def _joined_reader(self, sides: Sides, fields: Fields) -> JoinedReader:
        """Of the sides that `fields` may be in, it uses those that do have any."""
        own = vars(self).get("_reader")
        if own and not isinstance(own, InPlaceReader) and not self._storage.cache.is_off:
            own.close()  # its entry in the cache may have to make room for a side's
        ranged = [side for side in sides.all if side.has_ranges]
        used = [*sides.used] if fields is None else []
        reader = JoinedReader(self._shard, self._number, sides, used, ranged)
        wanted = wanted_of_each(sides.calls, lowered(fields or ()))
        for member, its in zip(reader.members[1:], wanted[1:], strict=True):
            if its and (member.side.fields or member.names_among(its) or not len(member.opened)):
                used.append(member.side)
        return reader

    def _joined(
        self, fields: list[str], rows: np.ndarray, in_table: bool, take: Take
    ) -> Iterator[Sample]:
        sides = self.sides.without_only()
        wanted = wanted_of_each(sides.calls, lowered(fields))
        with self._joined_reader(sides, fields) as reader:
            reader.may_clash = len(sides.calls) < len(self.sides.calls)
            for start in range(0, len(rows), LOADED_AT_ONCE):
                some = rows[start : start + LOADED_AT_ONCE]
                if in_table:
                    keys = self._keys(some, in_table)
                    bare = [{"__key__": key.decode(errors="surrogateescape")} for key in keys]
                    yield from reader.add_sides(bare, wanted, None, take)
                else:
                    yield from reader.join(some.tolist(), wanted, None, take)

    def _joined_fields(self, columns: Sequence[Column]) -> dict[Column, str]:
        """Return the columns that lie in a joined field, each with that field."""
        columns = [column for column in columns if column not in (KEY, URL)]
        if not columns:
            return {}
        own, *others = self._members
        names = {name for each in others for name in each.side.fields or each.names}
        found = {}
        for column in columns:
            field, path = locate(column.path, names)
            if field is None or (column.is_size and path):
                continue
            is_own = len(path) == len(column.path) and (  # a bare name, as of a key in json
                super().table_has([column]) or len(locate(column.path, own.names)[1]) < len(path)
            )
            if not is_own:
                found[column] = field
        return found


class Matched(Operation):
    """Keeps the samples that a join finds in its side."""

    columns = (KEY,)

    def __str__(self) -> str:
        return ""  # the join shows it

    def identity(self, fetcher: Fetcher) -> str:
        return "matched"

    def apply(self, rows: Rows) -> np.ndarray:
        assert isinstance(rows.shard, JoinedColumns)
        is_matched = rows.shard.is_matched(rows.numbers, rows.in_table)
        if not is_matched.all():
            rows.note = int((~is_matched).sum()), rows.name(int(is_matched.argmin()))
        return is_matched

    def review(self, notes: list[Any], source: str) -> None:
        if notes:
            what = f"{sum(count for count, _ in notes):,} samples are dropped from {source}"
            why = "since the side's file for their shard lacks their keys"
            log.warning("%s", tidy(f"{what}, {why}. The first is {notes[0][1]}."))


class KeyCheck(Operation):
    """Keeps all samples, or raises what reading them would."""

    columns = None

    def __str__(self) -> str:
        return ""

    def identity(self, fetcher: Fetcher) -> str:
        return "key check"

    def apply(self, rows: Rows) -> np.ndarray:
        assert isinstance(rows.shard, JoinedColumns)
        rows.shard.check_keys(rows.numbers)
        rows.note = rows.shard.kept_matches()
        return np.ones(len(rows.numbers), bool)

    def review(self, notes: list[Any], source: str) -> None:
        for of_side in zip(*notes, strict=True):
            example = next((example for _, example in of_side if example), None)
            if example and not any(is_matched for is_matched, _ in of_side):
                raise ShardError(
                    f"No key of a side matches any sample of {source}: {example}. A spreadsheet "
                    "may have dropped leading zeros. Mend the keys, or leave the join out."
                )
