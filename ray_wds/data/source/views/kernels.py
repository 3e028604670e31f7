"""The steps of a condition, on pyarrow's arrays and scalars. Missing values stay missing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = pa.scalar(None, pa.bool_())


def passes(result: Any) -> Any:
    """Return NumPy booleans, in which a missing value has failed."""
    if isinstance(result, pa.Scalar):
        return bool(result.as_py())
    return result.fill_null(False).to_numpy(zero_copy_only=False)


def missing_as_null(column: pa.Array) -> pa.Array:
    """pandas writes a missing number as NaN."""
    if not pa.types.is_floating(column.type):
        return column
    column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
    return pc.if_else(pc.is_nan(column), None, column)


def as_booleans(value: Any) -> Any:
    if not (pa.types.is_boolean(value.type) or _is_absent(value)):
        raise TypeError("only a column of true and false can stand without a comparison")
    return value.cast(pa.bool_())


def compare(name: str, first: Any, second: Any) -> Any:
    if _is_absent(first) or _is_absent(second):
        return _MISSING
    if _is_number(first) and _is_number(second):  # Arrow refuses some pairs, as of int64 and double
        function = getattr(np, name)
        return compute(function, [_as_stored(first, second), _as_stored(second, first)])
    return pc.call_function(name, [first, second])


def is_among(value: Any, choices: list[Any]) -> Any:
    if _is_absent(value):
        return _MISSING
    if _is_number(value):
        if not all(isinstance(choice, int | float) for choice in choices):
            raise TypeError("a number is never among texts")
        stored = [_as_stored(pa.scalar(choice), value).as_py() for choice in choices]
        return compute(lambda numbers: np.isin(numbers, stored), [value])
    if not all(isinstance(choice, str | bytes) for choice in choices):
        raise TypeError("a text is never among numbers")
    found = pc.is_in(value, value_set=pa.array(choices, value.type))
    return pc.if_else(pc.is_valid(value), found, None)


def contains(whole: Any, part: Any) -> Any:
    """Tell whether each text has a part, or each list an element."""
    if _is_absent(whole):
        return _MISSING
    if not _is_list(whole):
        return pc.match_substring(whole, part)
    elements = pc.list_flatten(whole)
    hits = np.broadcast_to(passes(compare("equal", elements, pa.scalar(part))), len(elements))
    found = np.zeros(len(whole), bool)
    found[pc.list_parent_indices(whole).to_numpy()[hits]] = True
    return pa.array(found, mask=passes(whole.is_null()))


def length(value: Any) -> Any:
    if _is_absent(value):
        return value
    if _is_list(value):
        return pc.list_value_length(value)
    is_text = pa.types.is_string(value.type) or pa.types.is_large_string(value.type)
    return pc.utf8_length(value) if is_text else pc.binary_length(value)


def compute(function: Callable[..., Any], operands: list[Any]) -> Any:
    """Apply a NumPy function, which divides and rounds as Python does."""
    if any(map(_is_absent, operands)):
        return pa.scalar(None)
    if not all(map(_is_number, operands)):
        raise TypeError("arithmetic needs numbers")
    numbers = list(map(_as_numpy, operands))
    result, missing = np.asarray(function(*numbers)), np.False_
    if result.dtype.kind != "b":  # whole numbers wrap around and divide by zero in silence
        in_floats = function(*(each.astype(np.float64) for each in numbers))
        missing = ~np.isfinite(in_floats)
        if result.dtype.kind == "i" and (abs(in_floats[~missing]) >= 2.0**63).any():
            result = in_floats
    for operand in operands:
        missing = missing | passes(pc.is_null(operand))
    if result.ndim == 0:
        return pa.scalar(None if missing else result.item())
    return pa.array(result, mask=np.broadcast_to(missing, result.shape).copy())


def _as_stored(value: Any, other: Any) -> Any:
    """Round a literal as a column of float32 has, or a stored 0.28 would be above 0.28."""
    is_literal = isinstance(value, pa.Scalar) and pa.types.is_floating(value.type)
    return value.cast(pa.float32()) if is_literal and other.type == pa.float32() else value


def _as_numpy(value: Any) -> np.ndarray:
    is_whole = not pa.types.is_floating(value.type) and value.type != pa.uint64()
    value = value.cast(pa.int64()) if is_whole else value
    if isinstance(value, pa.Scalar):
        return np.asarray(value.as_py())
    return value.fill_null(0).to_numpy()


def _is_absent(value: Any) -> bool:
    """A column that no sample of a shard has is of no type."""
    return bool(pa.types.is_null(value.type))


def _is_number(value: Any) -> bool:
    kind = value.type
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def _is_list(value: Any) -> bool:
    kind = value.type
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )
