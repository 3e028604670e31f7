"""Moves tensors between their whole form, as checkpoints hold them, and FSDP's shards.

Each function takes plain tensors too, so its callers need not know the strategy. With a sharded
tensor or an `OnFirst`, every rank must make the same calls in the same order.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor would slow every start


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part, which shares the tensor's memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Gather the ranks' rows.

    DTensor's `full_tensor` can corrupt the heap under Gloo, whose threads record their last
    operation's name without a lock. Only that operation's name is long enough to be allocated.
    """
    if not is_sharded(tensor):
        return tensor
    if not tensor.placements[0].is_shard(0):  # as an optimizer's statistics may be
        return tensor.full_tensor()
    own, ranks = local(tensor), dist.get_world_size()
    padded = own.new_zeros(math.ceil(len(tensor) / ranks), *own.shape[1:])
    padded[: len(own)] = own
    gathered = own.new_empty(ranks, *padded.shape)
    dist.all_gather(list(gathered), padded)
    return gathered.flatten(0, 1)[: len(tensor)]


@dataclass
class OnFirst:
    """A checkpoint's tensor that stays on rank 0 until it is placed. Its pickle has no data."""

    shape: torch.Size
    dtype: torch.dtype
    tensor: torch.Tensor | None = None

    def __reduce__(self) -> Any:
        return OnFirst, (self.shape, self.dtype)


def placed_like(saved: Any, live: Any) -> Any:
    """Return a saved value as this rank holds it: sharded, if `live` is and has its shape."""
    if isinstance(saved, OnFirst):
        received = torch.empty(saved.shape, dtype=saved.dtype, device=live.device)
        dist.broadcast(received if saved.tensor is None else received.copy_(saved.tensor), 0)
        saved = received
    if not is_sharded(live) or is_sharded(saved) or getattr(saved, "shape", None) != live.shape:
        return saved
    from torch.distributed.tensor import distribute_tensor

    placed = distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)
    return placed.clone()  # which lets go of the whole
