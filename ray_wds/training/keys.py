"""The kinds of key that `TrainConfig` has: how each is checked, and what flag it becomes."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, check_count, unknown
from ray_wds.base.sizes import parse_size
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.storage.patterns import absolute, absolute_patterns

Check = Callable[[str, Any], Any]  # takes a key's name and value, and returns the value to keep


def key(
    help: str,
    default: Any = None,
    *,
    check: Check | None = None,
    kind: Any = str,
    among: tuple[str, ...] | None = None,
) -> Any:
    """Declare a key. On the command line its type is `kind`, or a choice `among` some words."""
    metadata = {"help": help, "check": check, "kind": kind, "among": among}
    return field(default=default, metadata=metadata)


def count(help: str, default: int | None = None, least: int = 1) -> Any:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        check_count(name, value, least)
        return value

    return key(help, default, check=check, kind=int)


def number(help: str, default: float | None = None) -> Any:
    def check(name: str, value: Any) -> Any:
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ConfigError(f"{name} must be a number of at least 0, not {value!r}.")
        return value

    return key(help, default, check=check, kind=float)


def switch(help: str, default: bool | None = False) -> Any:
    def check(name: str, value: Any) -> Any:
        if value not in (True, False):
            raise ConfigError(f"{name} must be True or False, not {value!r}.")
        return value

    return key(help, default, check=check, kind=bool)


def choice(
    help: str, default: str | None, among: tuple[str, ...], if_true: str | None = None
) -> Any:
    """Declare a key that is one of some words. With `if_true`, it may also be True or False."""

    def check(name: str, value: Any) -> str | None:
        if if_true and isinstance(value, bool):
            return if_true if value else None
        spelled = str(value).lower().replace("_", "").replace("-", "")
        if spelled not in among:
            raise unknown(name, value, among)
        return spelled

    return key(help, default, check=check, among=among)


def as_shards(name: str, value: Any) -> Any:
    if isinstance(value, DataSource):
        return value
    patterns = absolute_patterns(value)
    return patterns[0] if len(patterns) == 1 else patterns


def as_location(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a path or a URL, not {value!r}.")
    return absolute(os.fspath(value))


def as_checkpoint(name: str, value: Any) -> Any:
    is_rays_checkpoint = hasattr(value, "filesystem")
    return value if is_rays_checkpoint else as_location(name, value)


def as_counts(name: str, value: Any) -> Any:
    if isinstance(value, bool | Mapping):
        return value
    return value == "true" if value in ("true", "false") else as_location(name, value)


def as_size(name: str, value: Any) -> Any:
    parse_size(name, value)
    return value


def as_epochs(name: str, value: Any) -> tuple[float, ...]:
    try:
        return tuple(map(float, np.atleast_1d(value)))
    except (TypeError, ValueError):
        raise ConfigError(f"{name} must be numbers of epochs, not {value!r}.") from None


def as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)
