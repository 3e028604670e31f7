"""What a loader's state says about its data: whether that is the same, and a mixture's places."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from ray_wds.base.errors import ConfigError, listed, tidy
from ray_wds.plan.buckets import Recut
from ray_wds.plan.mixture import MIXTURE, Anchor, Ingredient, MixturePlanner
from ray_wds.plan.one_per_step import OnePerStepPlanner
from ray_wds.plan.planner import identity_of
from ray_wds.plan.state import Content, Identity, State
from ray_wds.source.mix import Mix
from ray_wds.source.shard_list import ShardList

log = logging.getLogger(__name__)

_WAY_ON = "If that is as it should be, set allow_changed_data=True to go on."

_ORDER = ("window", "block", "streams", "first_window")  # what each source's order has of its own
_USUAL = {"first_window": 0}  # is left out


def check_same_data(
    theirs: Identity,
    their_content: Content,
    ours: Identity,
    shards: ShardList,
    allowed: bool,
    which: str = "",
) -> None:
    """Refuse a state from other data, or only warn of it if that is `allowed`."""
    if (theirs == MIXTURE) != (ours == MIXTURE):
        sides = "the state", "this loader"
        one, other = sides if theirs == MIXTURE else sides[::-1]
        raise ConfigError(
            f"The loader state is from other data: {one} has a Mix, and {other} none."
        )
    if ours == MIXTURE:  # each of its sources is checked by itself
        return
    if (theirs.samples is None) != (ours.samples is None):
        raise ConfigError(
            f"The loader state has {theirs}, and this loader has {ours}. Set resampled as it was."
        )
    if theirs != ours:
        difference: str | None = (
            f"it has {theirs}, and this source has {ours}, so the shards' file names, order or "
            "counts differ, or the selection from them, as where version 0.3 has corrected it"
        )
        if shards.has_buckets or any(part.joins for part in shards.parts):
            difference = f"its shards, joins or buckets are not those of {shards}"
        if shards.has_budget:
            advice = "For smaller steps, keep the budget and add accumulation or a batch size"
            difference = f"{difference}. {advice}"
        effect = "The rest of this epoch may repeat or miss samples."
    else:
        difference = _other_content(their_content, shards)
        effect = "It goes on at the same position."
    if difference is None:
        shards.vouch()
        return
    message = f"The loader state{which} is from other data: {difference}."
    if not allowed:
        raise ConfigError(f"{message} {_WAY_ON}")
    warnings.warn(tidy(f"{message} {effect}"), stacklevel=3)


def _other_content(theirs: Content, shards: ShardList) -> str | None:
    if not any(theirs.marks) and not theirs.queries and not theirs.sizes:
        log.info("The loader state knows its shards only by their names and counts.")
        return None
    content = shards.content.sample(patient=True)
    if content.has_other_queries(theirs):
        return f"the queries in the URLs of {shards} name other shards"
    others = content.other_marks(theirs)
    if others:
        name = shards.content.names[others[0]]
        return f"the names and counts are the same, but {name} holds other bytes"
    if content.has_other_sizes(theirs):
        return f"the names and counts are the same, but a shard of {shards} has another size"
    return None


class MixtureState:
    """Saves and restores a `MixturePlanner`.

    Attributes:
        absent: The entries of sources that the mixture no longer has. They may come back.
    """

    def __init__(self, mix: Mix, planner: MixturePlanner) -> None:
        self._mix, self._planner = mix, planner
        self.absent: dict[str, dict[str, Any]] = {}

    def dump(self, position: int, global_batch: int) -> dict[str, Any]:
        planner, anchor = self._planner, self._anchor_for(position, global_batch)
        sources = []
        for name, source in self._mix.sources.items():
            own = planner.sources[name]
            content = source.shard_list.content.sample(patient=False)
            place = {"weight": own.weight, **_order_of(own), "drawn": anchor.drawn.get(name, [])}
            sources.append({"name": name, **place, **vars(identity_of(own.view)), **content.dump()})
        since = {"since_position": anchor.position, "since_step": anchor.step}
        dealing = {"global_batch": global_batch, "takes_turns": planner.takes_turns}
        return {**dealing, **since, "sources": [*sources, *self.absent.values()]}

    def settle(self, position: int, global_batch: int, new_batch: int) -> None:
        """Count what was drawn before a position, from which on the global batch is another."""
        if position:
            self._planner.anchor = self._anchor_now(position, global_batch)

    def load(self, state: State, global_batch: int, allow_changed_data: bool) -> None:
        """The mixture's own weights win. If anything has changed, the places are counted anew."""
        if state.mixture is None:
            raise ConfigError("The loader state is damaged: it has no 'mixture'.")
        if state.mixture.get("one_per_step", False) != self._mix.one_per_step:
            raise ConfigError(
                "Only one of the loader state and this mixture takes each step from one source. "
                "Set one_per_step as it was, or start a new run from the weights."
            )
        try:
            stored = {entry["name"]: dict(entry) for entry in state.mixture["sources"]}
            now = _anchor_at(state, stored)
            for name in stored.keys() & self._mix.sources.keys():
                self._check_data(name, stored[name], allow_changed_data)
            orders = {
                name: {key: int((_USUAL | e)[key]) for key in _ORDER} for name, e in stored.items()
            }
        except ConfigError:
            raise
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ConfigError(f"The loader state's mixture is damaged ({error!r}).") from None
        planner = self._planner
        planner.takes_turns = state.mixture.get("takes_turns", False)
        new = planner.sources.keys() - stored.keys()
        if new:
            log.info(
                "These sources are new to the mixture, and start afresh: %s.", listed(sorted(new))
            )
        if not state.settings.block:  # a new source joins an order of whole shards
            orders |= {
                name: _order_of(planner.sources[name]) | {"block": 0, "streams": 0} for name in new
            }
        self._set_orders(orders)
        drawn = dict(now.drawn)
        for name, own in planner.sources.items():
            if name in stored:
                before, total = stored[name]["samples"], int(own.view.counts.sum())
                drawn[name] = [draws * total // before if before else 0 for draws in drawn[name]]
        self.absent = {
            name: entry | {"weight": 0.0, "drawn": drawn[name]}
            for name, entry in stored.items()
            if name not in planner.sources
        }
        # Keeping the old anchor where nothing has changed makes the state that of an unbroken run.
        weights = [(name, own.weight) for name, own in planner.sources.items()]
        old_weights = [(n, entry["weight"]) for n, entry in stored.items() if n not in self.absent]
        is_same = weights == old_weights and state.mixture["global_batch"] == global_batch
        if is_same and drawn == now.drawn and not any(stored[n]["weight"] for n in self.absent):
            planner.anchor = _stored_anchor(state.mixture, stored)
        else:
            planner.anchor = Anchor(now.position, now.step, drawn)

    def __getstate__(self) -> dict[str, Any]:
        """A loader's pickle holds this, since it builds its planner anew."""
        orders = {name: _order_of(own) for name, own in self._planner.sources.items()}
        places = {"anchor": vars(self._planner.anchor), "orders": orders, "absent": self.absent}
        return places | {"takes_turns": self._planner.takes_turns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._planner.anchor, self.absent = Anchor(**state["anchor"]), state["absent"]
        self._planner.takes_turns = state.get("takes_turns", False)
        self._set_orders(state["orders"])

    def _anchor_for(self, position: int, global_batch: int) -> Anchor:
        """Return the anchor that a state holds."""
        anchor = self._planner.anchor
        return anchor if position >= anchor.position else Anchor()

    def _anchor_now(self, position: int, global_batch: int) -> Anchor:
        step, drawn = self._planner.drawn_at(position, global_batch)
        return Anchor(position, step, dict(zip(self._planner.sources, drawn.tolist(), strict=True)))

    def _set_orders(self, orders: Mapping[str, Any]) -> None:
        sources = self._planner.sources
        for name in sources.keys() & orders.keys():
            sources[name] = sources[name]._replace(**_USUAL | orders[name])

    def _check_data(self, name: str, entry: Mapping[str, Any], allowed: bool) -> None:
        shards = self._mix.sources[name].shard_list
        theirs = Identity.parse(entry), Content.parse(entry)
        check_same_data(*theirs, identity_of(shards), shards, allowed, f" for {name}")


class OnePerStepState(MixtureState):
    """Its anchor is always at the state's position, so that it needs no earlier step's size."""

    _planner: OnePerStepPlanner

    def dump(self, position: int, global_batch: int) -> dict[str, Any]:
        dumped = super().dump(position, global_batch)
        orders = self._planner.bucket_orders(global_batch)
        for entry in dumped["sources"]:
            if entry["name"] in orders:
                entry["buckets"] = orders[entry["name"]].dump(entry["drawn"][0])
        return dumped | {"global_batch": 1, "one_per_step": True}

    def load(self, state: State, global_batch: int, allow_changed_data: bool) -> None:
        super().load(state, global_batch, allow_changed_data)
        assert state.mixture is not None
        self._recut(state.mixture["sources"], global_batch)

    def settle(self, position: int, global_batch: int, new_batch: int) -> None:
        entries = self.dump(position, global_batch)["sources"]
        super().settle(position, global_batch, new_batch)
        self._recut(entries, new_batch)

    def __getstate__(self) -> dict[str, Any]:
        recuts = {name: tuple(recut) for name, recut in self._planner.recuts.items()}
        return super().__getstate__() | {"recuts": recuts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._planner.recuts = {name: Recut(*recut) for name, recut in state["recuts"].items()}

    def _anchor_for(self, position: int, global_batch: int) -> Anchor:
        return self._anchor_now(position, global_batch)

    def _recut(self, entries: list[dict[str, Any]], global_batch: int) -> None:
        stored = {entry["name"]: entry.get("buckets") for entry in entries}
        drawn = self._planner.anchor.drawn
        self._planner.recuts = {
            name: order.recut_for(stored.get(name), sum(drawn.get(name, ())))
            for name, order in self._planner.bucket_orders(global_batch).items()
        }


def _order_of(source: Ingredient) -> dict[str, int]:
    order = {key: getattr(source, key) for key in _ORDER}
    return {key: value for key, value in order.items() if value != _USUAL.get(key)}


def _stored_anchor(mixture: Mapping[str, Any], stored: Mapping[str, Any]) -> Anchor:
    drawn = {name: list(entry["drawn"]) for name, entry in stored.items() if entry["drawn"]}
    return Anchor(mixture["since_position"], mixture["since_step"], drawn)


def _anchor_at(state: State, stored: Mapping[str, Any]) -> Anchor:
    """Return what had been drawn by the state's position, under the state's own weights."""
    assert state.mixture is not None
    weights = {name: entry["weight"] for name, entry in stored.items()}
    anchor, size = _stored_anchor(state.mixture, stored), state.mixture["global_batch"]
    step, drawn = anchor.advanced(weights, size, state.settings.streams, state.cursor.position)
    return Anchor(state.cursor.position, step, dict(zip(weights, drawn.tolist(), strict=True)))
