"""Shows a `Loader` to other frameworks as the parts of a torch `DataLoader` that they look for.

To resume, Hugging Face's Trainer builds a new `DataLoader` from the old one's `dataset`,
`batch_sampler` and `collate_fn`, and drops the first indexes. Here an index is a step, so the steps
that it drops are never read.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import SequentialSampler


class Stepped(Protocol):
    """What these parts use of a `Loader`."""

    @property
    def epoch(self) -> int: ...
    @property
    def samples_per_epoch(self) -> int: ...
    def set_epoch(self, epoch: int, step: int | None = None) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Steps:
    """A batch sampler, whose batches each hold the number of one step."""

    def __init__(self, loader: Stepped, rewind: Callable[[], None] = lambda: None) -> None:
        self._loader, self._rewind = loader, rewind

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return ([step] for step in range(len(self)))

    def set_epoch(self, epoch: int) -> None:
        self._rewind()  # Lightning's validation must not go on from where its sanity check ended.
        self._loader.set_epoch(epoch)


class StepsInOrder(Steps, SequentialSampler):
    """The sampler of a loader that does not shuffle. Lightning tells that by its class."""


class Batches:
    """A data set that is read a step at a time. Its length is in samples, as frameworks expect."""

    def __init__(self, loader: Stepped) -> None:
        self._loader = loader
        self._batches: Iterator[Any] = iter(())
        self._next_step: int | None = None

    def __len__(self) -> int:
        return self._loader.samples_per_epoch

    def __getitems__(self, steps: list[int]) -> Any:
        (step,) = steps
        if step != self._next_step:
            self._loader.set_epoch(self._loader.epoch, step)
            self._batches = iter(self._loader)
        self._next_step = step + 1
        return next(self._batches)


class Overridable:
    """Like a property, but a subclass of `Loader` may keep an attribute of its own by that name."""

    def __init__(self, make: Callable[[Stepped], Any]) -> None:
        self._make = make

    def __get__(self, loader: Stepped | None, _: type) -> Any:
        return self if loader is None else self._make(loader)


def already_collated(batch: Any) -> Any:
    return batch
