"""The loader's stored state. Every released format must stay readable here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.data.plan.order import OrderSettings
from ray_wds.data.plan.schedule import Cursor

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What a state must share with the loader that takes it."""

    fingerprint: str
    shards: int
    samples: int | None  # None when resampled, since nothing is counted then

    def __str__(self) -> str:
        samples = "resampled=True" if self.samples is None else f"{self.samples:,} samples"
        return f"{self.shards:,} shards, {samples}, fingerprint {self.fingerprint}"


def dump(identity: Identity, settings: OrderSettings, cursor: Cursor) -> dict[str, Any]:
    return {"format": FORMAT, **cursor._asdict(), **vars(settings), **vars(identity)}


def parse(state: Mapping[str, Any], identity: Identity) -> tuple[OrderSettings, Cursor]:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ConfigError("This is not a state from Loader.state_dict(): it has no format version.")
    if state["format"] > FORMAT:
        raise ConfigError(
            f"The loader state has format {state['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade ray_wds."
        )
    try:
        theirs = Identity(**_fields_of(Identity, state))
        settings = OrderSettings(**_fields_of(OrderSettings, state))
        cursor = Cursor(*(state[name] for name in Cursor._fields))
    except KeyError as error:
        raise ConfigError(f"The loader state is damaged: it has no {error}.") from None
    for name, least in {"epoch": 0, "step": 0, "position": 0, "streams": 1, "window": 1}.items():
        if not isinstance(state[name], int) or state[name] < least:
            raise ConfigError(f"The loader state is damaged: its {name} is {state[name]!r}.")
    if theirs != identity:
        raise ConfigError(
            f"The loader state is from other data: it has {theirs}, and this source has "
            f"{identity}. The shards' file names, order and counts must be the same."
        )
    return settings, cursor


def _fields_of(kind: type[Any], state: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: state[field.name] for field in dataclasses.fields(kind)}
