"""`DataSource`: a set of shards, as a sequence of samples.

Views load pyarrow, which a plain source does without. So each method imports what it needs of them.
"""

import copy
import dataclasses
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ray_wds.base import values
from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.locks import cached_property
from ray_wds.base.migrations import upgrade_source
from ray_wds.shards.shard import Sample
from ray_wds.shards.versions import PinnedVersions, Version
from ray_wds.source.joins import Join, Only, checked_fields, checked_names
from ray_wds.source.listing import Counts
from ray_wds.source.shard_list import Part, ShardList
from ray_wds.source.ways import Readers, Way
from ray_wds.storage.locations import is_view_file
from ray_wds.storage.patterns import Shards, absolute, absolute_patterns

Measure = str | Callable[[Sample], Any]  # a column, an expression or a function

_MISSING = ("raise", "drop", "keep")
_READ_AT_ONCE = 64  # samples, when iterating
# These follow from the arguments, so they are not pickled.
_DERIVED = ("shard_list", "sources", "_ends")


class DataSource:
    """The samples of WebDataset tar shards, wherever they are. Cheap to make and to pickle.

        source = DataSource("s3://bucket/train-{000000..001281}.tar")
        len(source)  # exact
        source[0]    # {"__key__": ..., "__url__": ..., "jpg": b"...", "cls": b"3"}

    Its methods, such as `select`, `join` and `batch_by_length`, and `+` return sources too.

    Args:
        shards: A pattern, glob, folder, URL, Hub data set, `pipe:` command, index or view file, or
            a list of them.
        cache_dir: Where offsets and fetched shards go. None means `RAY_WDS_CACHE` or the user's
            cache folder, looked up by each process that reads.
        cache_size: The most that fetched shards may take on a node, in bytes or like "50GB".
            None means half of the free disk. 0 uses no disk.
        counts: True looks beside the shards for a file of their counts and scans the rest; False
            always scans. Or name such a file, or map file names to counts.
        timeout_s: How long a transfer may be silent, or only drip, before it is tried again.
        retries: How often a transfer that makes no progress is tried again. None rides out an
            outage of five minutes, but soon gives up on a store that has never answered.
        cache_key: Lets later jobs use the copies of shards that have no version, such as a
            command's output. Change it when they change.
    """

    __module__ = "ray_wds"  # which is what pickles name

    _by_source = False  # set for what is left of a mixture that has one source per step

    def __init__(
        self,
        shards: Shards,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        *,
        counts: Counts | os.PathLike[str] = True,
        timeout_s: float = 30,
        retries: int | None = None,
        cache_key: str | None = None,
    ) -> None:
        options = _checked_options(cache_dir, cache_size, counts, timeout_s, retries, cache_key)
        self.parts = tuple(Part(run, options) for run in _runs_of(absolute_patterns(shards)))

    def select(
        self,
        where: str | Callable[[Sample], Any] | None = None,
        *,
        fields: Sequence[str] | None = None,
        keys: Any = None,
        by: str | None = None,
        cache_key: str | None = None,
    ) -> Self:
        """Return the samples that meet a condition, that a function accepts, or that are listed.

            source.select("similarity > 0.28 and width >= 256")
            source.select(lambda sample: b"cat" in sample["txt"], fields=["txt"])
            source.select(keys="uids.npy", by="uid")

        Args:
            where: A condition on columns in Python's syntax, or a function of the raw sample.
            fields: The only fields that the function needs.
            keys: Instead of `where`, an iterable of values, or a .txt, .npy or .parquet file.
            by: The column that `keys` are from; by default `__key__`.
            cache_key: Lets the cache keep the function's results. Change it with the function.
        """
        from ray_wds.views import operations
        from ray_wds.views.columns import KEY
        from ray_wds.views.conditions import column_or_expression

        if (where is None) == (keys is None):
            raise ConfigError(
                "select needs a condition, a function or keys=, and only one of them."
            )
        if by is not None and keys is None:
            raise ConfigError("by= names the column that keys= are from, so it needs those.")
        if callable(where):
            return self._then(operations.OwnFunction(where, fields, cache_key))
        operations.refuse_for_columns(fields, cache_key)
        if keys is not None:
            column = KEY if by is None else column_or_expression("by", by)
            return self._then(operations.Among(keys, column))
        if not isinstance(where, str):
            raise ConfigError(
                f"select takes a condition or a function, not a {type(where).__name__}. "
                "For a list, write select(keys=...)."
            )
        return self._then(operations.Where(where))

    def split(self, share: float, seed: int = 0, by: str = "__key__") -> tuple[Self, Self]:
        """Return (the rest, about this share), by a hash of the seed and a column.

        Adding shards moves no sample, and samples with the same value stay together.
        """
        from ray_wds.views import operations
        from ray_wds.views.conditions import column_or_expression

        number = values.as_number("The share to split off", share, positive=True, most=1)
        if number == 1:
            raise ConfigError("The share to split off must be under 1, or nothing is left.")
        # Parts may have been through different numbers of splits. Of a file's, only it can tell.
        depths = {sum(isinstance(o, operations.Split) for o in p.operations) for p in self.parts}
        may_differ = len(depths) > 1 or any(is_view_file(p.patterns[0]) for p in self.parts)
        least_depth = self._least_depth if may_differ else None
        arguments = float(number), values.as_seed("seed", seed), column_or_expression("by", by)
        rest, chosen = (operations.Split(*arguments, each, least_depth) for each in (True, False))
        return self._then(rest), self._then(chosen)

    def repeat(
        self,
        count: int | Measure,
        *,
        fields: Sequence[str] | None = None,
        cache_key: str | None = None,
    ) -> Self:
        """Return each sample several times, each time with its own seed and place in the order.

        Raw samples carry `__part__`, from 0, and `__parts__`.

        Args:
            count: A number, or a column, an expression or a function of the raw sample. A list
                stands for its length, and 0 leaves a sample out.
            fields, cache_key: For a function, as in `select`.
        """
        from ray_wds.views import measures

        return self._then(measures.repeating(count, fields, cache_key))

    def batch_by(
        self, by: Measure, *, fields: Sequence[str] | None = None, cache_key: str | None = None
    ) -> Self:
        """Return the same samples, of which a loader's step takes only those of one value.

        Raw samples carry the value as `__bucket__`. There may be 1,000 values.

        Args:
            by: A column, an expression, or a function of the raw sample.
            fields, cache_key: For a function, as in `select`.
        """
        from ray_wds.views import measures

        return self._then(measures.by(measures.Rule("value"), "by", by, fields, cache_key))

    def batch_by_length(
        self,
        length: Measure,
        budget: float,
        *,
        too_long: str = "raise",
        fields: Sequence[str] | None = None,
        cache_key: str | None = None,
    ) -> Self:
        """Return the same samples, of which a loader's step takes only those of like length.

        A step's samples x longest is `budget` at most, over all ranks. A batch size is only a cap.
        Raw samples carry their bucket's longest length as `__bucket__`.

        Args:
            length: A column, an expression, or a function of the raw sample.
            too_long: A sample over the budget may "raise", go "alone", or "drop".
            fields, cache_key: For a function, as in `select`.
        """
        return self._by_length("length", budget, length, too_long, fields, cache_key)

    def batch_by_shape(
        self,
        shapes: Sequence[Sequence[int]],
        ratio: Measure | None = None,
        *,
        image_field: str | None = None,
        fields: Sequence[str] | None = None,
        cache_key: str | None = None,
    ) -> Self:
        """Return the same samples, of which a loader's step takes only those nearest to one shape.

        Raw samples carry the shape as `__bucket__`, and `Images` crops to it.

        Args:
            shapes: Pairs of (height, width).
            ratio: Width over height, as a column, an expression or a function. By default it is
                from the columns `width` and `height`, and without those from the image's header.
            image_field: Instead, take it from the header of the image in this field.
            fields, cache_key: For a function, as in `select`.
        """
        from ray_wds.views import measures

        return self._then(measures.by_shape(shapes, ratio, image_field, fields, cache_key))

    def pack_sequences(
        self,
        budget: float,
        length: Measure,
        *,
        too_long: str = "raise",
        fields: Sequence[str] | None = None,
        cache_key: str | None = None,
    ) -> Self:
        """Return groups of samples from one shard, whose lengths add up to `budget` at most.

        Args:
            length: A column such as "json.tokens", an expression, or a function of the raw sample.
            too_long: A sample over the budget may "raise", go "alone", or "drop". "split" cuts any
                sample where a group is full. Each then carries `__span__`, the (start, stop) of
                its tokens that belong to the group.
            fields, cache_key: For a function, as in `select`.
        """
        return self._by_length("pack", budget, length, too_long, fields, cache_key)

    def bucket_by_length(
        self,
        budget: float,
        length: Measure,
        *,
        too_long: str = "raise",
        fields: Sequence[str] | None = None,
        cache_key: str | None = None,
    ) -> Self:
        """Return groups of samples of like length, whose count x longest is `budget` at most.

        A group keeps to one shard, and is the same in each epoch. `batch_by_length` has neither
        limit, and says what the arguments mean.
        """
        return self._by_length("bucket", budget, length, too_long, fields, cache_key)

    def join(
        self,
        side: "Shards | DataSource",
        *,
        key: str = "key",
        fields: Sequence[str] | Mapping[str, str] | None = None,
        missing: str = "raise",
    ) -> Self:
        """Return the same samples, with the fields that a side has for their keys.

            source.join("s3://bucket/latents")
            source.join("recaptions/*.parquet", fields={"txt": "long"})
            source.join("manifest.json", key="audio_filepath")

        Args:
            side: Tars or tables, one for each shard and paired in sorted order; or one table for
                all. A table is Parquet, JSON lines, CSV or TSV, and gives Python values.
            key: The table's column of keys, or of file names.
            fields: The ones to take, or a dict from the new name to the side's. They replace the
                source's fields of those names.
            missing: A sample that the side lacks may "raise", "drop", or "keep" its own fields.
        """
        if missing not in _MISSING:
            raise unknown("missing", missing, _MISSING)
        patterns, options = _side_of(side)
        among = tuple(dict.fromkeys(part.patterns for part in self.parts))
        join = Join(0, patterns, key, checked_fields(fields), missing, options, among)
        if missing != "drop":
            return self._with_call(join)
        from ray_wds.source.joined_columns import Matched

        return self._with_call(join)._then(Matched())  # noqa: SLF001

    def only(self, *fields: str) -> Self:
        """Return the same samples with these fields alone. What gives none of them is not read.

        source.join("s3://bucket/latents").only("latent.npy", "txt")
        """
        return self._with_call(Only(0, checked_names("only", fields)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Compute the view, and write it to a .view file, which `DataSource` opens."""
        from ray_wds.source import view_file

        view_file.save(self.shard_list, path)

    def with_options(self, **changes: Any) -> Self:
        """Return a source of the same samples, with other values for any argument but `shards`.

        local = source.with_options(cache_dir="/scratch/wds", retries=10)
        """
        for name in changes:
            if name not in self.parts[0].options:
                raise unknown("option", name, self.parts[0].options)
        options = (_checked_options(**part.options | changes) for part in self.parts)
        return self._with_parts(
            dataclasses.replace(part, options=each, joins=_without_options(part.joins, changes))
            for part, each in zip(self.parts, options, strict=True)
        )

    def __add__(self, other: "DataSource") -> "DataSource":
        if not isinstance(other, DataSource):
            return NotImplemented
        return self._with_parts(map(dataclasses.replace, [*self.parts, *other.parts]))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __bool__(self) -> bool:
        return True  # asking for the length would start a scan

    def __getitem__(self, index: int) -> Any:
        """Return a raw sample, or from a grouped source a list of them."""
        total = len(self)
        if not -total <= operator.index(index) < total:
            raise IndexError(f"Sample {index:,} is outside the {total:,} of {self.shard_list}.")
        index %= total
        shard = int(np.searchsorted(self._ends, index, side="right"))
        item = int(index - self._ends[shard] + self.shard_list.counts[shard])
        listing = self.shard_list.locate(shard)[0].listing
        readers = Readers(self.shard_list, listing.is_remote and not listing.ranges.obstacle)
        return self._read(readers, shard, range(item, item + 1))[0][0]

    def __iter__(self) -> Iterator[Any]:
        counts = np.diff(self._ends, prepend=0).tolist()
        readers = Readers(self.shard_list, in_blocks=False)
        pins = PinnedVersions(self.shard_list.urls)
        for shard, count in enumerate(counts):
            is_uncached = self.shard_list.locate(shard)[0].listing.storage.cache.is_off
            is_fetched_anew = is_uncached and readers.way(shard) is Way.CACHED
            at_once = max(1, count) if is_fetched_anew else _READ_AT_ONCE
            for start in range(0, count, at_once):
                items, version = self._read(readers, shard, range(count)[start : start + at_once])
                pins.check({shard: version})
                yield from items

    def __getstate__(self) -> dict[str, Any]:
        """Pickle as plain data, beside any attributes that a subclass added."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        return state | {"parts": list(map(_stored, self.parts))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_source(state)
        vars(self).update(state, parts=tuple(itertools.starmap(_restored, state["parts"])))

    def __repr__(self) -> str:
        return " + ".join(map(str, self.parts))

    # `parts` and what follows are for the package, and no promise to users.

    @staticmethod
    def of_parts(parts: Iterable[Part], by_source: bool = False) -> "DataSource":
        """Return a source that shares what has been found out about these parts."""
        source = DataSource.__new__(DataSource)
        source.parts = tuple(parts)
        if by_source:
            vars(source)["_by_source"] = True
        return source

    def in_session_of(self, other: "DataSource") -> Self:
        """Return this source, with the Hub's commits and the commands' outputs that another has."""
        session = other.parts[0].session
        if all(part.session is session for part in self.parts):
            return self
        return self._with_parts(dataclasses.replace(part, session=session) for part in self.parts)

    @cached_property
    def shard_list(self) -> ShardList:
        return ShardList(self.parts, self._by_source)

    @cached_property
    def _ends(self) -> np.ndarray:
        ends = np.cumsum(self.shard_list.counts)
        self.shard_list.check_ends()
        self.shard_list.check_sides()
        return ends

    def _least_depth(self, is_by_sample: bool) -> int:
        from ray_wds.source.view import least_split_depth

        return least_split_depth([part.view for part in self.parts], is_by_sample)

    def _by_length(self, kind: str, budget: Any, length: Any, too_long: Any, *more: Any) -> Self:
        from ray_wds.views import measures

        rule = measures.with_budget(kind, budget, too_long)
        return self._then(measures.by(rule, "length", length, *more))

    def _then(self, operation: Any) -> Self:
        return self._with_parts(
            dataclasses.replace(part, operations=(*part.operations, operation))
            for part in self.parts
        )

    def _with_call(self, call: Join | Only) -> Self:
        return self._with_parts(
            dataclasses.replace(
                part, joins=(*part.joins, call._replace(after=len(part.operations)))
            )
            for part in self.parts
        )

    def _with_parts(self, parts: Iterable[Part]) -> Self:
        changed = copy.copy(self)
        changed.parts = tuple(parts)
        return changed

    def _read(self, readers: Readers, shard: int, items: range) -> tuple[list[Any], Version | None]:
        """Read some of a shard's items. No cache entry stays open for the caller."""
        groups = self.shard_list.pieces(shard, items)
        with readers.get(shard) as reader:
            loaded = iter(list(reader.load([number for group in groups for number, _ in group])))
            version = reader.version
        read = [[next(loaded) | marks for _, marks in group] for group in groups]
        return read if self.shard_list.is_grouped else [group[0] for group in read], version


def _stored(part: Part) -> tuple[Any, ...]:
    joins = [call._asdict() for call in part.joins]
    return part.patterns, part.options, part.operations, part.label, *joins


def _restored(
    patterns: Any, options: Any, operations: Any = (), label: Any = None, *joins: Any
) -> Part:
    calls = (Join(**call) if "patterns" in call else Only(**call) for call in joins)
    return Part(patterns, options, operations, label, tuple(calls))


def _side_of(side: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return a side's patterns, and the options that it was given. The rest are the source's."""
    parts = (side if isinstance(side, DataSource) else DataSource(side)).parts
    for part in parts:
        if part.operations or part.joins or part.label or is_view_file(part.patterns[0]):
            raise ConfigError(
                f"A side must be plain shards or tables, not {part}. Join those, and then select."
            )
        if part.options != parts[0].options:
            raise ConfigError(f"The parts of the side {side} differ in their options. Set one set.")
    usual = DataSource(parts[0].patterns[:1]).parts[0].options
    given = {name: value for name, value in parts[0].options.items() if value != usual[name]}
    return tuple(pattern for part in parts for pattern in part.patterns), given


def _without_options(calls: Sequence[Join | Only], names: Iterable[str]) -> tuple[Join | Only, ...]:
    """Have the sides follow the source in these options. Their counts are their own."""
    followed = set(names) - {"counts"}
    return tuple(
        call._replace(options={k: v for k, v in call.options.items() if k not in followed})
        if isinstance(call, Join)
        else call
        for call in calls
    )


def _runs_of(patterns: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Cut patterns into parts. A view file is a part by itself."""
    for are_files, run in itertools.groupby(patterns, is_view_file):
        named = tuple(run)
        yield from [(file,) for file in named] if are_files else [named]


def _checked_options(
    cache_dir: str | os.PathLike[str] | None,
    cache_size: int | str | None,
    counts: Counts | os.PathLike[str],
    timeout_s: float,
    retries: int | None,
    cache_key: Any,
) -> dict[str, Any]:
    """Check the arguments, and make their paths absolute so that any process reads them alike."""
    folder = None if cache_dir is None else absolute(values.as_path("cache_dir", cache_dir))
    return {
        "cache_dir": folder,
        "cache_size": values.as_optional_size("cache_size", cache_size),
        "counts": checked_counts(counts),
        "timeout_s": values.as_number("timeout_s", timeout_s, positive=True),
        "retries": values.as_optional_count("retries", retries, least=0),
        "cache_key": None if cache_key is None else str(cache_key),
    }


def checked_counts(counts: Any) -> Counts:
    switch = values.meant_switch(counts)
    if switch is not None:
        return switch
    if isinstance(counts, Mapping):
        return counts
    if isinstance(counts, str | os.PathLike):
        return absolute(values.as_path("counts", counts))
    raise ConfigError(f"counts must be True, False, a file or a dict, not {counts!r}.")
