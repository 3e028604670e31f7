"""Finds the tensors in a batch, a state or a dict of metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and mappings."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        values = {key: map_tensors(function, value) for key, value in tree.items()}
        try:
            return type(tree)(values)  # type: ignore[call-arg]
        except TypeError:  # a defaultdict, for one, is not built from its items
            return values
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, item) for item in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*items) if is_named_tuple else type(tree)(items)
    return tree
