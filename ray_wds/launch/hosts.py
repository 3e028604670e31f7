"""The host and the checkpointer for wherever the loop runs: without Ray, or under Ray Train."""

import contextlib
import os
from collections.abc import Iterator

import torch

from ray_wds.base.scratch import Scratch
from ray_wds.launch import reporting
from ray_wds.launch.claim import Lease, claimed
from ray_wds.launch.names import DEFAULT_STORAGE, new_run_name
from ray_wds.training.checkpoint import FILE_NAME
from ray_wds.training.checkpointer import Checkpointer
from ray_wds.training.errors import CheckpointError
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Result
from ray_wds.training.storage_path import StoragePath, checkpoint_name
from ray_wds.training.train_config import TrainConfig


@contextlib.contextmanager
def open_host(config: TrainConfig, device: torch.device) -> Iterator[tuple[Host, Checkpointer]]:
    """Get the run's folder ready, before anything is read from it. Every rank calls this."""
    with Scratch.new(reporting.trial_scratch()) as scratch, contextlib.ExitStack() as held:
        if reporting.is_distributed_trainable():
            from ray_wds.launch.trial_host import open_trial

            yield open_trial(config, device, scratch)
        elif reporting.in_ray_worker():
            yield _open_train_run(device, scratch)
        else:
            name = config.name or new_run_name("train")
            folder = StoragePath.at(config.storage_path or os.path.abspath(DEFAULT_STORAGE)) / name
            host = Host(device, name, shared_folder=os.curdir)  # where MLflow's own tools look
            checkpointer = PlainCheckpointer(folder, host, scratch, config.keep_checkpoints)
            Group(device).from_first(lambda: checkpointer.claim(held))
            yield host, checkpointer


class PlainCheckpointer(Checkpointer):
    """The checkpointer of a run without Ray, which holds its name and prunes its folder itself."""

    def __init__(self, folder: StoragePath, host: Host, scratch: str, keep: int | None) -> None:
        super().__init__(folder, host, scratch)
        self._keep = keep
        self._lease: Lease | None = None
        self._why_unwritable: CheckpointError | None = None

    def claim(self, until: contextlib.ExitStack) -> None:
        try:
            self._lease = until.enter_context(claimed(self.folder))
        except CheckpointError as error:  # A run that has finished can do without writing.
            self._why_unwritable = error

    def check_writable(self) -> None:
        if self._why_unwritable is not None:
            raise self._why_unwritable
        if self._lease is None:  # Writing a lease has shown it already.
            super().check_writable()

    def _publish(self, file: str, name: str, result: Result) -> None:
        if self._lease is not None:
            self._lease.check()
        super()._publish(file, name, result)
        if self._keep:
            for old in list(self.folder.checkpoints())[self._keep :]:
                old.remove()


class TrainHost(Host):
    """The host under Ray Train, which hears of a checkpoint once it is stored.

    Ray's own copy could leave half a file, and after a SIGTERM its processes may be gone. So the
    folder, and not Ray, says which checkpoint is the latest.
    """

    _last_preemption_info: object = None

    def report(self, result: Result, checkpoint: StoragePath | None) -> None:
        import ray.train

        from ray_wds.launch.ray_private import report_without_barrier

        stored = checkpoint and ray.train.Checkpoint(checkpoint.path, checkpoint.filesystem)
        # Stale scores are left out, so that this checkpoint cannot be taken for the best.
        with report_without_barrier():
            ray.train.report(
                result.metrics,
                checkpoint=stored,
                checkpoint_dir_name=checkpoint_name(result.metrics["step"], result.scored),
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            )

    def has_reported(self, origin: str) -> bool:
        """Ray does not know of a checkpoint that was written without Ray, or just before a kill."""
        import ray.train

        known = ray.train.get_checkpoint()
        return known is not None and str(StoragePath.at(known) / FILE_NAME) == origin

    def wants_checkpoint(self) -> bool:
        from ray_wds.launch.ray_private import preemption_info

        earlier, self._last_preemption_info = self._last_preemption_info, preemption_info()
        return self._last_preemption_info not in (None, earlier)


def _open_train_run(device: torch.device, scratch: str) -> tuple[Host, Checkpointer]:
    import ray.train

    from ray_wds.launch.ray_private import ClusterTable
    from ray_wds.source import over_cluster

    over_cluster.share_through(ClusterTable())  # a sweep's trial may fit a TorchTrainer
    context = ray.train.get_context()
    storage = context.get_storage()
    folder = StoragePath(storage.storage_filesystem, storage.experiment_fs_path)
    host = TrainHost(device, context.get_experiment_name())
    return host, Checkpointer(folder, host, scratch)
