"""Reads a search space from KEY=VALUES words, and checks it before Ray starts."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_origin

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.seeding import preserved_globals, seed_weights
from ray_wds.base.values import main_type
from ray_wds.base.yaml_values import read_value
from ray_wds.training import assembly
from ray_wds.training.config_record import holds_secret
from ray_wds.training.group import Group
from ray_wds.training.preflight import check_names
from ray_wds.training.train_config import (
    DICT_KEYS,
    FIELDS,
    TrainConfig,
    changed,
    spelled,
    top_key,
    value_at,
)

FORMS = "KEY=LOW:HIGH, KEY=log:LOW:HIGH, KEY=A,B,C or KEY=grid:A,B,C"
_PBT_KEYS = ("lr", "momentum", "weight_decay", "batch_size", "global_batch_size", "clip_grad")
_PBT_DICTS = ("model_args", "loss_args", "optimizer_args", "transform_args", "mix_weights")
_SIZES = ("batch_size", "global_batch_size", "grad_accum_steps", "drop_last")


@dataclass(frozen=True)
class Dimension:
    """The values that a sweep may give one config key, or one entry of a dict key."""

    form: str  # "range", "log", "choice" or "grid"
    values: list[Any]  # the two ends for "range" and "log", and otherwise every value

    @property
    def is_range(self) -> bool:
        return self.form in ("range", "log")

    def domain(self) -> Any:
        """Return the dimension as an entry of Tune's `param_space`."""
        from ray import tune

        if self.form == "choice":
            return tune.choice(self.values)
        if self.form == "grid":
            return tune.grid_search(self.values)
        low, high = self.values
        if isinstance(low, int):
            integers = tune.lograndint if self.form == "log" else tune.randint
            return integers(low, high + 1)  # Tune leaves out the upper end.
        floats = tune.loguniform if self.form == "log" else tune.uniform
        return floats(low, high)

    def mutation(self) -> Any:
        """Return the dimension as an entry of PBT's `hyperparam_mutations`."""
        return self.domain() if self.is_range else self.values


Space = dict[str, Dimension]


def parse_space(words: tuple[str, ...], config: TrainConfig) -> Space:
    """Read the words, and check each value as part of `config`."""
    space = {}
    for word in words:
        typed, _, text = word.partition("=")
        key = spelled(typed)
        if key in space:
            raise ConfigError(f"The search has {key} twice. Give all its values in one word.")
        kind = _kind_of(key, text, config)
        try:
            dimension = _parse_dimension(text, kind)
        except (KeyError, ValueError):
            raise ConfigError(
                f"Cannot read {word!r}. Write {FORMS}, with values of type {kind.__name__} and "
                "LOW < HIGH, and for log: 0 < LOW."
            ) from None
        # The config refuses a wrong value, and gives a right one the form that a trial will have.
        values = [value_at(changed(config, {key: value}), key) for value in dimension.values]
        if "_args." in key and any(holds_secret(key, value) for value in values):
            raise ConfigError(f"{key} looks like a secret, and Tune stores what it searches over.")
        space[key] = Dimension(dimension.form, values)
    return space


def _kind_of(key: str, text: str, config: TrainConfig) -> type:
    """Return the type of a key's values. It is `object` for an entry that may hold anything."""
    name = top_key(key)
    if name not in FIELDS:
        raise unknown("config key", name, FIELDS)
    if name in DICT_KEYS:
        if name == key or "" in key.split("."):
            raise ConfigError(f"{name} is a dict. Search one of its entries: {name}.NAME=VALUES.")
        return float if name == "mix_weights" else _kind_of_entry(text, value_at(config, key))
    if name != key:
        raise ConfigError(f"{key} reaches into {name}, which is not a dict.")
    kind: type = main_type(FIELDS[name].type)
    if get_origin(kind) is Literal:
        return str
    if kind not in (int, float, str, bool):
        raise ConfigError(f"{key} cannot be searched from the command line.")
    return kind


def _kind_of_entry(text: str, configured: Any) -> type:
    """A range is of whole numbers if both ends are, unless the config's own value is a float."""
    is_range = text.startswith("log:") or re.match(r"[-+.\d][-+.\de]*:", text, re.IGNORECASE)
    if not is_range:
        return object
    is_whole = re.fullmatch(r"(log:)?[-+]?\d+:[-+]?\d+", text)
    return int if is_whole and not isinstance(configured, float) else float


def _parse_dimension(text: str, kind: Any) -> Dimension:
    if text.startswith("grid:"):
        return Dimension("grid", _parse_list(text.removeprefix("grid:"), kind))
    if kind in (int, float) and ":" in text:
        low, high = map(kind, text.removeprefix("log:").split(":"))
        form = "log" if text.startswith("log:") else "range"
        if not low < high or (form == "log" and low <= 0):
            raise ValueError(text)
        return Dimension(form, [low, high])
    return Dimension("choice", _parse_list(text, kind))


def _parse_list(text: str, kind: Any) -> list[Any]:
    if not text:
        raise ValueError(text)
    if kind is object:
        return list(read_value(f"[{text}]"))
    read = _parse_bool if kind is bool else kind
    return [None if word in ("null", "None") else read(word) for word in text.split(",")]


def _parse_bool(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


def first_trial(config: TrainConfig, space: Space) -> TrainConfig:
    """Return a config to check, with the searched keys that others may need, such as ema_decay.

    Sizes are left out: one that does not fit the data fails its trial, and not the sweep.
    """
    firsts = {key: dimension.values[0] for key, dimension in space.items() if key not in _SIZES}
    return changed(config, firsts)


def check_space(config: TrainConfig, space: Space, scheduler: str) -> None:
    first = first_trial(config, space)
    for key, dimension in space.items():
        for value in dimension.values:
            check_names(changed(first, {key: value}))
    if scheduler == "pbt":
        _check_mutable(first, space)


def _check_mutable(config: TrainConfig, space: Space) -> None:
    fixed = [key for key in space if key not in _PBT_KEYS and top_key(key) not in _PBT_DICTS]
    if fixed or not space:
        problem = f"cannot change {min(fixed)}" if space else "needs --search"
        raise ConfigError(
            f"PBT {problem}. It searches only over {', '.join(_PBT_KEYS)}, and the entries of "
            f"{', '.join(_PBT_DICTS)}."
        )
    for key, dimension in space.items():
        if key == "transform_args.size" or _changes_saved_state(config, key, dimension.values):
            raise ConfigError(
                f"PBT cannot change {key}: it decides shapes or values of the weights, which a "
                "trial takes over from another. Use --scheduler asha or random."
            )


def _changes_saved_state(config: TrainConfig, key: str, values: list[Any]) -> bool:
    """Tell whether a checkpoint holds a key's effect, so that loading one would undo a mutation."""
    if top_key(key) not in ("model_args", "loss_args"):
        return False
    states = (_first_state(changed(config, {key: value}), top_key(key)) for value in values)
    first = next(states)
    return any(
        state.keys() != first.keys()
        or not all(torch.equal(tensor, first[name]) for name, tensor in state.items())
        for state in states
    )


def _first_state(config: TrainConfig, dict_key: str) -> dict[str, torch.Tensor]:
    """Build the model or the loss from the run's seed, and return its tensors."""
    cpu = torch.device("cpu")
    with preserved_globals():
        seed_weights(config.seed, cpu)
        if dict_key == "model_args":
            module = assembly.model_recipe(config).build(fetch_weights=False)
        else:
            module = assembly.new_objective(config, Group(cpu)).loss.module
    return {
        name: value
        for name, value in module.state_dict().items()
        if isinstance(value, torch.Tensor) and not (nn.parameter.is_lazy(value) or value.is_meta)
    }
