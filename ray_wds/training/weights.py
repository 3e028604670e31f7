"""A model's weights as checkpoints hold them: whole, without the frozen ones, or averaged."""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import _foreach_lerp_, nn

from ray_wds.base.errors import listed
from ray_wds.base.tensors import named_tensors
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.errors import CheckpointError
from ray_wds.training.sharding import is_sharded, local, placed_like, whole

log = logging.getLogger(__name__)

_COMPILED = "_orig_mod"  # torch.compile's wrapper puts this into every name below it
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Weights:
    """A module as a part of the run's state, stored bare: as if never compiled or channels-last."""

    def __init__(self, model: nn.Module, kind: str = "model") -> None:
        self._model, self._kind = model, kind

    def state_dict(self) -> dict[str, Any]:
        live = self._model.state_dict()
        state: Any = OrderedDict((name, _in_usual_order(v)) for name, v in _bare(live).items())
        vars(state)["_metadata"] = _bare(getattr(live, "_metadata", {}))  # the layers' versions
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        live, ties = self._model.state_dict(), _ties(self._model)
        state = _with_ties(state, ties)
        misfits = _misfits(_bare(live), state)
        if misfits:
            raise CheckpointError(f"it is of another {self._kind}: {_summary(misfits)}")
        for name in live:
            live[name] = placed_like(state[bare_name(name)], live[name])
        placed = _bare(live)
        for first, *others in ties:
            for name in others:
                if not torch.equal(whole(placed[name]), whole(placed[first])):
                    raise CheckpointError(f"it has {first} and {name} apart, which are tied here")
        self._model.load_state_dict(live)


def fitted_weights(model: nn.Module, given: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return weights to start from. A last layer for other classes stays as it was built."""
    fresh = _bare(model.state_dict())
    counters = {name: fresh[name] for name in fresh if name.endswith("num_batches_tracked")}
    weights = counters | _with_ties(given, _ties(model))  # older files lack BatchNorm's counters
    misfits = _misfits(fresh, weights)
    last_layer = bare_name(list(dict(model.named_parameters()))[-1]).rpartition(".")[0]
    head = {name for name in fresh if name.rpartition(".")[0] == last_layer and name in weights}
    is_all_head = len(head) == len(fresh)
    if misfits.keys() - head or (misfits and is_all_head):
        raise CheckpointError(f"{origin} is from another model: {_summary(misfits)}.")
    if misfits:
        log.info("The last layer starts fresh: in %s, %s.", origin, _summary(misfits))
    return weights | {name: fresh[name] for name in misfits}


def bare_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def stored_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters under their names in a checkpoint: tied ones under each."""
    stored = _bare(model.state_dict(keep_vars=True)).items()
    return {name: each for name, each in stored if isinstance(each, nn.Parameter)}


def _ties(model: nn.Module) -> list[list[str]]:
    """Return the names of each parameter that has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in stored_parameters(model).items():
        names.setdefault(parameter, []).append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def _with_ties(state: Mapping[str, Any], ties: list[list[str]]) -> dict[str, Any]:
    """A safetensors file holds tied weights under one of their names."""
    state = _bare(state)
    twins = {name: state[its] for tied in ties for its in tied if its in state for name in tied}
    return twins | state


def _bare(state: Mapping[str, Any]) -> dict[str, Any]:
    return {bare_name(str(name)): value for name, value in state.items()}


def _in_usual_order(value: Any) -> Any:
    is_image_like = isinstance(value, torch.Tensor) and value.ndim in (4, 5)
    return value.contiguous() if is_image_like else value


def _misfits(current: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, str]:
    """Say for each tensor that does not fit how it differs."""

    def shape(state: Mapping[str, Any], name: str) -> str:
        return str(tuple(getattr(state[name], "shape", ()))) if name in state else "missing"

    return {
        name: f"{name} is {shape(weights, name)} there and {shape(current, name)} here"
        for name in {**current, **weights}
        if shape(weights, name) != shape(current, name)
    }


def _summary(misfits: dict[str, str]) -> str:
    first = next(iter(misfits.values()))
    return f"{first}, and {len(misfits) - 1} more tensors differ" if len(misfits) > 1 else first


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


class Ema:
    """Averages parameters and float buffers after each step, from the first step's on.

    The average is in float32 at least, since a step is too small a part of it for 16 bits. It is
    kept beside the model and not in a copy, since many models cannot be copied.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._share = model, 1 - decay
        self._averages: dict[str, torch.Tensor] = {}
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        self._names = [
            name
            for name, tensor in named_tensors(self._model).items()
            if id(tensor) in stored and (tensor.is_floating_point() or tensor.is_complex())
            # A mask of infinities would turn into NaN.
            if is_sharded(tensor) or bool(_widened(tensor).isfinite().all())
        ]

    @torch.no_grad()
    def update(self) -> None:
        live, alike = named_tensors(self._model), []
        for name in self._names:
            average, tensor = self._averages.get(name), live[name]
            if average is None or average.shape != tensor.shape:  # a buffer may have grown
                self._averages[name] = _widened(tensor).clone()
            elif average.dtype == tensor.dtype:
                alike.append((local(average), local(tensor)))
            else:  # one at a time, which takes little memory
                average.lerp_(tensor.to(average.dtype), self._share)
        if alike:
            _foreach_lerp_([pair[0] for pair in alike], [pair[1] for pair in alike], self._share)

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the average in place of the weights for a while."""
        live = named_tensors(self._model)
        with contextlib.ExitStack() as stack:
            for name, average in self._averages.items():
                tensor = live[name]
                if is_sharded(tensor):  # FSDP gathers from the memory that it knows
                    stack.callback(local(tensor).copy_, local(tensor).clone())
                    local(tensor).copy_(local(average))
                else:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = average.to(tensor.dtype)
            yield

    def state_dict(self) -> dict[str, Any]:
        live, state = named_tensors(self._model), Weights(self._model).state_dict()
        averages = {id(live[name]): average for name, average in self._averages.items()}
        for name, tensor in self._model.state_dict(keep_vars=True).items():  # tied ones too
            if id(tensor) in averages:
                state[bare_name(name)] = averages[id(tensor)].contiguous()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After a checkpoint that has no average, it begins with the next step."""
        live = named_tensors(self._model)
        for name in self._names if state else ():
            saved = placed_like(state[bare_name(name)], live[name])
            self._averages[name] = _widened(live[name]).clone().copy_(saved)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.complex64))
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor
