"""Runs a model over every sample once, on all ranks, and scores it: to validate or to predict."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.seeding import seed_validation
from ray_wds.base.tensors import map_tensors
from ray_wds.loader.loader import Loader
from ray_wds.training.group import Group
from ray_wds.training.meter import Tally
from ray_wds.training.modes import evaluating
from ray_wds.training.objective import BatchResult, MicroBatch, Objective, Sum
from ray_wds.training.poll import Poll

Scores = dict[str, float]
AfterStep = Callable[[int, int], None]  # gets the steps that are done, and how many there are


@dataclass(kw_only=True)
class Evaluator:
    """One rank's part of an evaluation.

    Attributes:
        loader: With fewer samples than ranks, it may be another rank's, whose batches stand in.
    """

    model: nn.Module
    objective: Objective
    loader: Loader
    group: Group
    seed: int

    @property
    def is_idle(self) -> bool:
        return self.loader.rank != self.group.rank

    def run(self, eval_step: Callable[[list[MicroBatch]], None], after_step: AfterStep) -> bool:
        """Give `eval_step` each step's passes. Return False on all ranks if SIGTERM ends that."""
        group, poll = self.group, Poll(self.group)
        seed_validation(self.seed, group.rank, group.device)
        self.loader.set_epoch(0)  # the same samples and random draws each time
        steps = len(self.loader)
        with evaluating(self.objective.loss.module, self.model):
            for number, batches in enumerate(self.loader, 1):
                eval_step(list(self._passes(batches)))
                after_step(number, steps)
                if number < steps and poll.tick() and poll.agree().preempted:
                    return False
        return True

    def _passes(self, batches: list[Any]) -> Iterator[MicroBatch]:
        info, start = self.loader.batch_info, 0
        sizes = zip(info.micro_batch_samples, info.micro_batch_members, strict=True)
        for batch, (items, samples) in zip(batches, sizes, strict=True):
            yield MicroBatch(
                batch, 0 if self.is_idle else samples, info.keys[start : start + items]
            )
            start += items


class Scorer:
    """One rank's running metrics of one model."""

    def __init__(self, metrics: Mapping[str, Any], group: Group) -> None:
        self._group = group
        self._tally = Tally(group.device)
        self._functions = {name: each for name, each in metrics.items() if not _has_state(each)}
        self._objects = {
            name: copy.deepcopy(each).to(group.device)
            for name, each in metrics.items()
            if _has_state(each)
        }
        for each in self._objects.values():
            each.reset()
        self._samples = 0

    @property
    def wants_output(self) -> bool:
        return bool(self._functions or self._objects)

    def add(self, result: BatchResult, samples: int) -> None:
        self._samples += samples
        if self.wants_output:
            result = result._replace(sums=result.sums | self._own_sums(result))
        self._tally.add(result)

    def over_ranks(self, prefix: str) -> Scores:
        """Return the metrics over all ranks, named PREFIX_NAME. Each rank must call this."""
        means = self._tally.over_ranks(self._group).means(prefix)
        if self._objects:
            means |= {f"{prefix}_{name}": value for name, value in self._computed().items()}
        samples = self._group.sum_by_name({"samples": self._samples})["samples"]
        return means | {f"{prefix}_samples": int(samples)}

    def _own_sums(self, result: BatchResult) -> dict[str, Sum]:
        if result.output is None or result.target is None:
            raise ConfigError(
                "metrics need an output and a target. Have compute_loss or global_loss return "
                "them in its dict, as 'output' and 'target'."
            )
        output = map_tensors(_in_full_precision, result.output)
        for each in self._objects.values():
            each.update(output, result.target)
        if not self._functions or float(result.targets) == 0:
            return {}
        return {
            name: Sum(float(function(output, result.target)) * result.targets, result.targets)
            for name, function in self._functions.items()
        }

    def _computed(self) -> dict[str, float]:
        """torchmetrics joins the ranks' states itself, but only those with a sample can join."""
        group = self._group
        ranks = tuple(group.sum_by_name({group.rank: 1} if self._samples else {}))
        together = _subgroup(dist.group.WORLD, ranks) if 0 < len(ranks) < group.size else None
        values: dict[str, float] = {}
        if self._samples:
            for name, metric in self._objects.items():
                for part in metric.modules():
                    if hasattr(part, "process_group"):
                        part.process_group = together
                values |= _flattened(name, metric.compute())
        return group.sum_by_name(values if ranks and group.rank == ranks[0] else {})


@functools.cache
def _subgroup(world: Any, ranks: tuple[int, ...]) -> Any:
    """`world` keeps the groups of one job from being used in the next."""
    return dist.new_group(list(ranks))


def _has_state(metric: Any) -> bool:
    return all(hasattr(metric, name) for name in ("update", "compute", "reset", "modules"))


def _in_full_precision(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Name each number of a result by its keys and indexes, as in f1_0 or map_small."""
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}_{key}", item)
    else:
        yield name, float(value)
