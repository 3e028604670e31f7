"""Reuses the memory of large float batches, since page faults cost more than normalising."""

import math
import weakref
from collections import deque

import numpy as np
import torch

_LARGE = 1 << 20  # values
_released: deque[np.ndarray] = deque(maxlen=2)


def empty_floats(shape: tuple[int, ...]) -> torch.Tensor:
    """Return a float32 tensor, in memory that is used again only once nothing refers to it."""
    size = math.prod(shape)
    if size < _LARGE:
        return torch.empty(shape, dtype=torch.float32)
    try:
        memory = _released.pop()
    except IndexError:
        memory = None
    if memory is None or len(memory) != size:
        memory = np.empty(size, np.float32)  # unlike torch, NumPy asks for huge pages
    lent = memory.reshape(shape)  # it lives as long as the tensor or any view of it
    weakref.finalize(lent, _released.append, memory).atexit = False
    return torch.from_numpy(lent)
