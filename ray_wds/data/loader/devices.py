"""Moves batches to a device, on CUDA from pinned memory and beside the running step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and mappings."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        values = {key: map_tensors(function, value) for key, value in batch.items()}
        try:
            return type(batch)(values)  # type: ignore[call-arg]
        except TypeError:
            return values
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


class Mover:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, batch: Any) -> Any:
        if self._device.type != "cuda":
            return map_tensors(lambda tensor: tensor.to(self._device), batch)
        # The host runs ahead of the GPU, so on a stream of its own the copy overlaps the last step.
        self._stream = self._stream or torch.cuda.Stream(self._device)
        consumer = torch.cuda.current_stream(self._device)

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            moved = (tensor.pin_memory() if tensor.is_cpu else tensor).to(
                self._device, non_blocking=True
            )
            moved.record_stream(consumer)
            return moved

        with torch.cuda.stream(self._stream):
            batch = map_tensors(copy, batch)
        consumer.wait_stream(self._stream)
        return batch
