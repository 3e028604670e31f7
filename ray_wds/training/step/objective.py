"""The loss and accuracy of a batch, summed on the device so that no step waits for it."""

from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.training.config import TrainConfig
from ray_wds.training.named import resolve

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Tally:
    """Sums of loss and of right answers on the device, and the samples they are over."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)
        self._loss, self._correct = self.sums
        self.samples = self.classified = 0

    def add(self, loss: torch.Tensor, output: Any, target: Any, samples: int) -> None:
        self._loss.add_(loss.detach(), alpha=samples)
        self.samples += samples
        if _is_classification(output, target):
            right = (output.detach().argmax(1) == target).sum()
            self._correct.add_(right, alpha=samples / target.numel())
            self.classified += samples


def means(
    prefix: str, loss: float, correct: float, samples: float, classified: float
) -> dict[str, float]:
    """Turn a tally's totals into metrics. There is an accuracy only where targets are classes."""
    metrics = {f"{prefix}_loss": loss / samples if samples else float("nan")}
    return metrics | ({f"{prefix}_acc": correct / classified} if classified else {})


class Objective:
    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self._loss = resolve("loss", config.loss or nn.functional.cross_entropy)
        if isinstance(self._loss, nn.Module):
            self._loss.to(device)
        self._autocast = None
        if config.amp:
            self._autocast = torch.autocast(device.type, _AUTOCAST[str(config.amp)])

    def __call__(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, Any, Any]:
        """Return the batch's mean loss, the model's output, and the target."""
        inputs, target = split_pair(batch)
        if self._autocast is None:
            loss = self._loss(output := model(inputs), target)
        else:
            with self._autocast:
                loss = self._loss(output := model(inputs), target)
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            raise ConfigError(f"loss must return one tensor value, the batch's mean, not {got}.")
        return loss, output, target


def split_pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ConfigError(
            f"transform must return a pair (input, target), but a batch is a {type(batch).__name__}"
            + (f" of {len(batch)}." if isinstance(batch, list | tuple) else ".")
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
