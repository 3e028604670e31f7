"""Reads a search space from the command line's KEY=VALUES words."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.training.config import TrainConfig

FORMS = "KEY=LOW:HIGH, KEY=log:LOW:HIGH, KEY=A,B,C or KEY=grid:A,B,C"


@dataclass(frozen=True)
class Dimension:
    """The values that a sweep may give one config key."""

    form: str  # "range", "log", "choice" or "grid"
    values: list[Any]  # the two ends for "range" and "log", and otherwise every value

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
        return self.values if self.form in ("choice", "grid") else self.domain()

    def clip(self, value: Any) -> Any:
        """Bring a value back within bounds. PBT scales a value from a range even past its ends."""
        return min(max(value, min(self.values)), max(self.values))


def parse_space(words: tuple[str, ...], config: TrainConfig) -> dict[str, Dimension]:
    """Read the words, and check each value as part of `config`."""
    kinds = {key.name: key.metadata["kind"] for key in dataclasses.fields(TrainConfig)}
    space = {}
    for word in words:
        key, _, text = word.partition("=")
        key = key.replace("-", "_")
        if key not in kinds:
            raise unknown("config key", key, kinds)
        if kinds[key] not in (int, float, str, bool):
            raise ConfigError(f"{key} cannot be searched from the command line.")
        try:
            dimension = _parse_dimension(text, kinds[key])
        except (KeyError, ValueError):
            advice = _advice(text, kinds[key])
            raise ConfigError(f"Cannot read {word!r} as a search. {advice}") from None
        values = [_checked_value(config, key, value) for value in dimension.values]
        space[key] = Dimension(dimension.form, values)
    return space


def _advice(text: str, kind: type) -> str:
    numbers = "whole numbers" if kind is int else "numbers"
    if kind in (int, float) and ":" in text and not text.startswith("grid:"):
        lowest = "0 < " if text.startswith("log:") else ""
        return f"Write KEY=LOW:HIGH or KEY=log:LOW:HIGH, with {numbers} {lowest}LOW < HIGH."
    if text and kind is not str:
        return f"Its values must be {'true or false' if kind is bool else numbers}."
    return f"Write {FORMS}."


def _checked_value(config: TrainConfig, key: str, value: Any) -> Any:
    """Return the value as the config would hold it, or raise if the config refuses it."""
    changed = dataclasses.replace(config, **{key: value})
    return getattr(changed, key)


def _parse_dimension(text: str, kind: Any) -> Dimension:
    read: Any = _parse_bool if kind is bool else kind
    if text.startswith("grid:"):
        return Dimension("grid", [read(value) for value in text.removeprefix("grid:").split(",")])
    if kind in (int, float) and ":" in text:
        low, high = map(read, text.removeprefix("log:").split(":"))
        form = "log" if text.startswith("log:") else "range"
        if not low < high or (form == "log" and low <= 0):
            raise ValueError(text)
        return Dimension(form, [low, high])
    if not text:
        raise ValueError(text)
    return Dimension("choice", [read(value) for value in text.split(",")])


def _parse_bool(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]
