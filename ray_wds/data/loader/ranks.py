"""Finds a loader's rank and world size."""

import os

import torch.distributed as dist

from ray_wds.base.errors import ConfigError


def rank_in_job() -> tuple[int, int] | None:
    """Return the rank and world size of torch.distributed's job, if there is one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def announced_rank() -> tuple[int, int] | None:
    """Return the rank and world size from torch.distributed, or else from the environment."""
    in_job = rank_in_job()
    if in_job is None and "WORLD_SIZE" in os.environ:
        world_size = int(os.environ["WORLD_SIZE"])
        return int(os.environ.get("RANK", 0)) if world_size > 1 else 0, world_size
    return in_job


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what was not given."""
    found_rank, found_size = announced_rank() or (int(os.environ.get("RANK", 0)), 1)
    world_size = int(world_size or found_size)
    if rank is None:
        rank = found_rank if world_size > 1 else 0
    if rank >= world_size:
        raise ConfigError(f"rank is {rank}, but world_size is {world_size}.")
    return int(rank), world_size
