"""The errors a user can act on. Each holds only its message, so it crosses processes intact."""

import difflib
from collections.abc import Iterable

_LONGEST_MESSAGE = 900  # characters
_LONGEST_WORD = 300


class UserError(Exception):
    """An error whose message is tidied, since it quotes names and values from outside."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(tidy(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(UserError, ValueError):
    """Settings are wrong, or do not fit the data or the cluster. Never counted as bad data."""


class ShardError(UserError):
    """A shard cannot be found or read."""


class SampleError(UserError, ValueError):
    """One sample is bad. `Loader(on_error="skip")` passes over it."""


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """Build the error for a name that is not among `known`, with the nearest that is."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    if nearest:
        return ConfigError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    return ConfigError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")


def printable(text: str) -> str:
    """Escape control codes and stray bytes, which names in a foreign tar may hold."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def tidy(message: str) -> str:
    """Make a message printable and short. Its start says what is wrong, and its end what to do."""
    words = (shortened(printable(word), _LONGEST_WORD) for word in message.split(" "))
    return shortened(" ".join(words), _LONGEST_MESSAGE)


def listed(names: Iterable[object], most: int = 5) -> str:
    """Join the first few names, and count the rest."""
    names = list(names)
    shown = ", ".join(shortened(str(name), 80) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def shortened(text: str, longest: int) -> str:
    """Cut the middle out of a text that is too long."""
    if len(text) <= longest:
        return text
    kept = (longest - len("[...]")) // 2
    return f"{text[:kept]}[...]{text[-kept:]}"
