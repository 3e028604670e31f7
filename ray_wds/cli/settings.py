"""The settings of the commands that take a config: their own options, the file, and the flags.

One file of `--config` may hold the options of all. Each setting keeps its line, and flags win.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_count, as_field, as_path
from ray_wds.base.yaml_values import read_entries
from ray_wds.cli.flags import Flags, find_modules_here, parse_with_keys
from ray_wds.launch.cluster import ClusterOptions
from ray_wds.launch.names import DEFAULT_STORAGE, new_run_name
from ray_wds.training.train_config import (
    DICT_KEYS,
    FIELDS,
    RIVALS,
    TrainConfig,
    as_key,
    entries_of,
    spelled,
    top_key,
)

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ClusterOptions):
    """Train a model from shards, on Ray or as a torchrun rank."""


@dataclass(frozen=True, kw_only=True)
class TuneOptions(ClusterOptions):
    """Sweep training settings. Running again under the same --name continues or extends it."""

    search: tuple[str, ...] = ()
    """What to vary: KEY=LOW:HIGH, KEY=log:LOW:HIGH, KEY=A,B,C or KEY=grid:A,B,C."""
    trials: int = 8
    """Random draws, each repeated for every point of a grid."""
    scheduler: Literal["random", "asha", "pbt"] = "random"
    """random finishes every trial, asha stops weak ones, pbt clones strong ones."""
    grace_period: int | None = None
    """For asha: validations that every trial gets; 1 by default."""
    reduction_factor: float | None = None
    """For asha: one trial in so many goes on; 2 by default."""
    searcher: Literal["random", "optuna"] = "random"
    """optuna draws near the best settings, and not at random."""
    max_workers: int | None = None
    """Once no trial waits, let each grow to so many workers."""
    metric: str | None = None
    """What to rank by; by default best_metric, val_acc or val_loss."""
    time_budget_s: float | None = None
    """Stop after so many seconds."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a trained model as a folder for transformers, timm, peft or safetensors."""

    ema: bool | None = None
    """Use the averaged weights; by default, if best_metric was theirs."""
    trust: bool = False
    """Let the checkpoint name any code, beyond the built-ins and your own."""


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ExportOptions, ClusterOptions):
    """Write a model's predictions to a Parquet file, and score them if there are labels."""

    address: str | None = None
    """Ray cluster to predict on."""
    max_failures: int = 0
    """How often Ray starts over; -1 for always."""
    output: str = "predictions.parquet"
    """Path or URL of the table, which rank 0 writes."""


_OPTIONS = {
    field.name: field
    for options in (TrainOptions, TuneOptions, PredictOptions)
    for field in dataclasses.fields(options)
}


@dataclass(frozen=True)
class Setting:
    """One value of a config file."""

    value: Any
    where: str  # the file and the line

    def checked(self, key: str) -> Any:
        """Return the value. It is checked only when used, since a flag may replace it."""
        try:
            if key in _OPTIONS:
                return _as_option(_OPTIONS[key], self.value)
            return as_key(FIELDS[key], self.value) if key in FIELDS else self.value
        except ConfigError as error:
            raise ConfigError(f"{self.where}: {error}") from None


File = dict[str, Setting]  # Each entry of a dict key is one, under its dotted key.


def _read_settings(path: str) -> File:
    settings = {}
    for entry in read_entries(as_path("--config", path)):
        key, where = spelled(entry.key), f"{path}, line {entry.line}"
        name = top_key(key)
        if name not in FIELDS and name not in _OPTIONS:
            raise ConfigError(f"{where}: {unknown('config key', name, [*FIELDS, *_OPTIONS])}")
        if name != key and name not in DICT_KEYS:
            raise ConfigError(f"{where}: {key} reaches into {name}, which is not a dict.")
        # As on a command line, a key says what its text means. An entry of a dict cannot.
        value = entry.value if name in DICT_KEYS else entry.as_typed
        for dotted, each in _dotted(key, value).items():
            if dotted in settings:
                raise ConfigError(f"{where}: {dotted} is set twice. Keep one.")
            settings[dotted] = Setting(each, where)
    return settings


def _dotted(key: str, value: Any) -> dict[str, Any]:
    is_dict = key in DICT_KEYS and isinstance(value, Mapping)
    return entries_of(key, value) if is_dict else {key: value}


def _as_option(option: dataclasses.Field[Any], value: Any) -> Any:
    if value is None:
        return option.default
    if option.name == "max_failures":
        return as_count(option.name, value, least=-1)
    return _search_words(value) if option.name == "search" else as_field(option, value)


def _search_words(search: Any) -> tuple[str, ...]:
    """Return the words that `--search` would take."""
    if isinstance(search, str):
        return tuple(re.split(r"\s+(?=[\w.-]+=)", search.strip()))
    if isinstance(search, list):
        return tuple(word for item in search for word in _search_words(item))
    if not isinstance(search, Mapping):
        raise ConfigError(f"search holds {search!r}. Write KEY=VALUES, or KEY: VALUES.")
    dimensions = (_dotted(spelled(str(key)), values) for key, values in search.items())
    return tuple(_search_word(key, values) for each in dimensions for key, values in each.items())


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


def parse_with_file(
    options: type[T],
    command: str,
    arguments: list[str],
    keys: Collection[str],
    positionals: Mapping[str, tuple[Any, str]],
    default_hints: Mapping[str, str],
) -> tuple[T, Flags, File]:
    """Return the command's own options, all flags, and the file's settings that none replaces."""
    flags = parse_with_keys(options, command, arguments, keys, positionals, default_hints)
    file = {} if flags["config"] is None else _read_settings(flags["config"])
    file = {key: each for key, each in file.items() if not _is_replaced(key, flags)}
    find_modules_here()
    names = [field.name for field in dataclasses.fields(options)]  # type: ignore[arg-type]
    return options(**given_values(flags, file, names)), flags, file


def parse_with_config(
    options: type[T], command: str, arguments: list[str]
) -> tuple[T, TrainConfig]:
    """Return the command's own options, and a config that has its storage path and name."""
    own, flags, file = parse_with_file(options, command, arguments, FIELDS, {}, {})
    search = getattr(own, "search", ())
    if search and "search" not in flags:  # A flag fixes a key that the file would search over.
        search = tuple(word for word in search if not _is_replaced(_key_of(word), flags))
        own = dataclasses.replace(own, search=search)  # type: ignore[type-var]
    searched = list(map(_key_of, search))
    file = {key: each for key, each in file.items() if not _has_rival(key, searched)}
    values = given_values(flags, file, FIELDS)
    for key in searched:
        if key.startswith("mix_weights."):  # Every source needs a weight. Trials replace this one.
            values.setdefault(key, 1.0)
    values["storage_path"] = values.get("storage_path") or DEFAULT_STORAGE
    values["name"] = values.get("name") or new_run_name(command)
    return own, TrainConfig.from_dict(values)


def given_values(flags: Flags, file: File, keys: Collection[str]) -> dict[str, Any]:
    """Return those of `keys` that the user gave, with their entries under dotted keys."""
    values = {key: each.checked(key) for key, each in file.items() if top_key(key) in keys}
    return values | {key: value for key, value in flags.items() if top_key(key) in keys}


def without_searched(file: File) -> File:
    """Leave out the keys that a file's sweep searches, for which each trial had its own value."""
    search = file["search"].checked("search") if "search" in file else ()
    return {key: each for key, each in file.items() if key not in map(_key_of, search)}


def _is_replaced(key: str, flags: Flags) -> bool:
    is_covered = any(key == flag or key.startswith(f"{flag}.") for flag in flags)
    return is_covered or _has_rival(key, [flag for flag in flags if flags[flag] is not None])


def _has_rival(key: str, others: Iterable[str]) -> bool:
    """A flag for one of two rivals replaces the file's other one."""
    return any({key, other} in RIVALS for other in others)


def _key_of(search_word: str) -> str:
    return spelled(search_word.partition("=")[0])
