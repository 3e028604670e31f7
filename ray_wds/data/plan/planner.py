"""What every planner offers: one rank's steps from a cursor on, and what it takes them from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.data.plan import state
from ray_wds.data.plan.order import OrderSettings
from ray_wds.data.plan.schedule import Cursor, Schedule, Span


@dataclass(frozen=True, slots=True)
class Step:
    """One rank's part of one global batch."""

    span: Span
    shards: list[int]  # the shard of each sample
    samples: list[int]  # the number of each item in its shard; once resolved, of each sample
    seeds: list[int]  # for each sample's transform
    collate_seed: int
    wanted: list[int]  # shards to have in the cache, the most urgent first
    groups: list[int] | None = None  # once resolved, the samples in each item of a grouped view
    fetched: list[Any] | None = None  # each sample that came by range, and None for the others


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How large steps and epochs were asked to be. The arguments are `Loader`'s."""

    batch_size: int | None = None
    global_batch_size: int | None = None
    drop_last: bool = False
    steps_per_epoch: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size and self.global_batch_size:
            raise ConfigError(
                f"Give batch_size ({self.batch_size}, per rank) or global_batch_size "
                f"({self.global_batch_size}, over all ranks), not both."
            )

    def global_batch(self, world_size: int) -> int:
        size = self.global_batch_size or (self.batch_size or 1) * world_size
        if size < world_size:
            raise ConfigError(
                f"global_batch_size is {size}, which leaves some of the {world_size} ranks without "
                "a sample. Raise it, or use fewer ranks."
            )
        return size

    def schedule(self, total: int, world_size: int) -> Schedule:
        return Schedule(
            total=total,
            global_batch=self.global_batch(world_size),
            world_size=world_size,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch,
        )


class Planner(ABC):
    """Decides which samples each step gets. The caller keeps the cursor.

    Attributes:
        is_restored: Whether `settings` came from a state, and so must not be chosen again.
    """

    def __init__(self, sizes: Sizes, settings: OrderSettings) -> None:
        self.sizes = sizes
        self.settings = settings
        self.is_restored = False

    @abstractmethod
    def schedule(self, world_size: int) -> Schedule:
        """Return the sizes of the steps, or raise `ConfigError` if the data is too small."""

    @abstractmethod
    def steps(self, cursor: Cursor, rank: int, world_size: int, look_ahead: bool) -> Iterator[Step]:
        """Yield a rank's steps to the end of the epoch. `look_ahead` asks for `Step.wanted`."""

    @abstractmethod
    def identity(self) -> state.Identity:
        """Describe the data, so that a state from other data can be refused."""

    def restore(self, settings: OrderSettings) -> None:
        """Take over a state's order."""
        self.settings = settings
        self.is_restored = True
