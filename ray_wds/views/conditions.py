"""Conditions and expressions in Python's syntax. They become calls of pyarrow, and are never run.

`Condition` turns each node of the syntax tree into a term, which is a function of a shard's
columns. The functions after it are what the terms compute. Logic has three values, as in SQL: a
missing value passes neither a test nor its `not`.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_wds.base.errors import ConfigError, shortened
from ray_wds.views import kinds
from ray_wds.views.columns import Column
from ray_wds.views.kinds import LIST, NUMBER, TEXT, kind_of

MAX_CONDITION_CHARACTERS = 10_000
MAX_CONDITION_DEPTH = 50

Columns = Mapping[Column, pa.Array]
Term = Callable[[Columns], Any]  # gives an array, or one value for all rows


def power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if "f" in (base.dtype.kind, exponent.dtype.kind) or (exponent < 0).any():
        return np.float_power(base.astype(np.float64), exponent.astype(np.float64))
    return base**exponent


_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}
_ALLOWED = "comparisons, in, is None, and, or, not, arithmetic, abs, min, max, len and size"
_MISSING = pa.scalar(None, pa.bool_())
_OPERATOR = re.compile(r"[*/+%<>=(\[]| (-|and|or|in|is) |^not ")  # a name may have - and spaces


class Condition:
    """A parsed condition, or with `is_value` any expression.

    Attributes:
        columns: Those that it names.
        spelling: The same for all texts that differ only in spaces and brackets.
    """

    def __init__(self, text: str, is_value: bool = False) -> None:
        self._shown = f"{'expression' if is_value else 'condition'} {shortened(text, 200)!r}"
        if len(text) > MAX_CONDITION_CHARACTERS:
            raise self._error(
                f"is over the limit of {MAX_CONDITION_CHARACTERS:,} characters. For a long list, "
                "use select(keys=...)"
            )
        self._source = f"({text}\n)"  # the brackets allow line breaks
        try:
            tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError) as error:
            cause = str(getattr(error, "msg", error)).rstrip(".?")
            raise self._error(f"is not in Python's syntax: {cause}") from None
        except (RecursionError, MemoryError):
            raise self._too_deep() from None
        self.columns: list[Column] = []
        is_test = isinstance(tree, ast.BoolOp | ast.Compare) or _is_negation(tree)
        self._term = self._value(tree, 0) if is_value and not is_test else self._boolean(tree, 0)
        self.spelling = ast.dump(tree)
        if not self.columns:
            raise self._error("names no column")

    def holds(self, columns: Columns, rows: int) -> np.ndarray:
        """Return for each row whether it meets the condition."""
        return passes(self.value(columns), rows)

    def value(self, columns: Columns) -> "Value":
        try:
            with np.errstate(all="ignore"):
                return self._term(columns)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            types = ", ".join(f"{name} is {column.type}" for name, column in columns.items())
            raise self._error(f"does not fit its columns, of which {types} ({error})") from None

    def _boolean(self, node: ast.expr, depth: int) -> Term:
        """Return a term that gives Arrow's booleans. What is missing is neither true nor false."""
        if depth > MAX_CONDITION_DEPTH:
            raise self._too_deep()
        if isinstance(node, ast.BoolOp):
            join = pc.and_kleene if isinstance(node.op, ast.And) else pc.or_kleene
            return _joined(join, [self._boolean(value, depth + 1) for value in node.values])
        if isinstance(node, ast.UnaryOp) and _is_negation(node):
            operand = self._boolean(node.operand, depth + 1)
            return lambda columns: pc.invert(operand(columns))
        if isinstance(node, ast.Compare):
            links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
            return _joined(pc.and_kleene, [self._comparison(*link, depth + 1) for link in links])
        value = self._value(node, depth + 1)
        if _column(node) is None:
            raise self._error(f"has {self._quoted(node)} where a comparison belongs")
        return lambda columns: as_booleans(value(columns))

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr, depth: int) -> Term:
        first = self._value(left, depth)
        is_negated = isinstance(op, ast.IsNot | ast.NotEq | ast.NotIn)
        finish = pc.invert if is_negated else lambda result: result
        is_with_none = isinstance(right, ast.Constant) and right.value is None
        if is_with_none and isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
            return lambda columns: finish(is_none(first(columns)))
        if isinstance(op, ast.In | ast.NotIn):
            if isinstance(right, ast.List | ast.Tuple | ast.Set):
                choices = [self._constant(element) for element in right.elts]
                return lambda columns: finish(is_in(first(columns), choices))
            part, whole = self._constant(left), self._value(right, depth)
            return lambda columns: finish(contains(whole(columns), part))
        if type(op) not in _COMPARISONS:
            raise self._error("uses `is` with something other than None. Write ==")
        name, second = _COMPARISONS[type(op)], self._value(right, depth)
        return lambda columns: compare(name, first(columns), second(columns))

    def _value(self, node: ast.expr, depth: int) -> Term:
        """Return a term that gives a `Value`."""
        if depth > MAX_CONDITION_DEPTH:
            raise self._too_deep()
        column = _column(node)
        if column is not None:
            if column not in self.columns:
                self.columns.append(column)
            return operator.itemgetter(column)
        match node:
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._computed(_ARITHMETIC[type(op)], [left, right], depth)
            case ast.UnaryOp(ast.USub(), operand):
                return self._computed(operator.neg, [operand], depth)
            case ast.Call(ast.Name("abs"), [argument], []):
                return self._computed(abs, [argument], depth)
            case ast.Call(ast.Name("min" | "max" as name), arguments, []) if len(arguments) > 1:
                pick = np.minimum if name == "min" else np.maximum
                return self._computed(functools.partial(extreme, pick), arguments, depth)
            case ast.Call(ast.Name("len"), [argument], []) if _column(argument):
                measured = self._value(argument, depth + 1)
                return lambda columns: length(measured(columns))
        constant = self._constant(node)
        return lambda _: constant

    def _computed(self, function: Any, operands: list[ast.expr], depth: int) -> Term:
        terms = [self._value(operand, depth + 1) for operand in operands]
        return lambda columns: compute(function, [term(columns) for term in terms])

    def _constant(self, node: ast.expr) -> Any:
        match node:
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Constant(str() | bytes() | int() | float() as value):
                return value
        raise self._error(f"cannot hold {self._quoted(node)} there. It may use {_ALLOWED}")

    def _quoted(self, node: ast.expr) -> str:
        return f"`{shortened(ast.get_source_segment(self._source, node) or '', 60)}`"

    def _too_deep(self) -> ConfigError:
        return self._error(f"is nested deeper than the limit of {MAX_CONDITION_DEPTH}")

    def _error(self, complaint: str) -> ConfigError:
        return ConfigError(f"The {self._shown} {complaint}.")


class Expression(NamedTuple):
    """Stands wherever a `Column` does."""

    text: str

    @property
    def columns(self) -> list[Column]:
        return _parsed(self.text).columns

    def values(self, columns: Columns, rows: int) -> pa.Array:
        value = _parsed(self.text).value(columns)
        if isinstance(value, pa.Scalar):
            return pa.repeat(value, rows)
        if not isinstance(value, Numbers):
            return value
        if value.values.dtype == object:  # whole numbers of any size
            pairs = zip(value.values, value.is_missing, strict=True)
            return kinds.column_of([None if lacks else each for each, lacks in pairs], True)[0]
        return pa.array(value.values, mask=value.is_missing)

    def __str__(self) -> str:
        return self.text


def column_or_expression(what: str, text: Any) -> Column | Expression:
    """Read an argument that names a column. It is an expression if it has an operator or a call."""
    column = Column.named(what, text)
    if column.is_size or not _OPERATOR.search(text):
        return column
    _parsed(text)  # which raises now
    return Expression(text)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> Condition:
    return Condition(text, is_value=True)


def _column(node: ast.expr) -> Column | None:
    """Read a path, size(jpg) or column("odd name")."""
    match node:
        case ast.Call(ast.Name("size" | "column" as name), [ast.Constant(str() as text)], []):
            return Column(tuple(text.split(".")), is_size=name == "size")
        case ast.Call(ast.Name("size" | "column" as name), [argument], []):
            path, is_size = _path(argument), name == "size"
        case _:
            path, is_size = _path(node), False
    return None if path is None else Column(path, is_size)


def _path(node: ast.expr) -> tuple[str, ...] | None:
    """Read json.width, json["odd name"] or json.boxes[0]."""
    parts: list[str] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            parts.insert(0, str(node.slice.value))
        else:
            return None
        node = node.value
    return (node.id, *parts)


def _is_negation(node: ast.expr) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _joined(join: Any, terms: list[Term]) -> Term:
    return lambda columns: functools.reduce(join, (term(columns) for term in terms))


class Numbers(NamedTuple):
    """What arithmetic gives. Arrow has no type for whole numbers of any size."""

    values: np.ndarray  # one for each row, or one for all
    is_missing: np.ndarray


Value = Any  # a column as an Arrow array, `Numbers`, or a constant


def is_none(value: Value) -> pa.Array:
    if isinstance(value, pa.Array):
        return value.is_null()
    return _nullable(_numbers(value).is_missing, np.False_)


def as_booleans(value: pa.Array) -> pa.Array:
    if not (pa.types.is_boolean(value.type) or _is_absent(value)):
        raise TypeError("only a column of true and false can stand without a comparison")
    return value.cast(pa.bool_())


def compare(name: str, first: Value, second: Value) -> pa.Array:
    """Compare as numbers where text spells them, and as text against a text in quotes."""
    if _is_absent(first) or _is_absent(second):
        return _MISSING
    has = {_kind(first), _kind(second)}
    are_columns = isinstance(first, pa.Array) and isinstance(second, pa.Array)
    if has == {TEXT} and are_columns and name not in ("equal", "not_equal"):
        is_numeric = all(TEXT not in kinds.column_of(each, False)[1] for each in (first, second))
    else:
        is_numeric = has in ({NUMBER}, {NUMBER, TEXT})
    if not is_numeric:
        return pc.call_function(name, [first, second])
    one, other = _numbers(first), _numbers(second)
    result = getattr(np, name)(_as_stored(one.values, other), _as_stored(other.values, one))
    return _nullable(result, one.is_missing | other.is_missing)


def is_in(value: Value, choices: list[Any]) -> pa.Array:
    if _is_absent(value):
        return _MISSING
    if _kind(value) == NUMBER or any(_kind(choice) == NUMBER for choice in choices):
        numbers, listed = _numbers(value), kinds.exact(list(map(kinds.number_in, choices)))
        listed = listed.astype(np.float32) if numbers.values.dtype == np.float32 else listed
        return _nullable(np.isin(numbers.values, listed), numbers.is_missing)
    return pc.if_else(pc.is_valid(value), pc.is_in(value, value_set=pa.array(choices)), None)


def contains(whole: Value, part: Any) -> pa.Array:
    """Tell whether each text has a part, or each list an element."""
    if _is_absent(whole):
        return _MISSING
    if _kind(whole) != LIST:
        return pc.match_substring(whole, part)
    elements = pc.list_flatten(whole)
    if _kind(elements) == TEXT or _kind(part) == TEXT:
        elements, part = kinds.as_texts(elements), kinds.spelling(part)
    hits = passes(compare("equal", elements, part), len(elements))
    found = np.zeros(len(whole), bool)
    found[pc.list_parent_indices(whole).to_numpy()[hits]] = True
    return _nullable(found, _mask(whole))


def length(value: pa.Array) -> Value:
    if _is_absent(value):
        return value
    if _kind(value) == LIST:
        return pc.list_value_length(value)
    is_text = pa.types.is_string(value.type) or pa.types.is_large_string(value.type)
    return pc.utf8_length(value) if is_text else pc.binary_length(value)


def compute(function: Callable[..., Any], operands: list[Value]) -> Numbers:
    """Apply a NumPy function with Python's result. One that is not finite is missing."""
    values, masks = zip(*map(_numbers, operands), strict=True)
    estimate = np.asarray(function(*(each.astype(np.float64) for each in values)))
    is_missing = functools.reduce(np.logical_or, masks, ~np.isfinite(estimate))
    types, is_valid = {each.dtype.kind for each in values}, ~is_missing
    if "O" not in types and ("f" in types or not kinds.is_huge(estimate[is_valid])):
        return Numbers(np.asarray(function(*values)), is_missing)
    result = np.zeros(estimate.shape, object)  # NumPy's whole numbers would wrap around
    result[is_valid] = function(
        *(np.broadcast_to(each, estimate.shape)[is_valid].astype(object) for each in values)
    )
    return Numbers(result, is_missing)


def extreme(pick: np.ufunc, *values: np.ndarray) -> np.ndarray:
    """Columns of float32 stay so beside a literal, and so still compare as they are stored."""
    is_float32 = {each.dtype.name for each in values if each.ndim} == {"float32"}
    result = np.asarray(functools.reduce(pick, values))
    return result.astype(np.float32) if is_float32 else result


def _numbers(value: Value) -> Numbers:
    if isinstance(value, Numbers):
        return value
    if not isinstance(value, pa.Array):
        return Numbers(kinds.exact([kinds.number_in(value)]).reshape(()), np.array(False))
    column: pa.Array = value.cast(pa.int8()) if _is_absent(value) else value
    return Numbers(kinds.numbers_in(column), _mask(column))


def _as_stored(values: np.ndarray, other: Numbers) -> np.ndarray:
    """Round a literal as a column of float32 has, or a stored 0.28 would be above 0.28."""
    is_literal = values.ndim == 0 and values.dtype.kind == "f"
    return values.astype(np.float32) if is_literal and other.values.dtype == np.float32 else values


def _nullable(holds: Any, is_missing: Any) -> pa.Array:
    """Return Arrow's booleans: one for each row, or one for all."""
    if np.ndim(holds) == 0:
        return pa.scalar(None if is_missing else bool(holds), pa.bool_())
    return pa.array(holds, pa.bool_(), mask=np.broadcast_to(is_missing, holds.shape).copy())


def passes(truth: pa.Array, rows: int) -> np.ndarray:
    """Return NumPy booleans, in which a missing value has failed."""
    if isinstance(truth, pa.Scalar):
        return np.full(rows, bool(truth.as_py()))
    return np.asarray(truth.fill_null(False).to_numpy(zero_copy_only=False))


def _mask(column: pa.Array) -> np.ndarray:
    return np.asarray(column.is_null().to_numpy(zero_copy_only=False))


def _is_absent(value: Any) -> bool:
    """A column that no sample of a shard has is of no type."""
    return isinstance(value, pa.Array) and pa.types.is_null(value.type)


def _kind(value: Any) -> str:
    if isinstance(value, pa.Array):
        return kind_of(value.type)
    return TEXT if isinstance(value, str | bytes) else NUMBER
