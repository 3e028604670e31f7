"""Reads the words that name a mixture's sources and weights: `web=PATTERN`, `web=0.7`."""

import glob
import re
from collections.abc import Sequence

from ray_wds.base.errors import ConfigError
from ray_wds.data.storage.locations import redact

_NAMED = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)


def named_shards(words: Sequence[str]) -> dict[str, list[str]]:
    """Return each source's patterns, or nothing if the words are plain locations."""
    sources: dict[str, list[str]] = {}
    unnamed = []
    for word in words:
        match = _NAMED.fullmatch(word)
        if match and not _begins_a_path(match[1]):
            sources.setdefault(match[1], []).append(match[2])
        else:
            unnamed.append(word)
    if sources and unnamed:
        raise ConfigError(
            f"{redact(unnamed[0])} is read as a location, but {next(iter(sources))}= names a "
            "source of a mixture. Write NAME=SHARDS for each source, with a NAME= that no file "
            "here begins with, or begin a path with ./"
        )
    return sources


def named_weights(words: Sequence[str]) -> dict[str, str]:
    weights = {}
    for word in words:
        match = _NAMED.fullmatch(word)
        if not match:
            raise ConfigError(f"Cannot read {redact(word)!r} in --mix-weights. Write NAME=WEIGHT.")
        if match[1] in weights:
            raise ConfigError(f"--mix-weights has {match[1]} twice. Keep one.")
        weights[match[1]] = match[2]
    return weights


def _begins_a_path(name: str) -> bool:
    """Tell a folder such as `split=train`, or a pattern of such folders, from a source's name."""
    return any(glob.iglob(f"{name}=*"))
