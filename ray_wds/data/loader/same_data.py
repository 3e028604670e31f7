"""Checks that a state comes from the data that a loader reads."""

import warnings

from ray_wds.base.errors import ConfigError, tidy
from ray_wds.data.plan.state import Identity, State
from ray_wds.data.source.catalog import Catalog

_WAY_ON = "If the shards were changed on purpose, set allow_changed_data=True to go on."


def check_same_data(state: State, identity: Identity, catalog: Catalog, allowed: bool) -> None:
    """Refuse a state from other data, or only warn of it if that is `allowed`."""
    if (state.identity.samples is None) != (identity.samples is None):
        raise ConfigError(
            f"The loader state has {state.identity}, and this loader has {identity}. "
            "Set resampled as it was."
        )
    if state.identity != identity:
        difference: str | None = (
            f"it has {state.identity}, and this source has {identity}, so the shards' file names, "
            "order or counts differ"
        )
        effect = "The rest of this epoch may repeat or miss samples."
    else:
        difference, effect = _other_content(state, catalog), "It goes on at the same position."
    if difference is None:
        return
    message = f"The loader state is from other data: {difference}."
    if not allowed:
        raise ConfigError(f"{message} {_WAY_ON}")
    warnings.warn(tidy(f"{message} {effect}"), stacklevel=3)


def _other_content(state: State, catalog: Catalog) -> str | None:
    if not any(state.content.marks) and not state.content.queries:
        return None
    content = catalog.content.sample(patient=True)
    if content.has_other_queries(state.content):
        return f"the queries in the URLs of {catalog} name other shards"
    others = content.other_marks(state.content)
    if others:
        name = catalog.content.names[others[0]]
        return f"the names and counts are the same, but {name} holds other bytes"
    return None
