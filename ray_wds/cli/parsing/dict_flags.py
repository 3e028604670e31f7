"""Takes the flags of the dict keys out of a command line, since their names are open-ended."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.yaml_values import read_value
from ray_wds.training.config.dotted import DICT_KEYS, entries_of, spelled, top_key
from ray_wds.training.config.train_config import SHARD_KEYS

_ENTRIES = re.compile(r"\w[\w.-]*=|\{.*:.*\}$", re.DOTALL)


def take_dict_flags(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the entries that the words set, under dotted keys, and the other words."""
    entries: dict[str, Any] = {}
    others = []
    words = deque(arguments)
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        key = spelled(flag.removeprefix("--"))
        names_a_source = "." in key and top_key(key) in SHARD_KEYS
        if not flag.startswith("--") or not (names_a_source or top_key(key) in DICT_KEYS):
            others.append(word)
            continue
        if not equals:
            if not words or words[0].startswith("--"):
                raise _misuse(key, f"{flag} has no value")
            value = words.popleft()
        if key not in DICT_KEYS:
            entries[key] = value if names_a_source else read_value(value)
            continue
        entries |= _entries_in(key, value)
        while words and _ENTRIES.match(words[0]):
            entries |= _entries_in(key, words.popleft())
    for key in entries:
        if "" in key.split("."):
            raise _misuse(key, f"{key} lacks the name of an entry")
    return entries, others


def _entries_in(key: str, word: str) -> dict[str, Any]:
    name, equals, text = word.partition("=")
    if equals and not word.startswith("{"):
        return entries_of(key, {name: read_value(text)})
    value = read_value(word)
    if value is None:
        return {key: None}
    # YAML takes {a:1} and {a=1} for a name without a value.
    if not isinstance(value, Mapping) or any(re.search("[:=]", str(name)) for name in value):
        raise _misuse(key, f"Cannot read {word!r} as entries of {key}")
    return entries_of(key, value)


def _misuse(key: str, problem: str) -> ConfigError:
    flag = "--" + top_key(key).replace("_", "-")
    if top_key(key) in SHARD_KEYS:
        return ConfigError(f"{problem}. Write {flag}.NAME SHARDS.")
    return ConfigError(f"{problem}. Write {flag}.NAME VALUE, {flag} NAME=VALUE, or a JSON object.")
