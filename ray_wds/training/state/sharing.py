"""Gives every rank what rank 0 has loaded, without a second copy of its tensors on any of them."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ray_wds.training.group import Group

T = TypeVar("T")

_CHUNK_BYTES = 32 << 20  # under NCCL, each passes through the GPU


def loaded_once(group: Group, load: Callable[[], T]) -> T:
    """Run `load` on rank 0 alone. Every rank gets its result, or its error."""
    if group.size == 1:
        return load()
    results: list[T] = []
    storages: list[torch.Tensor] = []  # as bytes

    def load_outline() -> tuple[bytes, list[int]]:
        results.append(load())
        outline = io.BytesIO()
        _Pickler(outline, storages).dump(results[0])
        return outline.getvalue(), [len(storage) for storage in storages]

    outline, sizes = group.from_first(load_outline)
    if group.rank != 0:
        storages += [torch.empty(size, dtype=torch.uint8) for size in sizes]
    for storage in storages:
        for chunk in storage.split(_CHUNK_BYTES):
            on_device = chunk.to(group.device)
            group.copy_from_first([on_device])
            chunk.copy_(on_device)
    return results[0] if group.rank == 0 else _Unpickler(io.BytesIO(outline), storages).load()


class _Pickler(pickle.Pickler):
    """Leaves tensors' data out, and collects it in `storages`."""

    def __init__(self, file: io.BytesIO, storages: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._storages = storages
        self._numbers: dict[int, int] = {}  # by address, since tied weights share one

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        storage = value.untyped_storage()
        if not storage.nbytes():
            return None
        number = self._numbers.setdefault(storage.data_ptr(), len(self._storages))
        if number == len(self._storages):
            self._storages.append(torch.empty(0, dtype=torch.uint8).set_(storage))
        return number, value.dtype, (value.storage_offset(), tuple(value.shape), value.stride())


class _Unpickler(pickle.Unpickler):
    """Puts the tensors back, as views of `storages`."""

    def __init__(self, file: io.BytesIO, storages: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._storages = storages

    def persistent_load(self, tensor: Any) -> torch.Tensor:
        number, dtype, view = tensor
        return torch.empty(0, dtype=dtype).set_(self._storages[number].untyped_storage(), *view)
