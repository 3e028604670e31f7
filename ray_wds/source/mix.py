"""`Mix`: several sources, each with a fixed share of every global batch."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from ray_wds.base.errors import ConfigError, listed, unknown
from ray_wds.base.locks import cached_property
from ray_wds.base.values import as_number, as_switch
from ray_wds.source.data_source import DataSource


class Mix(DataSource):
    """Sources that a `Loader` draws from in fixed shares. Raw samples carry `__source__`.

        mix = Mix({"web": web, "code": code}, weights={"web": 0.7, "code": 0.3})
        loader = Loader(mix, global_batch_size=256, shuffle=True, steps_per_epoch=1000)

    Every global batch holds each source's share to within one sample, and each source goes through
    its own shuffled passes. Outside a loader, it is its sources one after another. A view of it is
    a mixture of that view of each.

    Args:
        sources: Name to a `DataSource`, or to anything that one takes.
        weights: Name to a number of at least 0, in any unit. By default the sources' sizes.
        one_per_step: Take each step from one source, whose weight is then its share of the steps.
            Sources that have buckets always do.
    """

    __module__ = "ray_wds"  # which is what pickles name

    _one_per_step: bool | None = None

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, Any] | None = None,
        *,
        one_per_step: bool | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise ConfigError(f"A mixture needs a dict of names and sources, not {sources!r}.")
        parts = []
        for name, source in sources.items():
            if not isinstance(name, str) or not name:
                raise ConfigError(f"A source's name must be text, not {name!r}.")
            if isinstance(source, Mix | Mapping):
                raise ConfigError(
                    f"{name} is a mixture itself. Give its sources names in this one."
                )
            source = source if isinstance(source, DataSource) else DataSource(source)
            parts += [dataclasses.replace(part, label=name) for part in source.parts]
        self.parts = tuple(parts)
        self._weights = _checked_weights(list(sources), weights)
        if one_per_step is not None:
            self._one_per_step = self._by_source = as_switch("one_per_step", one_per_step)

    @property
    def one_per_step(self) -> bool:
        """Whether each step is from one source."""
        if self._one_per_step is False and self.shard_list.has_buckets:
            raise ConfigError(
                "A step cannot both keep to one bucket and hold each source's share. Leave out "
                "one_per_step=False, or batch the sum of the sources instead of mixing them."
            )
        return self.shard_list.has_buckets

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share. They add up to 1."""
        sizes = ((name, int(each.shard_list.counts.sum())) for name, each in self.sources.items())
        weights = self._weights or dict(sizes)
        total = sum(weights.values())
        return {name: weight / (total or 1) for name, weight in weights.items()}

    @cached_property
    def sources(self) -> dict[str, DataSource]:
        """The sources by name."""
        return {
            name: DataSource.of_parts(part for part in self.parts if part.label == name)
            for name in dict.fromkeys(str(part.label) for part in self.parts)
        }

    def with_weights(self, weights: Mapping[str, Any]) -> "Mix":
        """Return a mixture of the same sources. Those that are left out keep the weights given."""
        merged = {**(self._weights or {}), **weights} if isinstance(weights, Mapping) else weights
        changed = copy.copy(self)
        vars(changed)["_weights"] = _checked_weights(list(self.sources), merged)
        return changed

    def with_one_per_step(self) -> "Mix":
        """Return the same mixture with `one_per_step=True`."""
        changed = copy.copy(self)
        vars(changed).update(_one_per_step=True, _by_source=True)
        return changed

    def unmixed(self) -> DataSource:
        """Return the sources one after another, so that a loader gives every sample once.

        With `one_per_step`, each step still keeps to one source.
        """
        return DataSource.of_parts(self.parts, self._by_source)

    def save(self, path: Any) -> None:
        raise ConfigError("A mixture has no file. Save each of its sources, and mix the files.")

    def __add__(self, other: Any) -> Any:
        raise ConfigError("A mixture cannot be added to. Put the sum into it, or add a source.")

    __radd__ = __add__

    def __repr__(self) -> str:
        steps = ", one_per_step=True" if self._by_source else ""
        return f"Mix({self.sources}, weights={self._weights}{steps})"


def _checked_weights(names: list[str], weights: Any) -> dict[str, float] | None:
    if weights is None:
        return None
    if not isinstance(weights, Mapping):
        raise ConfigError(f"A mixture's weights must be a dict of names, not {weights!r}.")
    for name in weights:
        if name not in names:
            raise unknown("source", name, names)
    lacking = [name for name in names if name not in weights]
    if lacking:
        raise ConfigError(f"There is no weight for {listed(lacking)}. To leave one out, give it 0.")
    checked = {name: float(as_number(f"The weight of {name}", weights[name])) for name in names}
    if not any(checked.values()):
        raise ConfigError("All of the mixture's weights are 0.")
    return checked


def has_weights(mix: Mix) -> bool:
    """Tell whether a mixture was given weights."""
    return vars(mix)["_weights"] is not None


def sources_of(source: DataSource) -> list[DataSource]:
    return list(source.sources.values()) if isinstance(source, Mix) else [source]


def as_source(shards: Any) -> DataSource:
    """Return a source as it is, a dict of names as a mixture, and anything else as a source."""
    if isinstance(shards, DataSource):
        return shards
    return Mix(shards) if isinstance(shards, Mapping) else DataSource(shards)
