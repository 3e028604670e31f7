"""Finds a loader's rank and world size."""

import os

import torch.distributed as dist

from ray_wds.base.errors import ConfigError


def rank_in_job() -> tuple[int, int] | None:
    """Return the rank and world size of torch.distributed's job, if there is one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what was not given, from torch.distributed or else from the environment."""
    found_rank, found_size = rank_in_job() or _rank_in_environment()
    world_size = int(world_size or found_size)
    if rank is None:
        rank = found_rank if world_size > 1 else 0
    if rank >= world_size:
        raise ConfigError(f"rank is {rank}, but world_size is {world_size}.")
    return int(rank), world_size


def _rank_in_environment() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
