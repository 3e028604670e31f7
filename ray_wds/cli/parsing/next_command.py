"""Turns a `ray-wds tune` command line into the `ray-wds train` one that goes on with a trial."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ray_wds.cli.parsing.options import TuneOptions
from ray_wds.data.storage.locations import redact
from ray_wds.training.config.dotted import spelled
from ray_wds.training.config.plain import PRIVATE_KEYS, SECRET_KEYWORDS

_HIDDEN = "..."
_SECRET_NAMES = "|".join(SECRET_KEYWORDS).replace("_", "[-_]")
_SECRET_ENTRY = re.compile(rf"""(\b(?:{_SECRET_NAMES})(?:=|["']?: *)).*""")  # to the word's end


def train_command(arguments: list[str], changes: Mapping[str, Any]) -> str:
    """Keep the flags that were typed, but for the sweep's own and those that `changes` replaces."""
    dropped = {*TuneOptions.__annotations__, *changes, "init_from"}
    words, key = ["ray-wds", "train"], ""
    for word in arguments:
        is_flag = word.startswith("--")
        if is_flag:
            key = spelled(word.removeprefix("--").partition("=")[0]).removeprefix("no_")
        if key not in dropped:
            words.append(_without_secrets(word, key, is_flag))
    for key, value in changes.items():
        name, dot, entry = key.partition(".")
        flag = name.replace("_", "-") + dot + entry
        if isinstance(value, bool) and not dot:
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:  # An entry's value is read as YAML, which JSON is.
            words += [f"--{flag}", json.dumps(value) if dot else str(value)]
    return shlex.join(words)


def _without_secrets(word: str, key: str, is_flag: bool) -> str:
    flag, equals, value = word.partition("=") if is_flag else ("", "", word)
    name, _, entry = key.partition(".")
    if name in PRIVATE_KEYS:
        value = redact(value)
    elif name.endswith("_args") and value:
        value = _HIDDEN if entry in SECRET_KEYWORDS else _SECRET_ENTRY.sub(rf"\1{_HIDDEN}", value)
    return flag + equals + value
