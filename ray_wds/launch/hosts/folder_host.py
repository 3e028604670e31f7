"""What all hosts share: a run's folder, with its checkpoints and its logs."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ray_wds.base.errors import ConfigError
from ray_wds.launch.hosts.folders import Folder
from ray_wds.training.errors import CheckpointError
from ray_wds.training.host import Host, Report
from ray_wds.training.state.checkpoint import FILE_NAME, CheckpointFile

log = logging.getLogger(__name__)


class FolderHost(Host):
    """A host whose run has a folder. If that is remote, logs are written locally and uploaded."""

    def __init__(self, name: str, folder: Folder, device: torch.device, scratch: str) -> None:
        self.name = name
        self.folder = folder
        self.shared_folder = os.path.dirname(folder.path) if folder.is_local else None
        self.device = device
        self.is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
        self._scratch = scratch
        self._logs_to_upload = f"{scratch}/logs"
        self._uploaded: dict[Path, tuple[int, int]] = {}
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ConfigError("GPUs were asked for, but torch finds no CUDA device on this worker.")

    def read_checkpoint(self, location: Any) -> CheckpointFile:
        return self._read_checkpoint_in(Folder.at(location), own=False, registered=False)

    def log_folder(self) -> str:
        local = self.folder.path if self.folder.is_local else self._logs_to_upload
        # If the folder cannot be made, each tracker reports its own failure, and training goes on.
        with contextlib.suppress(OSError):
            os.makedirs(local, exist_ok=True)
            earlier_metrics = self.folder / "metrics.jsonl"
            if not self.folder.is_local and earlier_metrics.is_file():
                Path(local, "metrics.jsonl").write_bytes(earlier_metrics.read())
        return local

    def upload_logs(self) -> None:
        """Copy the logs that have changed to a remote run folder. A failure is only a warning."""
        try:
            self.folder.upload_changed(self._logs_to_upload, self._uploaded)
        except (CheckpointError, OSError) as error:
            log.warning("The logs were not copied, and training goes on: %s", error)

    def _read_checkpoint_in(self, folder: Folder, *, own: bool, registered: bool) -> CheckpointFile:
        """Read a folder's checkpoint.

        `own` says that this run wrote it, and `registered` that whatever runs the loop already
        has it as a result.
        """
        file = folder.checkpoint_file()
        return CheckpointFile(file.read(), str(file), own, registered)

    @contextlib.contextmanager
    def _staged_checkpoint(self, report: Report) -> Iterator[str | None]:
        """On rank 0, write the checkpoint to a temporary folder and yield that; else yield None."""
        if not self.is_rank_zero:
            yield None
            return
        self.upload_logs()
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            report.write(f"{folder}/{FILE_NAME}")
            yield folder
