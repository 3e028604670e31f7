"""A checkpoint's file, and a model's weights in it."""

import logging
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import safetensors.torch
import torch
from torch import nn

from ray_wds.base.migrations import upgrade_checkpoint
from ray_wds.training.errors import CheckpointError, DamagedCheckpoint
from ray_wds.training.sharding import placed_like, whole

FORMAT = 2
FILE_NAME = "checkpoint.pt"
BEST_FOLDER = "best"  # in a run's folder
log = logging.getLogger(__name__)

_COMPILED = "_orig_mod"  # torch.compile's wrapper puts this into every name below it


@dataclass(frozen=True)
class CheckpointFile:
    """A checkpoint's content, and where it came from."""

    content: dict[str, Any]
    origin: str

    def parts(self) -> dict[str, Any]:
        if not isinstance(self.content.get("format"), int):
            raise CheckpointError(
                f"{self.origin} is not a checkpoint of train_loop: it has no format version. "
                "For bare weights, use init_from."
            )
        return self.content

    def weights(self) -> dict[str, Any]:
        """Return the model's weights, from a checkpoint or from a bare state dict."""
        content = self.content
        return content["model"] if isinstance(content.get("model"), Mapping) else content

    def normalising(self) -> dict[str, Any]:
        """Return the `mean` and `std` that its run took from pretrained weights, if any."""
        return dict(self.part("data").get("normalising", {}))

    def part(self, name: str) -> dict[str, Any]:
        """Return a part's state, which is empty if the file has none."""
        is_ours = isinstance(self.content.get("format"), int)
        return dict(self.content.get(name, {})) if is_ours else {}


def read(file: BinaryIO, origin: str) -> CheckpointFile:
    """Load a checkpoint from an open file, holding no more than its tensors in memory."""
    try:
        if origin.partition("?")[0].endswith(".safetensors"):
            return CheckpointFile(dict(safetensors.torch.load(file.read())), origin)
        _verify_checksums(file)
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise DamagedCheckpoint(
            f"{origin} is damaged, or not a checkpoint ({cause}). "
            "Move it away to continue from the one before, or use another name."
        ) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{origin} holds a {type(content).__name__}, not a checkpoint.")
    if not isinstance(content.get("format"), int):  # bare weights
        return CheckpointFile(content, origin)
    if content["format"] > FORMAT:
        raise CheckpointError(
            f"{origin} has format {content['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade ray_wds."
        )
    return CheckpointFile(upgrade_checkpoint(content), origin)


def write(content: dict[str, Any], path: str) -> None:
    try:
        # Given a path, torch reports a failed write without its cause.
        with open(path, "wb") as file:
            torch.save({"format": FORMAT, **content}, file)
    except RuntimeError as error:
        raise error.__context__ or error from None


def _verify_checksums(file: BinaryIO) -> None:
    """torch.load does not look at the checksums that torch.save wrote."""
    if file.read(2) == b"PK":
        damaged = zipfile.ZipFile(file).testzip()
        if damaged:
            raise ValueError(f"the checksum of {damaged} is wrong")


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


class Part(Protocol):
    """Anything with a state. Its `load_state_dict` may refuse one that does not fit."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...
