"""Parses a subcommand's flags, with keys of `TrainConfig` among them, grouped by topic."""

import dataclasses
import os
import re
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING
from typing import Annotated, Any, TypeVar, get_origin

import tyro

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import main_type
from ray_wds.base.yaml_values import read_value
from ray_wds.training.config_keys import TOPICS, Default, FirstRun
from ray_wds.training.train_config import (
    DICT_KEYS,
    FIELDS,
    SHARD_KEYS,
    entries_of,
    spelled,
    top_key,
)

T = TypeVar("T")
Flags = dict[str, Any]  # a command's own options, config keys, and dotted keys

_CONFIG_HELP = "YAML or JSON file with any of these settings. Flags win over it."
_ENTRIES = re.compile(r"\w[\w.-]*=|\{.*:.*\}$", re.DOTALL)
_SAID_ONCE = {
    **dict.fromkeys(("where", "train_select", "val_select"), "Join the conditions with `and`."),
    **dict.fromkeys(("join", "keys"), "Write a view with one, and select from that with the next."),
}


def parse(options: type[T], command: str, arguments: list[str]) -> T:
    _refuse_repeats(arguments, dataclasses.fields(options))  # type: ignore[arg-type]
    return tyro.cli(options, args=arguments, prog=f"ray-wds {command}")


def parse_with_keys(
    options: Any,
    command: str,
    arguments: list[str],
    keys: Collection[str],
    positionals: Mapping[str, tuple[Any, str]],
    default_hints: Mapping[str, str],
) -> Flags:
    """Return the positionals, `config`, and those of the options and keys that were typed.

    Args:
        positionals: The type and the help of each positional argument.
        default_hints: What `--help` says in place of a key's default.
    """
    entries, words = take_dict_flags(arguments)
    words += [f"--{key}" for key in entries if top_key(key) not in keys]  # for tyro to refuse
    known = [*FIELDS.values(), *dataclasses.fields(options)]
    _refuse_repeats(words, known)
    words = _spell_out_switches(words, known)
    named = {_flag_name(word) for word in words if word.startswith("--")}
    with_entries = {top_key(key) for key in entries}
    for name in sorted(with_entries & named):
        flag = flag_of(name)
        raise ConfigError(f"Give {flag} or {flag}.NAME, not both: each source needs a name.")
    has_shards = "config" in named or "train_shards" in with_entries
    groups = {}
    for topic in TOPICS:
        fields = [field for field in dataclasses.fields(topic) if field.name in keys]
        flags = [_flag(field, has_shards, default_hints) for field in fields]
        if flags:
            title = str(topic.__doc__).removeprefix("A ").capitalize()
            groups[topic.__name__] = _group(title, _dataclass(flags))
        if topic is FirstRun:
            groups["own"] = _group(command.capitalize(), options)
    config = Annotated[str | None, tyro.conf.arg(metavar="FILE", help=_CONFIG_HELP)]
    first = [(name, _positional(name, *each)) for name, each in positionals.items()]
    whole = _dataclass([*first, ("config", config, None), *groups.items()])
    whole.__doc__ = options.__doc__
    parsed = tyro.cli(
        whole, args=words, prog=f"ray-wds {command}", config=(tyro.conf.OmitArgPrefixes,)
    )
    values = {key: value for name in groups for key, value in vars(getattr(parsed, name)).items()}
    values = {k: None if v in (["None"], ("None",)) else v for k, v in values.items()}  # of a list
    typed = {key: value for key, value in values.items() if key in named}
    return typed | entries | {name: getattr(parsed, name) for name in ["config", *positionals]}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def like_key(name: str) -> Any:
    """Declare a command's own flag that has the default and the help of a config key."""
    return dataclasses.field(default=FIELDS[name].default, metadata=FIELDS[name].metadata)


def find_modules_here() -> None:
    """Let "module:factory" name a file in the working directory, as it would with `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _dataclass(fields: list[Any]) -> Any:
    return dataclasses.make_dataclass("Flags", fields, frozen=True, kw_only=True)


def _group(title: str, flags: type) -> Any:
    return Annotated[flags, tyro.conf.arg(name=title, help="")]


def _positional(name: str, kind: Any, text: str) -> Any:
    shown = tyro.conf.arg(metavar=name.upper() + ("" if kind is str else " ..."), help=text)
    return Annotated[kind, tyro.conf.Positional, shown]


def _flag(key: dataclasses.Field[Any], is_given: bool, default_hints: Mapping[str, str]) -> Any:
    kind, text, hint = main_type(key.type), key.metadata["help"], default_hints.get(key.name)
    if key.name in DICT_KEYS:  # It is here only for --help.
        hint = f"(or {flag_of(key.name)}.NAME VALUE, or JSON)"
        shown = tyro.conf.arg(metavar="NAME=VALUE ...", help=text, help_behavior_hint=hint)
        return key.name, Annotated[str, shown], ""
    default = None if key.default is MISSING and is_given else key.default
    if isinstance(default, Default):  # tyro would take its class for the flag's type.
        default = float(default)
    shown = tyro.conf.arg(help=text, help_behavior_hint=hint)
    flag_type = Annotated[kind | None if default is None else kind, shown]  # type: ignore[valid-type]
    return key.name, flag_type, dataclasses.field(default=default)


def _flag_name(word: str) -> str:
    name = word.partition("=")[0].removeprefix("--").replace("-", "_")
    return name if name in FIELDS else name.removeprefix("no_")


def _refuse_repeats(arguments: list[str], fields: Iterable[dataclasses.Field[Any]]) -> None:
    """A later flag replaces an earlier one, which nobody expects of one that could add to it."""
    typed = Counter(_flag_name(word) for word in arguments if word.startswith("--"))
    for field in fields:
        is_list = get_origin(main_type(field.type)) in (list, tuple)
        way_out = "Put all its values after one." if is_list else _SAID_ONCE.get(field.name)
        if typed[field.name] > 1 and way_out:
            raise ConfigError(f"{flag_of(field.name)} is given more than once. {way_out}")


def _spell_out_switches(arguments: list[str], fields: list[dataclasses.Field[Any]]) -> list[str]:
    """Let a switch that may also be None be given like any other. tyro wants its value."""
    switches = {field.name for field in fields if field.type == bool | None}
    spelled: list[str] = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name = _flag_name(word) if word.startswith("--") else ""
        has_value = "=" in word or following.lower() in ("true", "false", "none")
        if name in switches and not has_value:
            spelled += [flag_of(name), str(not word.startswith("--no"))]
        else:
            spelled.append(word)
    return spelled


def take_dict_flags(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the entries that the words set, under dotted keys, and the other words.

    The flags of the dict keys have open-ended names, so tyro cannot take them.
    """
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
    flag = flag_of(top_key(key))
    if top_key(key) in SHARD_KEYS:
        return ConfigError(f"{problem}. Write {flag}.NAME SHARDS.")
    return ConfigError(f"{problem}. Write {flag}.NAME VALUE, {flag} NAME=VALUE, or a JSON object.")
