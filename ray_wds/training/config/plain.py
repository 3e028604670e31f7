"""A config as JSON would hold it, without secrets, for checkpoints and trackers."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ray_wds.data.source.data_source import DataSource
from ray_wds.data.storage.locations import redact

OBJECT = "(...)"  # ends the name of an object's class, from which the object cannot be made again
SECRET_KEYWORDS = ("api_key", "hf_token", "password", "secret", "token", "use_auth_token")
# The keys that hold locations, which may have credentials in them.
PRIVATE_KEYS = ("train_shards", "val_shards", "counts", "resume_from", "init_from", "storage_path")
_CONDITIONS = ("train_select", "val_select")  # text that is no location
_MOST_NUMBERS = 100_000  # of an array that is written out


def plain_values(config: Any) -> dict[str, Any]:
    """Return every key of a `TrainConfig`. A callable becomes "package.module:name"."""
    values = dict(vars(config))
    if isinstance(values["counts"], Mapping):  # which may list a million shards
        values["counts"] = "a dict"
    conditions = {name: values[name] for name in _CONDITIONS if isinstance(values[name], str)}
    return {name: plain(value) for name, value in values.items()} | conditions


def plain(value: Any) -> Any:
    if isinstance(value, str):
        return redact(str(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):  # torch.load would refuse a subclass
        return int(value) if isinstance(value, int) else float(value)
    if hasattr(value, "tolist") and np.prod(value.shape) <= _MOST_NUMBERS:
        return plain(value.tolist())
    if isinstance(value, DataSource):
        first, *others = value.parts
        return repr(value) if others or first.operations or first.label else plain(first.patterns)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(k): plain(v) for k, v in value.items() if k not in SECRET_KEYWORDS}
    if inspect.ismethod(value):
        return f"{plain(value.__func__)}{OBJECT}"
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return f"{plain(type(value))}{OBJECT}"
