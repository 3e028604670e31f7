"""Carries a Python object between a parent and its forked worker, arrays by plain copy."""

import io
import mmap
import os
import pickle
import struct
import sys
from typing import Any

import numpy as np

from ray_wds.base.system.locks import Handle

_NUMBER = struct.Struct("<q")
_LEAST_SEPARATE_BYTES = 4096  # smaller arrays travel inside the pickle, which is quicker


class SharedBuffer:
    """Shared memory that grows to fit. It is not in /dev/shm, which containers keep small.

    It holds the number of parts, the size of each, and the parts: a pickle, and its large arrays.
    """

    def __init__(self) -> None:
        self._file = Handle.in_memory()
        self._memory = memoryview(b"")

    def store(self, value: Any) -> None:
        stream, arrays = io.BytesIO(), list[memoryview]()

        def stays_inside(array: pickle.PickleBuffer) -> bool:
            data = array.raw()
            if len(data) < _LEAST_SEPARATE_BYTES:
                return True
            arrays.append(data)
            return False

        _Pickler(stream, protocol=5, buffer_callback=stays_inside).dump(value)
        parts = [stream.getbuffer(), *arrays]
        header = struct.pack(f"<{1 + len(parts)}q", len(parts), *map(len, parts))
        total = len(header) + sum(map(len, parts))
        if total > len(self._memory):
            os.ftruncate(self._file.fd, total + total // 8)
            self._map()
        start = 0
        for part in (memoryview(header), *parts):
            self._memory[start : start + len(part)] = part
            start += len(part)

    def load(self) -> Any:
        """Return the stored value in memory of its own, so that the buffer can be used again."""
        if os.fstat(self._file.fd).st_size > len(self._memory):
            self._map()
        (count,) = _NUMBER.unpack_from(self._memory)
        start, parts = _NUMBER.size * (1 + count), []
        for size in struct.unpack_from(f"<{count}q", self._memory, _NUMBER.size):
            parts.append(self._memory[start : start + size])
            start += size
        return pickle.loads(parts[0], buffers=[np.array(array, np.uint8) for array in parts[1:]])

    def release_if_over(self, size: int) -> None:
        """Give the memory back, in both processes. The buffer can still be used."""
        if len(self._memory) > size and hasattr(mmap, "MADV_REMOVE"):
            assert isinstance(self._memory.obj, mmap.mmap)
            self._memory.obj.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        self._memory = memoryview(b"")
        self._file.close()

    def _map(self) -> None:
        self._memory = memoryview(mmap.mmap(self._file.fd, 0))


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
