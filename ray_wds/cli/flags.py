"""Parses a subcommand's flags, with the keys of `TrainConfig` among them where it trains."""

import dataclasses
import os
import sys
from typing import Annotated, Any, Literal, TypeVar

import tyro

from ray_wds.launch.hosts.names import DEFAULT_STORAGE, new_run_name
from ray_wds.training.config import TrainConfig

T = TypeVar("T")


def parse(options: type[T], command: str, arguments: list[str]) -> T:
    return tyro.cli(options, args=arguments, prog=f"ray-wds {command}")


def parse_with_config(
    options: type[T], command: str, arguments: list[str]
) -> tuple[T, TrainConfig]:
    """Return the command's own options, and a config that has its storage path and name."""
    keys = dataclasses.fields(TrainConfig)
    flags = [(key.name, _flag_type(key), dataclasses.field(default=key.default)) for key in keys]
    joined = dataclasses.make_dataclass("Flags", flags, bases=(options,), frozen=True, kw_only=True)
    joined.__doc__ = options.__doc__
    parsed: Any = parse(joined, command, _spell_out_gpu(arguments))
    values = {key.name: getattr(parsed, key.name) for key in keys}
    values["storage_path"] = values["storage_path"] or DEFAULT_STORAGE
    values["name"] = values["name"] or new_run_name(command)
    find_modules_here()
    return parsed, TrainConfig(**values)


def find_modules_here() -> None:
    """Let "module:factory" name a file in the working directory, as it would with `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _flag_type(key: dataclasses.Field[Any]) -> Any:
    kind, among = key.metadata["kind"], key.metadata["among"]
    kind = Literal[among] if among else kind  # type: ignore[valid-type]
    return Annotated[
        kind | None if key.default is None else kind, tyro.conf.arg(help=key.metadata["help"])
    ]


def _spell_out_gpu(arguments: list[str]) -> list[str]:
    """Let use_gpu, which has a third state, be given like any other switch."""
    spelled: list[str] = []
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        switch = word.replace("_", "-")
        if switch in ("--use-gpu", "--no-use-gpu") and following.startswith("-"):
            spelled += ["--use-gpu", str(switch == "--use-gpu")]
        else:
            spelled.append(word)
    return spelled
