"""The host for plain Python and torchrun."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ray_wds.base.errors import ConfigError
from ray_wds.launch.hosts.folder_host import FolderHost
from ray_wds.launch.hosts.folders import Folder, checkpoint_name
from ray_wds.launch.hosts.names import DEFAULT_STORAGE, new_run_name
from ray_wds.training.config import TrainConfig
from ray_wds.training.host import Report
from ray_wds.training.state.checkpoint import FILE_NAME, CheckpointFile


class PlainHost(FolderHost):
    """The host of a run without Ray. It names, stores and prunes the checkpoints itself."""

    def __init__(self, config: TrainConfig, device: torch.device, scratch: str) -> None:
        name = config.name or new_run_name("train")
        storage = Folder.at(config.storage_path or os.path.abspath(DEFAULT_STORAGE))
        super().__init__(name, storage / name, device, scratch)
        self.shared_folder = os.curdir  # where MLflow's own tools look
        self._keep_checkpoints = config.keep_checkpoints

    def own_checkpoint(self) -> CheckpointFile | None:
        latest = self.folder.latest_checkpoint()
        if latest is None:
            return None
        # The folder is the only record of this run, so whatever it holds counts as registered.
        return self._read_checkpoint_in(latest, own=True, registered=True)

    def report(self, report: Report) -> None:
        with self._staged_checkpoint(report) as staged:
            if staged is None:
                return
            name = checkpoint_name(report.metrics["step"], report.scored)
            self.folder.publish(f"{staged}/{FILE_NAME}", name)
            if self._keep_checkpoints:
                self.folder.keep_latest(self._keep_checkpoints)


@contextlib.contextmanager
def plain_device(config: TrainConfig, backend: str | None) -> Iterator[torch.device]:
    """Yield this rank's device. Under torchrun, set up the process group unless the caller has."""
    device = _select_device(config)
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    dist.init_process_group(backend or ("nccl" if device.type == "cuda" else "gloo"))
    yield device
    # The barrier waits for rank 0, which may still be writing. It is not in a `finally` block,
    # because after a failure the other ranks may be gone.
    dist.barrier()
    dist.destroy_process_group()


def _select_device(config: TrainConfig) -> torch.device:
    if torch.cuda.is_available() and config.use_gpu is not False:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        return device
    if config.use_gpu:
        raise ConfigError("use_gpu is set, but torch finds no CUDA device here.")
    return torch.device("cpu")
