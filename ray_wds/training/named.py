"""Finds the callables that a config names as "package.module:function"."""

import pkgutil
from collections.abc import Callable
from typing import Any

from ray_wds.base.errors import ConfigError


def resolve(key: str, value: Any) -> Callable[..., Any]:
    """Return `value` if it is callable, or else import what it names."""
    if isinstance(value, str) and ":" in value:
        try:
            value = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"Cannot load {key} {value!r}: {error}. Its module must be importable on every "
                "worker."
            ) from error
    if not callable(value):
        raise ConfigError(f"{key} must be a callable or 'package.module:name', not {value!r}.")
    return value
