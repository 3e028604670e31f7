"""The checkpoint file. Released formats must stay readable."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ray_wds.base.full_disk import os_error_behind
from ray_wds.base.tensors import map_tensors
from ray_wds.training.errors import CheckpointError

FORMAT = 1
FILE_NAME = "checkpoint.pt"


@dataclass(frozen=True)
class CheckpointFile:
    """A checkpoint's bytes, and where they came from."""

    data: bytes
    origin: str
    own: bool = False  # whether this run wrote it
    registered: bool = False  # whether the host already has its result

    def parts(self) -> dict[str, Any]:
        content = self._content()
        if not isinstance(content.get("format"), int):
            raise CheckpointError(
                f"{self.origin} is not a checkpoint of train_loop: it has no format version. "
                "For bare weights, use init_from."
            )
        return content

    def weights(self) -> dict[str, Any]:
        """Return the model's weights, from a checkpoint or from a bare state dict."""
        content = self._content()
        return content["model"] if isinstance(content.get("model"), Mapping) else content

    def _content(self) -> dict[str, Any]:
        try:
            _verify_checksums(self.data)
            content = torch.load(io.BytesIO(self.data), map_location="cpu", weights_only=True)
        except Exception as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise CheckpointError(
                f"{self.origin} is damaged, or not a checkpoint ({cause}). "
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


def write(path: str, states: dict[str, dict[str, Any]]) -> None:
    """Write each part's state, with tensors on the CPU so that the file loads on any machine."""
    for state in states.values():
        for name, value in state.items():  # in place, which keeps a model's version marks
            state[name] = map_tensors(torch.Tensor.cpu, value)
    try:
        # Given a path, torch reports a failed write without its cause.
        with open(path, "wb") as file:
            torch.save({"format": FORMAT, **states}, file)
    except RuntimeError as error:
        raise os_error_behind(error) or error from None


def _verify_checksums(data: bytes) -> None:
    """torch.load does not look at the checksums that torch.save wrote."""
    if data.startswith(b"PK"):
        damaged = zipfile.ZipFile(io.BytesIO(data)).testzip()
        if damaged:
            raise ValueError(f"the checksum of {damaged} is wrong")
