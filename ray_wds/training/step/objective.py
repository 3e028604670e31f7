"""The step function: from a model and a batch to a loss, a count and named sums."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ray_wds.base.errors import ConfigError

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class BatchResult(NamedTuple):
    """What a forward pass yields. Its tensors stay on the device, so that no step waits for it."""

    loss: torch.Tensor  # a mean
    counted: int  # how many things the loss is the mean over
    sums: dict[str, torch.Tensor]  # other metrics, each summed over the same things


# Takes a model, a batch, and the number of samples in the batch.
Objective = Callable[[nn.Module, Any, int], BatchResult]


class PairObjective:
    """The objective for batches of (input, target): `loss(model(input), target)`."""

    def __init__(self, loss: Callable[..., Any], amp: str | None, device: torch.device) -> None:
        self._loss = loss.to(device) if isinstance(loss, nn.Module) else loss
        self._autocast: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if amp:
            self._autocast = torch.autocast(device.type, _AUTOCAST_TYPES[amp])

    def __call__(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        inputs, target = split_pair(batch)
        with self._autocast:
            output = model(inputs)
            loss = self._loss(output, target)
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            raise ConfigError(f"loss must return one tensor value, the batch's mean, not {got}.")
        if not _is_classification(output, target):
            return BatchResult(loss, samples, {})
        right = (output.detach().argmax(1) == target).sum()
        if target.numel() != samples:  # each sample counts for the share that it has right
            right = right.double() * (samples / target.numel())
        return BatchResult(loss, samples, {"acc": right})


def split_pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        length = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
        raise ConfigError(
            "transform must return a pair (input, target), but a batch is a "
            f"{type(batch).__name__}{length}."
        )
    return batch[0], batch[1]


def _is_classification(output: Any, target: Any) -> bool:
    return (
        isinstance(output, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and not target.is_floating_point()
        and output.ndim == target.ndim + 1
        and output.shape[1] > 1
        and output.shape[2:] == target.shape[1:]
    )
