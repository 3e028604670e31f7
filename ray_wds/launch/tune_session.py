"""One trial as a worker's function sees it: the answers to `ray.train.*` and `tune.*` calls.

The trial's own process imports the messages here too, and must not load torch.
"""

import contextlib
import os
import queue
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ray import cloudpickle, tune
from ray.train import Checkpoint

from ray_wds.launch import reporting
from ray_wds.launch.ray_private import collectives_begun

EventKind = Literal["report", "barrier", "broadcast", "return", "error"]
STOP = object()  # the reply that ends the function where it waits
_current: "Session | None" = None


@dataclass(frozen=True)
class Event:
    """Why a worker's function has stopped: it waits for the other ranks, or it has ended."""

    kind: EventKind
    value: Any = None  # metrics, pickled data, what was returned, or a traceback
    folder: str | None = None  # a checkpoint's folder on the worker's node
    stale: tuple[str, ...] = ()  # metrics that do not describe this checkpoint
    collectives: int = 0  # how many torch collectives the worker has begun


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
    """What Tune's context says about a trial, copied for its workers, which have no context."""

    id: str
    name: str
    experiment: str
    folder: str
    resources: Any
    storage: Any
    is_elastic: bool


@dataclass(frozen=True, kw_only=True)
class Context:
    """Describes a worker and its trial, with the methods of Ray Train's context and of Tune's."""

    trial: TrialInfo
    rank: int
    nodes: list[int]  # the rank of each worker's node

    def get_world_rank(self) -> int:
        return self.rank

    def get_world_size(self) -> int:
        return len(self.nodes)

    def get_local_rank(self) -> int:
        return self.nodes[: self.rank].count(self.get_node_rank())

    def get_local_world_size(self) -> int:
        return self.nodes.count(self.get_node_rank())

    def get_node_rank(self) -> int:
        return self.nodes[self.rank]

    def get_experiment_name(self) -> str:
        """Return a name that includes the trial's ID.

        Ray's Lightning callback names its temporary folder after the experiment, and trials must
        not share that folder.
        """
        return f"{self.trial.experiment}-{self.trial.id}"

    def get_storage(self) -> Any:
        return self.trial.storage

    def get_trial_id(self) -> str:
        return self.trial.id

    def get_trial_name(self) -> str:
        return self.trial.name

    def get_trial_dir(self) -> str:
        os.makedirs(self.trial.folder, exist_ok=True)
        return self.trial.folder

    def get_trial_resources(self) -> tune.PlacementGroupFactory:
        return self.trial.resources


class Session:
    """Answers Ray Train's calls for the function that runs on one rank of a trial.

    A call that involves the other ranks puts an event in `events`, and blocks until the trial's
    process has heard from every rank and its answer arrives in `replies`.
    """

    def __init__(self, context: Context, checkpoint: Any, scratch: str) -> None:
        self._context = context
        self.trial = context.trial
        self.checkpoint = checkpoint  # the one to resume from, and later the last one reported
        self.scratch = scratch
        self.next_checkpoint_number = self.trial.storage.current_checkpoint_index + 1  # Tune's
        self.wants_checkpoint = False  # since the trial is about to grow or shrink
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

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
        options["NO_UPLOAD"] = getattr(checkpoint_upload_mode, "name", None) == "NO_UPLOAD"
        for name in (name for name, value in options.items() if value):
            raise ValueError(f"A trial cannot report with {name}: Tune stores its checkpoints.")
        if not isinstance(metrics, Mapping):
            raise TypeError(f"Report a dict of metrics, not a {type(metrics).__name__}.")
        with reporting.checkpoint_to_report(checkpoint) as attached, _as_folder(attached) as folder:
            kept_metrics = plain_metrics(metrics) if self._context.rank == 0 else {}
            stored = self._post_and_wait("report", kept_metrics, folder, stale)
            if stored is not None:
                self.checkpoint = stored
                self.next_checkpoint_number += 1
        if folder and delete_local_checkpoint_after_upload:
            shutil.rmtree(folder, ignore_errors=True)

    def barrier(self) -> None:
        self._post_and_wait("barrier")

    def broadcast_from_rank_zero(self, data: Any) -> Any:
        pickled = cloudpickle.dumps(data) if self._context.rank == 0 else None
        return cloudpickle.loads(self._post_and_wait("broadcast", pickled))

    def get_checkpoint(self) -> Checkpoint | None:
        return self.checkpoint

    def get_context(self) -> Context:
        return self._context

    def get_preemption_info(self) -> None:
        """Return None, since Tune does not pass on warnings of preemption."""

    def is_distributed(self) -> bool:
        return True

    def get_dataset_shard(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("A trial has no Ray Data shards. Read through ray_wds.Loader.")

    def get_all_reported_checkpoints(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("Only Tune's driver knows which of a trial's checkpoints remain.")

    def post(
        self,
        kind: EventKind,
        value: Any = None,
        folder: str | None = None,
        stale: tuple[str, ...] = (),
    ) -> None:
        """Send an event to the trial's process, without waiting for a reply."""
        self.events.put(Event(kind, value, folder, stale, collectives_begun()))

    def _post_and_wait(self, kind: EventKind, *details: Any) -> Any:
        self.post(kind, *details)
        reply = self.replies.get()
        if reply is STOP:
            self.replies.put(STOP)  # A `finally` block may report again, and must not block.
            raise SystemExit(0)
        return reply


def current_session() -> Session:
    """Return the session of the trial that runs on this worker."""
    assert _current is not None, "No trial runs in this process."
    return _current


def set_current_session(session: Session | None) -> None:
    """Note that a trial begins on this worker, or with None that it has ended."""
    global _current
    _current = session
    reporting.set_trial_scratch(None if session is None else session.scratch)


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Turn tensors into numbers and lists, since Tune's processes may lack a GPU or torch."""
    from ray_wds.base.tensors import map_tensors

    return map_tensors(lambda tensor: tensor.tolist(), dict(metrics))


@contextlib.contextmanager
def _as_folder(checkpoint: Any) -> Iterator[str | None]:
    """Yield the absolute path of a local folder with the checkpoint, or None without one."""
    if not checkpoint:
        yield None
        return
    with checkpoint.as_directory() as path:
        folder = os.path.abspath(path)
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"The reported checkpoint {folder} is not a directory.")
        yield folder
