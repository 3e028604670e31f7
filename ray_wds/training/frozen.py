"""Leaves frozen parameters out of checkpoints, and checks them when a model is built again."""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn

from ray_wds.base.errors import listed
from ray_wds.training.checkpoint import CheckpointFile, Weights, fitted_weights, stored_parameters
from ray_wds.training.errors import CheckpointError
from ray_wds.training.sharding import is_sharded, local

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Frozen:
    """The frozen parameters of a model, as building it gives them. All ranks make each call."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        frozen = [name for name, p in stored_parameters(model).items() if not p.requires_grad]
        self._as_built = _digests(model, frozen)

    def unchanged(self) -> dict[str, int]:
        """Return the digests of those to leave out. Others change, as a momentum encoder does."""
        now = _digests(self._model, self._as_built)
        return {name: digest for name, digest in now.items() if digest == self._as_built[name]}


def start_from(file: CheckpointFile, model: nn.Module) -> None:
    """Give a model the weights of `init_from`."""
    fill_in(file, model)
    weights = fitted_weights(model, file.weights(), file.origin)
    try:
        Weights(model).load_state_dict(weights)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot start from {file.origin}: {error}.") from None


def fill_in(file: CheckpointFile, model: nn.Module) -> None:
    """Give a checkpoint the parameters that it left out, from a model that must have the same."""
    left_out = file.part("frozen")
    if not left_out:
        return
    here = _digests(model, left_out)
    others = [name for name, digest in left_out.items() if here.get(name) != digest]
    if others:
        raise CheckpointError(
            f"{file.origin} leaves out its frozen parameters, and this model's are not the same: "
            f"{listed(others)}. Give the model, pretrained, init_from and seed that its run had."
        )
    live = Weights(model).state_dict()
    for part in file.content.keys() & {"model", "ema"}:
        file.content[part].update({name: live[name] for name in left_out})


def _digests(model: nn.Module, names: Collection[str]) -> dict[str, int]:
    return {name: digest_of(p) for name, p in stored_parameters(model).items() if name in names}


def digest_of(parameter: torch.Tensor) -> int:
    """Sum each row's bits, weighted by its number: on the device, and alike in any sharding."""
    own = torch.atleast_1d(local(parameter).detach()).contiguous().unsqueeze(-1)
    bits = own.view(_INTEGERS.get(own.dtype.itemsize, torch.int32))
    rows = bits.flatten(1).sum(1, dtype=torch.int32).long()
    first = 1
    if is_sharded(parameter):
        first += dist.get_rank() * -(-len(parameter) // dist.get_world_size())
    digest = (rows * torch.arange(first, first + len(rows), device=rows.device)).sum()
    if is_sharded(parameter):
        dist.all_reduce(digest)
    return int(digest)
