"""Works out what each rank would get in an epoch, under our order and under webdataset's."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_wds.base.environment import environment
from ray_wds.base.errors import check_count
from ray_wds.data.loader.loader import Loader
from ray_wds.data.plan.steps import exact_steps
from ray_wds.data.source.data_source import DataSource

MODES = ("ours", "split", "resampled")
Batch = tuple[list[int], list[int]]  # each sample's shard, and its number there


@dataclass(frozen=True, kw_only=True)
class Job:
    world_size: int
    loader_workers: int
    batch_size: int
    partial: bool
    repeats: int
    epochs: int
    min_batches: int
    seed: int

    def __post_init__(self) -> None:
        for name in ("world_size", "batch_size", "repeats", "epochs"):
            check_count(name, getattr(self, name))
        check_count("loader_workers", self.loader_workers, least=0)


@dataclass(frozen=True)
class RankShare:
    batches: int
    samples: int
    shards_opened: int


@dataclass(frozen=True)
class Epoch:
    ranks: list[RankShare]
    missed: int
    repeated: int  # deliveries beyond each sample's first
    shards_per_batch: float
    problems: list[str]


def simulate(source: DataSource, job: Job, mode: str) -> list[Epoch]:
    """Return each epoch's outcome. Only the shards' counts are read."""
    counts = source._catalog.counts
    starts = np.cumsum(counts) - counts
    batches_of = _ours if mode == "ours" else _webdataset
    epochs = []
    for epoch in range(job.epochs):
        seen, ranks, mixed = np.zeros(len(source), bool), [], 0
        for rank in range(job.world_size):
            opened: set[int] = set()
            batches = samples = 0
            for shards, numbers in batches_of(source, job, mode, epoch, rank, opened):
                seen[starts[shards] + numbers] = True
                batches, samples, mixed = (
                    batches + 1,
                    samples + len(shards),
                    mixed + len(set(shards)),
                )
            ranks.append(RankShare(batches, samples, len(opened)))
        distinct, steps = int(seen.sum()), [rank.batches for rank in ranks]
        repeated = sum(rank.samples for rank in ranks) - distinct
        mixing = mixed / max(1, sum(steps))
        epochs.append(Epoch(ranks, len(seen) - distinct, repeated, mixing, _problems(steps, job)))
    return epochs


def _problems(steps: list[int], job: Job) -> list[str]:
    problems = []
    if min(steps) != max(steps):
        problems.append(f"ranks differ ({min(steps)} to {max(steps)} batches), so DDP would hang")
    if min(steps) < job.min_batches:
        rank = steps.index(min(steps))
        problems.append(f"rank {rank} has {min(steps)} batches, fewer than {job.min_batches}")
    return problems


def _ours(
    source: DataSource, job: Job, _: str, epoch: int, rank: int, opened: set[int]
) -> Iterator[Batch]:
    loader = Loader(
        source,
        job.batch_size,
        shuffle=True,
        seed=job.seed,
        drop_last=not job.partial,
        rank=rank,
        world_size=job.world_size,
    )
    start = loader._schedule.epoch_start(epoch)
    for step in exact_steps(loader._order, loader._schedule, start, rank, fetched=False):
        opened.update(step.shards)
        yield step.shards, step.samples


def _webdataset(
    source: DataSource, job: Job, mode: str, epoch: int, rank: int, opened: set[int]
) -> Iterator[Batch]:
    """Run webdataset's own stages. Only the one that would read a tar is ours."""
    import webdataset as wds

    counts, workers = source._catalog.counts.tolist(), max(1, job.loader_workers)
    names, seed = [str(number) for number in range(len(counts))], job.seed + epoch

    def samples(shards: Iterable[dict[str, Any]]) -> Iterator[tuple[int, int]]:
        for number in (int(shard["url"]) for shard in shards):
            opened.add(number)
            yield from zip(itertools.repeat(number), range(counts[number]))

    def batches(worker: int) -> list[Any]:
        if mode == "split":
            stages = [wds.SimpleShardList(names, seed=seed), wds.split_by_node, wds.split_by_worker]
        else:
            stages = [wds.ResampledShards(names, seed=seed, deterministic=True)]
        pipeline = wds.DataPipeline(
            *stages,
            samples,
            wds.shuffle(1000, seed=seed),
            wds.batched(job.batch_size, collation_fn=None, partial=job.partial),
        )
        if mode == "resampled":
            pipeline = pipeline.with_epoch(len(range(worker, even, workers)))
        place = {
            "RANK": rank,
            "WORLD_SIZE": job.world_size,
            "WORKER": worker,
            "NUM_WORKERS": workers,
        }
        with environment(**{name: str(value) for name, value in place.items()}):
            return list(pipeline) if worker < even or mode == "split" else []

    even = max(1, len(source) // (job.batch_size * job.world_size))
    in_turn = itertools.zip_longest(*map(batches, range(workers)))  # as a DataLoader takes them
    stream = [batch for turn in in_turn for batch in turn if batch]
    if mode == "split" and job.repeats > 1:  # the usual cure: repeat, and cut to one length
        stream = (stream * job.repeats)[:even]
    for batch in stream:
        yield [shard for shard, _ in batch], [number for _, number in batch]
