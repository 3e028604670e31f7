"""Applies a view's operations to each shard: once, shared among ranks, and kept where allowed."""

import contextlib
import functools
import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from os.path import dirname
from typing import Any

import msgpack

from ray_wds.base.errors import ConfigError, listed, tidy, unknown
from ray_wds.base.locks import cached_property
from ray_wds.shards.readers import Shard, tar_reader
from ray_wds.source.joined_columns import JoinedColumns
from ray_wds.source.listing import Listing
from ray_wds.source.scan import UNKNOWN
from ray_wds.source.sides import FILES_PROBED, Sides, probed
from ray_wds.source.view_file import ViewFile, facts_of
from ray_wds.source.work import AmongRanks, OneByOne, for_each_shard
from ray_wds.storage.locations import digest, file_name, redact, scheme, unsigned
from ray_wds.storage.storage import Storage
from ray_wds.views.columns import ShardColumns
from ray_wds.views.grouping import Rule
from ray_wds.views.operations import HasMemory, NoSuchColumn, Operation, Rows, Split, check_kinds
from ray_wds.views.selection import Selection

log = logging.getLogger(__name__)

_RULES = 4  # raise it when an operation's result changes, so that no cache serves the old one
_ANY_TEXT = "surrogateescape"  # as file names may be

Found = dict[int, Selection]  # for one shard: the results after so many operations


class View:
    """What some operations select from a listing's shards, or from the view file that it is."""

    def __init__(
        self, listing: Listing, operations: Sequence[Operation], sides: Callable[[], Sides | None]
    ) -> None:
        self.listing, self.operations, self._sides = listing, operations, sides
        self._has_file = listing.is_view_file
        self._in_tar: dict[int, Selection] = {}  # those that were checked against their tars
        self._checking: dict[int, threading.Lock] = {}

    @cached_property
    def file(self) -> ViewFile:
        return ViewFile.read(self.listing.patterns[0], self.listing.storage.fetcher)

    @cached_property
    def rule(self) -> Rule | None:
        """The rule that groups its samples or buckets them."""
        stored = self.file.selections if self._has_file else []
        rule = next((each.rule for each in stored if each.rule), None)
        for later in filter(None, (operation.rule for operation in self.operations)):
            rule = _combined(rule, later)
        return rule

    @cached_property
    def selections(self) -> list[Selection]:
        if self._has_file:
            self.file.check_shards(self.listing)
        _ = self.rule  # which refuses rules that do not go together
        self._name_results()
        try:
            selections = self._select()
        except HasMemory:
            for operation in self.operations:
                operation.has_memory = operation.columns is None
            selections = self._select()
        self.listing.unclosed |= {n for n, each in enumerate(selections) if each.lacks_end_blocks}
        return selections

    def in_tar(self, shard: int) -> Selection:
        """Check a shard's selection against its tar, whose numbers it then has. Any thread may."""
        with self._checking.setdefault(shard, threading.Lock()):
            if shard not in self._in_tar:
                if self._has_file:
                    self.file.shards.check(shard, self.listing.storage)
                with self._columns(shard, self.listing.storage) as columns:
                    self._in_tar[shard] = columns.checked(self.selections[shard], in_table=False)
        self._checking.pop(shard, None)
        return self._in_tar[shard]

    def check_columns(
        self, own: Sequence[Selection], among: Sequence[Selection], where: str = ""
    ) -> None:
        """Refuse a column or field that `own` looked for, and that no sample `among` had."""
        found = {name for selection in among for name in selection.found}
        for selection in own:
            for name in set(selection.missing) - found:
                raise self._no_such_column(name, where)

    def _name_results(self) -> None:
        """Name the result after each operation, and count how many of them the cache may keep."""
        storage = self.listing.storage
        self._names = [f"{_RULES} {self.file.digest if self._has_file else ''}"]
        for at, operation in enumerate(self.operations):
            joins = self._seen[at].identity if self._seen and self._seen[at].calls else ""
            identity = operation.identity(storage.fetcher) + joins
            self._names.append(digest(f"{self._names[-1]}\0{identity}"))
        repeatable = itertools.takewhile(lambda each: each.is_repeatable, self.operations)
        self._repeatable = 0 if storage.cache.is_off else len(list(repeatable))

    @cached_property
    def _seen(self) -> list[Sides]:
        """The sides that each operation sees, if there are any. They get ready before any fork."""
        sides = self._sides()
        seen = [sides.before(at) for at in range(len(self.operations))] if sides else []
        for each, operation in zip(seen, self.operations, strict=False):
            _ = (each if operation.columns is None else each.without_only()).used
        return seen

    def _see(self, operation: int, columns: ShardColumns) -> ShardColumns:
        if isinstance(columns, JoinedColumns):
            columns.sides = self._seen[operation]
        return columns

    def _columns(self, number: int, storage: Storage) -> ShardColumns:
        listing, shard = self.listing, Shard(self.listing.urls[number], storage)
        kind = functools.partial(JoinedColumns, number) if self._seen else ShardColumns
        if not scheme(shard.url):
            return self._see(-1, kind(shard, tar_reader, None))
        count = int(listing.declared.counts[number])
        ranged = functools.partial(listing.ranges.reader, number)
        reader = tar_reader if listing.ranges.obstacle else ranged
        return self._see(-1, kind(shard, reader, None if count == UNKNOWN else count))

    def _select(self) -> list[Selection]:
        listing, operations = self.listing, self.operations
        if self._has_file and not operations:
            return self.file.selections
        if not self._has_file and all(isinstance(o, Split) and o.is_by_shard for o in operations):
            return self._whole_shards()
        listing.check_present()
        if listing.is_remote:
            _ = listing.ranges.obstacle  # the ranks agree on this once, and not in each thread
        name = digest("\n".join([self._names[-1], *map(unsigned, listing.urls)]))
        has_memory = any(operation.has_memory for operation in operations)
        try:
            if len(listing.urls) > FILES_PROBED and not has_memory:
                self._probe()
            executor = OneByOne() if has_memory else AmongRanks(name, self._adopt)
            results = for_each_shard(
                "Selecting samples", listing.urls, listing.storage, self._evaluate, executor
            )
            return list(itertools.starmap(self._remember, enumerate(results)))
        except NoSuchColumn as error:
            raise self._no_such_column(error.args[0], f" in {error.args[1]}") from None

    def _whole_shards(self) -> list[Selection]:
        """A split by shard needs only the counts."""
        selections = []
        for url, rows in zip(self.listing.urls, self.listing.counts.tolist(), strict=True):
            depth, items = 0, rows
            for split in self.operations:
                assert isinstance(split, Split)
                is_kept, depth = split.keeps_shard(url, depth)
                items = items if is_kept else 0
            selections.append(Selection.whole(rows)._replace(items=items, splits=depth))
        return selections

    def _probe(self) -> None:
        """Find a mistyped column after a few shards, and not after reading them all."""
        results: list[Selection] = []
        needing = [each for each in self.operations if each.needs_columns]
        wanted = {str(column) for each in needing for column in each.columns or ()}
        wanted -= {"__key__", "__url__"}
        for shard in probed(len(self.listing.urls)):
            if wanted <= {name for selection in results for name in selection.found}:
                return
            results.append(self._remember(shard, self._evaluate(self.listing.storage, shard)))
        self.check_columns(results, results, f" in {FILES_PROBED} shards spread over the set")

    def _adopt(self, shard: int, found: Found, _: bytes) -> None:
        for done, selection in found.items():
            self._keep(shard, done, selection)

    def _evaluate(self, storage: Storage, shard: int) -> Found:
        last = len(self.operations)
        with self._columns(shard, storage) as columns:
            selection = self._look_up(shard, last, columns)
            if selection is not None:
                return {last: selection}
            # The trials of a sweep must not all do the same work.
            alone = storage.cache.alone(self._key(shard, 1), "views") if self._repeatable else None
            with alone or contextlib.nullcontext():
                return self._apply_the_rest(shard, columns)

    def _apply_the_rest(self, shard: int, columns: ShardColumns) -> Found:
        """Go on from the longest beginning of the operations whose result is known."""
        selection = self.file.selections[shard] if self._has_file else None
        found: Found = {}
        for done in range(len(self.operations), 0, -1):
            if known := self._look_up(shard, done, columns):
                found[done] = selection = known
                break
        for at in range(max(found, default=0), len(self.operations)):
            selection = _apply(self.operations[at], selection, self._see(at, columns))
            found[at + 1] = selection
            self._keep(shard, at + 1, selection)
        return found

    def _key(self, shard: int, done: int) -> str:
        return digest(f"{self._names[done]}\0{unsigned(self.listing.urls[shard])}")

    def _look_up(self, shard: int, done: int, columns: ShardColumns) -> Selection | None:
        selection = self.operations[done - 1].results.get(self._key(shard, done))
        if done <= self._repeatable:
            data = self.listing.storage.cache.read_blob(self._key(shard, done))
            values = msgpack.unpackb(data, unicode_errors=_ANY_TEXT) if data else None
            selection = Selection.from_list(values) if values else None
        self._see(done - 1, columns)
        if selection is None or selection.versions != columns.versions(selection.in_table):
            return None
        return selection

    def _keep(self, shard: int, done: int, selection: Selection) -> None:
        if done <= self._repeatable:
            data = msgpack.packb(selection, unicode_errors=_ANY_TEXT)
            self.listing.storage.cache.write_blob(self._key(shard, done), data)

    def _remember(self, shard: int, found: Found) -> Selection:
        for done, selection in found.items():
            if done > self._repeatable:
                self.operations[done - 1].results[self._key(shard, done)] = selection
        return found[len(self.operations)]

    def _no_such_column(self, name: str, where: str) -> ConfigError:
        names: list[str] = []
        for shard in range(len(self.listing.urls))[:FILES_PROBED]:
            with self._columns(shard, self.listing.storage) as columns:
                names = columns.names()
            if len(names) > 2:  # which even an empty shard has
                break
        nearest = str(unknown("column", name, names)).partition("Did you mean")[2]
        return ConfigError(
            f"No sample of {self.listing}{where} has {name}. "
            + (f"Did you mean{nearest} " if nearest and name not in names else "")
            + ("To subtract, put spaces around the -. " if "-" in name else "")
            + f"The columns are {listed(names, 40)}."
        )


def selections_of(views: Sequence[View], source: str) -> list[Selection]:
    """Return each shard's selection, after the checks that need all of a source's shards."""
    selections = [selection for view in views for selection in view.selections]
    notes_of: dict[Operation, list[Any]] = {}
    for view in views:
        view.check_columns(view.selections, selections)
        for at, operation in enumerate(view.operations):
            notes = [each.notes[at] for each in view.selections if at < len(each.notes)]
            check_kinds(kinds for kinds, _ in notes)
            notes_of.setdefault(operation, []).extend(note for _, note in notes if note)
    for operation, notes in notes_of.items():
        operation.review(notes, source)
    _warn_of_missing_columns([url for view in views for url in view.listing.urls], selections)
    dropped = sum(selection.dropped for selection in selections)
    if dropped:
        log.warning("%s samples are too long, and were dropped from %s.", f"{dropped:,}", source)
    return selections


def _warn_of_missing_columns(urls: list[str], selections: list[Selection]) -> None:
    """A shard whose table was not copied would otherwise be dropped, or let in, in silence."""
    lacking: dict[str, list[str]] = {}
    for url, selection in zip(urls, selections, strict=True):
        for name in selection.missing:
            lacking.setdefault(name, []).append(url)
    for name, shards in lacking.items():
        message = (
            f"{len(shards):,} of {len(urls):,} shards have no {name} in a table or in any sample, "
            f"so it counts as missing there. The first is {redact(shards[0])}."
        )
        warnings.warn(tidy(message), stacklevel=1)


def least_split_depth(views: Sequence[View], is_by_sample: bool) -> int:
    """Return the most splits that any shard has had, if those with fewer may share a value.

    Keys name samples only within a shard, and other data may well use the same.
    """
    by_name: dict[str, list[tuple[str, int, Storage]]] = {}
    for view in views:
        is_whole = not view.operations and not view.listing.is_view_file
        for number, url in enumerate(view.listing.urls):
            depth = 0 if is_whole else view.selections[number].splits
            by_name.setdefault(file_name(url), []).append((url, depth, view.listing.storage))
    deepest = max(depth for namesakes in by_name.values() for _, depth, _ in namesakes)
    if not is_by_sample:
        return deepest
    compared = set()  # folders, of which one pair of shards shows whether they are copies
    for namesakes in by_name.values():
        for (one, depth, storage), (other, its_depth, its) in itertools.combinations(namesakes, 2):
            folders = dirname(one), dirname(other)
            if depth != its_depth and (one == other or folders not in compared):
                compared.add(folders)
                if one == other or facts_of(one, storage) == facts_of(other, its):
                    return deepest
    return 0


def _combined(earlier: Rule | None, later: Rule) -> Rule | None:
    """Groups may be made anew in another way, and a sample in a bucket may be repeated."""
    if later.kind == "repeat" and not (earlier and earlier.makes_groups):
        return earlier
    if earlier is None or (earlier.makes_groups and later.makes_groups):
        return later
    way_out = "Keep one. A function for batch_by may return a tuple, and a Mix may join both kinds."
    raise ConfigError(
        f"{later.method} cannot follow {earlier.method}. "
        + ("Repeat first." if later.kind == "repeat" else way_out)
    )


def _apply(operation: Operation, before: Selection | None, shard: ShardColumns) -> Selection:
    """Work on the table's rows if they have all that is needed, and else on the tar's."""
    if before is not None and not before.items:  # so nothing need be read
        return before._replace(versions=shard.versions(before.in_table))
    columns, may_stay = operation.columns, before is None or before.in_table
    in_table = may_stay and columns is not None and shard.table_has(columns)
    versions = shard.versions(in_table)
    if in_table:
        shard.read_ahead(columns or ())
    keys = shard.keys(in_table)
    before = shard.checked(before, in_table) if before else Selection.whole(len(keys), in_table)
    if not len(keys):
        return _finished(before._replace(versions=versions), shard)

    rows = Rows(shard, before)
    after = Selection.of(keys, in_table, operation.entries(rows))
    found = {name for name, is_there in rows.found.items() if is_there}
    after = after._replace(
        dropped=before.dropped + rows.dropped,
        found=tuple(sorted(found.union(before.found))),
        missing=tuple(sorted((rows.found.keys() - found).union(before.missing))),
        splits=rows.splits,
        versions=versions,
        lacks_end_blocks=before.lacks_end_blocks,
        notes=[*before.notes, (rows.kinds, rows.note)],
    )
    return _finished(after, shard)


def _finished(selection: Selection, shard: ShardColumns) -> Selection:
    if selection.in_table and not selection.items:  # nothing else would ever open the tar
        shard.check_table()
    return selection._replace(lacks_end_blocks=selection.lacks_end_blocks or shard.lacks_end_blocks)
