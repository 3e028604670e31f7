"""Transforms that work in three stages, so that the loader can run each where it is cheapest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ray_wds.data.samples.decoded_cache import OpenCache
from ray_wds.data.shards.shard import Sample

Decoded = TypeVar("Decoded")
AtItem = Callable[[int], None]


class Stages(ABC, Generic[Decoded]):
    """The work of a staged transform."""

    @abstractmethod
    def decode(self, sample: Sample) -> Decoded:
        """Do the part of one sample's work that needs no randomness, so that it can be cached."""

    @abstractmethod
    def recall(self, samples: list[Sample]) -> list[Decoded] | None:
        """Return what `decode` would for each, if the decoded cache has them all and is quicker."""

    @abstractmethod
    def augment(
        self, items: list[Decoded], seeds: list[int], at_item: AtItem = ...
    ) -> tuple[Any, dict[int, Exception]]:
        """Make a compact batch, in the worker, with each item's randomness from its seed alone.

        Also return the errors of the items that were left out, by their index. If all were left
        out, the batch is None. Tell `at_item` the index of each item that is worked on by itself,
        so that a crash or a hang names it.
        """

    @abstractmethod
    def finish(self, batch: Any) -> Any:
        """Finish a batch on its device, in the main process."""

    @abstractmethod
    def transform_one(self, sample: Sample, seed: int) -> Any:
        """Take one sample through all the stages."""

    @abstractmethod
    def keep_in(self, open_cache: OpenCache) -> None:
        """From now on, keep what is the same in every epoch."""

    @abstractmethod
    def kept_bytes(self, sample: Sample) -> int:
        """Return about how much would be kept of a sample."""


class StagedTransform(ABC):
    """A transform whose stages the loader runs a batch at a time.

    The stages are a separate object, so that they take no names from a user's subclass.
    """

    @property
    @abstractmethod
    def stages(self) -> Stages[Any]:
        """The work. This is for the loader, and no promise to users."""

    def __call__(self, sample: Sample) -> Any:
        """Transform one sample, with randomness from torch's global generator."""
        return self.stages.transform_one(sample, int(torch.randint(1 << 62, ())))


def stages_of(transform: Any) -> Stages[Any] | None:
    """Return a transform's stages, unless it has none or a subclass does more in `__call__`."""
    if not isinstance(transform, StagedTransform):
        return None
    return transform.stages if type(transform).__call__ is StagedTransform.__call__ else None
