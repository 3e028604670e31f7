"""One optimizer step over a global batch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass
from typing import Any

import torch
from torch import _foreach_mul_, nn

from ray_wds.base.seeding import seed_step
from ray_wds.loader.loader import BatchInfo
from ray_wds.training.group import Group
from ray_wds.training.modes import buffers_kept, gradients_dropped, lone_samples_allowed
from ray_wds.training.objective import BatchResult, Context, Count, Objective
from ray_wds.training.optimizers import LossScaler, Optimizer
from ray_wds.training.sharding import local
from ray_wds.training.strategy import Strategy

_AS_IS = contextlib.nullcontext()

Compute = Callable[[nn.Module, Any, int], BatchResult]  # of a model, a batch and its samples


class Pass(nn.Module):
    """A model and its objective as one module. `compute_loss` then gets the bare model."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.loss = model, objective.loss.module
        self.results: list[BatchResult] = []  # DDP would copy what `forward` returns

    def forward(self, compute: Compute, batch: Any, samples: int) -> torch.Tensor:
        result = compute(self.model, batch, samples)
        self.results.append(result)
        return result.loss


@dataclass(kw_only=True, eq=False)
class Learner:
    """A model with what trains it. Every rank makes one together, each with an example batch."""

    model: nn.Module
    objective: Objective
    optimizer: Optimizer
    scaler: LossScaler
    strategy: Strategy
    group: Group
    seed: int
    batch_transform: Callable[[Any], Any]
    clip_grad: float | None
    sizes_vary: bool  # whether a rank's samples may not be as planned: as with skips or groups
    example: InitVar[Any]

    def __post_init__(self, example: Any) -> None:
        model, objective, strategy = self.model, self.objective, self.strategy
        self._pass = Pass(model, objective)
        self._of_loss = objective.loss.trained_parameters(model)
        self._parameters = [*model.parameters(), *self._of_loss.values()]
        stepped = {p for each in self.optimizer.inner.param_groups for p in each["params"]}
        named = model.named_parameters()
        self._frozen = {n: p for n, p in named if not p.requires_grad and p not in stepped}
        trained = set(self._parameters)
        of_teacher = [p for p in objective.loss.module.parameters() if p not in trained]
        self._with_gradients = self._parameters + of_teacher
        ignored = sorted(objective.loss.constants) + self._unused_by_loss(example)
        self._wrapped = strategy.wrap(self._pass, [f"loss.{name}" for name in ignored])
        self._receivers = self._parameters + strategy.gathered_parameters
        if self.group.size > 1:
            # DDP regroups its buckets after the first backward pass, which changes the rounding.
            # With that pass thrown away, a resumed run rounds as an unbroken one does.
            with self._guards(samples=0):
                self._forward(objective, example, 1).loss.backward()
            self._pass.zero_grad()

    def learn(self, step: int, micro_batches: list[Any], info: BatchInfo) -> list[BatchResult]:
        """Learn from this rank's part of a global batch, and return the results that count."""
        seed_step(self.seed, step, self.group.rank, self.group.device)
        results = self._accumulate(step, micro_batches, info)
        self._update()
        return results

    def unfrozen(self) -> list[str]:
        """Name the parameters that have come to require gradients since the optimizer was built."""
        return [name for name, parameter in self._frozen.items() if parameter.requires_grad]

    @torch.no_grad()
    def is_finite(self) -> bool:
        """Tell whether the weights are, on all ranks. Their extremes show it soonest."""
        floats = [p for p in self._parameters if p.is_floating_point() or p.is_complex()]
        own = (p.float() if p.itemsize == 1 else p for p in map(local, floats) if p.numel())
        extremes = [x for p in own for x in (p.abs() if p.is_complex() else p).aminmax()]
        is_finite = not extremes or bool(torch.stack([x.isfinite() for x in extremes]).all())
        return not self.group.maxima([not is_finite])[0]

    def _accumulate(self, step: int, batches: list[Any], info: BatchInfo) -> list[BatchResult]:
        """Find the gradient of the loss summed over the global batch and divided by its count.

        Where that count is known only afterwards, the backward passes divide by an estimate, which
        keeps fp16 in range, and the gradients are then corrected.
        """
        passes, results = len(batches), []
        divisor: Count = info.global_samples
        for i, samples in enumerate(info.micro_batch_samples):
            batch = self.batch_transform(batches[i])
            is_known = not self.sizes_vary and self.objective.counts_samples(batch)
            with self.strategy.syncing(i == passes - 1), self._guards(samples):
                result = self._forward(self.objective, batch, max(info.micro_batch_members[i], 1))
                counted = result.counted if samples else 0
                if i == 0 and not is_known:
                    estimate = passes * self._over_ranks(counted)
                    divisor = torch.where(estimate > 0, estimate, divisor)
                self._backward(result.loss, counted, divisor)
            if not _is_zero(counted):
                results.append(result)
        if passes > 1 and not is_known:
            self._correct(divisor, sum(result.counted for result in results))
        return results

    def _forward(self, compute: Compute, batch: Any, samples: int) -> BatchResult:
        loss = self._wrapped(compute, batch, samples)
        result = self._pass.results.pop()
        return result if loss is result.loss else result._replace(loss=loss)

    def _backward(self, loss: torch.Tensor, counted: Count, divisor: Count) -> None:
        """A batch in which nothing counts must run too, or the other ranks would wait for it."""
        weight = counted * self.group.size / divisor  # the ranks' gradients are averaged
        if not isinstance(weight, torch.Tensor) and weight == 1:
            self.scaler.scale(loss).backward()
            return
        with gradients_dropped(self._receivers) if _is_zero(counted) else _AS_IS:
            self.scaler.scale(loss * weight).backward()

    def _correct(self, divisor: Count, counted: Count) -> None:
        total = self._over_ranks(counted)
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        _foreach_mul_(gradients, torch.where(total > 0, divisor / total, 1).float())

    def _over_ranks(self, counted: Count) -> torch.Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self.group.device)
        return self.group.add_up(zero + counted)

    def _update(self) -> None:
        optimizer = self.optimizer.inner
        with self.strategy.updating():
            if self.clip_grad:
                self.scaler.unscale_(optimizer)
                self.strategy.clip(self._parameters, self.clip_grad)
            self.scaler.step(optimizer)
        self.scaler.update()
        for parameter in self._with_gradients:
            parameter.grad = None

    def _guards(self, samples: int) -> Context:
        return _AS_IS if samples > 1 else self._guarded(is_stand_in=samples == 0)

    @contextlib.contextmanager
    def _guarded(self, is_stand_in: bool) -> Iterator[None]:
        buffers = buffers_kept(self._pass) if is_stand_in else _AS_IS
        with lone_samples_allowed(self._pass, self.group.size), buffers:
            yield

    def _unused_by_loss(self, example: Any) -> list[str]:
        """Name the loss's parameters that get no gradient, like a teacher's under `no_grad`."""
        if self.group.size == 1 or not self._of_loss or self.strategy.finds_unused:
            return []
        with self._guards(samples=0), self.strategy.gathered():
            loss = self.objective(self.model, example, 1).loss
            gradients = torch.autograd.grad(loss, list(self._of_loss.values()), allow_unused=True)
        pairs = zip(self._of_loss, gradients, strict=True)
        used = self.group.sum_by_name({name: float(each is not None) for name, each in pairs})
        return [name for name, ranks in used.items() if not ranks]


def _is_zero(counted: Count) -> bool:
    """A count on the device is not looked at. The objective has made its zero harmless."""
    return not isinstance(counted, torch.Tensor) and counted == 0
