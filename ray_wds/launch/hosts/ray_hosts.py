"""The hosts for a TorchTrainer's worker and for a Tune trial's."""

from typing import Any

import ray.train
import ray.train.torch

from ray_wds.launch.hosts.folders import Folder, checkpoint_name
from ray_wds.launch.hosts.plain import FolderHost
from ray_wds.launch.tune.session import Session
from ray_wds.training.host import Report
from ray_wds.training.state.checkpoint import FILE_NAME, CheckpointFile


class TrainHost(FolderHost):
    def __init__(self, scratch: str) -> None:
        context = ray.train.get_context()
        storage = context.get_storage()
        folder = Folder(storage.storage_filesystem, storage.experiment_fs_path)
        super().__init__(
            context.get_experiment_name(), folder, ray.train.torch.get_device(), scratch
        )
        self._warning: Any = None

    def own_checkpoint(self) -> CheckpointFile | None:
        # Ray may not know the folder's latest: written without Ray, or just before a kill.
        latest, registered = self.folder.latest_checkpoint(), ray.train.get_checkpoint()
        if latest is None:
            return None
        return self._stored(latest, True, registered is not None and registered.path == latest.path)

    def report(self, report: Report) -> None:
        def publish(checkpoint: ray.train.Checkpoint, name: str) -> ray.train.Checkpoint:
            # Ray's own copy could leave half a file, which would look like the latest checkpoint.
            folder = self.folder.publish(f"{checkpoint.path}/{FILE_NAME}", name)
            return ray.train.Checkpoint(folder.path, folder.filesystem)

        # Stale scores are left out, so that this checkpoint cannot be taken for the best.
        with self._written(report) as local:
            ray.train.report(
                report.metrics,
                checkpoint=ray.train.Checkpoint.from_directory(local) if local else None,
                checkpoint_dir_name=checkpoint_name(report.metrics["step"], report.scored),
                checkpoint_upload_fn=publish,
            )

    def preemption_is_near(self) -> bool:
        if not hasattr(ray.train, "get_preemption_info"):
            return False
        earlier, self._warning = self._warning, ray.train.get_preemption_info()
        return self._warning is not None and self._warning != earlier


class TrialHost(FolderHost):
    ranks_trials = True

    def __init__(self, session: Session, scratch: str) -> None:
        trial = session.trial
        folder = Folder(trial.storage.storage_filesystem, trial.storage.trial_fs_path)
        super().__init__(trial.name, folder, ray.train.torch.get_device(), scratch)
        self.run_id = trial.id  # PBT hands a trial another's checkpoint, but not its curves
        self._session = session

    def own_checkpoint(self) -> CheckpointFile | None:
        restored = self._session.checkpoint
        return self._stored(Folder.at(restored), own=True) if restored else None

    def report(self, report: Report) -> None:
        # Counting only validations keeps mid-epoch checkpoints from using up a trial's budget.
        metrics = report.metrics | report.stale | {"training_iteration": report.iteration}
        with self._written(report) as local:
            checkpoint = ray.train.Checkpoint.from_directory(local) if local else None
            self._session.report(metrics, checkpoint, stale=tuple(report.stale))
