"""One trial as a worker's function sees it: the answers to `ray.train.*` and `tune.*` calls."""

import contextlib
import os
import queue
import shutil
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from ray import cloudpickle, tune
from ray.train import Checkpoint

from ray_wds.launch import reporting
from ray_wds.launch.ray_private import UnsupportedRay
from ray_wds.launch.tune.messages import Event, Seat, TrialFacts

STOP = object()
_NOT_IN_A_TRIAL = {
    "checkpoint_dir_name": "Tune names a trial's checkpoints",
    "checkpoint_upload_fn": "Tune uploads a trial's checkpoints",
    **dict.fromkeys(
        ("validation", "validate_fn", "validate_config"), "Tune runs no validation tasks"
    ),
}


class Session:
    """Each call that involves the other ranks posts an event, and waits for the trial's reply."""

    def __init__(self, seat: Seat, trial: TrialFacts, checkpoint: Any, scratch: str) -> None:
        self.trial, self.checkpoint, self.scratch = trial, checkpoint, scratch
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._seat = seat

    def report(
        self,
        metrics: Mapping[str, Any],
        checkpoint: Any = None,
        *,
        stale: tuple[str, ...] = (),
        checkpoint_upload_mode: Any = None,
        delete_local_checkpoint_after_upload: bool | None = None,
        **options: Any,
    ) -> None:
        _refuse_unsupported(checkpoint_upload_mode, options)
        if not isinstance(metrics, Mapping):
            raise TypeError(f"Report a dict of metrics, not a {type(metrics).__name__}.")
        with reporting.taking_pending(checkpoint) as checkpoint, contextlib.ExitStack() as stack:
            folder = checkpoint and os.path.abspath(stack.enter_context(checkpoint.as_directory()))
            if folder and not os.path.isdir(folder):
                raise FileNotFoundError(f"The reported checkpoint {folder} is not a directory.")
            kept = plain_metrics(metrics) if self._seat.rank == 0 else {}
            self.checkpoint = self._ask("report", kept, folder, stale) or self.checkpoint
        if folder and delete_local_checkpoint_after_upload:
            shutil.rmtree(folder, ignore_errors=True)

    def barrier(self) -> None:
        self._ask("barrier")

    def broadcast_from_rank_zero(self, data: Any) -> Any:
        pickled = cloudpickle.dumps(data) if self._seat.rank == 0 else None
        return cloudpickle.loads(self._ask("broadcast", pickled))

    def get_checkpoint(self) -> Checkpoint | None:
        return self.checkpoint

    def get_context(self) -> "Context":
        return Context(self._seat, self.trial)

    def get_preemption_info(self) -> None:
        """Tune passes on no warnings of preemption."""

    def is_distributed(self) -> bool:
        return True

    def get_dataset_shard(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("A trial has no Ray Data shards. Read through ray_wds.Loader.")

    def get_all_reported_checkpoints(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("Only Tune's driver knows which of a trial's checkpoints remain.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedRay(f"asks a trial's worker for {name}, which the adapter does not offer")

    def _ask(self, kind: Any, *details: Any) -> Any:
        self.post(kind, *details)
        if (reply := self.replies.get()) is STOP:
            self.replies.put(STOP)  # for a `finally` block that reports again
            raise SystemExit(0)
        return reply

    def post(
        self, kind: Any, value: Any = None, folder: str | None = None, stale: tuple[str, ...] = ()
    ) -> None:
        self.events.put(Event(kind, value, folder, stale, collectives_begun()))


class Context:
    """Serves as both Ray Train's context and Tune's."""

    def __init__(self, seat: Seat, trial: TrialFacts) -> None:
        self._seat, self._trial = seat, trial

    def get_world_rank(self) -> int:
        return self._seat.rank

    def get_world_size(self) -> int:
        return self._seat.world_size

    def get_local_rank(self) -> int:
        return self._seat.local_rank

    def get_local_world_size(self) -> int:
        return self._seat.local_world_size

    def get_node_rank(self) -> int:
        return self._seat.node_rank

    def get_experiment_name(self) -> str:
        """Name the trial too: Ray's Lightning callback makes its scratch folder from this."""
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


def collectives_begun() -> int:
    world: Any = dist.group.WORLD if dist.is_initialized() else None
    try:
        return int(world._get_sequence_number_for_group()) if world else 0
    except (AttributeError, RuntimeError):  # without it, only the time-out finds a stuck rank
        return 0


def plain_metrics(value: Any) -> Any:
    """Turn tensors into numbers: Tune's processes may have no GPU, and need no torch."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain_metrics(item) for key, item in value.items()}
    return [plain_metrics(item) for item in value] if isinstance(value, list) else value


def _refuse_unsupported(upload_mode: Any, options: dict[str, Any]) -> None:
    if getattr(upload_mode, "name", None) == "NO_UPLOAD":
        raise ValueError("A trial cannot report with NO_UPLOAD: Tune uploads its checkpoints.")
    for name, value in options.items():
        if value and name in _NOT_IN_A_TRIAL:
            raise ValueError(f"A trial cannot report with {name}: {_NOT_IN_A_TRIAL[name]}.")
        if value:
            raise UnsupportedRay(f"passes {name} to report, which the adapter does not know")
