"""Transforms that work in three stages, so that the loader can run each where it is cheapest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch

from ray_wds.data.shards.shard import Sample

Decoded = TypeVar("Decoded")


class Stages(ABC, Generic[Decoded]):
    """The work of a staged transform."""

    @abstractmethod
    def decode(self, sample: Sample) -> Decoded:
        """Do the part of one sample's work that needs no randomness, so that it can be cached."""

    @abstractmethod
    def augment(
        self, items: Iterable[Decoded], seeds: list[int]
    ) -> tuple[Any, dict[int, Exception]]:
        """Make a compact batch, in the worker, with each item's randomness from its seed alone.

        Also return the errors of the items that were left out, by their index. If all were left
        out, the batch is None. Take the items one at a time: if the work crashes or hangs, the
        latest that was taken is named.
        """

    @abstractmethod
    def finish(self, batch: Any) -> Any:
        """Finish a batch on its device, in the main process."""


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
        stages, seed = self.stages, int(torch.randint(1 << 62, ()))
        batch, errors = stages.augment([stages.decode(sample)], [seed])
        if errors:
            raise errors[0]
        return tuple(part[0] for part in stages.finish(batch))


def stages_of(transform: Any) -> Stages[Any] | None:
    """Return a transform's stages, unless it has none or a subclass does more in `__call__`."""
    if not isinstance(transform, StagedTransform):
        return None
    return transform.stages if type(transform).__call__ is StagedTransform.__call__ else None
