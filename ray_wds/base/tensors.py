"""Finds the tensors in a batch, a state or a dict of metrics."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch


class Clips(list[torch.Tensor]):
    """Several inputs for the same samples, over which the loop averages a model's outputs."""


def map_tensors(function: Callable[[Any], Any], tree: Any, movable: bool = False) -> Any:
    """Apply `function` to each tensor in nested lists, tuples, mappings and dataclasses.

    With `movable`, it also gets each object that has a `to` of its own, as a `PackedSequence` has.
    """
    if isinstance(tree, torch.Tensor) or (movable and callable(getattr(type(tree), "to", None))):
        return function(tree)
    if isinstance(tree, Mapping):
        values = {key: map_tensors(function, value, movable) for key, value in tree.items()}
        try:
            return type(tree)(values)  # type: ignore[call-arg]
        except TypeError:  # a defaultdict, for one, is not built from its items
            return values
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, item, movable) for item in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*items) if is_named_tuple else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = copy.copy(tree)
        for name in (field.name for field in dataclasses.fields(tree)):
            object.__setattr__(tree, name, map_tensors(function, getattr(tree, name), movable))
    return tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    map_tensors(lambda tensor: found.setdefault(id(tensor), tensor), tree)
    return list(found.values())


def named_tensors(module: torch.nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers."""
    return dict(module.named_parameters("", recurse)) | dict(module.named_buffers("", recurse))
