"""How the ranks share one model. The step and validation know only `Strategy`."""

import contextlib
import sys
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ray_wds.base.errors import ConfigError
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.group import Group, loaded_once
from ray_wds.training.objective import Context

_AS_IS = contextlib.nullcontext()


class Strategy:
    """Each rank holds the whole model: in DDP, or bare if there is one rank. `fsdp` has the other.

    Every rank calls each method, in the same order.

    Attributes:
        is_sharded: Whether each rank holds only a part, so that none can compute alone.
        gathered_parameters: Where a backward pass puts the gradients of sharded parameters first.
    """

    is_sharded = False

    def __init__(self, group: Group, *, sync_bn: bool, find_unused_parameters: bool) -> None:
        self._group, self._sync_bn, self.finds_unused = group, sync_bn, find_unused_parameters
        self._ddp: DistributedDataParallel | None = None
        self.gathered_parameters: list[nn.Parameter] = []

    def read(self, read_file: Callable[[], CheckpointFile | None]) -> CheckpointFile | None:
        """Have rank 0 read a checkpoint, from which each rank can then restore its parts."""
        return loaded_once(self._group, read_file)

    def converted(self, model: nn.Module) -> nn.Module:
        if self._sync_bn and self._group.device.type == "cuda":
            return with_sync_batch_norm(model)
        if self._sync_bn:
            self._group.say("sync_bn is skipped: SyncBatchNorm needs GPUs.")
        return model

    def place(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        """Bring the model to the device. The optimizer is built from its parameters afterwards."""
        self._group.copy_from_first(model.to(self._group.device).buffers())  # `wrap` sends the rest

    def wrap(self, module: nn.Module, ignored: list[str]) -> Callable[..., torch.Tensor]:
        """Return the module's forward pass, whose backward averages gradients over the ranks.

        `ignored` names the parameters and buffers that must not be touched.
        """
        if self._group.size == 1:
            return module.forward
        # DDP has no public way to leave something out; FSDP and Accelerate use this one too.
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)  # noqa: SLF001
        device = self._group.device
        self._ddp = DistributedDataParallel(
            module,
            device_ids=[device] if device.type == "cuda" else None,
            find_unused_parameters=self.finds_unused,
            gradient_as_bucket_view=True,
        )
        return self._ddp

    def syncing(self, sync: bool) -> Context:
        """Enclose a forward and backward pass. Only the last of a step needs to `sync`."""
        return _AS_IS if sync or self._ddp is None else self._ddp.no_sync()

    def updating(self) -> Context:
        """Enclose the clipping and the optimizer's step."""
        return _AS_IS

    def gathered(self) -> Context:
        """Let any method of the model run outside `wrap`, without a backward pass."""
        return _AS_IS

    def gathered_on_call(self) -> Context:
        """Let the model be called like that, and its parameters be changed between the calls."""
        return _AS_IS

    def clip(self, parameters: list[nn.Parameter], max_norm: float) -> None:
        """Limit the norm of the whole gradient."""
        nn.utils.clip_grad_norm_(parameters, max_norm)


def with_sync_batch_norm(model: nn.Module) -> nn.Module:
    """Convert BatchNorm layers. torch's converter would drop what a subclass's `forward` adds."""
    timm = sys.modules.get("timm.layers")
    known = {_BatchNorm.forward, nn.SyncBatchNorm.forward}
    known |= {timm.BatchNormAct2d.forward} if timm else set()
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and type(layer).forward not in known:
            raise ConfigError(
                f"sync_bn cannot convert {name}, a {type(layer).__name__} with a forward of its "
                "own. Convert the model in its factory, and leave sync_bn off."
            )
    was_training = {name: module.training for name, module in model.named_modules()}
    convert = timm.convert_sync_batchnorm if timm else nn.SyncBatchNorm.convert_sync_batchnorm
    model = convert(model)
    for name, module in model.named_modules():  # timm's converter makes them all train
        module.training = was_training.get(name, module.training)
    return model
