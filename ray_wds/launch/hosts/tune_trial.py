"""The host for a Tune trial's worker."""

import ray.train
import ray.train.torch

from ray_wds.launch.hosts.folder_host import FolderHost
from ray_wds.launch.hosts.folders import Folder
from ray_wds.launch.tune.session import current_session
from ray_wds.training.host import Report
from ray_wds.training.state.checkpoint import CheckpointFile


class TrialHost(FolderHost):
    """The host under the Tune adapter. Tune stores the checkpoints and picks the one to resume."""

    ranks_trials = True

    def __init__(self, scratch: str) -> None:
        self._session = current_session()
        trial = self._session.trial
        folder = Folder(trial.storage.storage_filesystem, trial.storage.trial_fs_path)
        super().__init__(trial.name, folder, ray.train.torch.get_device(), scratch)
        # PBT may give this trial another's checkpoint, but its trackers must keep their own run.
        self.run_id = trial.id

    def own_checkpoint(self) -> CheckpointFile | None:
        restored = self._session.checkpoint
        if restored is None:
            return None
        return self._read_checkpoint_in(Folder.at(restored), own=True, registered=False)

    def report(self, report: Report) -> None:
        # Only validations count as iterations, so that mid-epoch checkpoints do not use up the
        # budget that a scheduler gives the trial.
        metrics = report.metrics | report.stale | {"training_iteration": report.iteration}
        with self._staged_checkpoint(report) as staged:
            checkpoint = ray.train.Checkpoint.from_directory(staged) if staged else None
            self._session.report(metrics, checkpoint, stale=tuple(report.stale))
