"""The steps that a view is made of. Those here keep some of a shard's samples."""

import contextlib
import functools
import itertools
import math
import operator
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError, SampleError, ShardError, UserError, tidy
from ray_wds.base.fork_pool import WorkerPool
from ray_wds.base.migrations import reduce_by_name, upgrade_operation
from ray_wds.base.permutation import derive
from ray_wds.shards.shard import Sample, describe
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import digest, file_name
from ray_wds.views import kinds
from ray_wds.views.columns import KEY, URL, Column, ShardColumns
from ray_wds.views.conditions import Condition, Expression
from ray_wds.views.grouping import Rule
from ray_wds.views.key_lists import KeyList
from ray_wds.views.selection import Entries, Selection, hash_values, packed, unpacked

_LARGE_BYTES = 1 << 20  # of a pickled function
_SENT_AT_ONCE = 32  # samples, to the process that calls a function
_DERIVED = ("columns", "_condition")  # attributes that are not pickled


class Rows:
    """The rows of one shard that are still selected, and what was asked of them."""

    def __init__(self, shard: ShardColumns, before: Selection) -> None:
        self.shard, self.entries, self.in_table = shard, before.entries(), before.in_table
        self.numbers = self.entries.rows  # a row comes once for each of its parts
        self.splits, self.dropped = before.splits, 0
        self.found: dict[str, bool] = {}  # for each column or field, whether any row has it
        self.kinds: dict[str, dict[str, str]] = {}  # for each column, a sample of each kind
        self.note: Any = None  # for the operation's `review`

    def read(self, columns: Sequence[Column], as_ids: bool = False) -> list[pa.Array]:
        arrays, marks = self.shard.read(columns, self.numbers, self.in_table), self.entries.marks()
        for at, column in enumerate(columns):
            if str(column) in marks:
                arrays[at] = pa.array(marks[str(column)])
            if column not in (KEY, URL):
                arrays[at], firsts = kinds.column_of(arrays[at], as_ids)
                huge = kinds.first_huge(arrays[at])
                for name, rows in (str(column), firsts), (f"Above 2**53, {column}", huge):
                    self.kinds[name] = {kind: self.name(row) for kind, row in rows.items()}
            self.found[str(column)] = not pa.types.is_null(arrays[at].type)
        check_kinds([self.kinds])
        return arrays

    def values(self, by: Column | Expression, as_ids: bool = False) -> pa.Array:
        if isinstance(by, Column):
            return self.read([by], as_ids)[0]
        return self.computed(by.values, by.columns)

    def ids(self, by: Column | Expression) -> pa.Array:
        """Return the values' spellings."""
        try:
            return kinds.as_texts(self.values(by, as_ids=True))
        except pa.ArrowException as error:
            raise ConfigError(f"by={str(by)!r} must hold texts or numbers ({error}).") from None

    def computed(self, compute: Callable[[Any, int], Any], columns: Sequence[Column]) -> Any:
        values = dict(zip(columns, self.read(columns), strict=True))
        try:
            return compute(values, len(self.numbers))
        except ConfigError as error:
            raise ConfigError(
                f"{error} That is in {self.shard.name}. Mend the values, or use a function."
            ) from None

    def in_tar(self, indexes: np.ndarray) -> np.ndarray:
        """Return the tar's numbers for some of the rows."""
        numbers = self.numbers[indexes]
        return self.shard.sample_of_each_row[numbers] if self.in_table else numbers

    def name(self, index: int) -> str:
        key = self.shard.keys(self.in_table)[int(self.numbers[index])].as_py()
        sample = {"__key__": key.decode(errors="surrogateescape"), "__url__": self.shard.name}
        return describe(sample)


def check_kinds(shards: Iterable[dict[str, dict[str, str]]]) -> None:
    """Refuse a column that is of two kinds, given each shard's `Rows.kinds`."""
    seen: dict[str, dict[str, str]] = {}
    for column, samples in itertools.chain.from_iterable(shard.items() for shard in shards):
        seen[column] = samples | seen.get(column, {})
        if len(seen[column]) > 1:
            one, other, *_ = (f"{kind} in {sample}" for kind, sample in seen[column].items())
            raise ConfigError(
                f"{column} is {one}, but {other}. A column must be of one kind. Mend it, or leave "
                "the odd samples out first with select(function)."
            )


class Operation(ABC):
    """One step of a view.

    Attributes:
        is_repeatable: Whether `identity` says all that it does, so that the cache may keep results.
        results: Those that the cache may not keep, by view and shard. They are pickled along.
    """

    is_repeatable = True
    has_memory = False  # whether a call changes its function, so that shards must take turns
    needs_columns = True  # whether it is a mistake if no sample has one of its `columns`
    rule: Rule | None = None
    _by: Column | Expression  # what it goes by, unless it has `columns` of its own

    def __init__(self) -> None:
        self.results: dict[str, Selection] = {}

    @property
    def columns(self) -> Sequence[Column] | None:
        """Those that it reads, or None if it reads samples."""
        return self._by.columns

    @abstractmethod
    def __str__(self) -> str:
        """Return the call that made it."""

    @abstractmethod
    def identity(self, fetcher: Fetcher) -> str:
        """Get ready, and return a text that no operation with another result has."""

    @abstractmethod
    def apply(self, rows: Rows) -> np.ndarray:
        """Return for each row whether it is kept; or its measure, if there is a `rule`."""

    def entries(self, rows: Rows) -> Entries:
        """Return what it makes of the rows. Earlier groups are made again, of those that stay."""
        return rows.entries.take(self.apply(rows))

    def review(self, notes: list[Any], source: str) -> None:  # noqa: B027
        """Judge what `apply` has left in `Rows.note` for each shard of a source."""

    __reduce__ = reduce_by_name

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes as plain data. Users keep pickles, so their names must stay."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        results = {key: selection.as_list() for key, selection in self.results.items()}
        tuples = {name: tuple(state[name]) for name in ("_by", "rule") if state.get(name)}
        return state | tuples | {"results": results}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {k: v for k, v in upgrade_operation(state).items() if k not in _DERIVED}
        if "_by" in state:
            state["_by"] = (Column if len(state["_by"]) > 1 else Expression)(*state["_by"])
        if state.get("rule"):
            state["rule"] = Rule.from_list(state["rule"])
        vars(self).update(state)
        self.results = {key: Selection.from_list(each) for key, each in state["results"].items()}


class Where(Operation):
    """Keeps the samples that meet a condition."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text, self._condition = text, Condition(text)

    def __str__(self) -> str:
        return f"select({self._text!r})"

    def identity(self, fetcher: Fetcher) -> str:
        return self._condition.spelling

    def apply(self, rows: Rows) -> np.ndarray:
        return rows.computed(self._condition.holds, self._condition.columns)

    @property
    def columns(self) -> Sequence[Column]:
        return self._condition.columns

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._condition = Condition(self._text)


class Among(Operation):
    """Keeps the samples whose value in a column is on a list."""

    def __init__(self, keys: Any, by: Column | Expression) -> None:
        super().__init__()
        self._keys, self._by = KeyList(keys, str(by)), by

    def __str__(self) -> str:
        return f"select(keys={self._keys}, by={str(self._by)!r})"

    def identity(self, fetcher: Fetcher) -> str:
        return f"among {self._by} {self._keys.load(fetcher)}"

    def apply(self, rows: Rows) -> np.ndarray:
        places = self._keys.find(rows.ids(self._by))
        rows.note = packed(np.diff(np.unique(places[places >= 0]), prepend=0))
        return places >= 0

    def review(self, notes: list[Any], source: str) -> None:
        is_found = np.zeros(len(self._keys), bool)
        for note in notes:
            is_found[np.cumsum(unpacked(note))] = True
        if is_found.any() and not is_found.all():
            message = (
                f"{(~is_found).sum():,} of the {len(is_found):,} listed keys match no sample's "
                f"{self._by} in {source}. A spreadsheet may have dropped leading zeros."
            )
            warnings.warn(tidy(message), stacklevel=1)


class Split(Operation):
    """Keeps the samples whose hash falls within a share, or else all the others.

    A shard's nth split uses the nth hash, or the leftovers of earlier splits would decide it.
    `least_depth` gives an n for all shards to begin at, if they must agree on their samples.
    """

    _least_depth: Callable[[bool], int] | None = None  # for the second release's pickles
    _depth = 0

    def __init__(
        self, share: float, seed: int, by: Column | Expression, is_rest: bool, least_depth: Any
    ) -> None:
        super().__init__()
        self._share, self._seed, self._by, self._is_rest = share, seed, by, is_rest
        self._least_depth = least_depth

    def __str__(self) -> str:
        arguments = f"{self._share!r}, seed={self._seed}, by={str(self._by)!r}"
        return f"split({arguments})[{0 if self._is_rest else 1}]"

    def identity(self, fetcher: Fetcher) -> str:
        self._depth = self._least_depth(self._by in (KEY, URL)) if self._least_depth else 0
        return f"{self} {self._depth}"

    def apply(self, rows: Rows) -> np.ndarray:
        if self._by == URL:
            is_kept, rows.splits = self.keeps_shard(rows.shard.url, rows.splits)
            return np.full(len(rows.numbers), is_kept)
        rows.splits = max(rows.splits, self._depth) + 1
        kept = self._keeps(rows.ids(self._by), rows.splits - 1)
        if self._by == KEY:
            least_key = pc.min(rows.shard.keys(rows.in_table)).as_py()
            rows.note = rows.shard.name, least_key, len(kept), int((kept != self._is_rest).sum())
        elif rows.shard.table_has(self._by.columns) or not all(rows.found.values()):
            rows.note = rows.shard.name, not rows.shard.table_has(self._by.columns)
        return kept

    def review(self, notes: list[Any], source: str) -> None:
        if notes and self._by == KEY:
            return self._check_share(notes, source)
        lacking = [shard for shard, lacks_table in notes if lacks_table]
        if 0 < len(lacking) < len(notes):
            raise ShardError(
                f"{lacking[0]} has no table with {self._by}, as other shards have, so its samples "
                "would part from those of their values. Fetch the table, or leave the shard out."
            )

    def _check_share(self, notes: list[Any], source: str) -> None:
        """Samples with one key stay together, so a few keys in every shard can miss the share."""
        shards, least_keys, samples, chosen = zip(*notes, strict=True)
        expected = self._share * sum(samples)
        smaller_side = min(expected, sum(samples) - expected)
        is_off = abs(sum(chosen) - expected) > max(smaller_side / 5, 2 * math.sqrt(smaller_side))
        if is_off and 2 * len(set(least_keys)) <= len(set(shards)):
            raise ConfigError(
                f"The shards of {source} each use the same keys, so a split by key gives "
                f"{sum(chosen) / sum(samples):.1%} and not {self._share:.1%}. Split off whole "
                'shards with by="__url__", or name a column that tells the samples apart.'
            )

    @property
    def is_by_shard(self) -> bool:
        return self._by == URL

    def keeps_shard(self, url: str, splits: int) -> tuple[bool, int]:
        """A shard goes by its file name, which stays when the data moves. Count its splits on."""
        name, depth = file_name(url).encode(errors="surrogateescape"), max(splits, self._depth)
        return bool(self._keeps(pa.array([name]), depth)[0]), depth + 1

    def _keeps(self, values: pa.Array, earlier: int) -> np.ndarray:
        fractions = (hash_values(values, derive(self._seed, earlier)) >> np.uint64(11)) / (1 << 53)
        is_in_share = (fractions < self._share) & values.is_valid().to_numpy(zero_copy_only=False)
        return is_in_share != self._is_rest


class OwnFunction(Operation):
    """Calls the user's function on each raw sample, and keeps those for which it is true.

    Each shard's calls are made in a fork. So no shard's result depends on which came before, and
    no library starts threads in this process, which would hang the loader's forks. A function that
    remembers its calls raises `HasMemory`, and is then called here, on the shards in order.
    """

    columns = None

    def __init__(self, function: Callable[[Sample], Any], fields: Any, cache_key: Any) -> None:
        super().__init__()
        named = [fields] if isinstance(fields, str) else fields
        if named is not None and not (
            isinstance(named, Iterable) and all(isinstance(f, str) for f in named)
        ):
            raise ConfigError(f"fields must be a list of names, such as ['txt'], not {fields!r}.")
        self._function = function
        self._fields = None if named is None else sorted(field.lower() for field in named)
        self.is_repeatable = cache_key is not None
        self._name = None if cache_key is None else f"key {cache_key} {_code_of(function)}"

    def __str__(self) -> str:
        return f"select({self._function_name})"

    def identity(self, fetcher: Fetcher) -> str:
        """Without a `cache_key` it holds within a job, but not once the code is edited."""
        state = _state_of(self._function)
        self._state: bytes | None = xxh3_128_digest(state)
        self._name, self._is_large = self._name or self._state.hex(), len(state) > _LARGE_BYTES
        return f"{self._name} {self._function_name} {self._fields} {self.rule}"

    def apply(self, rows: Rows) -> np.ndarray:
        return np.array(self._results(rows, bool), bool)

    def __getstate__(self) -> dict[str, Any]:
        function = cloudpickle.dumps(self._function)  # it may be a lambda
        return super().__getstate__() | {"_function": function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_function": cloudpickle.loads(state["_function"])})

    @property
    def _function_name(self) -> str:
        return str(getattr(self._function, "__name__", type(self._function).__name__))

    def _results(self, rows: Rows, convert: Callable[[Any], Any]) -> list[Any]:
        seen = set[str]()

        def pieces() -> Iterator[list[Sample]]:
            samples = rows.shard.samples(rows.numbers, self._fields)
            if marks := rows.entries.marks():
                parts = (dict(zip(marks, own, strict=True)) for own in rows.entries.parts.tolist())
                samples = map(operator.or_, samples, parts)
            while piece := list(itertools.islice(samples, _SENT_AT_ONCE)):
                seen.update(map(str.lower, set[str]().union(*piece)))
                yield piece
            yield []

        call = functools.partial(self._call, convert)
        if self.has_memory:
            answers = list(map(call, pieces()))
        else:
            with contextlib.closing(WorkerPool(call, 1)) as fork:
                answers = list(fork.map(pieces()))
        if self._is_large:  # one shard must do, since pickling it takes as long as the shard
            self._state = None
        rows.found |= {field: field in seen for field in self._fields or ()}
        return list(itertools.chain.from_iterable(answers))

    def _call(self, convert: Callable[[Any], Any], samples: list[Sample]) -> list[Any]:
        """No samples come after a shard's last."""
        must_check = self._state and not samples and not self.has_memory
        if must_check and xxh3_128_digest(_state_of(self._function)) != self._state:
            raise HasMemory
        results = []
        for sample in samples:
            try:
                results.append(convert(self._function(dict(sample))))
            except UserError:
                raise
            except Exception as error:
                hint = f" It is given only the fields {self._fields}." if self._fields else ""
                raise SampleError(
                    f"{describe(sample)} made {self._function_name} raise "
                    f"{type(error).__name__}: {str(error).rstrip('.')}.{hint}"
                ) from error
        return results


class NoSuchColumn(Exception):
    """A shard lacks a column that cannot be done without. Its arguments name the two."""


class HasMemory(Exception):
    """A function has changed itself, or a global that it names."""


def refuse_for_columns(fields: Any, cache_key: Any) -> None:
    if fields is not None or cache_key is not None:
        raise ConfigError("fields= and cache_key= are for a function. Columns need neither.")


def _state_of(function: Any) -> bytes:
    """Pickle a function with all that it holds. One that cannot be is never the same twice."""
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    named = [getattr(function, "__globals__", {}).get(name) for name in names]
    try:
        return bytes(cloudpickle.dumps([function, named]))
    except Exception:
        return uuid.uuid4().bytes


def _code_of(function: Any) -> str:
    """Tell apart two functions that were given one `cache_key`. What they call is not seen."""
    code = getattr(function, "__code__", None)
    if code is None:
        return ""
    constants = [each for each in code.co_consts if isinstance(each, str | bytes | int | float)]
    return digest(repr((code.co_code, code.co_names, constants)))
