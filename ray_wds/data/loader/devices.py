"""Moves batches to a device, on CUDA from pinned memory and beside the running step."""

from typing import Any

import numpy as np
import torch

from ray_wds.base.tensors import map_tensors


class DeviceCopier:
    """Copies the tensors of each batch to one device."""

    def __init__(self, device: torch.device | str | int) -> None:
        self._device = torch.device(device)
        self._stream: torch.cuda.Stream | None = None

    def own_copy(self, array: np.ndarray) -> torch.Tensor:
        """Copy a worker's array out of shared memory, to where the device can take it from."""
        shared = torch.from_numpy(array)
        if self._device.type != "cuda":
            return shared.clone()
        with torch.cuda.device(self._device):  # or pinning would start CUDA on device 0 too
            return shared.pin_memory()

    def __call__(self, batch: Any) -> Any:
        if self._device.type != "cuda":
            return map_tensors(lambda tensor: tensor.to(self._device), batch)
        # The host runs ahead of the GPU, so on a stream of its own the copy overlaps the last step.
        stream = self._stream = self._stream or torch.cuda.Stream(self._device)
        consumer = torch.cuda.current_stream(self._device)

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:  # The consumer's stream may still be writing it.
                stream.wait_stream(consumer)
            pinned = tensor.pin_memory() if tensor.is_cpu else tensor  # no copy if it is pinned
            moved = pinned.to(self._device, non_blocking=True)
            moved.record_stream(consumer)
            return moved

        with torch.cuda.stream(stream):
            batch = map_tensors(copy, batch)
        consumer.wait_stream(stream)
        return batch
