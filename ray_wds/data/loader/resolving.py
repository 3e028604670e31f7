"""Turns a planned step's items into samples, once their shards are at hand."""

from ray_wds.base.permutation import derive
from ray_wds.data.plan.planner import Step
from ray_wds.data.source.source_view import SourceView


def resolved(step: Step, view: SourceView) -> Step:
    """The main process does this, since a view may have to fetch a shard's table."""
    if view.is_whole:
        return step
    items = {shard: view.items(shard) for shard in dict.fromkeys(step.shards)}
    groups = [
        items[shard].samples_of(i) for shard, i in zip(step.shards, step.samples, strict=True)
    ]
    samples = [sample for group in groups for sample in group]
    if not view.is_grouped:
        return Step(step.span, step.shards, samples, step.seeds, step.collate_seed, step.wanted)
    sizes = list(map(len, groups))
    shards = [shard for shard, size in zip(step.shards, sizes, strict=True) for _ in range(size)]
    seeds = [
        derive(seed, i) for seed, size in zip(step.seeds, sizes, strict=True) for i in range(size)
    ]
    return Step(step.span, shards, samples, seeds, step.collate_seed, step.wanted, sizes)
