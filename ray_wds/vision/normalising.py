"""Turns a batch's bytes into what a model takes, on its device."""

import math
import weakref
from collections import deque

import numpy as np
import torch

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_real
from ray_wds.vision.native import Status, route
from ray_wds.vision.view import PRESETS, Channels

_NORMALISED_AT_ONCE = 1 << 16  # values: the floats stay in the CPU's cache between the passes
_LARGE = 1 << 20  # values


class Memory:
    """Serves one output of batch after batch, since page faults cost more than normalising."""

    def __init__(self) -> None:
        self._released: deque[np.ndarray] = deque(maxlen=2)

    def empty(self, shape: tuple[int, ...], dtype: type[np.generic]) -> torch.Tensor:
        """Return a tensor, in memory that is used again only once nothing refers to it."""
        if math.prod(shape) < _LARGE:
            return torch.empty(shape, dtype=getattr(torch, dtype.__name__))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = self._released.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)  # unlike torch, NumPy asks for huge pages
        lent = np.ndarray(shape, dtype, memory)  # it lives as long as the tensor or any view of it
        weakref.finalize(lent, self._released.append, memory).atexit = False
        return torch.from_numpy(lent)


class Normaliser:
    """Subtracts `mean` and divides by `std`, both on a scale of 0 to 1. None is the preset's."""

    def __init__(self, preset: str, mean: Channels | None, std: Channels | None) -> None:
        usual = PRESETS[preset]
        mean, std = usual.mean if mean is None else mean, usual.std if std is None else std
        means, deviations = _channels("mean", mean), _channels("std", std)
        if not (deviations > 0).all():
            raise ConfigError(f"std must be positive, not {std!r}.")
        self.mean, self.std = (
            [round(value, 7) for value in each.flatten().expand(3).tolist()]
            for each in (means, deviations)
        )
        self._scale_and_shift = 1 / (255 * deviations), -means / deviations
        scales, shifts = (each.expand(3, 1, 1).numpy() for each in self._scale_and_shift)
        self._factors = scales.tobytes(), shifts.tobytes()
        self._on_device: dict[torch.device, list[torch.Tensor]] = {}

    def __call__(self, images: torch.Tensor, memory: Memory) -> torch.Tensor:
        """Turn N x 3 x height x width bytes into floats, on their device."""
        if not images.is_cpu:
            if images.device not in self._on_device:
                moved = [each.to(images.device) for each in self._scale_and_shift]
                self._on_device[images.device] = moved
            scale, shift = self._on_device[images.device]
            return torch.addcmul(shift, images, scale)
        scale, shift = self._scale_and_shift
        result, kernel = memory.empty(images.shape, np.float32), route().kernel
        if kernel and kernel.normalise(images.numpy(), self._factors, result.numpy()) == Status.OK:
            return result
        count = max(1, _NORMALISED_AT_ONCE // images[0].numel())
        for floats, part in zip(result.split(count), images.split(count), strict=True):
            floats.copy_(part).mul_(scale).add_(shift)
        return result


def _channels(name: str, values: Channels) -> torch.Tensor:
    numbers = [as_real(name, value) for value in np.array(values, object).flat]
    tensor = torch.tensor(numbers, dtype=torch.float32).reshape(-1, 1, 1)
    if len(tensor) not in (1, 3):
        raise ConfigError(f"{name} must be one number or three, not {values!r}.")
    return tensor


def widened(masks: torch.Tensor, memory: Memory) -> torch.Tensor:
    """Return int64 or float32, whatever a batch's files had. Until then, bytes stay bytes."""
    if masks.is_floating_point():
        return masks.float()
    return memory.empty(masks.shape, np.int64).copy_(masks) if masks.is_cpu else masks.long()
