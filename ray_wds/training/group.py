"""The few collectives that training needs. Without a process group they do nothing."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
import torch.distributed as dist

from ray_wds.training.errors import USER_ERRORS

T = TypeVar("T")


class Group:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the ranks, in place, without waiting for the device."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def totals(self, on_device: torch.Tensor, *numbers: float) -> list[float]:
        """Sum a float64 vector and some numbers over the ranks. This waits for the device."""
        extra = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        return self.add_up(torch.cat([on_device, extra])).tolist()

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def from_first(self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0 alone. Every rank gets its result, or its error."""
        outcome: list = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = compute()
            except USER_ERRORS as error:
                outcome[1] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
