"""`Loader`: one rank's batches, with a state that is only a position."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ray_wds.base.migrations import upgrade_loader
from ray_wds.base.values import as_count
from ray_wds.loader import frameworks
from ray_wds.loader.batching import Collated
from ray_wds.loader.cache_budget import Reading
from ray_wds.loader.options import LoaderOptions, announced_rank, find_rank, with_signature
from ray_wds.loader.pipeline import Pipeline
from ray_wds.loader.planning import choose_order, planner_for
from ray_wds.loader.stalls import SkipCounter
from ray_wds.loader.state import MixtureState, OnePerStepState, check_same_data
from ray_wds.plan.buckets import Recut
from ray_wds.plan.mixture import MixturePlanner
from ray_wds.plan.one_per_step import BucketPlanner
from ray_wds.plan.order import OrderSettings
from ray_wds.plan.planner import Step
from ray_wds.plan.schedule import Cursor, Schedule
from ray_wds.plan.state import Content, State
from ray_wds.source.data_source import DataSource
from ray_wds.source.mix import Mix, as_source, sources_of
from ray_wds.storage.patterns import Shards

# The attributes that `Loader.__setstate__` makes anew.
_NOT_PICKLED = (
    "batch_info",
    "_options",
    "_pipeline",
    "_planner",
    "_mixture",
    "_skips",
    "_iteration",
    "_start",
    "_cursor",
    "_placed",
)


class BatchInfo(NamedTuple):
    """What a loop needs to know about the batch that it was just given."""

    samples: int  # good samples in it; 0 if it is a stand-in
    skipped: int  # bad samples that were left out of it
    global_samples: int  # samples drawn for this step by all ranks, bad ones included
    micro_batch_samples: list[int]  # `samples`, for each micro-batch
    is_first: bool  # of its epoch
    is_last: bool
    keys: list[tuple[str, str]]  # each good sample's key and shard, if the loader is `with_keys`
    micro_batch_members: list[int]  # where `micro_batch_samples` counts groups, their samples


class Drawn(NamedTuple):
    """How much of one source a mixture has handed out."""

    samples: int
    passes: float


_NO_BATCH_YET = BatchInfo(
    0, 0, 0, [], is_first=False, is_last=False, keys=[], micro_batch_members=[]
)


class Loader:
    """Batches for one rank. Every sample comes once per epoch, and all ranks take equal steps.

        loader = Loader(source, batch_size=64, shuffle=True, transform=my_transform)
        for epoch in range(loader.epoch, 10):
            for batch in loader: ...

    Args:
        source: A `DataSource` or a `Mix`, or anything that one takes.
        batch_size: Samples per rank and step. After `batch_by_length` it is only a cap.
        global_batch_size: Instead of `batch_size`, samples per step over all ranks.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the order and what random transforms draw. The same on all ranks.
        transform: Any callable on a raw sample. The global generators are seeded for each.
        collate_fn: Joins a list of samples, by default as torch does. A grouped source gives it a
            list of groups, which by default stay as they are.
        drop_last: Drop the short step at the end of an epoch, or of each bucket.
        num_workers: Loader processes for this rank; 0 loads in the calling thread.
        device: Where the batch's tensors go.
        on_error: "raise", or "skip" to pass over bad samples.
        max_skip_share: Stop when more than this share of an epoch's samples is skipped.
        shuffle_window: Shards that are mixed at a time: by default all, or as many as fit.
            Giving this or `streams` asks for whole shards, unless there is a `block_size`.
        streams: Parts that the shards are cut into: by default 1, or one per rank if fetched.
        resampled: Draw shards with replacement, with no scan. Needs `steps_per_epoch`.
        steps_per_epoch: Make epochs of this length that carry on through the order.
        rank, world_size: From torch.distributed, else RANK and WORLD_SIZE, else 0 and 1.
        micro_batches: Yield each step as a list of this many batches, for gradient accumulation.
            They are cut before collating. A step too short for that has fewer, on all ranks alike.
        max_micro_batch: Cut a step into more micro-batches where one would have more samples.
        with_keys: Whether `batch_info.keys` tells which samples a batch holds.
        repeat_singles: Put a lone sample into its batch twice, as BatchNorm needs.
        allow_changed_data: Take a state although its shards have changed, as after mending one.
        stall_timeout_s: Raise when a worker is stuck on one sample for this long; 0 never does.
        block_size: Remote shards that have offsets are shuffled and fetched in blocks of about this
            size, by default 1 MB at most. 0 fetches whole shards. Giving a size also reads local
            shards in that way, for a slow mount.
        fetch_memory: The most that a rank holds of blocks that it has fetched ahead, or with
            cache_size=0 of whole shards.
        decoded_cache: Keep up to so many bytes of decoded images in the node's cache folder, for
            all its ranks, epochs and trials. It never changes a batch.

    Attributes:
        batch_info: Describes the latest batch: `samples`, `skipped`, `global_samples`,
            `micro_batch_samples`, `is_first`, `is_last`, `keys` and `micro_batch_members`.
    """

    __module__ = "ray_wds"  # which is what pickles name

    _start: Cursor
    _cursor: Cursor

    # What other frameworks look for in a torch DataLoader.
    dataset = frameworks.Overridable(frameworks.Batches)
    batch_sampler = frameworks.Overridable(frameworks.Steps)
    collate_fn = staticmethod(frameworks.already_collated)
    prefetch_factor = None

    @with_signature(LoaderOptions)
    def __init__(self, source: DataSource | Shards, *arguments: Any, **keywords: Any) -> None:
        options = LoaderOptions(*arguments, **keywords)
        self.source = as_source(source)
        self.rank, self.world_size = find_rank(options.rank, options.world_size)
        self._assemble(options, choose_order(self.source, options, self.world_size))
        # `_cursor` follows the batches, and is what a state holds. A new iteration begins at
        # `_start`, which stays behind so that a probe costs no batch: for one batch if shuffled,
        # and otherwise until the epoch ends.
        # `_placed` is where the epoch began, or where a state or `set_epoch` has put it.
        self._move_to(self._schedule.epoch_start(0))

    def _assemble(self, options: LoaderOptions, order: OrderSettings) -> None:
        """Build the parts, without reading anything. Unpickling does this too."""
        self.batch_info = _NO_BATCH_YET
        self._options = options
        self._pipeline = Pipeline(self.source.shard_list, options)
        count = self._pipeline.count_samples
        self._planner = planner_for(self.source, options, self.world_size, order, count)
        self._mixture: MixtureState | None = None
        if isinstance(self.source, Mix) and isinstance(self._planner, MixturePlanner):
            kind = OnePerStepState if self.source.one_per_step else MixtureState
            self._mixture = kind(self.source, self._planner)
        self._skips = SkipCounter(options.max_skip_share)
        self._iteration: object | None = None  # a token for the iteration that is under way
        weakref.finalize(self, self._pipeline.close)

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        self._follow_job()
        return self._schedule.steps

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration belongs to, counted from 0."""
        return self._start.epoch

    @property
    def global_batch_size(self) -> int:
        """The samples of a full step, over all ranks. With `batch_by_length`, of the largest."""
        return self._planner.largest_step(self.world_size)

    @property
    def samples_per_epoch(self) -> int:
        """The samples that a whole epoch draws, over all ranks. If that varies, the mean."""
        self._follow_job()
        return self._planner.epoch_samples(self.world_size)

    @property
    def skipped_samples(self) -> int:
        """The bad samples that this rank has passed over."""
        return self._skips.total

    @property
    def drawn(self) -> dict[str, Drawn]:
        """For a mixture, each source's `samples` and `passes` so far, over all ranks."""
        planner = self._planner
        if not isinstance(planner, MixturePlanner):
            return {}
        samples = planner.drawn_at(self._cursor.position, self._global_batch)[1].sum(1).tolist()
        sizes = [max(1, int(source.view.counts.sum())) for source in planner.sources.values()]
        sources = zip(planner.sources, samples, sizes, strict=True)
        return {name: Drawn(count, count / size) for name, count, size in sources}

    @property
    def is_stand_in(self) -> bool:
        """Whether the latest batch only holds a sample so that this rank can take the step.

        That is so if its own were all bad, or a bucket had fewer than there are ranks. Give such a
        batch no weight.
        """
        return self.batch_info.samples == 0 and self.batch_info.global_samples > 0

    @property
    def sampler(self) -> frameworks.Steps:
        """For frameworks that call `loader.sampler.set_epoch`."""
        is_shuffled = self._planner.settings.shuffle
        return (frameworks.Steps if is_shuffled else frameworks.StepsInOrder)(self, self._rewind)

    def __iter__(self) -> Iterator[Any]:
        this_iteration = self._begin_iteration()
        shuffled = self._planner.settings.shuffle
        try:
            steps = self._pipeline.run(self._planner, self._start, self.rank, self.world_size)
            for number, (step, collated) in enumerate(steps):
                self._skips.record(len(step.samples), collated.skip_reasons)
                batch = self._pipeline.finish(step, collated)
                # Advance before the yield: Lightning never asks for a batch after the last.
                is_last = self._advance(step, collated)
                if shuffled and number:
                    self._start = self._cursor
                yield batch
                if is_last:
                    return
                if self._iteration is not this_iteration:
                    raise RuntimeError(
                        "This iteration is over: its loader has since been closed, moved to "
                        "another position or iterated anew."
                    )
        finally:
            if self._iteration is this_iteration:
                self.close()

    def peek(self) -> Any:
        """Return the next batch without moving on, counting skips or leaving a worker behind.

        With `resampled=True` in mid-epoch, it is only a batch like the next.
        """
        self._follow_job()
        cursor = self._start if self._iteration is None else self._cursor
        return self._pipeline.peek(self._reading(), cursor)

    def leave_room_for(self, other: "Loader") -> None:
        """Plan the cache for another loader too, which runs in mid-epoch, as validation may."""
        if self._iteration is None:
            self.close()
        self._pipeline.leave_room_for(other._reading)  # noqa: SLF001

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Go to an epoch's start or to its `step`. The current epoch alone keeps the position."""
        epoch = as_count("epoch", epoch, least=0)
        if step is None and epoch == self.epoch:
            return
        if step is not None:
            self._follow_job()
        if self._planner.prepare_jump(epoch, step or 0, self.world_size):
            self.close()  # Its processes have the old plan.
        if step is None:
            self._move_to(self._schedule.epoch_start(epoch))
        else:
            self._move_to(self._schedule.before_step(epoch, as_count("step", step, least=0)))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out: plain values, alike on all ranks."""
        self._follow_job()
        self.source.shard_list.check_ends()
        planner, cursor = self._planner, self._cursor
        mixture = None
        if self._mixture:
            mixture = self._mixture.dump(cursor.position, self._global_batch)
        return State(
            cursor=cursor,
            settings=planner.settings,
            identity=planner.identity(),
            content=Content() if mixture else self.source.shard_list.content.sample(patient=False),
            mixture=mixture,
            buckets=self._buckets_at(cursor),
        ).dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state, at any world size and batch size. Its seed and order win."""
        self._follow_job()
        state, identity = State.parse(state_dict), self._planner.identity()
        allowed = self._options.allow_changed_data
        check_same_data(state.identity, state.content, identity, self.source.shard_list, allowed)
        if self._mixture:
            self._mixture.load(state, self._global_batch, allowed)
        self._planner.restore(state.settings)
        self.close()  # Its processes have the old order.
        cursor = state.cursor_for(identity.samples)
        if isinstance(self._planner, BucketPlanner):
            self._planner.go_on_from(state.buckets, cursor.position, self.world_size)
        self._move_to(self._schedule.settle(cursor))

    def close(self) -> None:
        """End the workers now. Iterating again starts new ones."""
        self._iteration = None
        self._pipeline.close()

    @property
    def _schedule(self) -> Schedule:
        return self._planner.schedule(self.world_size)

    @property
    def _global_batch(self) -> int:
        return self._planner.sizes.global_batch(self.world_size)

    def _reading(self) -> Reading:
        return self._pipeline.reading(self._planner, self.rank, self.world_size)

    def _buckets_at(self, cursor: Cursor) -> dict[str, Any] | None:
        if not isinstance(self._planner, BucketPlanner):
            return None
        return self._planner.order(self.world_size).dump(cursor.position)

    def _begin_iteration(self) -> object:
        if self._iteration is not None:
            self.close()
        self._follow_job()
        for source in sources_of(self.source):  # whose shards may change between epochs
            source.shard_list.content.sizes.cache_clear()
        self._skips.begin_epoch(carries_on=bool(self._options.steps_per_epoch))
        self._cursor = self._start
        self._iteration = object()
        return self._iteration

    def _advance(self, step: Step, collated: Collated) -> bool:
        """Move past a step, and return whether it ended the epoch."""
        sizes = collated.sizes
        is_first = self._cursor.step == 0
        is_last = step.span.after.epoch != self._start.epoch
        skipped = len(collated.skip_reasons)
        self.batch_info = BatchInfo(
            sum(sizes), skipped, step.span.size, sizes, is_first, is_last, *collated[-2:]
        )
        self._cursor = step.span.after
        if is_last:
            self._start = self._placed = self._cursor
            self._iteration = None
            self._pipeline.end_epoch()
        return is_last

    def _rewind(self) -> None:
        if self._start != self._placed:
            self._move_to(self._placed)

    def _move_to(self, cursor: Cursor) -> None:
        if self._iteration is not None:
            self.close()
        self._start = self._cursor = self._placed = cursor

    def _follow_job(self) -> None:
        """Take the job's rank, if the loader was made before the job or in another process."""
        was_given = self._options.rank is not None or self._options.world_size is not None
        in_job = None if was_given or self._iteration is not None else announced_rank()
        if in_job is None or in_job == (self.rank, self.world_size):
            return
        planner, start = self._planner, self._start
        is_in_a_pass = start.position and (start.step or self._schedule.steps_per_epoch)
        batch = planner.sizes.global_batch(in_job[1])
        if self._mixture and batch != self._global_batch:
            self._mixture.settle(start.position, self._global_batch, batch)
            self._cursor = start
        if isinstance(planner, BucketPlanner):
            planner.go_on_from(self._buckets_at(start), start.position, in_job[1])
            self._cursor = start
        self._start = self._placed = planner.schedule(in_job[1]).settle(start)
        self.rank, self.world_size = in_job
        self.close()
        if not (planner.is_restored or is_in_a_pass):
            self._planner.settings = choose_order(self.source, self._options, self.world_size)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle as arguments and a position, beside any attributes that a subclass added."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        state["_pickled"] = {
            "arguments": vars(self._options),
            "order": vars(self._planner.settings),
            "is_restored": self._planner.is_restored,
            "start": tuple(self._start),
            "cursor": tuple(self._cursor),
            "skips": vars(self._skips),
            "stand_in": self._pipeline.stand_in.known_good,
            "mixture": self._mixture and self._mixture.__getstate__(),
            "recut": isinstance(self._planner, BucketPlanner) and tuple(self._planner.recut),
        }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_loader(state))
        pickled = vars(self).pop("_pickled")
        self._assemble(LoaderOptions(**pickled["arguments"]), OrderSettings(**pickled["order"]))
        self._planner.is_restored = pickled["is_restored"]
        if pickled["is_restored"] or pickled["cursor"][-1]:
            self.source.shard_list.vouch()
        self._start, self._cursor = Cursor(*pickled["start"]), Cursor(*pickled["cursor"])
        self._placed = self._start
        self._skips = SkipCounter(**pickled["skips"])
        self._pipeline.stand_in.known_good = pickled["stand_in"]
        if self._mixture:
            self._mixture.__setstate__(pickled["mixture"])
        if isinstance(self._planner, BucketPlanner):
            self._planner.recut = Recut(*pickled["recut"])
