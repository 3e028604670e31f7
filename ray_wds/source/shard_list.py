"""`ShardList`: all of a source's shards in one flat list, each with its items.

`+` and `Mix` join lists. A shard goes by its number in the list, which keeps what it knows in
arrays, since there may be a million shards. An item is a sample or a part of one, or in a grouped
view a list of those from one shard.

Views load pyarrow, so they are imported only once a part has one.
"""

import bisect
import contextlib
import itertools
import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import getsize
from typing import TYPE_CHECKING, Any

import numpy as np

from ray_wds.base.errors import ConfigError, listed, shortened
from ray_wds.base.locks import cached_property
from ray_wds.base.permutation import derive
from ray_wds.plan.buckets import Buckets
from ray_wds.plan.planner import Step
from ray_wds.shards.readers import TarReader, tar_reader
from ray_wds.shards.versions import version_at
from ray_wds.source.content import ContentSampler
from ray_wds.source.joins import Join, Only
from ray_wds.source.listing import Listing
from ray_wds.storage.locations import digest, file_name, is_view_file, redact
from ray_wds.storage.storage import Storage
from ray_wds.storage.store import Session

if TYPE_CHECKING:
    from ray_wds.source.sides import Side, Sides
    from ray_wds.source.view import View
    from ray_wds.views.buckets import Sorting
    from ray_wds.views.grouping import Rule
    from ray_wds.views.operations import Operation
    from ray_wds.views.selection import Items, Selection

_UNPACKED_BUDGET_BYTES = 512 << 20


@dataclass(frozen=True, eq=False)
class Part:
    """A stretch of the list: what one `DataSource(...)` names, and the operations on that."""

    patterns: tuple[str, ...]  # or one view file
    options: dict[str, Any]
    operations: tuple["Operation", ...] = ()
    label: str | None = None  # its source's name in a mixture
    joins: tuple[Join | Only, ...] = ()
    session: Session = field(default_factory=Session)  # not pickled: another job has its own

    @cached_property
    def listing(self) -> Listing:
        listed = (lambda: self.view.file.shards.urls) if is_view_file(self.patterns[0]) else None
        storage, counts = Storage.of(self.options, self.session), self.options["counts"]
        return Listing(self.patterns, counts, storage, listed, is_whole=not self.operations)

    @cached_property
    def view(self) -> "View":
        from ray_wds.source.view import View

        return View(self.listing, self.operations, lambda: self.sides)

    @cached_property
    def sides(self) -> "Sides | None":
        """What `join` and `only` have made of it, if anything."""
        stored = self.view.file.calls if self.listing.is_view_file else []
        if not (stored or self.joins):
            return None
        from ray_wds.source.sides import sides_of

        def urls_of(patterns: tuple[str, ...]) -> list[str]:
            other = Part(patterns, self.options, session=self.session)
            return (self if patterns == self.patterns else other).listing.urls

        return sides_of(self.listing, stored, self.joins, self.options, urls_of)

    def check_keys(self, may_fetch: bool) -> None:
        """Raise now what reading the joins would raise later, if that costs no download.

        With `may_fetch` it may cost tables and offsets, but still no tar.
        """
        sides = self.sides if any(isinstance(call, Join) for call in self.joins) else None
        if sides is None:
            return
        for side in [sides.all[0], *sides.used]:
            if side.listing.is_fetched and not (may_fetch and (side.has_tables or side.has_ranges)):
                return
        _ = self._has_sound_keys

    @cached_property
    def _has_sound_keys(self) -> bool:
        """As a view, the check is shared among ranks, and kept in the cache."""
        from ray_wds.source.joined_columns import KeyCheck
        from ray_wds.source.view import View

        check = KeyCheck()
        selections = View(self.listing, [*self.operations, check], lambda: self.sides).selections
        if all(each.items or not each.rows for each in selections):  # or some were not looked at
            check.review([each.notes[-1][1] for each in selections if each.items], str(self))
        return True

    @property
    def is_whole(self) -> bool:
        return not self.operations and not self.listing.is_view_file

    @property
    def rule(self) -> "Rule | None":
        return None if self.is_whole else self.view.rule

    @property
    def calls(self) -> str:
        calls = [(call.after, str(call)) for call in self.joins]
        calls += enumerate(map(str, self.operations))
        return "".join(f".{call}" for _, call in sorted(calls, key=lambda each: each[0]) if call)

    def __str__(self) -> str:
        return f"DataSource({'::'.join(map(redact, self.patterns))!r}){self.calls}"


class ShardList:
    """Nothing is read before it is needed.

    Args:
        by_source: Whether each source of a mixture is a bucket, unless it has its own.

    Attributes:
        is_whole: Whether it takes all samples as they are, so that an item's number is a sample's.
    """

    def __init__(self, parts: Sequence[Part], by_source: bool = False) -> None:
        self._by_source = by_source
        self.parts, self.listings = parts, [part.listing for part in parts]
        self.storage = self.listings[0].storage
        self.is_whole = all(part.is_whole for part in parts)
        self._unpacked: dict[int, Items] = {}  # the oldest first
        self._unpacked_bytes = 0
        self._unpacking = threading.Lock()

    def __str__(self) -> str:
        return shortened(" + ".join(f"{part.listing}{part.calls}" for part in self.parts), 300)

    @cached_property
    def urls(self) -> list[str]:
        return list(itertools.chain.from_iterable(each.urls for each in self.listings))

    @cached_property
    def counts(self) -> np.ndarray:
        """The items of each shard."""
        if self.is_whole:
            counts = self.sample_counts
        else:
            counts = np.array([selection.items for selection in self.selections], np.int64)
        if not self.is_whole and not counts.any():
            rows = sum(selection.rows for selection in self.selections)
            hint = " A key is a member's name up to its first dot." if "keys=" in str(self) else ""
            raise ConfigError(f"{self} selects none of the {rows:,} samples.{hint}")
        for part in self.parts:
            part.check_keys(may_fetch=False)
        return counts

    @property
    def sample_counts(self) -> np.ndarray:
        """The samples of each shard, selected or not."""
        return np.concatenate([each.counts for each in self.listings])

    @cached_property
    def selections(self) -> list["Selection"]:
        from ray_wds.source.view import selections_of

        return selections_of([part.view for part in self.parts], str(self))

    @cached_property
    def is_fetched(self) -> bool:
        """Whether any shards go through the cache, because they are remote or compressed."""
        return any(each.is_fetched for each in self.listings)

    @property
    def files_per_shard(self) -> int:
        """The most tars and tables that one shard's samples come from."""
        return max(len(part.sides.all) if part.sides else 1 for part in self.parts)

    @cached_property
    def is_grouped(self) -> bool:
        kinds = {bool(part.rule and part.rule.makes_groups) for part in self.parts}
        if len(kinds) > 1:
            raise ConfigError(f"{self} joins groups with single samples. Group all parts, or none.")
        return kinds.pop()

    @property
    def item_name(self) -> str:
        """The word for what the source's length and batch sizes count."""
        return "group" if self.is_grouped else "sample"

    @property
    def is_scattered(self) -> bool:
        """Whether the samples of a group lie all over their shard, as those of a bucket do."""
        return any(part.rule and part.rule.kind == "bucket" for part in self.parts)

    @property
    def has_parts(self) -> bool:
        """Whether it has been through `repeat`."""
        return not self.is_whole and any(each.parts for each in self.selections)

    @cached_property
    def has_buckets(self) -> bool:
        return self._by_source or any(p.rule and not p.rule.makes_groups for p in self.parts)

    @property
    def has_budget(self) -> bool:
        """Whether the sizes of all steps follow from lengths, so that no batch size is needed."""
        return all(part.rule and part.rule.kind == "length" for part in self.parts)

    @cached_property
    def buckets(self) -> Buckets | None:
        if not self.has_buckets:
            return None
        from ray_wds.views.buckets import buckets_of

        return buckets_of(self._sortings, self.selections)

    @cached_property
    def samples_per_item(self) -> float:
        if not self.is_grouped:
            return 1
        return sum(len(each.entries().rows) for each in self.selections) / int(self.counts.sum())

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the shards' file names and of what is selected. It stays when they move."""
        of_shards = self._digest_with(self.counts)
        digests = [] if self.is_whole else [selection.digest for selection in self.selections]
        digests += [1] if self._by_source else []
        if not any(digests):
            return of_shards
        return digest(of_shards + np.array(digests, "<u8").tobytes().hex())[:16]

    @cached_property
    def names_fingerprint(self) -> str:
        """The same without the counts, which may cost a scan."""
        return self._digest_with(np.zeros(0))

    @cached_property
    def content(self) -> ContentSampler:
        """What tells these shards from others that have the same fingerprint."""
        sides = [ContentSampler(urls, its[0].listing.storage, str) for its, urls in self._joins]
        return ContentSampler(self.urls, self.storage, self._digest_of_sizes, sides)

    def check_present(self) -> None:
        for each in self.listings:
            each.check_present()
        self.check_sides()

    def check_sides(self) -> None:
        """Get the sides ready, and refuse a name in `only` that no part has."""
        joined = [part.sides for part in self.parts if part.sides]
        found = {name for sides in joined for name in sides.found}
        for sides in joined:
            _ = sides.used
            for name in sides.named:
                if name.lower() not in found:
                    raise ConfigError(
                        f"No sample in the first shards of {self} has the field {name}. "
                        f"They have {listed(sides.names(), 40)}."
                    )

    def check_ends(self) -> None:
        for each in self.listings:
            each.check_ends()

    def vouch(self) -> None:
        """Accept shards that lack end blocks, since an earlier run has counted the same."""
        for each in self.listings:
            each.is_vouched_for = True

    def locate(self, shard: int) -> tuple[Part, int]:
        """Return the part that has a shard, and the shard's number there."""
        index = bisect.bisect_right(self._firsts, shard) - 1
        return self.parts[index], shard - self._firsts[index]

    def tar_reader(self, shard: int, storage: Storage | None = None) -> TarReader:
        part, number = self.locate(shard)
        return tar_reader(part.listing.shard(number, storage or part.listing.storage, part.label))

    def item_bytes(self, shard: int) -> float:
        """Estimate the size of one of a shard's items."""
        part, number = self.locate(shard)
        size = part.listing.sample_bytes_in(number)
        if part.sides:
            own, count = part.sides.all[0], max(1, part.listing.counts[number])
            sides = (s.listing.shard_bytes / count for s in part.sides.used if s is not own)
            size = sum(sides, size if own in part.sides.used else 1)
        return size * self.samples_per_item

    def items(self, shard: int) -> "Items":
        """Return which samples a shard's items are. This may fetch the shard and its table."""
        items = self._unpacked.get(shard)
        if items is not None:
            return items
        from ray_wds.views.selection import Items

        part, number = self.locate(shard)
        items = Items.of(part.view.in_tar(number))
        with self._unpacking:
            if self._unpacked.setdefault(shard, items) is items:
                self._unpacked_bytes += items.nbytes
            while self._unpacked_bytes > _UNPACKED_BUDGET_BYTES and len(self._unpacked) > 1:
                oldest = self._unpacked.pop(next(iter(self._unpacked)))
                self._unpacked_bytes -= oldest.nbytes
        return items

    def samples_of(self, shard: int, item: int) -> list[int]:
        """Return the samples of the item that has this number in the plan."""
        if self.is_whole:
            return [item]
        items = self.items(shard)
        return items.samples[items.planned(item)].tolist()

    def pieces(self, shard: int, items: range) -> list[list[tuple[int, dict[str, Any]]]]:
        """Return the samples of some items, by the source's own order, with what each carries."""
        names = [dict[str, Any]()] * len(items)
        if self.has_buckets:
            (part, number), sorting = self.locate(shard), self._sortings[shard]
            buckets = sorting.numbers(part.view.in_tar(number))[items]
            names = [{"__bucket__": sorting.names[bucket]} for bucket in buckets]
        if self.is_whole:
            return [[pair] for pair in zip(items, names, strict=True)]
        own, groups = self.items(shard), []
        for pieces, name in zip(map(own.pieces, items), names, strict=True):
            marks = [each | name for each in own.marks_of(pieces)]
            groups.append(list(zip(own.samples[pieces].tolist(), marks, strict=True)))
        return groups

    def resolved(self, step: Step) -> Step:
        """Turn a step's items into samples. The main process does, since a table may be fetched."""
        if self.is_whole:
            return step
        items = {shard: self.items(shard) for shard in dict.fromkeys(step.shards)}
        places = zip(map(items.__getitem__, step.shards), step.samples, strict=True)
        pieces = [(own, own.planned(item)) for own, item in places]
        groups = [own.samples[each].tolist() for own, each in pieces]
        step = step._replace(samples=list(itertools.chain.from_iterable(groups)))
        if self.is_grouped:
            sizes = list(map(len, groups))
            rows = [(row, i) for row, size in enumerate(sizes) for i in range(size)]
            step = step._replace(
                shards=[step.shards[row] for row, _ in rows],
                seeds=[derive(step.seeds[row], i) for row, i in rows],
                marks=step.marks and [step.marks[row] for row, _ in rows],
                groups=sizes,
            )
        if any(own.marks for own in items.values()):
            marks = [of_piece for own, each in pieces for of_piece in own.marks_of(each)]
            marks = list(map(operator.or_, marks, step.marks)) if step.marks else marks
            step = step._replace(marks=marks)
        return step

    @cached_property
    def _sortings(self) -> list["Sorting"]:
        """How each shard's items fall into buckets. No bucket spans two sources of a mixture."""
        from ray_wds.views.buckets import Sorting

        _ = self.counts  # which refuses an empty view
        sortings: list[Sorting] = []
        for label, run in itertools.groupby(self.parts, lambda part: part.label):
            parts = list(run)
            rules = {p.rule if p.rule and not p.rule.makes_groups else None for p in parts}
            if len(rules) > 1:
                raise ConfigError(
                    f"{self} joins parts that are batched in different ways. Batch the sum "
                    "instead, or give them to a Mix."
                )
            own = slice(len(sortings), len(sortings) + sum(len(p.listing.urls) for p in parts))
            rule, selections, urls = rules.pop(), self.selections[own], self.urls[own]
            sorting = Sorting.of(rule, selections, urls) if rule else Sorting.whole(label)
            sortings += [sorting] * len(urls)
        return sortings

    @cached_property
    def _firsts(self) -> list[int]:
        sizes = (len(each.urls) for each in self.listings[:-1])
        return list(itertools.accumulate(sizes, initial=0))

    @cached_property
    def _joins(self) -> list[tuple[list["Side"], list[str]]]:
        """The parts' first sides and the files of those, then their second sides, and so on."""
        levels = itertools.zip_longest(*(part.sides.all[1:] for part in self.parts if part.sides))
        joins = [list(filter(None, level)) for level in levels]
        files = ([s.url(n) for s in sides for n in range(len(s.numbers))] for sides in joins)
        return [(its, list(dict.fromkeys(urls))) for its, urls in zip(joins, files, strict=True)]

    def _digest_with(self, counts: np.ndarray) -> str:
        names = digest("\0".join(map(file_name, self.urls)))
        for sides, urls in self._joins:
            asked = dict.fromkeys(repr(side.join and side.join.identity) for side in sides)
            names = digest("\0".join([names, *asked, *map(file_name, urls)]))
        return digest(names + counts.astype("<i8").tobytes().hex())[:16]

    def _digest_of_sizes(self) -> str:
        """Digest every shard's size, if that costs no request. A remote one's is as unpacked."""
        sizes: list[int] = []
        with contextlib.suppress(OSError):
            for each in self.listings:
                sizes += each.known_sizes.tolist() if each.is_remote else map(getsize, each.urls)
        is_compressed = any(each.is_fetched and not each.is_remote for each in self.listings)
        way = "files" if is_compressed else "tars"
        if len(sizes) != len(self.urls):
            return ""
        of_sides = [version_at(url) for _, urls in self._joins for url in urls]
        if of_sides and all(of_sides):  # as they are if local
            way, sizes = f"{way}+sides", sizes + [each[0] for each in of_sides if each]
        return f"{way}:{digest(str(sizes))[:12]}"
