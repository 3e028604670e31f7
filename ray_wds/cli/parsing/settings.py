"""Lays a command's flags over its config file."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from ray_wds.cli.parsing.config_file import Setting, read_settings
from ray_wds.cli.parsing.flags import Typed, find_modules_here, parse_with_keys
from ray_wds.launch.hosts.names import DEFAULT_STORAGE, new_run_name
from ray_wds.training.config import TrainConfig
from ray_wds.training.config.dotted import FIELDS, spelled, top_key

T = TypeVar("T")

# A config may have only one of each pair, so a flag for either replaces the file's other one.
_RIVALS = (
    {"batch_size", "global_batch_size"},
    {"loss", "compute_loss"},
    *({name, f"optimizer_args.{name}"} for name in ("lr", "momentum", "weight_decay")),
)


def parse_with_config(
    options: type[T], command: str, arguments: list[str]
) -> tuple[T, TrainConfig]:
    """Return the command's own options, and a config that has its storage path and name."""
    typed = parse_with_keys(options, command, arguments, FIELDS)
    file = file_settings(typed)
    own = own_options(options, typed, file)
    searched: list[str] = []
    if hasattr(own, "search"):
        search = own.search
        if "search" not in typed.flags:  # A flag fixes a key that the file would search over.
            search = tuple(word for word in search if not is_replaced(_key_of(word), typed.flags))
            own = dataclasses.replace(own, search=search)  # type: ignore[type-var]
        searched = searched_keys(search)
        file = {key: setting for key, setting in file.items() if not _has_rival(key, searched)}
    values = config_values(typed, file, FIELDS)
    for key in searched:
        if key.startswith("mix_weights."):  # Every source needs a weight. Trials replace this one.
            values.setdefault(key, 1.0)
    if not values.get("storage_path"):
        values["storage_path"] = DEFAULT_STORAGE
    if not values.get("name"):
        values["name"] = new_run_name(command)
    find_modules_here()
    return own, TrainConfig.from_dict(values)


def file_settings(typed: Typed) -> dict[str, Setting]:
    """Return the settings of the config file that no flag replaces."""
    settings = {} if typed.config_file is None else read_settings(typed.config_file)
    return {key: setting for key, setting in settings.items() if not is_replaced(key, typed.flags)}


def own_options(options: Any, typed: Typed, file: dict[str, Setting]) -> Any:
    names = [field.name for field in dataclasses.fields(options)]
    return options(**config_values(typed, file, names))


def config_values(typed: Typed, file: dict[str, Setting], keys: Collection[str]) -> dict[str, Any]:
    """Return those of `keys` that the user gave, with their entries under dotted keys."""
    values = {key: setting.checked(key) for key, setting in file.items() if top_key(key) in keys}
    return values | {key: value for key, value in typed.flags.items() if top_key(key) in keys}


def searched_keys(words: Iterable[str]) -> list[str]:
    return [_key_of(word) for word in words]


def is_replaced(key: str, flags: dict[str, Any]) -> bool:
    is_covered = any(key == flag or key.startswith(f"{flag}.") for flag in flags)
    return is_covered or _has_rival(key, [flag for flag in flags if flags[flag] is not None])


def _has_rival(key: str, others: Iterable[str]) -> bool:
    return any({key, other} in _RIVALS for other in others)


def _key_of(search_word: str) -> str:
    return spelled(search_word.partition("=")[0])
