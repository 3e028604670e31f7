"""A rank's device and process group, with the few collectives that training needs."""

import contextlib
import io
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ray_wds.base.errors import tidy
from ray_wds.loader.options import rank_in_job
from ray_wds.training.errors import USER_ERRORS

log = logging.getLogger(__name__)

T = TypeVar("T")
Name = TypeVar("Name", str, int)
_CHUNK_BYTES = 32 << 20  # under NCCL, each passes through the GPU


class Group:
    """The ranks of a run, as one of them sees them; or this process, if it works alone."""

    def __init__(self, device: torch.device, is_alone: bool = False) -> None:
        self.device = device
        self.rank, self.size = (None if is_alone else rank_in_job()) or (0, 1)
        self.is_first = self.rank == 0

    def describe(self) -> str:
        device = self.device
        is_gpu = device.type == "cuda"
        where = f"{device} ({torch.cuda.get_device_name(device)})" if is_gpu else "the CPU"
        if self.size == 1:
            return f"{where} with 1 rank"
        return f"{where} with {self.size} ranks over {dist.get_backend()}"

    def say(self, message: str, level: int = logging.INFO) -> None:
        """Log something that all ranks know, once."""
        if self.is_first:
            log.log(level, "%s", tidy(message))

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the ranks, in place, without waiting for the device."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def maxima(self, numbers: list[float]) -> list[float]:
        """Return the largest of each number over the ranks. This waits for the device."""
        if self.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def barrier(self) -> None:
        self.maxima([0])

    def sum_by_name(self, numbers: dict[Name, float]) -> dict[Name, float]:
        """Sum numbers over the ranks, which need not all have the same names."""
        sums: dict[Name, float] = {}
        for one_ranks in self.everyones(numbers):
            for name, value in one_ranks.items():
                sums[name] = sums.get(name, 0.0) + value
        return sums

    def everyones(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. This waits for the device."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, 0)
        return values

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size == 1:
            return
        for tensor in tensors:
            dense = tensor.contiguous()  # NCCL refuses any other, and Gloo sends the wrong values
            dist.broadcast(dense, 0)
            if dense is not tensor and self.rank != 0:
                tensor.copy_(dense)

    def from_first(self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0 alone. Every rank gets its result, or its error."""
        with self.sharing_first_error() as shared:
            shared.append(compute() if self.is_first else None)
        return shared[0]

    @contextlib.contextmanager
    def sharing_first_error(self) -> Iterator[list[Any]]:
        """Raise on every rank what the block raises on rank 0, or the others would wait for it.

        After the block, the list that is yielded holds what rank 0 put into it.
        """
        shared: list[Any] = []
        message: list[Any] = [shared, None]
        try:
            yield shared
        except USER_ERRORS as error:
            if not self.is_first:
                raise
            message[1] = error
        if self.size > 1:
            dist.broadcast_object_list(message, 0)
        shared[:], failure = message
        if failure is not None:
            raise failure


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
