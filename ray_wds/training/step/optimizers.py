"""Builds the optimizer, and restores its state without its settings."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import unknown
from ray_wds.training.errors import CheckpointError
from ray_wds.training.named import resolve

_BUILT_IN: dict[str, Callable[..., Any]] = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}


def find_optimizer(optimizer: Any) -> Callable[..., torch.optim.Optimizer]:
    if not isinstance(optimizer, str) or ":" in optimizer:
        return resolve("optimizer", optimizer)
    if optimizer.lower() not in _BUILT_IN:
        raise unknown("optimizer", optimizer, _BUILT_IN)
    return _BUILT_IN[optimizer.lower()]


class Optimizer:
    """A torch optimizer whose learning rate, momentum and decay never come from a checkpoint.

    Args:
        settings: Keywords for the factory, which is given those that it names.
        fuse: Whether to ask a built-in optimizer for its fused form.
    """

    def __init__(
        self, optimizer: Any, model: nn.Module, settings: dict[str, float], fuse: bool
    ) -> None:
        factory = find_optimizer(optimizer)
        accepted = inspect.signature(factory).parameters
        options: dict[str, Any] = {name: settings[name] for name in settings if name in accepted}
        if any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
            options["lr"] = settings["lr"]
        if fuse and factory in _BUILT_IN.values():
            options["fused"] = True
        self.inner = factory([p for p in model.parameters() if p.requires_grad], **options)
        self._peak_rates = [float(group["lr"]) for group in self.inner.param_groups]
        self._start_momentum()

    @property
    def lr(self) -> float:
        return float(self.inner.param_groups[0]["lr"])

    def scale_lr(self, factor: float) -> None:
        for group, peak in zip(self.inner.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {"kind": type(self.inner).__name__}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        current = self.state_dict()
        if _outline(state) != _outline(current):
            raise CheckpointError(
                f"its optimizer is {_outline(state)}, and the config's is {_outline(current)}. "
                "To take only the weights, use init_from under another name"
            )
        # A group's settings stay as they were built. What the optimizer added to it is restored.
        settings = [*self.inner.defaults, "params"]
        groups = [
            saved | {key: built[key] for key in settings if key in built}
            for saved, built in zip(state["param_groups"], current["param_groups"], strict=True)
        ]
        self.inner.load_state_dict({"state": state["state"], "param_groups": groups})
        self._start_momentum()

    def _start_momentum(self) -> None:
        """Fused SGD leaves new momentum buffers unset if the scaler skips their first step."""
        if not isinstance(self.inner, torch.optim.SGD):
            return
        for group in self.inner.param_groups:
            if not (group["fused"] and group["momentum"]):
                continue
            for parameter in group["params"]:
                state = self.inner.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter)


class LossScaler(torch.amp.GradScaler):
    """torch's scaler for fp16, which also resumes from a checkpoint that was made without it."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            super().load_state_dict(state_dict)


def _outline(state: dict[str, Any]) -> str:
    sizes = [len(group["params"]) for group in state["param_groups"]]
    return f"{state['kind']} over {sizes} tensors"
