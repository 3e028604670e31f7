"""The strategy that shards weights, gradients and the optimizer's state, on torch's FSDP2."""

import contextlib
import ctypes
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from ray_wds.base.errors import ConfigError
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.group import Group
from ray_wds.training.losses import hugging_face_parts
from ray_wds.training.sharding import OnFirst, is_sharded, local
from ray_wds.training.strategy import Strategy

_M_MMAP_THRESHOLD = -3  # glibc's setting for the size from which `free` gives memory back


class _Root(nn.Module):
    """Gathers what lies outside the blocks, for a function that may use any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        return run()


class FullySharded(Strategy):
    """A block's weights are whole only while it runs. Gradients are reduced in every pass.

    Parameters without dimensions, which FSDP refuses, and those of the loss stay whole.
    """

    is_sharded = True
    _root: Any  # `place` sets this.

    def __init__(self, group: Group, **options: bool) -> None:
        super().__init__(group, **options)
        libc = ctypes.CDLL(None)
        if group.device.type == "cpu" and hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)  # or freed blocks would double a rank's memory

    def read(self, read_file: Callable[[], CheckpointFile | None]) -> CheckpointFile | None:
        return super().read(lambda: _kept_on_first(read_file()))

    def place(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        """Each block takes rank 0's values and is sharded, before the next reaches the device."""
        _refuse_layer_drop(model)
        group = self._group
        mesh = DeviceMesh.from_group(dist.group.WORLD, group.device.type)  # type: ignore[arg-type]
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        self._root = _Root(model)
        units: list[Any] = [*_without_ties(blocks, model), self._root]
        for unit in units:
            tensors = [t for t in (*unit.parameters(), *unit.buffers()) if not is_sharded(t)]
            for tensor in tensors:
                tensor.data = tensor.data.to(group.device).contiguous()
            group.copy_from_first(tensor.data for tensor in tensors)
            unit.register_forward_hook(_without_views)
            is_block = unit is not self._root
            fully_shard(unit, mesh=mesh, reshard_after_forward=is_block, ignored_params=scalars)
        for unit in units:
            unit.unshard()
            self.gathered_parameters += [p for p in unit.parameters() if not is_sharded(p)]
            unit.reshard()
        with torch.no_grad():
            self._root(lambda: None)  # FSDP takes the first module that runs for the root
        self._root.reshard()

    def wrap(self, module: nn.Module, ignored: list[str]) -> Callable[..., torch.Tensor]:
        stored = module.state_dict(keep_vars=True).items()
        whole = {n: t for n, t in stored if torch.is_tensor(t) and not is_sharded(t)}
        whole = {name: tensor for name, tensor in whole.items() if name not in ignored}
        self._group.copy_from_first(tensor.data for tensor in whole.values())
        self._whole = [p for name, p in module.named_parameters() if name in whole]
        self._buffers = [name for name, _ in module.named_buffers() if name in whole]
        self._module = module
        return lambda *arguments: self._root(functools.partial(module, *arguments))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """What stays whole is treated as DDP would: a mean gradient, and rank 0's buffers."""
        for gradient in (p.grad for p in self._whole if p.grad is not None):
            self._group.add_up(gradient).div_(self._group.size)
        self._group.copy_from_first(self._module.get_buffer(name).data for name in self._buffers)
        with implicit_replication():
            yield

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        self._root.unshard()
        yield
        self._root.reshard()

    @contextlib.contextmanager
    def gathered_on_call(self) -> Iterator[None]:
        root, model = self._root, self._root.model
        with (
            model.register_forward_pre_hook(lambda *_: root.unshard()),
            model.register_forward_hook(lambda *_: root.reshard()),
            torch.compiler.set_stance("force_eager"),  # Compiled code would not notice the hooks.
        ):
            yield

    def clip(self, parameters: list[nn.Parameter], max_norm: float) -> None:
        gradients = [p.grad for p in parameters if p.grad is not None]
        counted = [local(each) for each in gradients if is_sharded(each) or self._group.is_first]
        own = nn.utils.get_total_norm(counted).to(self._group.device, torch.float64)
        norm = self._group.add_up(own.square()).sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1).float()  # as clip_grad_norm_ has it
        torch._foreach_mul_(list(map(local, gradients)), factor)


def _kept_on_first(file: CheckpointFile | None) -> CheckpointFile | None:
    """Keep weights and optimizer states from being sent to every rank at once."""
    if file is not None:
        of_optimizer = file.part("optimizer").get("state", {}).values()
        for state in (file.weights(), file.content.get("ema", {}), *of_optimizer):
            for name, value in state.items():
                if type(value) is torch.Tensor and value.ndim and value.layout == torch.strided:
                    state[name] = OnFirst(value.shape, value.dtype, value)
    return file


def _without_ties(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """A block that shares a parameter with anything outside it must be gathered with the root."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    in_all = uses(model)
    return [block for block in blocks if all(in_all[p] == n for p, n in uses(block).items())]


def _without_views(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """If a view is changed in place, it loses the hook that gathers weights for the backward."""
    is_view = torch.is_tensor(output) and output.requires_grad and output._is_view()  # noqa: SLF001
    return output.clone() if is_view else None


def _refuse_layer_drop(model: nn.Module) -> None:
    for part in hugging_face_parts(model):
        for name, value in vars(part.config).items():
            if name.endswith("layerdrop") and value:
                raise ConfigError(
                    f"With {name}={value}, each rank would skip other blocks, and under fsdp all "
                    "must run the same. Set it to 0."
                )
