"""An exponential moving average of a model's weights."""

import copy
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ray_wds.training.state.weights import Weights


class Ema:
    """Averages parameters and float buffers after each step, from the first step's on.

    torch's `AveragedModel` would also average integer buffers, which rounds indexes down.

    Attributes:
        model: A copy of the model that holds the average.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self._live = model
        self._average = get_ema_multi_avg_fn(decay)
        self._has_begun = False
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        # A mask of infinities would turn into NaN.
        self._averaged = {
            name
            for name, tensor in _tensors(model).items()
            if tensor.is_floating_point() and id(tensor) in stored and bool(tensor.isfinite().all())
        }

    @torch.no_grad()
    def update(self) -> None:
        ours, live = _tensors(self.model), _tensors(self._live)
        averaged = self._averaged if self._has_begun else set()
        names = [name for name in ours if name in averaged]
        if names:
            self._average([ours[name] for name in names], [live[name] for name in names], 0)
        for name in ours.keys() - averaged:
            if name in live and ours[name].shape == live[name].shape:  # a cache may have grown
                ours[name].copy_(live[name])
        self._has_begun = True

    def state_dict(self) -> dict[str, Any]:
        return Weights(self.model).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After a checkpoint that has no average, it begins with the next step."""
        if state:
            Weights(self.model).load_state_dict(state)
            self._has_begun = True


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
