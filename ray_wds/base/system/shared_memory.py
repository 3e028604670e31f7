"""Carries a Python object between a parent and its forked worker, arrays by plain copy."""

import io
import mmap
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ray_wds.base.system.locks import Handle

TensorCopier = Callable[[np.ndarray], Any]  # returns a tensor in memory of its own

_COUNTS = struct.Struct("<2q")
_ALIGNMENT = 64
_LEAST_SEPARATE_BYTES = 4096  # smaller arrays travel inside the pickle, which is quicker


class SharedBuffer:
    """Shared memory that grows to fit. It is not in /dev/shm, which containers keep small.

    It holds how many large arrays and tensors there are, the size of each part, and the parts: a
    pickle, the arrays and the tensors.
    """

    def __init__(self) -> None:
        self._file = Handle.in_memory()
        self._memory = memoryview(b"")

    def store(self, value: Any) -> None:
        pickled, arrays = _Pieces(), list[memoryview]()

        def stays_inside(array: pickle.PickleBuffer) -> bool:
            data = array.raw()
            if len(data) < _LEAST_SEPARATE_BYTES:
                return True
            arrays.append(data)
            return False

        pickler = _Pickler(pickled, stays_inside)
        pickler.dump(value)
        apart = [*arrays, *pickler.tensors]
        sizes = [sum(map(len, pickled)), *map(len, apart)]
        header = _COUNTS.pack(len(arrays), len(pickler.tensors))
        header += struct.pack(f"<{len(sizes)}q", *sizes)
        total = _padded(len(header)) + sum(map(_padded, sizes))
        if total > len(self._memory):
            os.ftruncate(self._file.fd, total + total // 8)
            self._map()
        start = 0
        for pieces in ([memoryview(header)], pickled, *([part] for part in apart)):
            for piece in pieces:
                self._memory[start : start + len(piece)] = piece
                start += len(piece)
            start = _padded(start)

    def load(self, copy_tensor: TensorCopier | None = None) -> Any:
        """Return the stored value in memory of its own, so that the buffer can be used again."""
        if os.fstat(self._file.fd).st_size > len(self._memory):
            self._map()
        arrays, tensors = _COUNTS.unpack_from(self._memory)
        sizes = struct.Struct(f"<{1 + arrays + tensors}q")
        start, parts = _padded(_COUNTS.size + sizes.size), []
        for size in sizes.unpack_from(self._memory, _COUNTS.size):
            parts.append(self._memory[start : start + size])
            start += _padded(size)
        buffers = [np.array(array, np.uint8) for array in parts[1 : 1 + arrays]]
        if not tensors:
            return pickle.loads(parts[0], buffers=buffers)
        return _Unpickler(parts[0], buffers, parts[1 + arrays :], copy_tensor or _copied).load()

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


class _Pieces(list[memoryview]):
    """A file that keeps what is written as it is. Pickle hands it large bytes without a copy."""

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class _Pickler(pickle.Pickler):
    """Pickles tensors as arrays, and keeps the data of large ones apart in `tensors`."""

    def __init__(self, file: _Pieces, stays_inside: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol=5, buffer_callback=stays_inside)
        self.tensors: list[memoryview] = []

    def reducer_override(self, value: Any) -> Any:
        """torch's own pickling goes through torch.save, which copies the data twice more."""
        torch = sys.modules.get("torch")
        if not torch or type(value) is not torch.Tensor:
            return NotImplemented
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, or needing a gradient
            return NotImplemented
        if array.nbytes < _LEAST_SEPARATE_BYTES or not array.flags.c_contiguous:
            return _as_tensor, (array,)
        self.tensors.append(array.reshape(-1).view(np.uint8).data)
        return _kept_apart, (len(self.tensors) - 1, array.dtype.str, array.shape)


class _Unpickler(pickle.Unpickler):
    """Has `copy` make each tensor that was kept apart."""

    def __init__(
        self, data: memoryview, buffers: list[Any], tensors: list[memoryview], copy: TensorCopier
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._tensor = lambda at, dtype, shape: copy(
            np.frombuffer(tensors[at], dtype).reshape(shape)
        )

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensor if found is _kept_apart else found


def _kept_apart(*_: Any) -> None:
    """Only a name in the pickle, for `_Unpickler` to replace."""


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _copied(array: np.ndarray) -> Any:
    return _as_tensor(array.copy())


def _as_tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)
