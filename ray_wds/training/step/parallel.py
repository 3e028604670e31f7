"""Runs an objective under DDP, which so keeps the loss's parameters in step as well."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ray_wds.training.group import Group
from ray_wds.training.step.objective import BatchResult, Objective


class Pass(nn.Module):
    """A model and its objective as one module. `compute_loss` then gets the bare model."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.loss = model, objective.loss.module
        self._objective = objective
        self.results: list[BatchResult] = []  # DDP would copy what `forward` returns

    def forward(self, batch: Any, samples: int) -> torch.Tensor:
        self.results.append(self._objective(self.model, batch, samples))
        return self.results[-1].loss


class Parallel:
    """Forward passes whose backward passes average the gradients over the ranks."""

    def __init__(self, module: Pass, group: Group, ignored: list[str], find_unused: bool) -> None:
        """`ignored` names those of the loss's parameters and buffers that DDP must not touch."""
        self._module = module
        # DDP has no public way to leave something out; FSDP and Accelerate use this one too.
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(  # noqa: SLF001
            module, [f"loss.{name}" for name in ignored]
        )
        self._ddp = DistributedDataParallel(
            module,
            device_ids=[group.device] if group.device.type == "cuda" else None,
            find_unused_parameters=find_unused,
            gradient_as_bucket_view=True,
        )

    def __call__(self, batch: Any, samples: int) -> BatchResult:
        loss = self._ddp(batch, samples)
        return self._module.results.pop()._replace(loss=loss)

    def syncing(self, sync: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if sync else self._ddp.no_sync()
