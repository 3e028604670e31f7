"""The operations that measure each sample, and then repeat, group or bucket it by a `Rule`."""

import contextlib
import logging
import math
from typing import Any

import numpy as np
import pyarrow as pa

from ray_wds.base.errors import ConfigError, SampleError, shortened, tidy, unknown
from ray_wds.base.values import as_count, as_number
from ray_wds.shards.pillow import IMAGE_FORMATS, upright_size
from ray_wds.storage.fetcher import Fetcher
from ray_wds.views.buckets import MAX_BUCKETS, too_many_buckets
from ray_wds.views.columns import KEY, URL, Column
from ray_wds.views.conditions import Expression, column_or_expression
from ray_wds.views.grouping import Rule, label_id
from ray_wds.views.operations import NoSuchColumn, Operation, OwnFunction, Rows, refuse_for_columns
from ray_wds.views.selection import Entries

log = logging.getLogger(__name__)

MAX_PARTS = 100_000  # of one sample
_LONGEST = (1 << 32) - 1
_SIDES = Column(("width",)), Column(("height",))


class Measure(Operation):
    """Its `apply` gives a value for each row, with which the rule does the rest."""

    rule: Rule

    def identity(self, fetcher: Fetcher) -> str:
        return str(self)

    def entries(self, rows: Rows) -> Entries:
        rule, values, entries = self.rule, self.apply(rows), rows.entries
        if rule.kind == "repeat":
            return entries.repeated(_checked_counts(values, rows))
        if rule.kind == "value":
            labels, numbers = _labelled(values, rows)
            return entries._replace(rule=rule, measures=numbers, labels=labels)
        if rule.kind == "shape":
            return entries._replace(rule=rule, measures=_nearest(values, rule, rows))
        lengths = _checked(values, "length", _LONGEST, rows)
        kept = _short_enough(lengths, rule, rows)
        rows.dropped = int((~kept).sum())
        return entries._replace(rule=rule, measures=lengths).take(kept)


class ByColumn(Measure):
    """Takes the values from a column or an expression."""

    def __init__(self, rule: Rule, by: Column | Expression) -> None:
        super().__init__()
        self.rule, self._by = rule, by

    def __str__(self) -> str:
        return self.rule.call(repr(str(self._by)))

    def apply(self, rows: Rows) -> np.ndarray:
        if self.rule.kind == "value":
            return _labels_in(rows.values(self._by, as_ids=True), are_names=self._by in (KEY, URL))
        values = rows.values(self._by)
        for column in self._by.columns:
            if not rows.found[str(column)]:
                raise NoSuchColumn(str(column), rows.shard.name)
        return _as_numbers(values)


class ByFunction(OwnFunction, Measure):
    """Takes the values from the user's function of the raw sample."""

    def __init__(self, rule: Rule, function: Any, fields: Any, cache_key: Any) -> None:
        super().__init__(function, fields, cache_key)
        self.rule = rule

    def __str__(self) -> str:
        return self.rule.call(self._function_name)

    def apply(self, rows: Rows) -> np.ndarray:
        if self.rule.kind == "value":
            return _as_objects(self._results(rows, _as_label))
        return np.array(self._results(rows, _length_of))


class ByConstant(Measure):
    """Gives all samples the same value."""

    columns = ()

    def __init__(self, rule: Rule, value: int) -> None:
        super().__init__()
        self.rule, self._value = rule, value

    def __str__(self) -> str:
        return self.rule.call(str(self._value))

    def apply(self, rows: Rows) -> np.ndarray:
        return np.full(len(rows.numbers), self._value)


class ByImage(Measure):
    """Finds aspect ratios: in the columns width and height, and else in the images' headers."""

    columns = _SIDES
    needs_columns = False

    def __init__(self, rule: Rule, field: str | None) -> None:
        super().__init__()
        self.rule, self._field = rule, field

    def __str__(self) -> str:
        return self.rule.call(self._field and f"image_field={self._field!r}")

    def apply(self, rows: Rows) -> np.ndarray:
        ratios = np.full(len(rows.numbers), np.nan)
        if self._field is None:
            with np.errstate(all="ignore"):
                ratios = np.divide(*map(_as_numbers, rows.read(_SIDES)))
            rows.found.clear()  # since a shard may do without
        lacking = np.flatnonzero(~(np.isfinite(ratios) & (ratios > 0)))
        if len(lacking):
            ratios[lacking] = self._from_headers(lacking, rows)
        return ratios

    def _from_headers(self, indexes: np.ndarray, rows: Rows) -> list[float]:
        """A damaged image goes with the first shape. Its transform then raises, or skips it."""
        fields, ratios, damaged = [self._field] if self._field else list(IMAGE_FORMATS), [], []
        samples = rows.shard.samples(rows.in_tar(indexes), fields)
        for index, sample in zip(indexes.tolist(), samples, strict=True):
            images = [sample[field] for field in fields if field in sample]
            if not images:
                raise SampleError(
                    f"{rows.name(index)} has no width and height, and no image under "
                    f"{self._field or 'jpg, png or the like'}. Give batch_by_shape a ratio or an "
                    "image_field, or call it before only, or select first."
                )
            try:
                height, width = upright_size(images[0])
            except ValueError as error:
                height, width = self.rule.shapes[0]
                damaged.append(f"{rows.name(index)}: {error}")
            ratios.append(width / height)
        if damaged:
            what = f"{len(damaged):,} images have no size, and go with the first shape"
            log.warning("%s", tidy(f"{what}. The first is {damaged[0]}."))
        return ratios


def by(rule: Rule, what: str, measure: Any, fields: Any, cache_key: Any) -> Measure:
    """Return the operation for an argument `what`, which is a column or a function."""
    if callable(measure):
        return ByFunction(rule, measure, fields, cache_key)
    refuse_for_columns(fields, cache_key)
    return ByColumn(rule, column_or_expression(what, measure))


def with_budget(kind: str, budget: Any, too_long: Any) -> Rule:
    choices = ("raise", "alone", "drop", "split") if kind == "pack" else ("raise", "alone", "drop")
    if too_long not in choices:
        raise unknown("too_long", too_long, choices)
    budget = as_number("budget", budget, positive=True)
    return Rule(kind, budget if budget % 1 else int(budget), too_long)


def repeating(count: Any, fields: Any, cache_key: Any) -> Measure:
    if callable(count) or (isinstance(count, str) and not count.strip().isdecimal()):
        return by(Rule("repeat"), "count", count, fields, cache_key)
    refuse_for_columns(fields, cache_key)
    count = as_count("The count to repeat by", count, least=0)
    if count > MAX_PARTS:
        raise ConfigError(f"repeat({count:,}) is over the limit of {MAX_PARTS:,} parts a sample.")
    return ByConstant(Rule("repeat"), count)


def by_shape(shapes: Any, ratio: Any, field: str | None, fields: Any, cache_key: Any) -> Measure:
    table = np.array(shapes, object)
    if table.ndim != 2 or table.shape[1] != 2 or not 0 < len(table) <= MAX_BUCKETS:
        raise ConfigError(
            f"shapes must be a list of 1 to {MAX_BUCKETS:,} pairs of (height, width), not "
            f"{shortened(repr(shapes), 60)}."
        )
    pairs = tuple((as_count("A height", h), as_count("A width", w)) for h, w in table)
    by_ratio: dict[float, int] = {}
    for number, (height, width) in enumerate(pairs):
        other = by_ratio.setdefault(width / height, number)
        if other != number:
            raise ConfigError(
                f"The shapes {pairs[other]} and {pairs[number]} have one aspect ratio, so no image "
                "is nearer to either. Keep one, or select images for each and mix the two."
            )
    rule = Rule("shape", shapes=pairs)
    if ratio is None:
        refuse_for_columns(fields, cache_key)
        return ByImage(rule, field and field.lower())
    if field is not None:
        raise ConfigError("Give batch_by_shape a ratio or an image_field, not both.")
    return by(rule, "ratio", ratio, fields, cache_key)


def _as_numbers(values: pa.Array) -> np.ndarray:
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return np.array(values.to_numpy(zero_copy_only=False), np.float64)
    return np.array(list(map(_length_of, values.to_pylist())), np.float64)


def _length_of(value: Any) -> float:
    """Return a number, or NaN for a missing one. A list of tokens stands for its length."""
    if value is None:
        return np.nan
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    if is_list and not (len(value) and isinstance(value[0], list | tuple)):
        return len(value)
    with contextlib.suppress(TypeError, ValueError):
        if not is_list and getattr(value, "ndim", 0) == 0:
            return float(value)
    raise ConfigError(
        f"A length or count must be a number or a flat list, not {shortened(repr(value), 60)}. "
        'For a text, use a function that counts its tokens, or "size(txt)".'
    )


def _as_label(value: Any) -> Any:
    """Return a bucket's name as a plain value that can be hashed."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_as_label, value))
    if value is None or value != value:
        return None
    if type(value) in (bool, int, float, str, bytes):
        return value
    raise ConfigError(
        f"A bucket must be a number, a text or a tuple of them, not {shortened(repr(value), 60)}."
    )


def _labels_in(values: pa.Array, are_names: bool) -> np.ndarray:
    if are_names:  # of samples or shards, which columns hold as bytes
        return _as_objects([raw.decode(errors="surrogateescape") for raw in values.to_pylist()])
    if pa.types.is_nested(values.type):
        return _as_objects(list(map(_as_label, values.to_pylist())))
    encoded = values.dictionary_encode(null_encoding="encode")
    labels = _as_objects(list(map(_as_label, encoded.dictionary.to_pylist())))
    return labels[encoded.indices.to_numpy()]


def _as_objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _labelled(values: np.ndarray, rows: Rows) -> tuple[list[Any], np.ndarray]:
    """Return the distinct labels, sorted by their ids, and each row's number among them."""
    ids = {label: label_id(label) for label in dict.fromkeys(values)}
    labels = dict(sorted({id_: label for label, id_ in ids.items()}.items()))
    if len(labels) > MAX_BUCKETS:
        raise too_many_buckets(rows.shard.name)
    numbers = {id_: number for number, id_ in enumerate(labels)}
    of_label = {label: numbers[id_] for label, id_ in ids.items()}
    return list(labels.values()), np.fromiter(map(of_label.get, values), np.int64, len(values))


def _nearest(ratios: np.ndarray, rule: Rule, rows: Rows) -> np.ndarray:
    """Return the number of the shape whose aspect ratio is off by the smallest factor."""
    ratios = _checked(np.where(ratios > 0, ratios, np.nan), "aspect ratio", math.inf, rows)
    theirs = np.array([width / height for height, width in rule.shapes])
    order = np.argsort(theirs)
    return order[np.searchsorted(np.sqrt(theirs[order][:-1] * theirs[order][1:]), ratios)]


def _checked(values: np.ndarray, what: str, most: float, rows: Rows) -> np.ndarray:
    is_wrong = ~((values >= 0) & (values <= most) & np.isfinite(values))
    if is_wrong.any():
        index = int(is_wrong.argmax())
        has = f"no {what}" if np.isnan(values[index]) else f"the {what} {values[index]:g}"
        bound = "above 0" if most == math.inf else f"from 0 to {most:,}"
        raise SampleError(
            f"{rows.name(index)} has {has}, and needs a number {bound}. "
            "To leave such samples out, select first."
        )
    return values.astype(np.float64 if (values % 1).any() else np.int64)


def _checked_counts(values: np.ndarray, rows: Rows) -> np.ndarray:
    counts = _checked(values, "count of parts", MAX_PARTS, rows)
    if counts.dtype.kind == "f":
        index = int((counts % 1 > 0).argmax())
        raise SampleError(
            f"{rows.name(index)} cannot be repeated {counts[index]:g} times. Divide with //."
        )
    return counts


def _short_enough(lengths: np.ndarray, rule: Rule, rows: Rows) -> np.ndarray:
    fits = lengths <= rule.budget
    if rule.too_long == "raise" and not fits.all():
        index, split = int(fits.argmin()), '"split", ' if rule.kind == "pack" else ""
        raise SampleError(
            f"{rows.name(index)} has the length {lengths[index]:,}, over the budget of "
            f'{rule.budget:,}. Raise that, or pass too_long={split}"alone" or "drop".'
        )
    return fits | (rule.too_long != "drop")
