"""Makes a batch from raw samples: transform, judge failures, collate."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from ray_wds.base.errors import ConfigError, SampleError, ShardError
from ray_wds.base.seeding import preserved_globals, seed_globals
from ray_wds.data.samples.decoding import describe
from ray_wds.data.shards.shard import Sample

# These tell of a fault in the program or the machine, and skipping would hide it.
_NOT_BAD_DATA = (
    AssertionError,
    AttributeError,
    ConfigError,
    ImportError,
    MemoryError,
    NameError,
    NotImplementedError,
    RecursionError,
    ShardError,
    TypeError,
)


class BatchTransform(ABC):
    """A transform in three stages, so that the loader can move small batches and finish late."""

    @abstractmethod
    def _prepare(self, sample: Sample, seed: int) -> Any:
        """Do one sample's work, drawing randomness from `seed` alone."""

    @abstractmethod
    def _collate(self, items: list[Any]) -> Any:
        """Join prepared samples, in the worker."""

    @abstractmethod
    def _finish(self, batch: Any) -> Any:
        """Finish a batch on its device, in the main process."""

    def __call__(self, sample: Sample) -> Any:
        """Transform one sample, with randomness from torch's global generator."""
        item = self._prepare(sample, int(torch.randint(1 << 62, ())))
        return tuple(part[0] for part in self._finish(self._collate([item])))


class Batcher:
    def __init__(
        self,
        transform: Callable[[Sample], Any] | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        skip: bool,
    ) -> None:
        self._transform, self._skip = transform, skip
        self._staged: BatchTransform | None = None
        self._collate = collate_fn or (default_collate if transform else _by_field)
        overridden = type(transform).__call__ is not BatchTransform.__call__
        if isinstance(transform, BatchTransform) and not collate_fn and not overridden:
            self._staged, self._collate = transform, transform._collate
        self.is_raw = not transform and not collate_fn
        self._runs_user_code = not self.is_raw and not self._staged

    def make(
        self, samples: list[Sample], seeds: list[int], collate_seed: int
    ) -> tuple[Any, list[str]]:
        """Return the batch, or None if every sample is bad, and the reason for each one skipped."""
        skipped: list[str] = []
        with preserved_globals() if self._runs_user_code else contextlib.nullcontext():
            items = self._transform_all(samples, seeds, skipped) if self._transform else samples
            if self._runs_user_code:
                seed_globals(collate_seed)
            return (self._collate(items) if items else None), skipped

    def finish(self, batch: Any) -> Any:
        return self._staged._finish(batch) if self._staged else batch

    def _transform_all(self, samples: list[Sample], seeds: list[int], skipped: list[str]) -> list:
        assert self._transform is not None
        items = []
        for sample, seed in zip(samples, seeds, strict=True):
            name = {"__key__": sample["__key__"], "__url__": sample["__url__"]}  # it may be changed
            try:
                if self._staged:
                    items.append(self._staged._prepare(sample, seed))
                else:
                    seed_globals(seed)
                    items.append(self._transform(sample))
            except _NOT_BAD_DATA as error:
                error.add_note(f"While transforming {describe(name)}.")
                raise
            except Exception as error:
                reason = _reason(error, name | sample)
                if not self._skip:
                    way_out = 'Mend or remove it, or pass on_error="skip".'
                    raise SampleError(f"{reason} {way_out}") from error
                skipped.append(reason)
        return items


def _reason(error: Exception, sample: Sample) -> str:
    name = describe(sample)
    if isinstance(error, SampleError) and sample["__url__"] in str(error):
        return str(error)
    if isinstance(error, KeyError):
        return f"{name} has no field {error}."
    return f"{name} made the transform raise {type(error).__name__}: {str(error).rstrip('.')}."


def _by_field(samples: list[Sample]) -> dict[str, list[Any]]:
    """Collate raw samples as torch would, but with None where a sample lacks a field."""
    fields = samples[0]
    if sum(map(len, samples)) == len(fields) * len(samples):
        with contextlib.suppress(KeyError):
            return {field: [sample[field] for sample in samples] for field in fields}
    fields = {field: None for sample in samples for field in sample}
    return {field: [sample.get(field) for sample in samples] for field in fields}
