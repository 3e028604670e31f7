"""Writes reference.md from the config's keys and the commands' options. `make docs` runs it."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import tyro

from ray_wds.base.values import main_type
from ray_wds.cli import settings
from ray_wds.cli.main import COMMANDS
from ray_wds.training.config_keys import TOPICS
from ray_wds.training.train_config import FIELDS

PAGE = Path(__file__).with_name("reference.md")

KEYS = """\
# Reference

<!-- `make docs` writes this page from the code. -->

Defaults are in brackets.

## Config keys

`train_loop` and `TrainConfig` take these keys. A callable may be given by its name, as
`"package.module:function"`. `"1e-3"`, `64.0` and `"false"` mean what they say, and `None` is the
default. A dotted key such as `model_args.drop_rate` sets one entry of a dict.
"""

FLAGS = """\
## Commands

Every key is a flag of `train` and `tune`, with hyphens. `predict` and `export` take the keys that
they read, by default as the checkpoint has them. One `--config` file in YAML or JSON serves all
four, and its relative paths start at the working directory. A switch also has a `--no-` form, a
dict's entry is given as `--model-args.NAME VALUE`, and `None` unsets a key. Flags that several
commands have are under [Shared flags](#shared-flags).

`SHARDS` is anything that a [`DataSource`](data.md) takes; quote braces and globs. `inspect`,
`simulate` and `bench` also take a mixture, as `NAME=SHARDS`. Bad input exits with status 1, and a
wrong flag with 2. `RAY_WDS_LOG=debug` shows more.
"""


def page() -> str:
    sections = [KEYS]
    for topic in TOPICS:
        lines = [line(key.name, key, key.metadata["help"]) for key in dataclasses.fields(topic)]
        sections.append(section(str(topic.__doc__), lines))
    flags = {command: dict(flags_of(command)) for command in COMMANDS}
    takers = defaultdict(list)  # for each flag as it is described, the commands that have it
    for command, lines in flags.items():
        for described in lines.items():
            takers[described].append(command)
    by_takers = defaultdict(dict)
    for (name, text), commands in takers.items():
        by_takers[", ".join(commands)][name] = text
    sections.append(FLAGS)
    for command in COMMANDS:
        own = listed(by_takers.pop(command, {}))
        title = " ".join([command, *map(str.upper, arguments_of(command))])
        sections.append(section(title, [f"{usage(command)}\n", *own]).rstrip() + "\n")
    sections.append("## Shared flags\n")
    sections += [section(commands, listed(lines)) for commands, lines in by_takers.items()]
    return "\n".join(sections).replace("__key__", "`__key__`")


def options_of(command: str) -> Any:
    module = importlib.import_module(f"ray_wds.cli.{command}")
    return getattr(module, "Options", None) or getattr(settings, f"{command.title()}Options")


def arguments_of(command: str) -> dict[str, str]:
    """Return the help for each of a command's positional arguments."""
    options = options_of(command)
    helps = attribute_docstrings(options)
    arguments = {f.name: helps[f.name] for f in dataclasses.fields(options) if is_positional(f)}
    if command == "map":  # One list of words holds all three.
        return {"shards function folder": helps["shards"]}
    positionals = getattr(importlib.import_module(f"ray_wds.cli.{command}"), "POSITIONALS", {})
    return arguments | {name: text for name, (_, text) in positionals.items()}


def usage(command: str) -> str:
    """Say what a command does, and what its arguments are. The page explains SHARDS once."""
    arguments = arguments_of(command).items()
    told = [f"`{name.upper()}`: {text}" for name, text in arguments if name != "shards"]
    return " ".join([*options_of(command).__doc__.split(), *told])


def flags_of(command: str) -> Iterator[tuple[str, str | None]]:
    """Yield each flag and its line, which is None if the flag only repeats a key."""
    options = options_of(command)
    helps = attribute_docstrings(options)
    for field in itertools.filterfalse(is_positional, dataclasses.fields(options)):
        name = flag(field.name)
        is_key = field.name in FIELDS and field.metadata == FIELDS[field.name].metadata
        yield name, None if is_key else line(name, field, helps[field.name])


def listed(lines: dict[str, str | None]) -> list[str]:
    keys = ", ".join(f"`{name}`" for name, text in lines.items() if text is None)
    return [*filter(None, lines.values()), *([f"- Keys: {keys}."] if keys else [])]


def is_positional(field: dataclasses.Field[Any]) -> bool:
    return tyro.conf.Positional in getattr(field.type, "__metadata__", ())


def attribute_docstrings(options: type) -> dict[str, str]:
    found = {}
    for base in reversed(options.__mro__[:-1]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for field, following in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[field.target.id] = " ".join(following.value.value.split())
    return found


def line(name: str, field: dataclasses.Field[Any], text: str) -> str:
    kind, default = main_type(field.type), field.default
    if get_origin(kind) is Literal and not all(word in text for word in get_args(kind)):
        *others, last = get_args(kind)
        text += f" One of {', '.join(others)} and {last}."
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, float):
        default = f"{default:g}"
    elif isinstance(default, tuple):
        default = ", ".join(default) or None
    shown = "" if default is None or default is dataclasses.MISSING else f" ({default})"
    return f"- `{name}`{shown}: {text}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([f"### {title}\n", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
