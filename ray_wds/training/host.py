"""What runs the loop, as the loop sees it: a device, and a way to report."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ray_wds.training.storage_path import StoragePath

Metrics = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What is reported with a checkpoint."""

    metrics: Metrics
    scored: bool  # whether this very step was validated
    stale: Metrics  # if not, the scores of the last step that was
    iteration: int  # the run's scheduled validations so far
    is_best: bool = False  # whether to keep this checkpoint as the run's best too
    preempted: bool = False  # whether the run stops here, on SIGTERM
    pace: Metrics = field(default_factory=dict)  # what more workers could do for the run


@dataclass
class Host:
    """The host of a run without Ray, which has nobody to report to. `launch` has Ray's."""

    device: torch.device
    name: str  # of the run
    run_id: str | None = None  # for trackers, where a checkpoint may come from another run
    shared_folder: str | None = None  # for the trackers of several runs, if not above the run's own
    ranks_trials = False  # whether it compares runs, as Tune does, and so always needs a score

    def report(self, result: Result, checkpoint: StoragePath | None) -> None:
        """Pass on a result. Every rank does so at the same step, and rank 0 has the checkpoint."""

    def has_reported(self, origin: str) -> bool:
        """Tell whether the result of the run's own checkpoint file has been passed on."""
        return True

    def wants_checkpoint(self) -> bool:
        """Tell whether there is new cause for one, such as a warned node. Only rank 0 asks."""
        return False
