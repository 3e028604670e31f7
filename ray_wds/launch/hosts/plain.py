"""What the hosts share, and the host for plain Python and torchrun."""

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
from ray_wds.launch.hosts.folders import Folder, checkpoint_name
from ray_wds.launch.hosts.names import DEFAULT_STORAGE, new_run_name
from ray_wds.training.config import TrainConfig
from ray_wds.training.errors import CheckpointError
from ray_wds.training.host import Host, Report
from ray_wds.training.state.checkpoint import FILE_NAME, CheckpointFile

log = logging.getLogger(__name__)


class FolderHost(Host):
    """A host whose run has a folder. Logs for a remote one are written here and copied there."""

    _keeps_own_results = False  # nobody else needs to be told of the folder's checkpoints

    def __init__(self, name: str, folder: Folder, device: torch.device, scratch: str) -> None:
        self.name, self.folder, self.device = name, folder, device
        self.is_first = not dist.is_initialized() or dist.get_rank() == 0
        self._scratch = scratch
        self._uploaded: dict[Path, tuple[int, int]] = {}
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ConfigError("GPUs were asked for, but torch finds no CUDA device on this worker.")

    def own_checkpoint(self) -> CheckpointFile | None:
        latest = self.folder.latest_checkpoint()
        if latest is None:
            return None
        return self._stored(latest, own=True, registered=self._keeps_own_results)

    def read_checkpoint(self, location: Any) -> CheckpointFile:
        return self._stored(Folder.at(location))

    def log_folder(self) -> str:
        local = self.folder.path if self.folder.is_local else f"{self._scratch}/logs"
        with contextlib.suppress(OSError):  # each tracker will say so, and training goes on
            os.makedirs(local, exist_ok=True)
            if not self.folder.is_local and (earlier := self.folder / "metrics.jsonl").is_file():
                Path(local, "metrics.jsonl").write_bytes(earlier.read())
        return local

    def upload_logs(self) -> None:
        try:
            self.folder.upload_changed(f"{self._scratch}/logs", self._uploaded)
        except (CheckpointError, OSError) as error:
            log.warning("The logs were not copied, and training goes on: %s", error)

    def _stored(
        self, folder: Folder, own: bool = False, registered: bool = False
    ) -> CheckpointFile:
        file = folder.checkpoint_file()
        return CheckpointFile(file.read(), str(file), own, registered)

    @contextlib.contextmanager
    def _written(self, report: Report) -> Iterator[str | None]:
        """Give rank 0 a local folder with the checkpoint in it, and the others None."""
        if not self.is_first:
            yield None
            return
        self.upload_logs()
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            report.write(f"{folder}/{FILE_NAME}")
            yield folder


class PlainHost(FolderHost):
    _keeps_own_results = True

    def __init__(self, config: TrainConfig, device: torch.device, scratch: str) -> None:
        name = config.name or new_run_name("train")
        storage = Folder.at(config.storage_path or os.path.abspath(DEFAULT_STORAGE))
        super().__init__(name, storage / name, device, scratch)
        self._keep = config.keep_checkpoints

    def report(self, report: Report) -> None:
        with self._written(report) as local:
            if local:
                name = checkpoint_name(report.metrics["step"], report.scored)
                self.folder.publish(f"{local}/{FILE_NAME}", name)
                if self._keep:
                    self.folder.keep_latest(self._keep)


@contextlib.contextmanager
def plain_device(config: TrainConfig, backend: str | None) -> Iterator[torch.device]:
    """Choose the device, and under torchrun join the other ranks unless the caller has."""
    device = torch.device("cpu")
    if torch.cuda.is_available() and config.use_gpu is not False:
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
        torch.cuda.set_device(device)
    elif config.use_gpu:
        raise ConfigError("use_gpu is set, but torch finds no CUDA device here.")
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    dist.init_process_group(backend or ("nccl" if device.type == "cuda" else "gloo"))
    yield device
    dist.barrier()  # rank 0 may still be writing; after a failure, the peers may be gone
    dist.destroy_process_group()
