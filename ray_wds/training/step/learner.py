"""One optimizer step over a global batch, with DDP where there are several ranks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import _foreach_mul_, nn
from torch.nn.parallel import DistributedDataParallel

from ray_wds.data.loader.loader import BatchInfo
from ray_wds.training.group import Group
from ray_wds.training.step.objective import BatchResult, Objective
from ray_wds.training.step.optimizers import LossScaler, Optimizer
from ray_wds.training.step.seeds import seed_step


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The config's keys that a step reads."""

    seed: int
    clip_grad: float | None
    find_unused_parameters: bool
    may_skip: bool  # whether a rank may have fewer samples than were planned


class Learner:
    """A model with what trains it."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        optimizer: Optimizer,
        scaler: LossScaler,
        group: Group,
        options: StepOptions,
    ) -> None:
        self.model, self.objective = model, objective
        self.optimizer, self.scaler = optimizer, scaler
        self._group, self._options = group, options
        self._parallel: nn.Module = model

    def join_ranks(self, example: Any) -> None:
        """Wrap the model in DDP, and run forward and backward on a batch that is then thrown away.

        DDP regroups its buckets after the first backward pass, which changes the rounding. Without
        that, a resumed run would not round as an unbroken one does.
        """
        device = self._group.device
        if self._group.size == 1:
            return
        self._parallel = DistributedDataParallel(
            self.model,
            device_ids=[device] if device.type == "cuda" else None,
            find_unused_parameters=self._options.find_unused_parameters,
            gradient_as_bucket_view=True,
        )
        with self._buffers_kept():
            self.objective(self._parallel, example, 0).loss.backward()
        self.model.zero_grad()

    def learn(self, step: int, micro_batches: list[Any], info: BatchInfo) -> list[BatchResult]:
        """Learn from this rank's part of a global batch, and return each micro-batch's result.

        DDP averages over the ranks. Weighting each micro-batch by its share of the global batch
        turns that into the gradient of the global batch's mean loss.
        """
        group = self._group
        seed_step(self._options.seed, step, group.rank, group.device)
        results = []
        for i, (batch, samples) in enumerate(
            zip(micro_batches, info.micro_batch_samples, strict=True)
        ):
            is_final = i == len(micro_batches) - 1
            # A stand-in has no weight, but it must run, or the other ranks would wait for it.
            keep_buffers = contextlib.nullcontext() if samples else self._buffers_kept()
            with self._syncing(is_final), keep_buffers:
                result = self.objective(self._parallel, batch, samples)
                weight = result.counted * group.size / info.global_samples
                self.scaler.scale(result.loss if weight == 1 else result.loss * weight).backward()
            if samples:
                results.append(result)
        if self._options.may_skip:
            self._make_up_for_skips(info)
        self._update()
        return results

    def is_finite(self) -> bool:
        return bool(torch.stack([p.isfinite().all() for p in self.model.parameters()]).all())

    def _make_up_for_skips(self, info: BatchInfo) -> None:
        """Make the gradient a mean over the good samples. Their sum stays on the device."""
        good = self._group.add_up(torch.full((), float(info.samples), device=self._group.device))
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        _foreach_mul_(gradients, info.global_samples / good.clamp(min=1))

    def _update(self) -> None:
        optimizer = self.optimizer.inner
        if self._options.clip_grad:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._options.clip_grad)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()

    def _syncing(self, sync: bool) -> contextlib.AbstractContextManager[Any]:
        if sync or not isinstance(self._parallel, DistributedDataParallel):
            return contextlib.nullcontext()
        return self._parallel.no_sync()

    @contextlib.contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        """Undo what a forward pass does to buffers, such as BatchNorm's statistics."""
        before = [buffer.clone() for buffer in self.model.buffers()]
        yield
        for buffer, value in zip(self.model.buffers(), before, strict=True):
            buffer.detach().copy_(value)
