"""The config for predicting: what a checkpoint recorded, with the caller's changes."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError, listed
from ray_wds.training.config import TrainConfig
from ray_wds.training.config.named import load
from ray_wds.training.config.plain import OBJECT
from ray_wds.training.config.train_config import with_changes
from ray_wds.training.loaders import DEFAULT_BATCH_SIZE
from ray_wds.training.predict.read_keys import ALTERNATIVES, READ, RECORDED
from ray_wds.vision.classification import ImageClassification

log = logging.getLogger(__name__)

_NEEDED = ("model", "transform", "val_transform", "collate_fn", "val_collate_fn", "compute_loss")


@dataclass(frozen=True)
class Settings:
    """A config whose `val_shards` are the shards to predict, and what could not be put into it."""

    config: TrainConfig
    lacks_loss: bool
    notices: list[str]


def settings_for(parts: Mapping[str, Any], shards: Any, changes: Mapping[str, Any]) -> Settings:
    saved = parts["config"]
    given = set(with_changes({}, changes))
    values = {key: saved.get(key) for key in RECORDED}
    for pair in ALTERNATIVES:
        recorded = [key for key in pair if saved.get(key) is not None]
        if recorded and not given.intersection(pair):
            values[recorded[0]] = saved[recorded[0]]
    if values.get("global_batch_size"):  # which may have been spread over many more ranks
        per_pass = values.pop("global_batch_size") // saved["grad_accum_steps"]
        values["batch_size"] = max(1, min(per_pass, DEFAULT_BATCH_SIZE))
    for key in ("transform", "val_transform"):
        if key in values and key in parts.get("data", {}):
            values[key] = ImageClassification(**parts["data"][key])

    notices = []
    # A dotted key replaces only one entry, so the others must still be made.
    kept, merged = values.keys() - changes.keys(), with_changes(values, changes)
    lost = sorted(key for key in kept if not _can_be_made(key, merged[key], parts["format"] == 1))
    for key in lost:
        if key in _NEEDED or (key.endswith("_args") and key != "loss_args"):
            raise ConfigError(
                f"The checkpoint's {key} was {values[key]}, which cannot be found here by name. "
                f"Pass {key}= to predict."
            )
        notices.append(
            f"The checkpoint's {key} cannot be found by name. Pass it to get its scores."
        )
        del values[key]
    lacks_loss = "loss" in lost or "loss_args" in lost
    if lacks_loss:
        values.pop("loss", None)
        values.pop("loss_args", None)

    unread = sorted(given - READ)
    if unread:
        notices.append(f"Only training reads {listed(unread, 20)}.")
    values = {key: value for key, value in with_changes(values, changes).items() if key in READ}
    if "train_shards" in given and values.get("counts") is not False:
        values.pop("counts", None)  # in a training config, it describes the training shards
    config = TrainConfig(train_shards=shards, val_shards=shards, **values)
    return Settings(config, lacks_loss, notices)


def _can_be_made(key: str, value: Any, is_format_1: bool) -> bool:
    """Tell whether a recorded value is what it stood for, and not just the name of its kind."""
    if isinstance(value, Mapping | list):
        entries = value.values() if isinstance(value, Mapping) else value
        return all(_can_be_made(key, entry, is_format_1) for entry in entries)
    if not isinstance(value, str) or ":" not in value:
        return True
    if key.endswith("_args"):  # any text may be there, but no name is looked up
        return not value.endswith((OBJECT, "<lambda>"))
    if key not in (*_NEEDED, "loss", "metrics") or value.startswith("timm/"):
        return True
    try:
        found = load(key, value)
    except ConfigError:
        return False
    if is_format_1 and inspect.isclass(found):  # which names an object by its class alone
        return key == "model" and value != "functools:partial"
    return True
