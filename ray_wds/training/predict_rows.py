"""The rows of a prediction: each kept with its key, made into columns, and written as Parquet."""

import copy
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from ray_wds.base.errors import ConfigError
from ray_wds.training.losses import IGNORED_LABEL
from ray_wds.training.objective import Keys, in_full_precision

_GROUP_BYTES = 4 << 20  # held in memory, and then written as one row group
_MOST_TABLES_HELD = 500
_ABOUT = "ray_wds"  # the entry of the file's metadata with the metrics and the classes' names


class Checked(NamedTuple):
    """A batch, and unless its rows are plainly its samples in order, a batch for each of them."""

    whole: Any
    singles: list[Any] | None = None


def checked(collate: Callable[[Any], Any], in_groups: bool, samples: list[Any]) -> Checked:
    def join(some: list[Any]) -> Any:
        return collate([[sample] for sample in some] if in_groups else some)

    copies = copy.deepcopy(samples)  # it may change what it is given
    whole = join(samples)
    if len(copies) == 1:
        return Checked(whole)
    singles = [None if sample is None else join([sample]) for sample in copies]
    return Checked(whole, None if _is_in_order(whole, singles) else singles)


def _is_in_order(whole: Any, singles: list[Any]) -> bool:
    if any(type(single) is not type(whole) for single in singles):
        return False
    if dataclasses.is_dataclass(whole):
        return _is_in_order(vars(whole), list(map(vars, singles)))
    if isinstance(whole, Mapping):
        return all(_is_in_order(whole[key], [each.get(key) for each in singles]) for key in whole)
    if isinstance(whole, int | float | None) or getattr(whole, "ndim", None) == 0:
        return True  # it is about the whole batch
    if not isinstance(whole, torch.Tensor | list | tuple):
        return False
    if len(whole) == len(singles) and all(len(single) == 1 for single in singles):
        return all(_is_padded(row, single[0]) for row, single in zip(whole, singles, strict=True))
    if isinstance(whole, torch.Tensor) or any(len(single) != len(whole) for single in singles):
        return False
    return all(_is_in_order(part, parts) for part, *parts in zip(whole, *singles, strict=True))


def _is_padded(row: Any, single: Any) -> bool:
    """Tell whether a row begins or ends with a sample's own."""
    if not (isinstance(row, torch.Tensor) and row.ndim == getattr(single, "ndim", None)):
        return isinstance(row, str | bytes | int | float) and row == single
    sizes = list(zip(single.shape, row.shape, strict=True))
    corners = (slice(own) for own, _ in sizes), (slice(padded - own, None) for own, padded in sizes)
    return any(torch.equal(row[tuple(corner)], single) for corner in corners)


def rows_of(keys: Keys, output: Any, labels: Any, is_classifier: bool) -> pa.Table:
    """Return one row per sample. Of class labels, a negative one means that there is none."""
    columns = {
        name: pa.array([_valid_text(pair[i]) for pair in keys], pa.string())
        for i, name in enumerate(("key", "shard"))
    }
    if is_classifier:
        probability, prediction = output.float().softmax(1).max(1)
        columns["prediction"] = _column("output", prediction, len(keys))
        columns["probability"] = _column("output", probability, len(keys))
    else:
        columns["output"] = _column("output", output, len(keys))
    if are_class_labels(labels):
        numbers = labels.long().cpu().numpy()
        is_missing = numbers < 0 if is_classifier else numbers == IGNORED_LABEL
        columns["label"] = pa.array(numbers, mask=is_missing)
    elif isinstance(labels, torch.Tensor) or is_text(labels):
        columns["label"] = _column("target", labels, len(keys))
    return pa.table(columns)


def are_class_labels(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and target.ndim == 1 and not target.is_floating_point()


def is_text(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and bool(rows) and all(isinstance(r, str) for r in rows)


def _valid_text(text: str) -> str:
    """A name in a tar may hold bytes that are no UTF-8, and Parquet's text may not."""
    return text.encode(errors="backslashreplace").decode()


def _column(what: str, value: Any, rows: int) -> pa.Array:
    """Make a number, nested lists or a struct of each row."""
    if is_text(value) and len(value) == rows:
        return pa.array(list(map(_valid_text, value)), pa.string())
    if isinstance(value, tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        parts = {str(name): part for name, part in value.items() if _has_rows(part, rows)}
        if parts:
            fields = [_column(what, part, rows) for part in parts.values()]
            return pa.StructArray.from_arrays(fields, names=list(parts))
    if not _has_rows(value, rows):
        shown = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise ConfigError(
            f"predict needs a row of the {what} for each sample, but {rows} samples gave {shown}. "
            "If a collate_fn adds or joins rows, pass a plain val_collate_fn."
        )
    if isinstance(value, list):  # a detector's dict of boxes for each image, say
        return pa.array(list(map(_as_lists, value)))
    array = _as_array(value)
    column = pa.array(array.reshape(-1))
    for depth in range(array.ndim - 1, 0, -1):
        lists = int(np.prod(array.shape[:depth]))
        column = pa.ListArray.from_arrays(np.arange(lists + 1) * array.shape[depth], column)
    return column


def _has_rows(value: Any, rows: int) -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim > 0)
    return is_sequence and len(value) == rows


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return in_full_precision(tensor).cpu().numpy()


def _as_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _as_lists(part) for name, part in value.items()}
    if isinstance(value, torch.Tensor) and value.ndim > 1:
        return list(map(_as_lists, value))
    return _as_array(value)[()] if isinstance(value, torch.Tensor) else value


class TableWriter:
    """Writes rows to a local file. If none has a label, the file gets no such column."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._has_labels = False

    def add(self, rows: pa.Table) -> None:
        self._has_labels |= "label" in rows.column_names and rows["label"].null_count < len(rows)
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes >= _GROUP_BYTES or len(self._held) >= _MOST_TABLES_HELD:
            self._write_held()

    def finish(self, about: dict[str, Any]) -> None:
        self._write_held()
        writer = self._writer or pq.ParquetWriter(self._path, _NO_ROWS)
        if "label" in writer.schema.names and not self._has_labels:
            others = pa.schema(field for field in writer.schema if field.name != "label")
            writer = self._rewritten(writer, others)
        writer.add_key_value_metadata({_ABOUT: json.dumps(about)})
        writer.close()

    def _write_held(self) -> None:
        if not self._held:
            return
        earlier = [self._writer.schema.empty_table()] if self._writer else []
        rows = pa.concat_tables([*earlier, *self._held], promote_options="permissive")
        self._writer = self._writer or pq.ParquetWriter(self._path, rows.schema)
        if rows.schema != self._writer.schema:  # a column that began empty has shown its type
            self._writer = self._rewritten(self._writer, rows.schema)
        self._writer.write_table(rows)
        self._held, self._held_bytes = [], 0

    def _rewritten(self, writer: pq.ParquetWriter, schema: pa.Schema) -> pq.ParquetWriter:
        writer.close()
        with pq.ParquetFile(self._path) as file:
            os.unlink(self._path)
            writer = pq.ParquetWriter(self._path, schema)
            for group in range(file.num_row_groups):
                tables = [schema.empty_table(), file.read_row_group(group)]
                rows = pa.concat_tables(tables, promote_options="permissive")
                writer.write_table(rows.select(schema.names).cast(schema))
        return writer


_NO_ROWS = pa.schema({"key": pa.string(), "shard": pa.string()})


class ClassScore(NamedTuple):
    """How one class fared."""

    name: str
    accuracy: float
    samples: int
    taken_for: str  # the most frequent wrong prediction


def read_metrics(file: pq.ParquetFile) -> dict[str, Any]:
    return dict(_about(file)["metrics"])


def worst_classes(file: pq.ParquetFile, most: int) -> list[ClassScore]:
    """Return the classes with the lowest accuracy. There are none without labels or mistakes."""
    schema = file.schema_arrow
    has_both = {"label", "prediction"} <= set(schema.names)
    if not has_both or not pa.types.is_integer(schema.field("label").type):
        return []
    predicted: dict[int, Counter[int]] = {}
    for batch in file.iter_batches(columns=["label", "prediction"]):
        labelled = pa.table(batch).filter(pc.field("label").is_valid())
        pairs = labelled.group_by(["label", "prediction"]).aggregate([([], "count_all")])
        for row in pairs.to_pylist():
            predicted.setdefault(row["label"], Counter())[row["prediction"]] += row["count_all"]
    names = dict(enumerate(_about(file)["classes"]))
    scores = []
    for label, counts in sorted(predicted.items()):
        samples, right = counts.total(), counts.pop(label, 0)
        if counts:
            mistaken = counts.most_common(1)[0][0]
            name, taken_for = (str(names.get(number, number)) for number in (label, mistaken))
            scores.append(ClassScore(name, right / samples, samples, taken_for))
    return sorted(scores, key=lambda score: score.accuracy)[:most]


def _about(file: pq.ParquetFile) -> dict[str, Any]:
    return dict(json.loads(file.metadata.metadata[_ABOUT.encode()]))
