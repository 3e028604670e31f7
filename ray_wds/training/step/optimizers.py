"""Builds the optimizer, and restores its state without its settings."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import unknown
from ray_wds.training.config import TrainConfig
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
    """A torch optimizer whose learning rate, momentum and decay always come from the config."""

    def __init__(self, config: TrainConfig, model: nn.Module, device: torch.device) -> None:
        factory = find_optimizer(config.optimizer)
        accepted = inspect.signature(factory).parameters
        offered = {
            "lr": config.lr,
            "momentum": config.momentum,
            "weight_decay": config.weight_decay,
        }
        options: dict[str, Any] = {name: offered[name] for name in offered if name in accepted}
        if any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
            options["lr"] = config.lr
        if device.type == "cuda" and config.amp == "fp16" and factory in _BUILT_IN.values():
            options["fused"] = True  # which spares the loss scaler a sync on every step
        self.inner = factory([p for p in model.parameters() if p.requires_grad], **options)
        self._peaks = [float(group["lr"]) for group in self.inner.param_groups]
        self._start_momentum()

    @property
    def lr(self) -> float:
        return float(self.inner.param_groups[0]["lr"])

    def scale_lr(self, factor: float) -> None:
        for group, peak in zip(self.inner.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {"kind": type(self.inner).__name__}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mine = self.state_dict()
        theirs, ours = (
            f"{each['kind']} over {[len(g['params']) for g in each['param_groups']]} tensors"
            for each in (state, mine)
        )
        if theirs != ours:
            raise CheckpointError(
                f"its optimizer is {theirs}, and the config's is {ours}. To take only the weights, "
                "use init_from under another name"
            )
        # What the optimizer was built with is the config's. What it added since is its state.
        groups = zip(state["param_groups"], mine["param_groups"], strict=True)
        settings = [*self.inner.defaults, "params"]
        merged = [old | {key: new[key] for key in settings if key in new} for old, new in groups]
        self.inner.load_state_dict({"state": state["state"], "param_groups": merged})
        self._start_momentum()

    def _start_momentum(self) -> None:
        """Fused SGD leaves new momentum buffers unset if the scaler skips their first step."""
        for group in self.inner.param_groups if isinstance(self.inner, torch.optim.SGD) else ():
            for parameter in group["params"] if group["fused"] and group["momentum"] else ():
                state = self.inner.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
