"""`ray-wds simulate`: what each rank would get, under our order and under webdataset's."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ray_wds.base.environment import environment
from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.values import as_count, format_size
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say, table
from ray_wds.cli.shard_options import BatchOptions, MixOptions
from ray_wds.plan.planner import Planner
from ray_wds.source.data_source import DataSource
from ray_wds.source.mix import Mix

_TITLES = {
    "ours": "ray_wds",
    "whole": "ray_wds, whole shards",  # our order with block_size=0
    "split": "webdataset, split",
    "resampled": "webdataset, resampled",
}

Batch = tuple[list[int], list[int]]  # each item's shard, and its number among that shard's items


@dataclass(frozen=True, kw_only=True)
class Options(BatchOptions, MixOptions):
    """Show what each rank would get, beside webdataset's modes."""

    world_size: int = 1
    """Ranks."""
    loader_workers: int = 0
    """Loader processes per rank."""
    mode: Literal["ours", "split", "resampled"] = "ours"
    """Which of ours, split and resampled decides the exit status."""
    partial: bool = True
    """Keep short batches."""
    repeats: int = 1
    """In split mode, repeat the batches so often, and cut them evenly."""
    epochs: int = 1
    """Epochs to show."""
    min_batches: int = 1
    """A rank with fewer batches fails the mode."""
    seed: int = 0
    """Decides the orders."""
    json: bool = False
    """Print JSON."""


@dataclass(frozen=True)
class RankShare:
    """What one rank gets in one epoch."""

    batches: int
    samples: int
    shards_opened: int
    bytes_fetched: int | None  # or read, if the shards are local; None if their sizes are unknown


@dataclass(frozen=True)
class Epoch:
    """What all ranks get in one epoch, and what is wrong with that."""

    ranks: list[RankShare]
    missed: int
    repeated: int  # deliveries beyond each sample's first
    shards_per_batch: float
    problems: list[str]
    sources: dict[str, int]  # for a mixture, the items drawn from each
    bytes_fetched: int | None  # by all ranks, each on a node of its own with an empty cache


def main(arguments: list[str]) -> int:
    options = parse(Options, "simulate", arguments)
    source = options.source()
    is_mixture = isinstance(source, Mix)
    is_only_ours = is_mixture or source.shard_list.has_buckets
    if is_only_ours and (options.mode != "ours" or options.repeats != 1):
        raise ConfigError(
            f"A {'mixture' if is_mixture else 'view with buckets'} is simulated only in our order. "
            "Leave out --mode and --repeats, or simulate plain shards."
        )
    options = dataclasses.replace(options, batch_size=options.batch_size_for(source))
    unit = source.shard_list.item_name
    for name in ("world_size", "repeats", "epochs"):
        as_count(name, getattr(options, name))
    as_count("loader_workers", options.loader_workers, least=0)
    ours = _Simulation(source, options, "ours")
    in_blocks, sizes, simulations = ours.in_blocks, ours.sizes, [ours]
    if in_blocks and source.shard_list.is_fetched:
        simulations.append(_Simulation(source.with_options(cache_size=None), options, "whole"))
    if not is_only_ours:
        simulations += [_Simulation(source, options, mode) for mode in ("split", "resampled")]
    results = {each.mode: list(map(each.epoch, range(options.epochs))) for each in simulations}
    size = None if sizes is None else round(sizes.sum())
    failed = any(epoch.problems for epoch in results[options.mode])
    if options.json:
        modes = {mode: list(map(dataclasses.asdict, epochs)) for mode, epochs in results.items()}
        report = {"samples": len(source), "mode": options.mode, "ok": not failed, "modes": modes}
        say(json.dumps(report | {"unit": unit, "bytes": size, "in_blocks": in_blocks}))
        return int(failed)
    say(f"{len(source):,} {unit}s in {len(source.shard_list.urls):,} shards")
    for mode, epochs in results.items():
        for number, epoch in enumerate(epochs):
            say()
            title = _TITLES[mode] + (", in blocks" if in_blocks and mode == "ours" else "")
            say(title + (f", epoch {number}" if len(epochs) > 1 else ""))
            _show_epoch(source, epoch, size)
    return int(failed)


def _show_epoch(source: DataSource, epoch: Epoch, size: int | None) -> None:
    unit = source.shard_list.item_name
    ranks = [
        (rank, share.batches, share.samples, share.shards_opened, _size(share.bytes_fetched))
        for rank, share in enumerate(epoch.ranks)
    ]
    table(["rank", "batches", f"{unit}s", "shards opened", "bytes"], ranks)
    if isinstance(source, Mix):
        total = sum(epoch.sources.values())
        sources = [
            (name, count, f"{count / total:.1%}", count / max(1, len(source.sources[name])))
            for name, count in epoch.sources.items()
        ]
        table(["source", f"{unit}s", "share", "passes"], sources)
    say(
        f"{epoch.missed:,} {unit}s missed ({epoch.missed / len(source):.0%}), "
        f"{epoch.repeated:,} repeated; a batch draws on {epoch.shards_per_batch:.1f} shards"
    )
    if size and epoch.bytes_fetched is not None:
        verb = "fetched" if source.shard_list.is_fetched else "read"
        times = epoch.bytes_fetched / size
        say(f"{_size(epoch.bytes_fetched)} {verb}, {times:.2f} times the shards' bytes")
    for problem in epoch.problems:
        say(f"FAILS: {problem}")


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


class _Simulation:
    """Plays epochs in one mode, from the shards' counts alone.

    An item is a sample that the source selects, or a group of them.
    """

    def __init__(self, source: DataSource, options: Options, mode: str) -> None:
        self._source, self._options, self.mode = source, options, mode
        self._counts, self.sizes = source.shard_list.counts, _shard_sizes(source)
        self._planner = _planner(source, options, mode) if mode in ("ours", "whole") else None
        self.in_blocks = self._planner is not None and self._planner.settings.block > 0

    def epoch(self, epoch: int) -> Epoch:
        starts = np.cumsum(self._counts) - self._counts
        seen = np.zeros(len(self._source), bool)
        drawn = np.zeros(len(self._counts), np.int64)  # items from each shard
        ranks, shards_in_batches = [], 0
        for rank in range(self._options.world_size):
            opened: Counter[int] = Counter()
            batches, own = 0, np.zeros_like(drawn)
            for shards, numbers in self._batches(epoch, rank, opened):
                seen[starts[shards] + np.array(numbers, int)] = True
                np.add.at(own, shards, 1)
                batches += 1
                shards_in_batches += len(set(shards))
            drawn += own
            ranks.append(RankShare(batches, int(own.sum()), len(opened), self._bytes(own, opened)))
        distinct, steps = int(seen.sum()), [rank.batches for rank in ranks]
        fetched = sum(rank.bytes_fetched or 0 for rank in ranks)
        return Epoch(
            ranks=ranks,
            missed=len(seen) - distinct,
            repeated=int(drawn.sum()) - distinct,
            shards_per_batch=shards_in_batches / max(1, sum(steps)),
            problems=_problems(steps, self._options),
            sources=_by_source(self._source, drawn),
            bytes_fetched=None if self.sizes is None else fetched,
        )

    def _batches(self, epoch: int, rank: int, opened: Counter[int]) -> Iterator[Batch]:
        """Yield a rank's batches, and count in `opened` how often it opens each shard."""
        if self._planner is None:
            yield from _webdataset(self._counts, self._options, self.mode, epoch, rank, opened)
            return
        world_size = self._options.world_size
        start = self._planner.schedule(world_size).epoch_start(epoch)
        for step in self._planner.steps(start, rank, world_size, look_ahead=False):
            opened.update(step.shards)
            yield ([], []) if step.is_stand_in else (step.shards, step.samples)

    def _bytes(self, drawn: np.ndarray, opened: Counter[int]) -> int | None:
        """Estimate what a rank fetches or reads to get so many items of each shard."""
        source, sizes = self._source, self.sizes
        if sizes is None:
            return None
        if self._planner is None:  # webdataset keeps no shard that it has read
            return round(sum(sizes[shard] * times for shard, times in opened.items()))
        if source.shard_list.is_fetched and not self.in_blocks:
            return round(sum(sizes[shard] for shard in opened))
        samples = drawn * source.shard_list.samples_per_item
        return round(float(sizes @ (samples / np.maximum(1, source.shard_list.sample_counts))))


def _shard_sizes(source: DataSource) -> np.ndarray | None:
    """Return each shard's bytes, estimated where none are declared, or None if no size is known."""
    sizes = []
    for part in source.shard_list.listings:
        counts = part.counts.tolist()
        try:
            if not len(part.known_sizes) and not part.storage.stat(part.urls[0]).size:
                return None
            sizes += [count * part.sample_bytes_in(shard) for shard, count in enumerate(counts)]
        except ShardError:  # a plan may be made for shards that are not there yet
            return None
    return np.array(sizes)


def _by_source(source: DataSource, drawn: np.ndarray) -> dict[str, int]:
    if not isinstance(source, Mix):
        return {}
    ends = np.cumsum([len(each.shard_list.urls) for each in source.sources.values()])
    totals = [int(of_shards.sum()) for of_shards in np.split(drawn, ends[:-1])]
    return dict(zip(source.sources, totals, strict=True))


def _problems(steps: list[int], options: Options) -> list[str]:
    problems = []
    if min(steps) != max(steps):
        problems.append(f"ranks differ ({min(steps)} to {max(steps)} batches), so DDP would hang")
    if min(steps) < options.min_batches:
        rank = steps.index(min(steps))
        problems.append(f"rank {rank} has {min(steps)} batches, fewer than {options.min_batches}")
    return problems


def _planner(source: DataSource, options: Options, mode: str) -> Planner:
    from ray_wds.loader.options import LoaderOptions
    from ray_wds.loader.planning import planner_for

    loading = LoaderOptions(
        batch_size=options.batch_size,
        shuffle=True,
        seed=options.seed,
        drop_last=not options.partial,
        block_size=0 if mode == "whole" else options.block_size,
    )
    return planner_for(source, loading, options.world_size)


def _webdataset(
    counts: np.ndarray, options: Options, mode: str, epoch: int, rank: int, opened: Counter[int]
) -> Iterator[Batch]:
    """Run webdataset's own stages. Only the one that would read a tar is ours."""
    import webdataset as wds

    workers = max(1, options.loader_workers)
    names, seed = [str(shard) for shard in range(len(counts))], options.seed + epoch
    assert options.batch_size is not None
    even_steps = max(1, int(counts.sum()) // (options.batch_size * options.world_size))

    def samples(shards: Iterable[dict[str, Any]]) -> Iterator[tuple[int, int]]:
        for shard in (int(entry["url"]) for entry in shards):
            opened[shard] += 1
            yield from zip(itertools.repeat(shard), range(counts[shard]))

    def batches(worker: int) -> list[Any]:
        if mode == "split":
            stages = [wds.SimpleShardList(names, seed=seed), wds.split_by_node, wds.split_by_worker]
        else:
            stages = [wds.ResampledShards(names, seed=seed, deterministic=True)]
        pipeline = wds.DataPipeline(
            *stages,
            samples,
            wds.shuffle(1000, seed=seed),
            wds.batched(options.batch_size, collation_fn=None, partial=options.partial),
        )
        if mode == "resampled":
            pipeline = pipeline.with_epoch(len(range(worker, even_steps, workers)))
        of_rank = {"RANK": str(rank), "WORLD_SIZE": str(options.world_size)}
        with environment(**of_rank, WORKER=str(worker), NUM_WORKERS=str(workers)):
            return list(pipeline) if worker < even_steps or mode == "split" else []

    in_turn = itertools.zip_longest(*map(batches, range(workers)))  # as a DataLoader takes them
    stream = [batch for turn in in_turn for batch in turn if batch]
    if mode == "split" and options.repeats > 1:  # the usual cure: repeat, and cut to one length
        stream = (stream * options.repeats)[:even_steps]
    for batch in stream:
        yield [shard for shard, _ in batch], [sample for _, sample in batch]
