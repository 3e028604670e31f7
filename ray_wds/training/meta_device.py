"""Gives memory and first values to a model that was built on the meta device."""

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.tensors import named_tensors

_UNSET = 255  # in every byte, which makes a float NaN


def materialise(model: nn.Module, needs_values: bool, is_loaded: bool) -> None:
    """Move its meta tensors to the CPU, where they are initialised alike at any world size.

    Without `needs_values` their memory is never touched, so the process does not grow.
    """
    tensors = named_tensors(model)
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if not empty:
        return
    adapters = {name for module in model.modules() for name in getattr(module, "peft_config", ())}
    if needs_values and not is_loaded and any(adapters & {*name.split(".")} for name in empty):
        raise ConfigError(
            "The adapter is on the meta device, where peft's first values are lost. Build it "
            "outside that device, at least on rank 0."
        )
    owners = [module for module in model.modules() if _is_meta(module, recurse=False)]
    wholes = [m for m in model.modules() if hasattr(m, "init_weights") and _is_meta(m, True)]
    for tensor in (tensors[name] for name in empty):  # in place, which keeps tied weights tied
        real = torch.empty(tensor.shape, dtype=tensor.dtype)
        if needs_values:
            _bytes_of(real).fill_(_UNSET)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, real)
    if not needs_values:
        return
    with torch.no_grad():
        for module in reversed(owners):  # A parent may overrule its children.
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", tuple))()
        inner = {part for module in wholes for part in module.modules() if part is not module}
        for module in (each for each in wholes if each not in inner):
            module.init_weights()  # type: ignore[operator]
    loaded, tensors = model.state_dict().keys() if is_loaded else (), named_tensors(model)
    unset = [name for name in empty if name not in loaded and _is_unset(tensors[name])]
    if unset:
        raise ConfigError(
            f"The model is on the meta device, and nothing gives {listed(unset)} a value. Set it "
            "in its module's reset_parameters method, or in the model's init_weights."
        )


def _is_meta(module: nn.Module, recurse: bool) -> bool:
    return {tensor.is_meta for tensor in named_tensors(module, recurse).values()} == {True}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _is_unset(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and int(_bytes_of(tensor).min()) == _UNSET
