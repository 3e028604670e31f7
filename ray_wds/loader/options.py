"""A loader's arguments, checked, and the rank that it has unless one is given."""

import inspect
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Concatenate, Literal, ParamSpec

import torch
import torch.distributed as dist

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_field, as_optional_size, as_seed, parse_size, setting
from ray_wds.loader.stages import Collate, Stages, Transform, cache_key_of
from ray_wds.plan.planner import Sizes
from ray_wds.source.data_source import DataSource
from ray_wds.storage.patterns import Shards

P = ParamSpec("P")


def _as_function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ConfigError(f"{name} must be a function or another callable, not {value!r}.")
    if isinstance(value, type) and issubclass(value, Stages):
        raise ConfigError(f"{name} is the class {value.__name__}. Pass {value.__name__}(...).")
    return value


Size = Any  # given as bytes or like "50GB", and bytes once it is read


@dataclass(frozen=True)
class LoaderOptions:
    """The arguments of `Loader` other than its source. Its docstring says what they mean."""

    batch_size: int | None = None
    _: KW_ONLY
    global_batch_size: int | None = None
    shuffle: bool = False
    seed: int = setting(0, read=as_seed)
    transform: Transform | None = setting(read=_as_function)
    collate_fn: Collate | None = setting(read=_as_function)
    drop_last: bool = False
    num_workers: int = setting(0, least=0)
    device: torch.device | str | int | None = None
    on_error: Literal["raise", "skip"] = "raise"
    max_skip_share: float = setting(0.05, most=1)
    shuffle_window: int | None = None
    streams: int | None = None
    resampled: bool = False
    steps_per_epoch: int | None = None
    rank: int | None = setting(least=0)
    world_size: int | None = None
    micro_batches: int | None = None
    max_micro_batch: int | None = None
    with_keys: bool = False
    repeat_singles: bool = False
    allow_changed_data: bool = False
    stall_timeout_s: float = 600
    block_size: Size = setting(read=as_optional_size)
    fetch_memory: Size = setting("1GB", read=parse_size)
    decoded_cache: Size = setting(read=as_optional_size)

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, as_field(field, getattr(self, field.name)))
        if self.max_micro_batch and not self.micro_batches:
            raise ConfigError("max_micro_batch cuts a step into a list, so it needs micro_batches.")
        if self.block_size and (self.shuffle_window or self.resampled):
            other = "shuffle_window" if self.shuffle_window else "resampled"
            raise ConfigError(f"{other} is about whole shards, so it does not go with block_size.")
        if self.decoded_cache and cache_key_of(self.transform) is None:
            raise ConfigError(
                "decoded_cache needs a transform whose decoding is apart from its randomness: "
                "ray_wds.vision.Images, ImageClassification, Audio, Video with train=False, or "
                "ray_wds.Stages with a cache_key."
            )
        sizes = self.sizes()
        if self.resampled and not sizes.steps_per_epoch:
            raise ConfigError("resampled=True never runs out, so it needs steps_per_epoch.")

    def sizes(self) -> Sizes:
        return Sizes(
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch,
        )


LoaderOptions.__init__.__qualname__ = "Loader"  # which Python names for a wrong argument


def with_signature(
    options: Callable[P, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, DataSource | Shards, P], None]]:
    """Show `help` and type checkers the options of an `__init__` that only passes them on."""

    def decorate(init: Any) -> Any:
        self, source, *_ = inspect.signature(init).parameters.values()
        passed_on = inspect.signature(options).parameters.values()
        init.__signature__ = inspect.Signature([self, source, *passed_on])
        return init

    return decorate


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
