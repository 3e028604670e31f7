"""A checkpoint's file."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import safetensors.torch
import torch

from ray_wds.base.migrations import upgrade_checkpoint
from ray_wds.training.errors import CheckpointError, DamagedCheckpoint

FORMAT = 2
FILE_NAME = "checkpoint.pt"
BEST_FOLDER = "best"  # in a run's folder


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
