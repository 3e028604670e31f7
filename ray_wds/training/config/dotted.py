"""Config keys as people type them, where a dot reaches into a dict: `model-args.drop-rate`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ray_wds.training.config.train_config import TrainConfig, with_changes

FIELDS = {field.name: field for field in dataclasses.fields(TrainConfig)}
DICT_KEYS = tuple(name for name, field in FIELDS.items() if field.metadata["kind"] is dict)


def spelled(typed: str) -> str:
    """Use underscores in a key and a keyword. Metrics' names and deeper entries stay as typed."""
    parts = typed.split(".")
    names = 2 if parts[0].replace("-", "_").endswith("_args") else 1
    return ".".join([*(part.replace("-", "_") for part in parts[:names]), *parts[names:]])


def top_key(dotted: str) -> str:
    return dotted.partition(".")[0]


def entries_of(key: str, entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a dict's entries under dotted keys, so that each changes only itself."""
    return {spelled(f"{key}.{name}"): value for name, value in entries.items()}


def changed(config: TrainConfig, changes: Mapping[str, Any]) -> TrainConfig:
    return TrainConfig(**with_changes(config.to_dict(), changes))


def value_at(config: TrainConfig, dotted: str) -> Any:
    """Return a key's or an entry's value, or None if there is no such entry."""
    name, *path = dotted.split(".")
    value = getattr(config, name)
    for entry in path:
        value = value.get(entry) if isinstance(value, Mapping) else None
    return value
