"""The loader's stored state. `base.migrations` upgrades those of earlier releases."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.migrations import upgrade_state
from ray_wds.plan.order import OrderSettings
from ray_wds.plan.schedule import Cursor

FORMAT = 3  # A state without `first_window`, buckets or `one_per_step` is written in format 2.
_LEAST = {"epoch": 0, "step": 0, "position": 0, "streams": 1, "window": 1, "block": 0}
_LEAST |= {"first_window": 0}


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The shards' names and counts, which a state must share with the loader that takes it."""

    fingerprint: str
    shards: int
    samples: int | None  # None when resampled, since nothing is counted then

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> "Identity":
        return cls(**_fields_of(cls, state))

    def __str__(self) -> str:
        samples = "resampled=True" if self.samples is None else f"{self.samples:,} samples"
        return f"{self.shards:,} shards, {samples}, fingerprint {self.fingerprint}"


@dataclass(frozen=True, kw_only=True)
class Content:
    """What tells apart data with the same names and counts. An empty text means "not known"."""

    marks: tuple[str, ...] = ()  # digests of a few bytes of a few shards
    queries: str = ""  # a digest of the URLs' queries, where only those name the shards
    sizes: str = ""  # how the shards were measured, a colon, and a digest of all their sizes

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> "Content":
        marks = tuple(str(state["content"]).split(":"))
        return cls(marks=marks, queries=state["queries"], sizes=state.get("sizes", ""))

    def dump(self) -> dict[str, str]:
        return {"content": ":".join(self.marks), "queries": self.queries, "sizes": self.sizes}

    def other_marks(self, other: "Content") -> list[int]:
        """Return the indexes of the marks that both know, and that differ."""
        pairs = enumerate(zip(self.marks, other.marks, strict=False))
        return [index for index, (ours, theirs) in pairs if ours and theirs and ours != theirs]

    def has_other_sizes(self, other: "Content") -> bool:
        return self.sizes.split(":")[0] == other.sizes.split(":")[0] and self.sizes != other.sizes

    def has_other_queries(self, other: "Content") -> bool:
        return bool(self.queries and other.queries) and self.queries != other.queries


@dataclass(frozen=True, kw_only=True)
class State:
    """A loader's state. It is stored as a flat dict of plain values."""

    cursor: Cursor
    settings: OrderSettings
    identity: Identity
    content: Content
    mixture: Mapping[str, Any] | None = None
    buckets: Mapping[str, Any] | None = None

    def dump(self) -> dict[str, Any]:
        places = {"mixture": self.mixture, "buckets": self.buckets}
        has_buckets = self.buckets or (self.mixture and self.mixture.get("one_per_step"))
        order = self.cursor._asdict() | vars(self.settings)
        sources = self.mixture["sources"] if self.mixture else ()
        grows = order["first_window"] or any(each.get("first_window") for each in sources)
        if not grows:
            del order["first_window"]
        return {
            "format": FORMAT if grows or has_buckets else 2,
            **order,
            **vars(self.identity),
            **self.content.dump(),
            **{name: place for name, place in places.items() if place},
        }

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> "State":
        if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
            raise ConfigError(
                "This is not a state from Loader.state_dict(): it has no format version."
            )
        if state["format"] > FORMAT:
            raise ConfigError(
                f"The loader state has format {state['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade ray_wds."
            )
        state = upgrade_state(state)
        try:
            for name, least in _LEAST.items():
                if not isinstance(state[name], int) or state[name] < least:
                    raise ConfigError(
                        f"The loader state is damaged: its {name} is {state[name]!r}."
                    )
            return cls(
                cursor=Cursor(*(state[name] for name in Cursor._fields)),
                settings=OrderSettings(**_fields_of(OrderSettings, state)),
                identity=Identity.parse(state),
                content=Content.parse(state),
                mixture=state.get("mixture"),
                buckets=state.get("buckets"),
            )
        except KeyError as error:
            raise ConfigError(f"The loader state is damaged: it has no {error}.") from None

    def cursor_for(self, samples: int | None) -> Cursor:
        """Return the cursor that is as far through its pass, if that now has so many samples."""
        if not samples or not self.identity.samples:
            return self.cursor
        position = self.cursor.position * samples // self.identity.samples
        return self.cursor._replace(position=position)


def _fields_of(kind: type[Any], state: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: state[field.name] for field in dataclasses.fields(kind)}
