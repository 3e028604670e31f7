"""Reads a search space from the command line's KEY=VALUES words."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.training.config import TrainConfig

FORMS = "KEY=LOW:HIGH, KEY=log:LOW:HIGH, KEY=A,B,C or KEY=grid:A,B,C"


@dataclass(frozen=True)
class Dimension:
    form: str  # "range", "log", "choice" or "grid"
    values: list[Any]

    def domain(self) -> Any:
        from ray import tune

        if self.form in ("choice", "grid"):
            return (tune.choice if self.form == "choice" else tune.grid_search)(self.values)
        low, high = self.values
        if isinstance(low, int):
            return (tune.lograndint if self.form == "log" else tune.randint)(low, high + 1)
        return (tune.loguniform if self.form == "log" else tune.uniform)(low, high)

    def mutation(self) -> Any:
        """PBT moves along a list, but scales what comes from a range, even past its ends."""
        return self.values if self.form in ("choice", "grid") else self.domain()

    def clip(self, value: Any) -> Any:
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
        try:
            space[key] = _dimension(text, kinds[key])
        except (KeyError, ValueError):
            raise ConfigError(f"Cannot read {word!r} as a search. Write {FORMS}.") from None
        values = space[key].values
        values[:] = (getattr(dataclasses.replace(config, **{key: value}), key) for value in values)
    return space


def _dimension(text: str, kind: Any) -> Dimension:
    if kind not in (int, float, str, bool):
        raise ValueError(kind)
    read: Any = _boolean if kind is bool else kind
    if text.startswith("grid:"):
        return Dimension("grid", [read(value) for value in text[len("grid:") :].split(",")])
    if kind in (int, float) and ":" in text:
        low, high = map(read, text.removeprefix("log:").split(":"))
        form = "log" if text.startswith("log:") else "range"
        if not low < high or (form == "log" and low <= 0):
            raise ValueError(text)
        return Dimension(form, [low, high])
    if not text:
        raise ValueError(text)
    return Dimension("choice", [read(value) for value in text.split(",")])


def _boolean(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]
