"""Calls the user's callbacks, on every rank, and keeps their state."""

import inspect
import io
import logging
import numbers
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, listed
from ray_wds.training.group import Group
from ray_wds.training.named import load

_HOOKS = ("after_step", "after_validation", "state_dict", "load_state_dict")


@dataclass(eq=False, repr=False)
class RunView:
    """What a callback is given."""

    model: nn.Module  # bare
    optimizer: torch.optim.Optimizer  # Changing a group's `lr` scales its schedule from then on.
    rank: int
    step: int = 0  # the optimizer steps that are done
    # The latest that were reported. Numbers that `after_validation` adds are reported.
    metrics: dict[str, Any] = field(default_factory=dict)
    wants_to_stop: bool = False

    def stop(self) -> None:
        """End the run at this step, with a validation and a checkpoint. One rank may ask."""
        self.wants_to_stop = True


def find_callbacks(callbacks: Sequence[Any]) -> list[Any]:
    """Return the config's callbacks as objects. A class, or its name, is made without arguments."""
    found = [load("callbacks", callback) for callback in callbacks]
    found = [callback() if inspect.isclass(callback) else callback for callback in found]
    for callback in found:
        has = {hook: hasattr(callback, hook) for hook in _HOOKS}
        name = type(callback).__name__
        if not any(has.values()):
            raise ConfigError(f"The callback {name} has none of the methods {', '.join(_HOOKS)}.")
        if has["state_dict"] != has["load_state_dict"]:
            raise ConfigError(f"The callback {name} needs both state_dict and load_state_dict.")
    return found


class Callbacks:
    """All of a run's callbacks, as a part of its state. `around()` encloses each call of them."""

    def __init__(
        self, callbacks: Sequence[Any], view: RunView, group: Group, around: Callable[[], Any]
    ) -> None:
        found = find_callbacks(callbacks)
        self._view, self._group, self._around = view, group, around
        self._after_step = [each.after_step for each in found if hasattr(each, "after_step")]
        self._after_validation = [
            each.after_validation for each in found if hasattr(each, "after_validation")
        ]
        self._with_state: dict[str, Any] = {}  # by class, so that the list may change at a resume
        seen = Counter[str]()
        for callback in found:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                self._with_state[f"{name}.{seen[name]}"] = callback
                seen[name] += 1
        self.state_dict()  # to find out now whether it can be stored

    @property
    def want_to_stop(self) -> bool:
        """Whether one on this rank has asked to."""
        return self._view.wants_to_stop

    @property
    def need_poll(self) -> bool:
        """Whether one may just have asked to stop: another rank's would not be known here."""
        return bool(self._after_step) and (self._group.size > 1 or self._view.wants_to_stop)

    def after_step(self, step: int, metrics: dict[str, Any]) -> None:
        if self._after_step:
            self._call(self._after_step, step, dict(metrics))

    def after_validation(self, step: int, metrics: dict[str, Any]) -> dict[str, float]:
        """Return the numbers that rank 0's callbacks have added."""
        if not self._after_validation:
            return {}
        shown = dict(metrics)
        self._call(self._after_validation, step, shown)
        return self._group.from_first(lambda: _numbers_added(shown, metrics))

    def state_dict(self) -> dict[str, Any]:
        return {name: _storable(name, each.state_dict()) for name, each in self._with_state.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, callback in self._with_state.items():
            if name in states:
                callback.load_state_dict(states[name])
        lost = [name.rpartition(".")[0] for name in states if name not in self._with_state]
        if lost:
            message = f"No callback is of the class {listed(lost)} any more, so its state is lost."
            self._group.say(message, logging.WARNING)

    def _call(self, hooks: list[Any], step: int, metrics: dict[str, Any]) -> None:
        view = self._view
        view.step, view.metrics = step, metrics
        with self._around():
            for hook in hooks:
                hook(view)


def _numbers_added(now: dict[str, Any], before: dict[str, Any]) -> dict[str, float]:
    added = {name: value for name, value in now.items() if name not in before}
    return {n: float(v) for n, v in added.items() if isinstance(v, numbers.Real | torch.Tensor)}


def _storable(name: str, state: Any) -> Any:
    """Return a copy of a state. One that a safe load refuses would spoil the whole checkpoint."""
    try:
        file = io.BytesIO()
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        raise ConfigError(
            f"The state_dict of the callback {name.rpartition('.')[0]} cannot be stored. It may "
            "hold tensors, Python's numbers and text, and lists and dicts of those, but no NumPy."
        ) from None
