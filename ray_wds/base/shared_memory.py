"""Carries a Python object from a forked worker to its parent, arrays and tensors by plain copy."""

import io
import mmap
import os
import pickle
import sys
import tempfile
from typing import Any

import numpy as np

Layout = list[tuple[int, int]]  # (offset, size) of the pickle, and then of each array


class SharedBuffer:
    """Shared memory that grows to fit. It is not in /dev/shm, which containers keep small."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._fd = os.memfd_create("ray_wds")
        else:
            with tempfile.TemporaryFile() as file:
                self._fd = os.dup(file.fileno())
        self._memory = memoryview(b"")

    def store(self, value: Any) -> Layout:
        stream, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(stream, protocol=5, buffer_callback=arrays.append).dump(value)
        parts = [stream.getbuffer(), *(array.raw() for array in arrays)]
        layout, end = [], 0
        for part in parts:
            layout.append((end, len(part)))
            end += len(part)
        if end > len(self._memory):
            os.ftruncate(self._fd, end + end // 8)
            self._map()
        for (offset, size), part in zip(layout, parts, strict=True):
            self._memory[offset : offset + size] = part
        return layout

    def load(self, layout: Layout) -> Any:
        """Return the stored value in memory of its own, so that the buffer can be used again."""
        if sum(layout[-1]) > len(self._memory):
            self._map()
        pickled, *arrays = (self._memory[offset : offset + size] for offset, size in layout)
        return pickle.loads(pickled, buffers=[np.array(array, np.uint8) for array in arrays])

    def close(self) -> None:
        self._memory = memoryview(b"")
        os.close(self._fd)

    def _map(self) -> None:
        self._memory = memoryview(mmap.mmap(self._fd, 0))


class _Pickler(pickle.Pickler):
    """Pickles tensors as arrays, whose data then travels outside the pickle."""

    def reducer_override(self, value: Any) -> Any:
        """torch's own pickling goes through torch.save, which copies the data twice more."""
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:
                return _as_tensor, (value.numpy(),)
            except (TypeError, RuntimeError):  # bfloat16, sparse, or needing a gradient
                pass
        return NotImplemented


def _as_tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)
