"""What `ray.train.get_context` and `tune.get_context` return on a trial's worker."""

import os
from typing import Any

from ray import tune

from ray_wds.launch.tune.messages import RankInfo, TrialInfo


class Context:
    """Describes a worker and its trial, with the methods of Ray Train's context and of Tune's."""

    def __init__(self, rank_info: RankInfo, trial: TrialInfo) -> None:
        self._rank_info = rank_info
        self._trial = trial

    def get_world_rank(self) -> int:
        return self._rank_info.rank

    def get_world_size(self) -> int:
        return self._rank_info.world_size

    def get_local_rank(self) -> int:
        return self._rank_info.local_rank

    def get_local_world_size(self) -> int:
        return self._rank_info.local_world_size

    def get_node_rank(self) -> int:
        return self._rank_info.node_rank

    def get_experiment_name(self) -> str:
        """Return a name that includes the trial's ID.

        Ray's Lightning callback names its temporary folder after the experiment, and trials must
        not share that folder.
        """
        return f"{self._trial.experiment}-{self._trial.id}"

    def get_storage(self) -> Any:
        return self._trial.storage

    def get_trial_id(self) -> str:
        return self._trial.id

    def get_trial_name(self) -> str:
        return self._trial.name

    def get_trial_dir(self) -> str:
        os.makedirs(self._trial.folder, exist_ok=True)
        return self._trial.folder

    def get_trial_resources(self) -> tune.PlacementGroupFactory:
        return self._trial.resources
