"""The errors a user can act on. Each holds only its message, so it crosses processes intact."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """Settings are wrong, or do not fit the data or the cluster. Never counted as bad data."""


class ShardError(Exception):
    """A shard cannot be found or read."""


class SampleError(ValueError):
    """One sample is bad. `Loader(on_error="skip")` passes over it."""


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """Build the error for a name that is not among `known`, with the nearest that is."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    if nearest:
        return ConfigError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    return ConfigError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a setting that is given and is not a whole number of at least `least`."""
    if value is None:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def printable(text: str) -> str:
    """Escape control codes and stray bytes, which names in a foreign tar may hold."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
