"""Reads the file of `--config`: config keys and the commands' own options, each with its line."""

import json
import os
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_count, as_number, as_path, as_switch
from ray_wds.base.yaml_values import NULL, Reader
from ray_wds.cli.parsing.options import ALL_OPTIONS
from ray_wds.training.config.dotted import DICT_KEYS, FIELDS, entries_of, spelled, top_key

_OPTION_TYPES = {
    name: kind for options in ALL_OPTIONS for name, kind in typing.get_type_hints(options).items()
}
_MAY_HOLD_SEVERAL = (
    *("train_shards", "val_shards", "counts", "image_size", "lr_milestones"),
    *("trackers", "callbacks", "search", *DICT_KEYS),
)
_LARGEST_FILE = 16 << 20  # bytes


@dataclass(frozen=True)
class Setting:
    """One value of a config file."""

    value: Any
    where: str  # the file and the line

    def checked(self, key: str) -> Any:
        """Return the value. It is checked only when used, since a flag may replace it."""
        try:
            if key in _OPTION_TYPES:
                return _as_option(key, self.value)
            check = FIELDS[key].metadata["check"] if key in FIELDS else None
            if check is not None and self.value is not None:
                check(key, self.value)
        except ConfigError as error:
            raise ConfigError(f"{self.where}: {error}") from None
        return self.value


def read_settings(path: str) -> dict[str, Setting]:
    """Return a file's settings. Each entry of a dict key is one, under its dotted key."""
    text = _read_text(path)
    settings: dict[str, Setting] = {}
    try:
        for key, setting in _settings_in(text, path):
            if key in settings:
                raise ConfigError(f"{setting.where}: {key} is set twice. Keep one.")
            settings[key] = setting
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_ours = type(error) is yaml.MarkedYAMLError
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = "" if is_ours else " Indent with spaces, and quote values that begin with a sign."
        raise ConfigError(f"{path}, line {line}: {problem}.{advice}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} holds control codes. Name a YAML or JSON file.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a config.") from None
    return settings


def _read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(as_path("--config", path)), "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{path} has over 16 MiB, so it is no config. Name a YAML or JSON file.")
    try:
        text = data.decode(json.detect_encoding(data))  # which also goes by a byte order mark
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not text. Save the config as UTF-8.") from None
    is_json = text.lstrip().startswith("{")
    return text.replace("\t", " ") if is_json else text  # JSON may be indented with tabs.


def _settings_in(text: str, path: str) -> Iterator[tuple[str, Setting]]:
    reader = Reader(text)
    root = reader.checked_root()
    if root is None or root.tag == NULL:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must be a mapping, with a line like `epochs: 10` for each key.")
    reader.flatten_mapping(root)  # This puts what `<<` brings first, so that later keys win.
    nodes = {spelled(name.value): (name, node) for name, node in root.value}
    for key, (name, node) in nodes.items():
        where = f"{path}, line {name.start_mark.line + 1}"
        try:
            value = _value_of(key, node, reader)
        except (ValueError, KeyError) as error:  # ours, or from a tag as in `!!float x`
            raise ConfigError(f"{where}: {error}") from None
        is_dict = key in DICT_KEYS and isinstance(value, Mapping)
        for dotted, entry in (entries_of(key, value) if is_dict else {key: value}).items():
            yield dotted, Setting(entry, where)


def _value_of(key: str, node: yaml.Node, reader: Reader) -> Any:
    name = top_key(key)
    if name not in FIELDS and name not in _OPTION_TYPES:
        raise unknown("config key", name, [*FIELDS, *_OPTION_TYPES])
    if name != key and name not in DICT_KEYS:
        raise ConfigError(f"{key} reaches into {name}, which is not a dict.")
    if not isinstance(node, yaml.ScalarNode):
        if name not in _MAY_HOLD_SEVERAL:
            raise ConfigError(f"{key} takes one value. To try several, put it under search.")
    elif name not in DICT_KEYS and node.tag != NULL:
        reader.construct_document(node)  # which refuses an unknown tag
        return node.value  # As on a command line, the key decides: `name: 1.10` is no number.
    return reader.construct_document(node)


def _as_option(name: str, value: Any) -> Any:
    if value is None:
        return next(getattr(options, name) for options in ALL_OPTIONS if hasattr(options, name))
    if name == "search":
        return _search_words(value)
    kind = _OPTION_TYPES[name]
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        raise unknown(name, value, typing.get_args(kind))
    if kind is int:
        return as_count(name, value, least=-1)
    if kind is float:
        return float(as_number(name, value))
    return as_switch(name, value) if kind is bool else value


def _search_words(search: Any) -> tuple[str, ...]:
    """Return the words that `--search` would take."""
    if isinstance(search, str):
        return tuple(re.split(r"\s+(?=[\w.-]+=)", search.strip()))
    if isinstance(search, list):
        return tuple(word for item in search for word in _search_words(item))
    if not isinstance(search, Mapping):
        raise ConfigError(f"search holds {search!r}. Write KEY=VALUES, or KEY: VALUES.")
    words = []
    for typed, values in search.items():
        key = spelled(str(typed))
        is_dict = key in DICT_KEYS and isinstance(values, Mapping)
        dimensions = entries_of(key, values) if is_dict else {key: values}
        words += [_search_word(*dimension) for dimension in dimensions.items()]
    return tuple(words)


def _search_word(key: str, values: Any) -> str:
    if isinstance(values, Mapping):
        raise ConfigError(
            f"The search over {key} is a mapping. Write LOW:HIGH, log:LOW:HIGH, grid:A,B or a list."
        )
    if not isinstance(values, list):
        return f"{key}={values}"
    is_entry = "." in key
    written = (json.dumps(value, default=str) if is_entry else str(value) for value in values)
    return f"{key}={','.join(written)}"
