"""`map_shards`: hands a source's shards to workers, watches them, and finishes the output."""

import functools
import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ray_wds.base import values
from ray_wds.base.errors import ConfigError, SampleError, tidy
from ray_wds.base.fork_pool import WorkerDied
from ray_wds.base.function_digest import function_digest
from ray_wds.base.progress import Task
from ray_wds.base.waits import WaitTimer
from ray_wds.launch.claim import claimed
from ray_wds.launch.map_workers import Crew, Needs, Worker, crew_for
from ray_wds.launch.mapper import Job, Place
from ray_wds.loader.stalls import LOOK_EVERY_S, SkipCounter
from ray_wds.source.data_source import DataSource
from ray_wds.source.map_output import MapOutput, Tally
from ray_wds.source.mix import as_source
from ray_wds.storage.locations import redact
from ray_wds.storage.patterns import Shards, absolute
from ray_wds.training.named import resolve
from ray_wds.training.storage_path import StoragePath

log = logging.getLogger(__name__)

_OPTIONS_PASSED_ON = ("cache_dir", "cache_size", "timeout_s", "retries")


def map_shards(
    source: DataSource | Shards,
    function: Callable[..., Any] | str,
    output: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    num_workers: int | None = None,
    use_gpu: bool = False,
    num_gpus_per_worker: float | None = None,
    num_cpus_per_worker: float = 1,
    address: str | None = None,
    wait_for_nodes: bool = False,
    overwrite: bool = False,
    allow_changed_function: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    max_skip_share: float = 0.05,
    stall_timeout_s: float = 600,
    seed: int = 0,
) -> DataSource:
    """Write a shard of a function's results for each of a source's shards, and return them.

        latents = map_shards(source, Encoder, "s3://bucket/latents", batch_size=64, use_gpu=True)

    The output has the input's names and keys, an index and offsets. It is made by Ray's actors if
    Ray is started or `address` is given, and otherwise by processes on this machine. Run again, it
    does only the shards that are not finished.

    Args:
        function: Gets a raw sample, and returns a dict of fields as `pack` takes them, or None to
            leave it out. A class, or a `functools.partial` of one, is made once in each worker.
        output: A folder, here or in a bucket.
        batch_size: The function gets and returns lists this long. Each keeps to a shard, and
            to a bucket after `batch_by` and the like, so some are shorter.
        num_workers: By default as many as the CPUs hold, or with `use_gpu` the GPUs.
        use_gpu: Gives each worker a GPU, which is "cuda" there.
        num_gpus_per_worker: With `use_gpu`, a share such as 0.5 instead of a whole one.
        num_cpus_per_worker: What each worker reserves, and the threads that torch uses there.
        address: A Ray cluster to join, such as "auto" or "HEAD:6379".
        wait_for_nodes: Wait for nodes to join, instead of refusing a cluster that is too small.
        overwrite: Remove an earlier output, finished or not, and start over.
        allow_changed_function: Go on with an output that was begun with another function or seed.
        on_error, max_skip_share, stall_timeout_s: As for `Loader`.
        seed: With a shard's name, it seeds the global generators at the start of that shard.
    """
    source, function = as_source(source), resolve("function", function)
    needs = _checked_needs(num_workers, use_gpu, num_gpus_per_worker, num_cpus_per_worker)
    overwrite = values.as_switch("overwrite", overwrite)
    any_function = values.as_switch("allow_changed_function", allow_changed_function)
    may_wait = values.as_switch("wait_for_nodes", wait_for_nodes)
    shards, folder = source.shard_list, absolute(values.as_path("output", output))
    if shards.is_grouped or shards.has_parts:
        raise ConfigError(
            f"map_shards writes one result for each key, but {shards} has groups or repeats. Map "
            "first, and then group or repeat the output."
        )
    job = Job(
        source=source,
        function=function,
        output=MapOutput(folder, shards),
        names_fingerprint=shards.names_fingerprint,
        batch_size=values.as_optional_count("batch_size", batch_size),
        seed=values.as_seed("seed", seed),
        skips=values.as_choice("on_error", on_error, ("raise", "skip")) == "skip",
        max_skip_share=values.as_number("max_skip_share", max_skip_share, most=1),
        timeout_s=values.as_number("stall_timeout_s", stall_timeout_s) or math.inf,
        samples=_count_if_cheap(source),
    )
    with crew_for(job, needs, address, may_wait) as crew, claimed(StoragePath.at(folder)):
        digest = f"{function_digest(function)} {job.seed}"
        finished = job.output.begin(shards, digest, overwrite, any_function)
        _Run(job, crew, finished).run()
        job.output.finish(shards.storage)
    options = source.parts[0].options
    return DataSource(job.output.index, **{name: options[name] for name in _OPTIONS_PASSED_ON})


def _count_if_cheap(source: DataSource) -> int | None:
    """Plain shards whose counts nothing declares would be read twice."""
    shards = source.shard_list
    shards.check_present()
    is_plain = shards.is_whole and not shards.has_buckets
    if is_plain and not any(each.declared.origins.any() for each in shards.listings):
        return None
    return len(source)


def _checked_needs(count: Any, use_gpu: Any, gpus: Any, cpus: Any) -> Needs:
    use_gpu = values.as_switch("use_gpu", use_gpu)
    if gpus is not None and not use_gpu:
        raise ConfigError("num_gpus_per_worker needs use_gpu=True.")
    gpus = 1 if gpus is None else gpus
    share = values.as_number("num_gpus_per_worker", gpus, positive=True, most=1)
    return Needs(
        count=values.as_optional_count("num_workers", count),
        cpus=values.as_number("num_cpus_per_worker", cpus, positive=True),
        gpus=share if use_gpu else 0,
    )


@dataclass
class _Call:
    """What a worker is doing."""

    slot: int
    shard: int | None  # None while it starts
    place: Place | None = None  # where it was last seen
    timer: WaitTimer | None = None  # since it got there


class _Run:
    """Gives each worker that falls free the next shard. One that never starts holds nothing up."""

    def __init__(self, job: Job, crew: Crew, finished: dict[int, Tally]) -> None:
        self._job, self._crew, self._shards = job, crew, job.source.shard_list
        self._skips = SkipCounter(job.max_skip_share)
        kept = self._take_over(finished)
        self._waiting = deque(n for n in range(len(self._shards.urls)) if n not in kept)
        self._calls: dict[Worker, _Call] = {}
        self._deaths: Counter[int | None] = Counter()  # by shard
        self._shown: Counter[int] = Counter()  # what progress has counted of each shard
        if job.samples is None:
            self._task = Task("Mapping", len(self._waiting), "shards")
        else:
            self._task = Task("Mapping", job.samples - self._skips.recently_seen, "samples")

    def run(self) -> None:
        starting = WaitTimer(lambda: "a worker to get its CPU or GPU, and to make the function")
        try:
            for slot in range(min(self._crew.size, len(self._waiting))):
                self._send(self._crew.new(slot), _Call(slot, None))
            looked_at = time.monotonic()
            while self._waiting or self._is_busy():
                for worker in self._crew.answering(list(self._calls), LOOK_EVERY_S / 2):
                    self._receive(worker)
                if time.monotonic() - looked_at >= LOOK_EVERY_S / 2:
                    looked_at = time.monotonic()
                    for worker, call in self._calls.items():
                        self._look_at(worker, call)
                    starting.restart() if self._is_busy() else starting.has_run_out()
        finally:
            for worker in self._calls:
                worker.close()
        self._report_skips()

    def _take_over(self, finished: dict[int, Tally]) -> set[int]:
        """Shards with bad samples are made again if this run would not have let those pass."""
        seen = sum(tally.seen for tally in finished.values())
        skipped = sum(len(tally.skip_reasons) for tally in finished.values())
        may_pass = self._job.skips and skipped <= self._skips.max_share * seen
        again = [] if may_pass else [n for n, tally in finished.items() if tally.skip_reasons]
        output = self._job.output
        output.discard(again, self._shards.storage)
        kept = finished.keys() - again
        self._skips.recently_seen = sum(finished[shard].seen for shard in kept)
        self._skips.recently_skipped = skipped if may_pass else 0
        if kept:
            log.info("%s has %d of its %d shards.", output, len(kept), len(output.names))
        return kept

    def _is_busy(self) -> bool:
        return any(call.shard is not None for call in self._calls.values())

    def _send(self, worker: Worker, call: _Call) -> None:
        self._calls[worker] = call
        worker.send(call.shard)

    def _receive(self, worker: Worker) -> None:
        call = self._calls[worker]
        try:
            tally = worker.receive()
        except WorkerDied as death:
            self._replace(worker, call, death)
            return
        del self._deaths[call.shard]
        if call.shard is not None and tally is not None:
            self._count(call.shard, tally)
        if self._waiting:
            self._send(worker, _Call(call.slot, self._waiting.popleft()))
        else:  # Others may have its GPU now.
            worker.close()
            del self._calls[worker]

    def _replace(self, worker: Worker, call: _Call, death: WorkerDied) -> None:
        what = f"{death}. It was last seen at {self._described(call.shard, worker.place())}."
        self._deaths[call.shard] += 1
        most = self._crew.attempts * (self._crew.size if call.shard is None else 1)
        if self._crew.attempts == 1 or self._deaths[call.shard] >= most:
            raise RuntimeError(tidy(f"{what} Run again to go on from the finished shards."))
        log.warning("%s", tidy(f"{what} Another takes over."))
        if call.shard is not None:
            self._waiting.appendleft(call.shard)
        worker.close()
        del self._calls[worker]
        self._send(self._crew.new(call.slot), _Call(call.slot, None))

    def _look_at(self, worker: Worker, call: _Call) -> None:
        """Only the function has a limit. A transfer ends by itself if it stalls."""
        if call.shard is None:
            return
        place = worker.place()
        if call.timer is None or place != call.place:
            is_in_function = place.shard == call.shard and place.key
            what = functools.partial(self._described, call.shard, place)
            call.place = place
            call.timer = WaitTimer(what, self._job.timeout_s if is_in_function else math.inf)
        elif call.timer.has_run_out():
            where = self._described(call.shard, place)
            stuck = f"A worker has been stuck for {self._job.timeout_s:g} s at {where}."
            raise TimeoutError(tidy(f"{stuck} If it is only slow, raise stall_timeout_s."))
        if place.shard == call.shard:
            self._show(call.shard, 0 if self._job.samples is None else place.done)

    def _described(self, shard: int | None, place: Place) -> str:
        if shard is None:
            return "its start"
        url = redact(self._shards.urls[shard])
        if place.shard != shard or not place.key:
            return f"the work on {url}"
        batch = "the batch that begins with " if self._job.batch_size else ""
        return f"{batch}sample {place.key.decode(errors='replace')} in {url}"

    def _show(self, shard: int, done: int) -> None:
        more = max(0, done - self._shown[shard])
        self._shown[shard] += more
        self._task.advance(more)

    def _count(self, shard: int, tally: Tally) -> None:
        self._show(shard, 1 if self._job.samples is None else tally.seen)
        try:
            self._skips.record(*tally)
        except SampleError:
            raise self._too_many_skips(f" The latest: {tally.skip_reasons[-1]}") from None

    def _report_skips(self) -> None:
        skipped, seen = self._skips.recently_skipped, self._skips.recently_seen
        if skipped and skipped == seen and self._skips.max_share < 1:
            raise self._too_many_skips("")
        if skipped:
            log.warning("Skipped %s of the %s samples as bad.", f"{skipped:,}", f"{seen:,}")

    def _too_many_skips(self, latest: str) -> SampleError:
        skips = self._skips
        return SampleError(
            f"{skips.recently_skipped:,} of {skips.recently_seen:,} samples were bad, over "
            f"max_skip_share={skips.max_share:g}.{latest} Mend the cause, or raise max_skip_share."
        )
