"""`Loader`: one rank's batches, with a state that is only a position."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from ray_wds.base.errors import ConfigError, SampleError, check_count, unknown
from ray_wds.data.loader import options as settings
from ray_wds.data.loader.bad_samples import Skips
from ray_wds.data.loader.devices import DeviceCopier
from ray_wds.data.loader.pipeline import Pipeline
from ray_wds.data.plan import state
from ray_wds.data.plan.order import Order, OrderSettings
from ray_wds.data.plan.schedule import Cursor
from ray_wds.data.plan.steps import Step, exact_steps, resampled_steps
from ray_wds.data.samples.batching import Batcher
from ray_wds.data.shards.shard import Sample
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.storage.patterns import Shards

_STAND_IN_SEARCH = 1000  # samples


class Loader:
    """Batches for one rank. Every sample comes once per epoch, and all ranks take equal steps.

        loader = Loader(source, batch_size=64, shuffle=True, transform=my_transform)
        for epoch in range(loader.epoch, 10):
            for batch in loader: ...

    Args:
        source: A `DataSource`, or anything that one takes.
        batch_size: Samples per rank and step.
        global_batch_size: Instead of `batch_size`, samples per step over all ranks.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the order and what random transforms draw. The same on all ranks.
        transform: Any callable on a raw sample. The global generators are seeded for each.
        collate_fn: Joins a list of samples. The default is torch's.
        drop_last: Drop the short step at the end of an epoch.
        num_workers: Loader processes for this rank; 0 loads in the calling thread.
        device: Where the batch's tensors go.
        on_error: "raise", or "skip" to pass over bad samples.
        max_skip_share: Stop when more than this share of an epoch's samples is skipped.
        shuffle_window: Shards that are mixed at a time: by default all local ones, or 4 fetched.
        streams: Parts that the shards are cut into: by default 1, or one per rank if fetched.
        resampled: Draw shards with replacement, with no scan. Needs `steps_per_epoch`.
        steps_per_epoch: Make epochs of this length that carry on through the order.
        rank, world_size: From torch.distributed, else RANK and WORLD_SIZE, else 0 and 1.

    Attributes:
        is_stand_in: Whether the latest batch was wholly bad, and holds one good sample in its
            place. Give such a batch no weight.
    """

    def __init__(
        self,
        source: DataSource | Shards,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        transform: Callable[[Sample], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
        on_error: str = "raise",
        max_skip_share: float = 0.05,
        shuffle_window: int | None = None,
        streams: int | None = None,
        resampled: bool = False,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_count("num_workers", num_workers, least=0)
        check_count("seed", seed, least=-(1 << 63))
        check_count("shuffle_window", shuffle_window)
        check_count("streams", streams)
        check_count("steps_per_epoch", steps_per_epoch)
        if on_error not in ("raise", "skip"):
            raise unknown("on_error", on_error, ("raise", "skip"))
        if not 0 <= max_skip_share <= 1:
            raise ConfigError(f"max_skip_share must be from 0 to 1, not {max_skip_share!r}.")
        if resampled and not steps_per_epoch:
            raise ConfigError("resampled=True never runs out, so it needs steps_per_epoch.")
        self.source = source if isinstance(source, DataSource) else DataSource(source)
        self.is_stand_in = False
        self._catalog, self._resampled = self.source._catalog, resampled
        self._request = settings.Request(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            drop_last=drop_last,
            steps_per_epoch=steps_per_epoch,
            shuffle=shuffle,
            seed=seed,
            streams=streams,
            window=shuffle_window,
            resampled=resampled,
        )
        self._follows_job = rank is None and world_size is None
        self._restored = False
        self._take_place(*settings.find_rank(rank, world_size))
        self._batcher = Batcher(transform, collate_fn, skip=on_error == "skip")
        self._mover = None if device is None else DeviceCopier(torch.device(device))
        self._skips = Skips(max_skip_share)
        self._num_workers = int(num_workers)
        self._start = self._cursor = Cursor(0, 0, 0)  # where iteration begins, and where it is
        self._iteration: object | None = None  # the one that is under way
        self._latest = (0, 0)  # good samples in the latest batch, and its size over all ranks
        self._good: Step | None = None

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        self._follow_job()
        return self._schedule.steps

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration belongs to, counted from 0."""
        return self._start.epoch

    @property
    def skipped_samples(self) -> int:
        """The bad samples that this rank has passed over."""
        return self._skips.total

    @property
    def sampler(self) -> "Loader":
        """The loader itself, for frameworks that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current one keeps a restored position."""
        check_count("epoch", epoch, least=0)
        if epoch != self.epoch:
            self._move_to(self._schedule.epoch_start(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out: plain values, alike on all ranks."""
        self._follow_job()
        return state.dump(self._identity, self._settings, self._cursor)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state, at any world size and batch size. Its seed and order win."""
        self._follow_job()
        restored, cursor = state.parse(state_dict, self._identity)
        self._restored = True
        self._use_order(restored)
        self._move_to(self._schedule.settle(cursor))

    def close(self) -> None:
        """End the workers now. Iterating again starts new ones."""
        self._iteration = None
        if "_pipeline" in vars(self):
            self._pipeline.close()

    def __iter__(self) -> Iterator[Any]:
        if self._iteration is not None:
            self.close()
        self._follow_job()
        if self._settings.shuffle and self._cursor.step - self._start.step > 1:
            warnings.warn(
                f"Epoch {self.epoch} was left after {self._cursor.step} batches, and now repeats "
                "them in the same order. For short epochs that carry on, use steps_per_epoch.",
                stacklevel=2,
            )
        self._skips.restart(carries_on=bool(self._schedule.steps_per_epoch))
        self._cursor = self._start
        self._iteration = this = object()
        try:
            for step, (batch, skipped) in self._pipeline.run(self._steps()):
                self._skips.record(len(step.shards), skipped)
                self.is_stand_in = len(skipped) == len(step.shards)
                batch = self._deliver(self._stand_in(step, skipped) if self.is_stand_in else batch)
                self._latest = len(step.shards) - len(skipped), step.span.size
                self._cursor = step.span.after
                # Finish before the last yield: Lightning never asks for the batch after it.
                if self._cursor.epoch != self._start.epoch:
                    self._start, self._iteration = self._cursor, None
                    self._pipeline.rest()
                    yield batch
                    return
                yield batch
                if self._iteration is not this:
                    raise RuntimeError(
                        "This iteration is over: its loader has since been closed, moved to "
                        "another position or iterated anew."
                    )
        finally:
            if self._iteration is this:
                self.close()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_pipeline", "_order", "_catalog")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _iteration=None, _catalog=values["source"]._catalog)

    @cached_property
    def _pipeline(self) -> Pipeline:
        pipeline = Pipeline(self._catalog, self._batcher, self._num_workers)
        weakref.finalize(self, pipeline.close)
        return pipeline

    @cached_property
    def _order(self) -> Order:
        return Order(self._catalog.counts, self._settings)

    @cached_property
    def _identity(self) -> state.Identity:
        return state.Identity(
            fingerprint=self._catalog.fingerprint(with_counts=not self._resampled),
            shards=len(self._catalog.urls),
            samples=None if self._resampled else self._schedule.total,
        )

    def _take_place(self, rank: int, world_size: int) -> None:
        self._schedule = self._request.schedule(self._catalog, world_size)
        self.rank, self.world_size = rank, world_size
        self.global_batch_size = self._schedule.global_batch
        if not self._restored:
            self._use_order(self._request.order(self._catalog, world_size))

    def _follow_job(self) -> None:
        """Take the job's ranks if it began after us, as under Lightning or after unpickling."""
        place = self._follows_job and self._iteration is None and settings.place_in_job()
        if place and place != (self.rank, self.world_size):
            self._take_place(*place)
            self._start = self._schedule.settle(self._start)

    def _use_order(self, order: OrderSettings) -> None:
        self._settings, self._cache_checked = order, False
        vars(self).pop("_order", None)

    def _move_to(self, cursor: Cursor) -> None:
        if self._iteration is not None:
            self.close()
        self._start = self._cursor = cursor

    def _steps(self) -> Iterator[Step]:
        catalog, fetched = self._catalog, not self._catalog.in_place
        if self._resampled:
            count = self._pipeline.count_samples
            shards = len(catalog.urls)
            steps = resampled_steps(
                self._settings, self._schedule, self._start, self.rank, shards, count
            )
        else:
            steps = exact_steps(self._order, self._schedule, self._start, self.rank, fetched)
        for step in steps:
            if fetched and not self._cache_checked:
                first = step.shards[0]
                settings.check_cache(
                    catalog, self._settings, self.world_size, first, self._restored
                )
                self._cache_checked = True
            yield step

    def _deliver(self, batch: Any) -> Any:
        return self._batcher.finish(self._mover(batch) if self._mover else batch)

    def _peek(self) -> Any:
        """Return a batch like the next one, without moving or starting workers."""
        step = next(self._steps())
        batch, skipped = self._pipeline.make_here(step)
        return self._deliver(self._stand_in(step, skipped) if batch is None else batch)

    def _stand_in(self, step: Step, skipped: list[str]) -> Any:
        """Make a batch of one good sample, looking first in the shards that are at hand."""
        for candidate in [self._good] if self._good else self._candidates(step):
            batch, bad = self._pipeline.make_here(candidate)
            if not bad:
                self._good = candidate
                return batch
        raise SampleError(
            f"A whole batch was bad, and so was every other sample tried. The first: {skipped[0]}"
        )

    def _candidates(self, step: Step) -> Iterator[Step]:
        shards = list(dict.fromkeys([*step.shards[:4], *range(len(self._catalog.urls))[:8]]))
        for number in shards:
            with self._catalog.open(number) as shard:
                count = shard.summary.samples
            for sample in range(0, count, 1 + count * len(shards) // _STAND_IN_SEARCH):
                yield dataclasses.replace(step, shards=[number], samples=[sample], seeds=[0])
