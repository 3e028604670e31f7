"""An exponential moving average of a model's weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import _foreach_lerp_, nn

from ray_wds.base.tensors import named_tensors
from ray_wds.training.checkpoint import Weights, bare_name
from ray_wds.training.sharding import is_sharded, local, placed_like


class Ema:
    """Averages parameters and float buffers after each step, from the first step's on.

    The average is in float32 at least, since a step is too small a part of it for 16 bits. It is
    kept beside the model and not in a copy, since many models cannot be copied.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._share = model, 1 - decay
        self._averages: dict[str, torch.Tensor] = {}
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        self._names = [
            name
            for name, tensor in named_tensors(self._model).items()
            if id(tensor) in stored and (tensor.is_floating_point() or tensor.is_complex())
            # A mask of infinities would turn into NaN.
            if is_sharded(tensor) or bool(_widened(tensor).isfinite().all())
        ]

    @torch.no_grad()
    def update(self) -> None:
        live, alike = named_tensors(self._model), []
        for name in self._names:
            average, tensor = self._averages.get(name), live[name]
            if average is None or average.shape != tensor.shape:  # a buffer may have grown
                self._averages[name] = _widened(tensor).clone()
            elif average.dtype == tensor.dtype:
                alike.append((local(average), local(tensor)))
            else:  # one at a time, which takes little memory
                average.lerp_(tensor.to(average.dtype), self._share)
        if alike:
            _foreach_lerp_([pair[0] for pair in alike], [pair[1] for pair in alike], self._share)

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the average in place of the weights for a while."""
        live = named_tensors(self._model)
        with contextlib.ExitStack() as stack:
            for name, average in self._averages.items():
                tensor = live[name]
                if is_sharded(tensor):  # FSDP gathers from the memory that it knows
                    stack.callback(local(tensor).copy_, local(tensor).clone())
                    local(tensor).copy_(local(average))
                else:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = average.to(tensor.dtype)
            yield

    def state_dict(self) -> dict[str, Any]:
        live, state = named_tensors(self._model), Weights(self._model).state_dict()
        averages = {id(live[name]): average for name, average in self._averages.items()}
        for name, tensor in self._model.state_dict(keep_vars=True).items():  # tied ones too
            if id(tensor) in averages:
                state[bare_name(name)] = averages[id(tensor)].contiguous()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After a checkpoint that has no average, it begins with the next step."""
        live = named_tensors(self._model)
        for name in self._names if state else ():
            saved = placed_like(state[bare_name(name)], live[name])
            self._averages[name] = _widened(live[name]).clone().copy_(saved)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.complex64))
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor
