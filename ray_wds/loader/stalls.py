"""Bad samples: counts and replaces those that are skipped, and names one that hangs or crashes.

Whoever makes a batch notes in shared memory which row it is at. The main process reads that note
when an answer is late, or never comes.
"""

import functools
import logging
import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import SampleError, ShardError, tidy
from ray_wds.base.fork_pool import WorkerDied, WorkerPool
from ray_wds.base.waits import WaitTimer
from ray_wds.loader.batching import COLLATING, Collated
from ray_wds.loader.fetch_process import Spool
from ray_wds.plan.planner import Step
from ray_wds.shards.readers import NotFetched
from ray_wds.shards.shard import describe
from ray_wds.source.scan import UNKNOWN
from ray_wds.source.shard_list import ShardList
from ray_wds.source.ways import Readers
from ray_wds.storage.locations import redact

READING, IDLE = -2, -3  # in place of a row, as `COLLATING` is
OWN_SLOT = 0  # the main process's
LOOK_EVERY_S = 1.0
log = logging.getLogger(__name__)

_JUDGED_OVER = 1000  # samples at least, so that a few early bad ones do not stop a run
_WARNED_OF = 20  # bad samples; later ones are logged at a lower level
_STAND_IN_SEARCH = 1000  # samples


class StallWatch:
    """Waits for batches, and says where one is stuck. Make it before forking.

    Attributes:
        rows: By its slot, the row that each batch under way is at.
    """

    def __init__(self, readers: Readers, spool: Spool, slots: int, timeout_s: float) -> None:
        self.rows = memoryview(mmap.mmap(-1, 8 * slots)).cast("q")
        self._readers, self._urls, self._spool = readers, readers.shards.urls, spool
        self._timeout_s = timeout_s or math.inf
        self._own_step: Step | None = None
        self._stop: threading.Event | None = None  # of the thread that watches `_own_step`

    def receive(self, pool: WorkerPool, step: Step, slot: int) -> Any:
        """Return a worker's answer for a step, or raise if it has died or stalled."""
        place = functools.partial(self._place, step, slot)
        timer, row = WaitTimer(place, self._timeout_s), None
        try:
            while not pool.wait(LOOK_EVERY_S):
                if self.rows[slot] != row:
                    row = self.rows[slot]
                    timer.restart()
                elif timer.has_run_out():
                    stuck = f"A loader worker has been stuck for {self._timeout_s:g} s at {place()}"
                    raise TimeoutError(tidy(f"{stuck}. If it is only slow, raise stall_timeout_s."))
            return pool.receive()
        except WorkerDied as death:
            raise RuntimeError(tidy(f"{death}. It was at {place()}.")) from None

    def watch(self, step: Step | None) -> None:
        """Say which batch this process is making. A call that hangs here is named but not ended."""
        self._own_step = step
        if self._stop is None and step is not None:
            self._stop = threading.Event()
            name, arguments = "ray_wds-watch", (self._stop,)
            threading.Thread(target=self._watch, name=name, args=arguments, daemon=True).start()

    def close(self) -> None:
        if self._stop is not None:
            self._stop.set()
            self._stop = None

    def _watch(self, stop: threading.Event) -> None:
        watched: Step | None = None
        row, timer = IDLE, None
        while not stop.wait(LOOK_EVERY_S):
            step, now_at = self._own_step, self.rows[OWN_SLOT]
            if step is None:
                watched = None
            elif step is not watched or now_at != row:
                watched, row = step, now_at
                timer = WaitTimer(functools.partial(self._place, step, OWN_SLOT))
            elif timer is not None:
                timer.has_run_out()

    def _place(self, step: Step, slot: int) -> str:
        row = self.rows[slot]
        if row == IDLE:
            return "the start of a batch"
        if row == READING:
            shards = list(dict.fromkeys(step.shards))
            more = f" and {len(shards) - 1:,} more shards" if len(shards) > 1 else ""
            return f"the read of {redact(self._urls[shards[0]])}{more}"
        if row == COLLATING:
            return f"the collating of the batch that begins with {self._sample(step, 0)}"
        return f"the transform of {self._sample(step, row)}"

    def _sample(self, step: Step, row: int) -> str:
        shard, number = step.shards[row], step.samples[row]
        fetched = (self._spool.get(step).fetched or {}).get(shard)
        try:
            with self._readers.get(shard) as reader:
                return describe(reader.read(fetched, [number], ())[0])
        except (ShardError, NotFetched):
            return f"sample number {number:,} in {redact(self._urls[shard])}"


@dataclass
class SkipCounter:
    """Counts and names skipped samples, and stops a run that is losing its data."""

    max_share: float
    total: int = 0
    recently_seen: int = 0
    recently_skipped: int = 0

    def begin_epoch(self, carries_on: bool) -> None:
        """Short epochs that carry on through the data are judged together."""
        if not carries_on or self.recently_seen >= _JUDGED_OVER:
            self.recently_seen = self.recently_skipped = 0

    def record(self, seen: int, reasons: list[str]) -> None:
        self.recently_seen += seen
        if not reasons:
            return
        self.recently_skipped += len(reasons)
        for reason in reasons:
            self.total += 1
            level = logging.WARNING if self.total <= _WARNED_OF else logging.INFO
            log.log(level, "Skipped: %s", reason)
            if self.total == _WARNED_OF:
                log.warning("Further skipped samples are named at the INFO level.")
        if self.recently_skipped > self.max_share * max(self.recently_seen, _JUDGED_OVER):
            raise SampleError(
                f"{self.recently_skipped:,} of this rank's last {self.recently_seen:,} samples "
                f"were bad, over max_skip_share={self.max_share:g}. The latest: {reasons[-1]} "
                "List them with `ray-wds inspect --verify`, or raise max_skip_share."
            )


class StandIn:
    """Finds one good sample to fill a batch that has none, since every rank must take its step."""

    def __init__(self, shards: ShardList) -> None:
        self._shards = shards
        self.known_good: tuple[int, int] | None = None  # its shard, and its number there

    def batch(self, step: Step, make: Callable[[Step], Collated], reasons: list[str]) -> Any:
        candidates = [self.known_good] if self.known_good else self._candidates(step)
        for shard, sample in candidates:
            groups = None if step.groups is None else [1]
            single = Step(step.span, [shard], [sample], [0], step.collate_seed, [], groups)
            collated = make(single._replace(marks=self._marks(shard, sample, step)))
            reasons = reasons or collated.skip_reasons
            if not collated.skip_reasons:
                self.known_good = shard, sample
                return collated.batches[0]
        raise SampleError(
            f"A whole batch was bad, and so was every other sample tried. The first: {reasons[0]}"
        )

    def _marks(self, shard: int, sample: int, step: Step) -> list[dict[str, Any]] | None:
        """Return those of the sample's first piece, and the step's bucket."""
        if self._shards.is_whole or not step.marks:
            return step.marks and step.marks[:1]
        items = self._shards.items(shard)
        first = int((items.samples == sample).argmax())
        return [step.marks[0] | items.marks_of(slice(first, first + 1))[0]]

    def _candidates(self, step: Step) -> Iterator[tuple[int, int]]:
        """Try the step's own shards first, since they are at hand, and then the source's first."""
        first_shards = range(min(8, len(self._shards.urls)))
        shards = list(dict.fromkeys([*step.shards[:4], *first_shards]))
        for shard in shards:
            samples = self._samples_of(shard)
            for sample in samples[:: 1 + len(samples) * len(shards) // _STAND_IN_SEARCH]:
                yield shard, sample
        yield from zip(step.shards, step.samples, strict=True)  # of its other micro-batches

    def _samples_of(self, shard: int) -> Sequence[int]:
        shards = self._shards
        if not shards.is_whole:
            return shards.items(shard).samples.tolist() if shards.counts[shard] else []
        part, number = shards.locate(shard)
        count = int(part.listing.declared.counts[number])
        if count == UNKNOWN:  # as with `resampled`
            with shards.tar_reader(shard) as reader:
                count = reader.open().summary.samples
        return range(count)
