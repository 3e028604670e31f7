"""Finds a model's blocks, which are sharded, recomputed and given their own rates one by one."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ray_wds.base.errors import ConfigError, listed, unknown
from ray_wds.training.losses import hugging_face_parts
from ray_wds.training.modes import buffers_kept


def blocks_of(model: nn.Module, classes: Collection[str] = ()) -> list[nn.Module]:
    """Return the outermost modules of the classes that are named, or that the model declares.

    Where it declares none, they are the members of its lists of layers whose class repeats.
    """
    present = {type(module).__name__ for module in model.modules() if module is not model}
    for name in set(classes) - present:
        raise unknown("class in shard_modules", name, present)
    return list(dict.fromkeys(_blocks_below(model, classes, use_declared=True)))


def layer_scales(model: nn.Module, decay: float) -> list[float]:
    """Return each parameter's share of the rate. A timm model says what its layers are."""
    of_timm: list[Any] = [each for each in model.modules() if hasattr(type(each), "group_matcher")]
    if len(of_timm) == 1:  # It may be wrapped, as by peft, or be the backbone under a head.
        from timm.models import group_parameters

        layers: Any = group_parameters(of_timm[0], of_timm[0].group_matcher(False), reverse=True)
        last = max(layers.values())
        below = {p: last - layers.get(name, last) for name, p in of_timm[0].named_parameters()}
        return [decay ** below.get(parameter, 0) for parameter in model.parameters()]
    blocks = _layers_of(model)
    numbers = {p: number for number, block in enumerate(blocks, 1) for p in block.parameters()}
    scales, latest = [], 0
    for parameter in model.parameters():  # A stem is 0, and the rest goes with what follows.
        latest = numbers.get(parameter, latest)
        number = numbers.get(parameter, latest and latest + 1)
        scales.append(decay ** (len(blocks) + 1 - number))
    return scales


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the layers that repeat in its lists, if they make one stack from input to output."""
    layers = list(dict.fromkeys(_blocks_below(model, (), use_declared=False)))
    names = {module: name for name, module in model.named_modules()}
    lists = sorted({names[layer].rpartition(".")[0] for layer in layers})
    if len({name.rpartition(".")[0] for name in lists}) != 1:
        raise ConfigError(
            "layer_decay needs a timm model, or one stack of layers; this has "
            f"{listed(lists) or 'none'}. Give an optimizer that takes the model, and sets each "
            "group's lr_scale."
        )
    return layers


def _blocks_below(
    parent: nn.Module, classes: Collection[str], use_declared: bool
) -> Iterator[nn.Module]:
    if use_declared:
        classes = classes or getattr(parent, "_no_split_modules", None) or ()  # as in transformers
    is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
    kinds = Counter(type(child) for child in parent.children() if is_list and _is_layer(child))
    for child in parent.children():
        if type(child).__name__ in classes if classes else kinds[type(child)] > 1:
            yield child
        else:
            yield from _blocks_below(child, classes, use_declared)


def _is_layer(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and any(True for _ in module.parameters())


def recompute_activations(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Have each block keep only its inputs for the backward pass. No name in the model changes."""
    if not blocks:
        raise ConfigError(
            "activation_checkpointing finds no blocks in this model. Name their classes in "
            "shard_modules."
        )
    for block in blocks:
        block.forward = functools.partial(_recomputed, block, block.forward)
    for part in hugging_face_parts(model):
        part.config.use_cache = False  # type: ignore[union-attr]  # it would be filled twice


def _recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {}
    if not torch.compiler.is_compiling():  # BatchNorm would count the batch twice
        options["context_fn"] = lambda: (contextlib.nullcontext(), buffers_kept(block))
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, **options)
