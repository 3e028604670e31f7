"""Puts a model into the state that a pass needs, and takes it out again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def start_training(model: nn.Module) -> None:
    """Put a model into training mode, except for the parts that its maker froze."""
    module: Any
    for module in model.modules():
        # peft freezes a whole model, which from_pretrained has left in eval mode. Its blocks still
        # need their dropout and checkpointing, since gradients pass through them.
        if hasattr(module, "peft_config") and any(p.requires_grad for p in module.parameters()):
            base = module.get_base_model() if hasattr(module, "get_base_model") else module
            if not base.training:
                base.train()
    frozen = [part for module in model.modules() if _is_frozen(module) for part in module.modules()]
    with _modes_kept(frozen):
        model.train()


def _is_frozen(module: nn.Module) -> bool:
    wants_gradients = [parameter.requires_grad for parameter in module.parameters()]
    return not module.training and bool(wants_gradients) and not any(wants_gradients)


@contextlib.contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Put modules into eval mode for a while, and turn gradients off."""
    with _modes_kept([part for module in modules for part in module.modules()]), torch.no_grad():
        for module in modules:
            module.eval()
        try:
            yield
        finally:
            for module in modules:
                module.train()  # at which some drop what they derived from their weights


@contextlib.contextmanager
def _modes_kept(modules: list[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    try:
        yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training


@contextlib.contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """Undo what a forward pass does to buffers, such as BatchNorm's statistics."""
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:  # torch ends a recomputation with an exception
        for buffer, value in zip(module.buffers(), before, strict=True):
            buffer.data.copy_(value)


@contextlib.contextmanager
def gradients_dropped(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Let a backward pass run, as the other ranks expect, but add nothing: not even a NaN."""
    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(torch.zeros_like))
        yield


@contextlib.contextmanager
def lone_samples_allowed(model: nn.Module, ranks: int) -> Iterator[None]:
    """Show a lone sample twice to each BatchNorm that would raise for having one value a channel.

    The rest of the model sees it once, so the pass takes no more memory than was asked for.
    """
    doubled = set()

    def double(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not inputs or inputs[0].ndim < 2 or inputs[0].numel() != inputs[0].shape[1]:
            return None
        doubled.add(layer)
        return torch.cat([inputs[0]] * 2), *inputs[1:]

    def halve(layer: nn.Module, _: Any, output: Any) -> Any:
        if layer not in doubled:
            return None
        doubled.remove(layer)
        return output[:1].clone()  # a view must not be changed in place

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            is_shared = isinstance(layer, nn.SyncBatchNorm) and ranks > 1
            if isinstance(layer, _BatchNorm) and layer.training and not is_shared:
                hooks.enter_context(layer.register_forward_pre_hook(double))
                hooks.enter_context(layer.register_forward_hook(halve))
        yield
