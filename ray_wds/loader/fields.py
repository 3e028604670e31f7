"""Reads what goes with a sample's image or sound, by name: its label, or any `fields`."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ray_wds.base.errors import ConfigError, SampleError
from ray_wds.base.values import as_optional_count
from ray_wds.loader.decoding import bad_field, decode_field
from ray_wds.shards.field_values import follow, integer, locate
from ray_wds.shards.shard import Sample, describe

FieldsArgument = Mapping[str, Callable[[Any], Any] | None] | Iterable[str]
_MISSING = object()


class Fields:
    """The `fields` argument of a preset: names, each with a function of its value or with None."""

    def __init__(self, fields: FieldsArgument | None) -> None:
        names = [fields] if isinstance(fields, str) else fields or ()
        self.functions = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)
        for name, function in self.functions.items():
            if not isinstance(name, str) or not (function is None or callable(function)):
                raise ConfigError(
                    f"fields must map a name to a function or None, not {name!r} to {function!r}."
                )
        self.has_functions = any(function is not None for function in self.functions.values())

    def read(self, sample: Sample) -> dict[str, Any]:
        """Return the decoded values."""
        return {name: read_field(sample, name) for name in self.functions}

    def convert(self, values: dict[str, Any]) -> dict[str, Any]:
        """Run the functions on what `read` gave. Seed the global generators first."""
        functions = self.functions.items()
        return {name: values[name] if f is None else f(values[name]) for name, f in functions}

    def batch(self, inputs: dict[str, Any], rows: list[dict[str, Any]]) -> Any:
        """Add a column for each name to a batch of images, sounds or videos."""
        columns = {name: self._column(name, [row[name] for row in rows]) for name in self.functions}
        return inputs | columns

    def single(self, inputs: dict[str, Any], values: dict[str, Any]) -> Any:
        return inputs | values

    def _column(self, name: str, values: list[Any]) -> Any:
        """Join a function's results as torch does, and of other values numbers and arrays."""
        is_numeric = all(isinstance(value, numbers.Real | np.ndarray) for value in values)
        if self.functions[name] is None and not is_numeric:
            return values
        if any(type(value) is float for value in values):  # JSON writes 1.0 as 1
            values = [float(value) if type(value) is int else value for value in values]
        try:
            return default_collate(list(map(_lists_as_rows, values)))
        except (RuntimeError, TypeError) as error:
            raise ConfigError(
                f"The values of {name} cannot be joined to a batch: {error}. Have its function "
                "return tensors of one shape, or pass a collate_fn."
            ) from error


class Label:
    """Stands in for `Fields` in a preset that classifies, and gives pairs in place of dicts."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.functions: dict[str, None] = {}
        self.has_functions, self._field = False, options["label_field"]
        self._classes = as_optional_count("num_classes", options["num_classes"])
        self._missing = as_optional_count("missing_label", options["missing_label"], -(1 << 63))

    def read(self, sample: Sample) -> int | None:
        label = read_label(sample, self._field, may_lack=self._missing is not None)
        if label is None:
            return self._missing
        if self._classes is not None and not 0 <= label < self._classes:
            raise label_outside(label, self._classes, sample)
        return label

    def convert(self, label: Any) -> Any:
        return label

    def batch(self, inputs: dict[str, Any], labels: list[Any]) -> Any:
        return *inputs.values(), torch.from_numpy(np.array(labels, np.int64))

    def single(self, inputs: dict[str, Any], label: Any) -> Any:
        return *inputs.values(), torch.tensor(label)


def extras_of(options: Mapping[str, Any]) -> Fields | Label:
    """Return what goes with the inputs of a preset that has these options."""
    return Fields(options["fields"]) if "fields" in options else Label(options)


def _lists_as_rows(value: Any) -> Any:
    """Make tensors of lists of numbers, also in a tokenizer's dict. torch would make columns."""
    if isinstance(value, Mapping):
        return {name: _lists_as_rows(entry) for name, entry in value.items()}
    is_row = isinstance(value, list) and all(isinstance(n, numbers.Real) for n in value)
    return torch.tensor(value) if is_row else value


def read_field(sample: Sample, name: str) -> Any:
    """Return the decoded value of a field, or of a path inside one."""
    value = _look_up(sample, name)
    if value is _MISSING:
        raise _missing(sample, name, f"field {name}. Check that the transform names it rightly")
    return value


def read_label(sample: Sample, name: str, may_lack: bool = False) -> int | None:
    """Return the whole number under a name. With `may_lack`, None if missing, null or empty."""
    value = sample.get(name) if name == "cls" else None
    if type(value) is bytes and value.isdigit() and len(value) < 19:
        return int(value)  # the usual case, which matters for small images
    if value != b"":  # which would not decode
        value = _look_up(sample, name)
    is_empty = value is None or (isinstance(value, bytes | str) and not value)
    if may_lack and (is_empty or value is _MISSING):
        return None
    if value is _MISSING:
        advice = 'If labels are elsewhere, name the place with label_field, such as "json.label"'
        raise _missing(sample, name, f"label under {name}. {advice}")
    try:
        value = int(value) if isinstance(value, bool) else value
        label = integer(value if isinstance(value, bytes) else str(value).encode())
        if abs(label) >> 63:
            raise ValueError("the label does not fit 64 bits")
    except ValueError as error:
        raise bad_field(sample, locate(name.split("."), sample)[0] or name, error) from None
    return label


def label_outside(label: int, num_classes: int, sample: Sample) -> ConfigError:
    """Build the error for a label that the model has no output for. It is never skipped."""
    return ConfigError(
        f"The label {label} of {describe(sample)} is outside num_classes={num_classes} "
        f"(0 to {num_classes - 1}). Set num_classes to fit the data."
    )


def _look_up(sample: Sample, name: str) -> Any:
    field, path = locate(name.split("."), sample)
    try:
        return _MISSING if field is None else follow(decode_field(sample, field), path)
    except KeyError:
        return _MISSING


def _missing(sample: Sample, name: str, what: str) -> SampleError:
    field, path = locate(name.split("."), sample)
    looked_in = f" Its {field} has no key {'.'.join(path)!r}." if field else ""
    return SampleError(f"{describe(sample)} has no {what}.{looked_in}")
