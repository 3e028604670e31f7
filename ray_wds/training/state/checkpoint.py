"""What a checkpoint holds, and whether it fits a model. Released formats must stay readable."""

import io
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ray_wds.base.tensors import map_tensors
from ray_wds.training.errors import CheckpointError

log = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "checkpoint.pt"
_PARTS = ("model", "optimizer", "scaler", "meter", "loader", "progress", "metrics", "config")


@dataclass(frozen=True)
class CheckpointFile:
    """A checkpoint file's content, and where it came from."""

    data: bytes
    origin: str
    own: bool = False  # this run wrote it
    registered: bool = False  # and whoever runs the loop already has its result

    def parts(self) -> dict[str, Any]:
        content = self._content()
        if not isinstance(content.get("format"), int):
            raise CheckpointError(
                f"{self.origin} is not a checkpoint of train_loop: it has no format version. "
                "For bare weights, use init_from."
            )
        if missing := [part for part in _PARTS if part not in content]:
            raise CheckpointError(f"{self.origin} is damaged: it lacks its {missing[0]}.")
        return content

    def weights(self) -> dict[str, Any]:
        content = self._content()
        return content["model"] if isinstance(content.get("model"), Mapping) else content

    def _content(self) -> dict[str, Any]:
        try:
            # torch.load does not look at the checksums that torch.save wrote.
            if self.data.startswith(b"PK") and (
                bad := zipfile.ZipFile(io.BytesIO(self.data)).testzip()
            ):
                raise ValueError(f"the checksum of {bad} is wrong")
            content = torch.load(io.BytesIO(self.data), map_location="cpu", weights_only=True)
        except Exception as error:
            raise CheckpointError(
                f"{self.origin} is damaged, or not a checkpoint ({_first_line(error)}). "
                "Move it away to continue from the one before, or use another name."
            ) from None
        if not isinstance(content, dict):
            raise CheckpointError(
                f"{self.origin} holds a {type(content).__name__}, not a checkpoint."
            )
        if isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise CheckpointError(
                f"{self.origin} has format {content['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade ray_wds."
            )
        return content


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def write(path: str, parts: dict[str, Any]) -> None:
    """Write tensors as CPU tensors, so that the file loads on any machine."""
    weights = parts["model"]
    for name, value in weights.items():  # in place, which keeps the layers' version marks
        weights[name] = map_tensors(torch.Tensor.cpu, value)
    optimizer = map_tensors(torch.Tensor.cpu, parts["optimizer"])
    torch.save({"format": FORMAT, **parts, "optimizer": optimizer}, path)


def differences(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """Say for each tensor that does not fit how it differs."""

    def shape(state: Mapping[str, Any], name: str) -> str:
        return str(tuple(getattr(state[name], "shape", ()))) if name in state else "missing"

    mine = model.state_dict()
    return {
        name: f"{name} is {shape(weights, name)} there and {shape(mine, name)} here"
        for name in {**mine, **weights}
        if shape(weights, name) != shape(mine, name)
    }


def summarize(found: dict[str, str]) -> str:
    first = next(iter(found.values()))
    return first + (f", and {len(found) - 1} more tensors differ" if len(found) > 1 else "")


def load_weights(model: nn.Module, stored: CheckpointFile) -> None:
    """Load weights alone. A last layer of another size, for other classes, starts fresh."""
    mine = model.state_dict()
    counters = {name: mine[name] for name in mine if name.endswith("num_batches_tracked")}
    weights = {**counters, **stored.weights()}  # older files lack BatchNorm's counters
    found = differences(model, weights)
    last = next(reversed(dict(model.named_parameters()))).rpartition(".")[0]
    head = {name for name in mine if name.rpartition(".")[0] == last and name in weights}
    if found.keys() - head or (found and len(head) == len(mine)):
        raise CheckpointError(f"{stored.origin} is from another model: {summarize(found)}.")
    if found:
        log.info("The last layer starts fresh: in %s, %s.", stored.origin, summarize(found))
    model.load_state_dict({**weights, **{name: mine[name] for name in found}})
