"""Makes a step's batch from raw samples: runs the stages, cuts micro-batches, handles errors."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from ray_wds.base.errors import ConfigError, SampleError, ShardError, tidy
from ray_wds.base.permutation import derive
from ray_wds.base.seeding import preserved_globals, seed_globals
from ray_wds.loader.stages import Collate, Items, Stages, Transform
from ray_wds.plan.schedule import even_share
from ray_wds.shards.shard import Sample, describe

COLLATING = -1  # in place of a row

# These mean a fault in the program or the machine, which skipping the sample would hide.
NOT_BAD_DATA = (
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


class Collated(NamedTuple):
    """One rank's samples of one step, as one or several micro-batches."""

    batches: list[Any]
    sizes: list[int]  # the good samples in each; where there are none, the batch is None
    skip_reasons: list[str]  # one for each bad sample
    keys: list[tuple[str, str]]  # each good sample's key and shard, where they were asked for
    members: list[int]  # where `sizes` counts groups, the samples in those


class _Functions(Stages):
    """A `transform` and a `collate_fn` as torch's loader has them."""

    def __init__(self, transform: Any, collate: Collate) -> None:
        self._transform, self._collate = transform, collate

    def prepare_sample(self, sample: Sample, seed: int) -> Any:
        return self._transform(sample)

    def collate_batch(self, items: Items) -> Any:
        return self._collate(items.values)


class Batcher:
    """Runs a loader's `transform` and `collate_fn`. Its arguments mean what `Loader`'s do."""

    def __init__(
        self,
        transform: Transform | None,
        collate_fn: Collate | None = None,
        *,
        skip: bool = False,
        repeat_singles: bool = False,
        with_keys: bool = False,
        grouped: bool = False,
    ) -> None:
        collate = collate_fn or (list if grouped else None if transform else _by_field)
        # A subclass that does more in `__call__` is called, like a function.
        is_called = type(transform).__call__ is not Stages.__call__
        if isinstance(transform, Stages) and not (collate or is_called):
            self._stages = transform
        else:
            self._stages = _Functions(transform, collate or default_collate)
        self._has_transform, self._has_collate_fn = transform is not None, collate_fn is not None
        self._is_seeded = bool(transform or collate_fn) and self._stages.uses_global_rng
        self._skip, self._repeat_singles, self._with_keys = skip, repeat_singles, with_keys
        self.is_raw = not (transform or collate_fn or repeat_singles or with_keys or grouped)

    def make(
        self,
        samples: list[Sample],
        seeds: list[int],
        collate_seed: int,
        micro_batches: int = 1,
        at_row: Callable[[int], None] = lambda row: None,
        groups: list[int] | None = None,
    ) -> Collated:
        """Make this many micro-batches, which share the prepared samples evenly.

        `at_row` is told which sample is being worked on.
        `groups` are the sizes of the runs of samples that count as one, if the source has those.
        """
        if self.is_raw and micro_batches == 1:
            return Collated([_by_field(samples)], [len(samples)], [], [], [len(samples)])
        skipped: dict[int, str] = {}  # by row

        def on_error(row: int, error: Exception) -> None:
            skipped[row] = self._skip_or_raise(error, samples[row])

        items = Items(samples, seeds, None, at_row, on_error)
        result = Collated([], [], [], [], [])
        with preserved_globals() if self._is_seeded else contextlib.nullcontext():
            if self._has_transform:
                self._prepare(items)
            # Only a collate_fn may be given None, and that is no sample for it to count.
            values = zip(items.rows, items.values, strict=True) if self._has_collate_fn else ()
            empty = {row for row, value in values if value is None}
            rows_of = None if groups is None else _join_groups(items, groups)
            for index in range(micro_batches):
                share = even_share(len(items), index, micro_batches)
                part = items.take(slice(share.start, share.stop))
                at_row(COLLATING)
                seed = derive(collate_seed, index) if index else collate_seed
                result.batches.append(self._collate(part, seed))
                result.sizes.append(len(part))
                rows = [r for first in part.rows for r in rows_of[first]] if rows_of else part.rows
                result.members.append(len(rows) - len(empty.intersection(rows)))
                if self._with_keys:
                    result.keys.extend((samples[r]["__key__"], samples[r]["__url__"]) for r in rows)
        result.skip_reasons.extend(skipped.values())
        return result

    def finish(self, batch: Any) -> Any:
        """Run the last stage, in the main process."""
        return self._stages.finish_batch(batch)

    def _prepare(self, items: Items) -> None:
        """Replace the raw samples with their values. The bad ones leave `items`."""
        samples, seeds, prepare_sample = items.values, items.seeds, self._stages.prepare_sample

        def prepare(row: int) -> Any:
            if self._is_seeded:
                seed_globals(seeds[row])
            # It may change its copy, and errors name the original.
            value = prepare_sample(samples[row].copy(), seeds[row])
            if value is None and not self._has_collate_fn:
                raise ConfigError(
                    f"transform returned None for {describe(samples[row])}. To leave samples out, "
                    "use source.select(...), or train_select in a config, which keeps batches "
                    "full and resuming exact."
                )
            return value

        items.values = items.each(prepare)

    def _collate(self, items: Items, seed: int) -> Any:
        """Return a micro-batch, or None if no sample is left. The bad ones leave `items`."""
        if self._is_seeded:
            seed_globals(seed)
        batch = None
        if len(items) > (1 if self._repeat_singles else 0):
            batch = self._stages.collate_batch(items)
        if self._repeat_singles and len(items) == 1:  # from the start, or since the others failed
            pair = items.take([0, 0])
            pair.values[1] = copy.deepcopy(pair.values[0])  # collate_fn may change what it is given
            batch = self._stages.collate_batch(pair)
            items.rows = pair.rows[:1]
        return batch if items else None

    def _skip_or_raise(self, error: Exception, sample: Sample) -> str:
        """Raise what a transform's error calls for, or return the reason to skip its sample."""
        if isinstance(error, NOT_BAD_DATA):
            name = {"__key__": sample["__key__"], "__url__": sample["__url__"]}
            error.add_note(f"While transforming {describe(name)}.")
            raise error
        reason = tidy(_reason(error, sample))
        if not self._skip:
            raise SampleError(f'{reason} Mend or remove it, or pass on_error="skip".') from error
        return reason


def _join_groups(items: Items, sizes: list[int]) -> dict[int, list[int]]:
    """Make one item of each group's good samples. Return each group's rows, by its first."""
    group_of_row = [group for group, size in enumerate(sizes) for _ in range(size)]
    runs = itertools.groupby(range(len(items)), lambda index: group_of_row[items.rows[index]])
    groups = [items.take(list(indexes)) for _, indexes in runs]
    items.values = [group.values for group in groups]
    items.seeds = [group.seeds[0] for group in groups]
    items.rows = [group.rows[0] for group in groups]
    return {group.rows[0]: group.rows for group in groups}


def _reason(error: Exception, sample: Sample) -> str:
    name = describe(sample)
    if isinstance(error, SampleError) and sample["__url__"] in str(error):
        return str(error)
    if isinstance(error, KeyError):
        return f"{name} has no field {error}, or the transform failed to look it up."
    return f"{name} made the transform raise {type(error).__name__}: {str(error).rstrip('.')}."


def _by_field(samples: list[Sample]) -> dict[str, list[Any]]:
    """Collate raw samples as torch would, but with None where a sample lacks a field."""
    fields = samples[0]
    if sum(map(len, samples)) == len(fields) * len(samples):  # probably all have the same fields
        with contextlib.suppress(KeyError):
            return {field: [sample[field] for sample in samples] for field in fields}
    fields = {field: None for sample in samples for field in sample}
    return {field: [sample.get(field) for sample in samples] for field in fields}
