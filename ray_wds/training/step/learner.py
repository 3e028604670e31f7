"""The model and its optimizer, and one optimizer step over a global batch."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ray_wds.base.permutation import derive
from ray_wds.base.seeding import seed_globals
from ray_wds.data.plan.schedule import even_share
from ray_wds.training.config import TrainConfig
from ray_wds.training.group import Group
from ray_wds.training.step.models import build_model
from ray_wds.training.step.objective import Objective, Tally, split_pair
from ray_wds.training.step.optimizers import Optimizer

log = logging.getLogger(__name__)

_WEIGHTS, _STEPS = 100, 101  # uses of the seed, apart from the loader's


class Learner:
    def __init__(self, config: TrainConfig, group: Group, example: Any) -> None:
        """`example` is a batch, which sizes lazy layers and settles DDP's buckets."""
        self._config, self._group = config, group
        self.objective = Objective(config, group.device)
        self._seed(derive(config.seed, _WEIGHTS))
        example = _rows(split_pair(example), range(1), twice=True)
        self.model = self._build(example[0])
        self.optimizer = Optimizer(config, self.model, group.device)
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=config.amp == "fp16")
        self._has_batch_norm = any(isinstance(m, _BatchNorm) for m in self.model.modules())
        self._parallel: nn.Module = self.model
        if group.size > 1:
            self._parallel = DistributedDataParallel(
                self.model,
                device_ids=[group.device] if group.device.type == "cuda" else None,
                find_unused_parameters=config.find_unused_parameters,
                gradient_as_bucket_view=True,
            )
            # DDP regroups its buckets after the first backward pass, which changes the rounding.
            # With that pass thrown away, a resumed run rounds as an unbroken one does.
            with self._buffers_kept():
                self.objective(self._parallel, example)[0].backward()
            self.model.zero_grad()

    def step(self, number: int, batch: Any, samples: int, planned: int, tally: Tally) -> None:
        """Learn from this rank's `samples` good samples, of a global batch `planned` long.

        Weighting each part by its share makes the gradient that of the global batch's mean loss.
        """
        config, group = self._config, self._group
        self._seed(derive(config.seed, _STEPS, number, group.rank))
        passes = min(config.grad_accum_steps, planned // group.size)  # the same on all ranks
        for i in range(passes):
            rows = even_share(samples, i, passes)
            with self._syncing(i == passes - 1):
                self._backward(batch, rows, passes == 1, len(rows) * group.size / planned, tally)
        if config.on_error == "skip":  # the true size is known only now, and only on the device
            good = group.add_up(torch.full((), float(samples), device=group.device))
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            torch._foreach_mul_(gradients, planned / good.clamp(min=1))
        optimizer = self.optimizer.inner
        if config.clip_grad:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), config.clip_grad)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()

    def is_finite(self) -> bool:
        return bool(torch.stack([p.isfinite().all() for p in self.model.parameters()]).all())

    def _backward(self, batch: Any, rows: range, whole: bool, weight: float, tally: Tally) -> None:
        # BatchNorm refuses a single sample, and two copies of one have the same mean loss.
        twice = len(rows) <= 1 and self._has_batch_norm
        if twice or not whole:
            batch = _rows(batch, rows or range(1), twice)
        # A rank with nothing good still takes part, or the others would wait for it.
        with contextlib.nullcontext() if rows else self._buffers_kept():
            loss, output, target = self.objective(self._parallel, batch)
            self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        if rows:
            tally.add(loss, output, target, len(rows))

    def _build(self, inputs: Any) -> nn.Module:
        config, group = self._config, self._group
        model = build_model(config.model, config.num_classes).to(group.device)
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            with torch.no_grad():
                model.eval()(inputs)
        if config.sync_bn and group.device.type == "cuda":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        elif config.sync_bn and group.rank == 0:
            log.info("sync_bn is skipped: SyncBatchNorm needs GPUs.")
        return model.train()

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        if self._group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _syncing(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        if last or not isinstance(self._parallel, DistributedDataParallel):
            return contextlib.nullcontext()
        return self._parallel.no_sync()

    @contextlib.contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        before = [buffer.clone() for buffer in self.model.buffers()]
        yield
        for buffer, value in zip(self.model.buffers(), before, strict=True):
            buffer.detach().copy_(value)


def _rows(batch: Any, rows: range, twice: bool = False) -> Any:
    """Take some samples of a batch, whose tensors and lists of text have one row per sample."""
    if isinstance(batch, torch.Tensor):
        part = batch[rows.start : rows.stop]
        return torch.cat([part, part]) if twice else part
    if isinstance(batch, Mapping):
        return {key: _rows(value, rows, twice) for key, value in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch
    if all(isinstance(item, str | bytes) for item in batch):
        return batch[rows.start : rows.stop] * (1 + twice)
    parts = [_rows(item, rows, twice) for item in batch]
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
