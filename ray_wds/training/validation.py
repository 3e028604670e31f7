"""Runs a model over every sample once and scores it, and keeps the best score so far."""

import copy
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.seeding import seed_validation
from ray_wds.base.tensors import map_tensors
from ray_wds.loader.loader import Loader
from ray_wds.plan.state import Content
from ray_wds.source.mix import Mix
from ray_wds.training.group import Group
from ray_wds.training.meter import Tally
from ray_wds.training.modes import evaluating
from ray_wds.training.named import resolve
from ray_wds.training.objective import BatchResult, MicroBatch, Objective, Sum, in_full_precision
from ray_wds.training.poll import Poll
from ray_wds.training.strategy import Strategy
from ray_wds.training.weights import Ema

Scores = dict[str, float]
AfterStep = Callable[[int, int], None]  # gets the steps that are done, and how many there are

_WORDS = {
    "min": "loss err error mae mape mse rmse l1 l2 nll ppl perplexity wer cer fid ece bpb bpc bpd",
    "max": "acc accuracy f1 auc auroc precision recall iou miou dice bleu rouge psnr ssim",
}
MODE_OF_COUNTER = {
    **dict.fromkeys(("data_wait", "skipped_samples"), "min"),
    **dict.fromkeys(("epoch", "step", "samples_seen", "samples_per_s", "val_samples"), "max"),
}


@dataclass
class Evaluator:
    """One rank's part of a validation or a prediction."""

    model: nn.Module
    objective: Objective
    loader: Loader  # With fewer samples than ranks, it may be another's, whose batches stand in.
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
            keys = info.keys[start : start + items]
            yield MicroBatch(batch, 0 if self.is_idle else samples, keys)
            start += items


class Scorer:
    """One rank's running metrics of one model."""

    def __init__(self, metrics: Mapping[str, Any], group: Group) -> None:
        self._group = group
        self._tally = Tally(group.device)
        self._functions = {name: each for name, each in metrics.items() if not _has_state(each)}
        self._objects = {name: each for name, each in metrics.items() if _has_state(each)}
        for name, each in self._objects.items():
            self._objects[name] = copy.deepcopy(each).to(group.device)
            self._objects[name].reset()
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
        output = map_tensors(in_full_precision, result.output)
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


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Name each number of a result by its keys and indexes, as in f1_0 or map_small."""
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}_{key}", item)
    else:
        yield name, float(value)


def find_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the config's metrics as functions and torchmetrics objects."""
    found = {}
    for name, named in (metrics or {}).items():
        if name in ("loss", "samples") or name.startswith("ema_"):
            raise ConfigError(f"val_{name} is the loop's own. Give that metric another name.")
        metric = resolve(f"metrics.{name}", named)
        found[name] = metric() if inspect.isclass(metric) else metric
    return found


@dataclass(kw_only=True)
class ValidationSet(Evaluator):
    """One of `val_shards`' named sets, or all of them under the name ""."""

    name: str
    metrics: Mapping[str, Any]
    is_pooled: bool  # whether it also counts in the scores that name no set


@dataclass
class Validation:
    """Scores a model, and then its moving average, on each validation set."""

    sets: list[ValidationSet]
    ema: Ema | None
    strategy: Strategy

    def run(self, after_step: AfterStep) -> Scores | None:
        """Return the metrics, or None on every rank if SIGTERM cuts the validation short."""
        scores = self._score("val", after_step)
        if scores is None or self.ema is None:
            return scores
        with self.ema.in_model():
            averaged = self._score("val_ema", after_step)
        counts = {f"val_ema_{each.name}_samples" for each in self.sets} | {"val_ema_samples"}
        return averaged and scores | {n: v for n, v in averaged.items() if n not in counts}

    def describe(self, name: str) -> dict[str, Any]:
        """Tell a named set, or else the pooled ones, from other data, wherever they lie."""
        sets = [each for each in self.sets if (each.name == name if name else each.is_pooled)]
        loaders = {each.name: each.loader for each in sets or self.sets[:1]}
        source = next(iter(loaders.values())).source
        if not name and "" not in loaders:
            source = Mix({label: loader.source for label, loader in loaders.items()}).unmixed()
        samples = sum(loader.samples_per_epoch for loader in loaders.values())
        content = source.shard_list.content.sample(patient=True).dump()
        return {"fingerprint": source.shard_list.fingerprint, "samples": samples, **content}

    def _score(self, prefix: str, after_step: AfterStep) -> Scores | None:
        group, model = self.sets[0].group, self.sets[0].model
        of_losses = [buffer for each in self.sets for buffer in each.objective.loss.buffers()]
        group.copy_from_first([*model.buffers(), *of_losses])  # BatchNorm's differ
        pooled = [Scorer(each.metrics, group) for each in self.sets if each.is_pooled][:1]
        scorers = {prefix: pooled[0]} if pooled else {}
        with self.strategy.gathered():
            for each in self.sets:
                fed = pooled if each.is_pooled else []
                if each.name:
                    scorers[f"{prefix}_{each.name}"] = own = Scorer(each.metrics, group)
                    fed = [own, *fed]
                if not each.run(functools.partial(self._step, each, fed), after_step):
                    return None
                if len(self.sets) > 1:  # or each would keep its processes and their memory
                    each.loader.close()
        scores: Scores = {}
        for its_prefix, scorer in scorers.items():
            its = scorer.over_ranks(its_prefix)
            for name in scores.keys() & its.keys():
                raise ConfigError(f"Two scores would be named {name}. Rename a set or a metric.")
            scores |= its
        return scores

    def _step(self, of: ValidationSet, scorers: list[Scorer], passes: list[MicroBatch]) -> None:
        options = scorers[0].wants_output, self.strategy.is_sharded
        for result, samples in of.objective.eval_steps(of.model, passes, *options):
            for scorer in scorers:
                scorer.add(result, samples)


def mode_of(name: str, metrics: Mapping[str, Any], hint: str) -> str:
    """Return "min" or "max": as a torchmetrics object says, or a whole word of the name."""
    own = name.removeprefix("val_").removeprefix("ema_")
    for key in sorted(metrics, key=len, reverse=True):
        if f"{own}_".startswith(f"{key}_"):  # it may give several values
            if getattr(metrics[key], "higher_is_better", None) is not None:
                return "max" if metrics[key].higher_is_better else "min"
            break
    if name in MODE_OF_COUNTER or name.startswith(("mix_samples_", "mix_passes_")):
        return MODE_OF_COUNTER.get(name, "max")
    words = set(re.findall(r"[a-z]+\d*", name.lower()))
    words |= {word.rstrip("0123456789") for word in words}
    modes = [mode for mode, known in _WORDS.items() if words.intersection(known.split())]
    if len(modes) != 1:
        raise ConfigError(f"It is not known whether a high or a low {name} is better. {hint}")
    return modes[0]


@dataclass
class Best:
    """The best validation so far. With no `metric`, it follows nothing."""

    metric: str | None
    mode: str
    patience: int | None
    # What it is scored on, as `Validation.describe` tells. Empty if that does not matter.
    data: dict[str, Any] = field(default_factory=dict)
    value: float | None = None
    step: int | None = None
    waited: int = 0  # validations since

    @property
    def end(self) -> str:
        return "lowest" if self.mode == "min" else "highest"

    @property
    def is_out_of_patience(self) -> bool:
        return self.waited >= (self.patience or math.inf)

    def update(self, metrics: Mapping[str, Any]) -> None:
        if self.metric is None or self.metric not in metrics:
            return
        value = float(metrics[self.metric])
        sign = 1 if self.mode == "max" else -1
        if not math.isnan(value) and (self.value is None or sign * value > sign * self.value):
            self.value, self.step, self.waited = value, metrics["step"], 0
        else:
            self.waited += 1

    def state_dict(self) -> dict[str, Any]:
        names = ("metric", "mode", "value", "step", "waited", "data")
        return {name: getattr(self, name) for name in names} if self.metric else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Under another metric or on other data, the record starts afresh."""
        is_same = (state.get("metric"), state.get("mode")) == (self.metric, self.mode)
        if is_same and _is_same_data(state["data"], self.data):
            self.value, self.step, self.waited = state["value"], state["step"], state["waited"]


def _is_same_data(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if not now:
        return True
    then = {**now, **then}  # What it did not record cannot differ.
    one, other = Content.parse(then), Content.parse(now)
    differs = one.other_marks(other) or one.has_other_sizes(other) or one.has_other_queries(other)
    return not differs and all(then[name] == now[name] for name in ("fingerprint", "samples"))
