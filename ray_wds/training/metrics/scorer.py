"""Scores one model over a validation set: the objective's metrics, and the config's own."""

import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ray_wds.base.errors import ConfigError
from ray_wds.base.tensors import map_tensors
from ray_wds.training.config.named import resolve
from ray_wds.training.group import Group
from ray_wds.training.metrics.tally import Tally
from ray_wds.training.step.objective import BatchResult, Sum


def find_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the config's metrics as functions and torchmetrics objects."""
    found = {}
    for name, named in (metrics or {}).items():
        if name in ("loss", "samples") or name.startswith("ema_"):
            raise ConfigError(f"val_{name} is the loop's own. Give that metric another name.")
        metric = resolve(f"metrics.{name}", named)
        try:
            found[name] = metric() if inspect.isclass(metric) else metric
        except TypeError as error:
            raise ConfigError(
                f"metrics.{name} needs arguments ({error}). Give an object."
            ) from None
    return found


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
        self._has_samples = False

    @property
    def wants_output(self) -> bool:
        return bool(self._functions or self._objects)

    def add(self, result: BatchResult) -> None:
        self._has_samples = True
        if self.wants_output:
            result = result._replace(sums=result.sums | self._own_sums(result))
        self._tally.add(result)

    def over_ranks(self, prefix: str) -> dict[str, float]:
        """Return the metrics over all ranks, named PREFIX_NAME. Each rank must call this."""
        means = self._tally.over_ranks(self._group).means(prefix)
        if self._objects:
            means |= {f"{prefix}_{name}": value for name, value in self._computed().items()}
        return means

    def _own_sums(self, result: BatchResult) -> dict[str, Sum]:
        if result.output is None or result.target is None:
            raise ConfigError(
                "metrics need an output and a target. Have compute_loss return them in its dict, "
                "as 'output' and 'target'."
            )
        output = map_tensors(_in_full_precision, result.output)
        for each in self._objects.values():
            each.update(output, result.target)
        if not self._functions or float(result.targets) == 0:
            return {}
        return {
            name: Sum(_mean(name, function(output, result.target)) * result.targets, result.targets)
            for name, function in self._functions.items()
        }

    def _computed(self) -> dict[str, float]:
        """torchmetrics joins the ranks' states itself, but only those with a sample can join."""
        group = self._group
        ranks = tuple(group.sum_by_name({group.rank: 1} if self._has_samples else {}))
        together = _subgroup(dist.group.WORLD, ranks) if 0 < len(ranks) < group.size else None
        values: dict[str, float] = {}
        if self._has_samples:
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


def _mean(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        shown = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ConfigError(f"metrics.{name} must return the batch's mean, not {shown}.") from None


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Name each number of a result by its keys and indexes, as in f1_0 or map_small."""
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}_{key}", item)
    else:
        yield name, float(value)
