"""Loads weights into a model, and says how they differ where they do not fit."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from ray_wds.training.errors import CheckpointError
from ray_wds.training.state.checkpoint import CheckpointFile

log = logging.getLogger(__name__)


class Weights:
    """A model as a part of the run's state. The two names are for the message on a misfit."""

    def __init__(self, model: nn.Module, name: str, saved_name: str | None) -> None:
        self._model, self._name, self._saved_name = model, name, saved_name

    def state_dict(self) -> dict[str, Any]:
        return self._model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        misfits = _misfits(self._model, state)
        if misfits:
            raise CheckpointError(
                f"its model is {self._saved_name} and the config's is {self._name}; "
                f"{_summary(misfits)}"
            )
        self._model.load_state_dict(state)


def start_from(model: nn.Module, file: CheckpointFile) -> None:
    """Load weights alone. A last layer of another size, for other classes, starts fresh."""
    fresh = model.state_dict()
    counters = {name: fresh[name] for name in fresh if name.endswith("num_batches_tracked")}
    weights = {**counters, **file.weights()}  # older files lack BatchNorm's counters
    misfits = _misfits(model, weights)
    last_layer = list(dict(model.named_parameters()))[-1].rpartition(".")[0]
    head = {name for name in fresh if name.rpartition(".")[0] == last_layer and name in weights}
    is_all_head = len(head) == len(fresh)
    if misfits.keys() - head or (misfits and is_all_head):
        raise CheckpointError(f"{file.origin} is from another model: {_summary(misfits)}.")
    if misfits:
        log.info("The last layer starts fresh: in %s, %s.", file.origin, _summary(misfits))
    model.load_state_dict(weights | {name: fresh[name] for name in misfits})


def _misfits(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """Say for each tensor that does not fit how it differs."""

    def shape(state: Mapping[str, Any], name: str) -> str:
        return str(tuple(getattr(state[name], "shape", ()))) if name in state else "missing"

    current = model.state_dict()
    return {
        name: f"{name} is {shape(weights, name)} there and {shape(current, name)} here"
        for name in {**current, **weights}
        if shape(weights, name) != shape(current, name)
    }


def _summary(misfits: dict[str, str]) -> str:
    first = next(iter(misfits.values()))
    return f"{first}, and {len(misfits) - 1} more tensors differ" if len(misfits) > 1 else first
