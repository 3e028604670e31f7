"""A trial's own process: passes its workers' reports to Tune, and Tune's decisions back."""

import contextlib
import logging
import math
import os
import posixpath
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow.fs as pafs
import ray
from ray import cloudpickle, tune

from ray_wds.base.environment import environment
from ray_wds.launch.ray_private import UnsupportedRay
from ray_wds.launch.tune_group import WorkerGroup
from ray_wds.launch.tune_growth import Growth, grants
from ray_wds.launch.tune_session import Event, TrialInfo
from ray_wds.launch.tune_worker import TrialSpec
from ray_wds.training.errors import CheckpointError

log = logging.getLogger(__name__)

_CLEANUP_TIMEOUT_S = 45
_TUNE_CHECKPOINT = re.compile(r"checkpoint_\d{6}")


@dataclass
class _ProcessState:
    """What `run_trial` and `TrialMixin` share. It outlasts a trial if Tune reuses the process."""

    workers: WorkerGroup | None = None
    trial_lock: threading.Lock = field(default_factory=threading.Lock)  # held while a trial runs
    has_mixin: bool = False  # whether Tune has called `TrialMixin.step`
    iteration: int = 0  # the latest result's training_iteration
    stale: tuple[str, ...] = ()  # metrics of the latest report that do not describe its checkpoint


_process = _ProcessState()


class TrialMixin:
    """Extends the Trainable that Tune builds around `run_trial`."""

    iteration: int  # The Trainable provides this.

    def step(self) -> dict[str, Any]:
        _process.has_mixin = True
        result: Any = super().step()  # type: ignore[misc]
        _process.iteration = result.get("training_iteration", self.iteration + 1)
        return result

    def save(self, *arguments: Any, **options: Any) -> Any:
        """Replace stale scores by NaN in a checkpoint's metrics, so that it cannot be the best.

        The trial's result keeps those scores, so schedulers can still compare the trial.
        """
        saved = super().save(*arguments, **options)  # type: ignore[misc]
        saved.metrics.update(dict.fromkeys(_process.stale, math.nan))
        return saved

    def restore(self, saved: Any) -> None:
        """Take a later checkpoint if the one that Tune remembers has been pruned since."""
        if getattr(saved, "checkpoint", None) is not None:
            saved.checkpoint = _itself_or_successor(saved.checkpoint)
        super().restore(saved)  # type: ignore[misc]

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Give the workers time to stop. Tune would wait two seconds, then fail the next trial."""
        seconds = max(_CLEANUP_TIMEOUT_S, int(os.environ.get("TUNE_FUNCTION_THREAD_TIMEOUT_S", 0)))
        with environment(TUNE_FUNCTION_THREAD_TIMEOUT_S=str(seconds)):
            return bool(super().reset_config(new_config))  # type: ignore[misc]

    def cleanup(self) -> None:
        """Shut the workers down before returning, since Tune kills this process next."""
        try:
            super().cleanup()  # type: ignore[misc]
        finally:
            if _process.trial_lock.acquire(timeout=_CLEANUP_TIMEOUT_S):
                _shut_down_workers()
                _process.trial_lock.release()


def run_trial(
    function: bytes, config: dict[str, Any], backend: str | None, timeout_s: float
) -> None:
    """Run the pickled function on the trial's workers, and keep them for the next if possible."""
    if not _process.has_mixin:
        raise UnsupportedRay("did not build this trial from the trainable's mixins")
    with _process.trial_lock:
        workers, trial = _workers_for_this_trial(), _trial_info()
        pickled, ended_cleanly = cloudpickle.dumps(config), False
        growth = Growth(trial.id, trial.resources, workers, pickled) if trial.is_elastic else None

        def start() -> list[Event]:
            spec = TrialSpec(
                function=function,
                config=pickled,
                backend=workers.backend(backend),
                timeout_s=timeout_s,
                rendezvous=workers.prepare(_trial_info(), tune.get_checkpoint(), timeout_s),
            )
            return workers.start(spec)

        try:
            with growth.following_the_grant() if growth else contextlib.nullcontext():
                while not _relay_events(workers, start(), growth):
                    if not workers.finish():
                        raise RuntimeError(
                            "The function did not end in time for the trial to grow."
                        )
                    workers.arrange(growth.wanted if growth else [])
            ended_cleanly = True
        except SystemExit:
            # Tune raises this in `tune.report` to stop or pause the trial. Every rank is then
            # waiting in its own report, where it can be stopped safely.
            ended_cleanly = True
            raise
        finally:
            reusable = ended_cleanly and workers.finish()
            if not reusable:
                _shut_down_workers()
            elif workers.extras:
                workers.arrange([])


def _relay_events(workers: WorkerGroup, events: list[Event], growth: Growth | None) -> bool:
    """Answer the ranks' reports, barriers and broadcasts until their function returns.

    Return False instead at a checkpoint from which the trial is to go on with other workers.
    """
    last_metrics: dict[str, Any] = {}
    while events[0].kind != "return":
        event = events[0]  # Every rank's event is of the same kind, and rank 0's value counts.
        if event.kind == "report":
            last_metrics = event.value | ({"workers": len(workers)} if growth else {})
            reply = _report(last_metrics, workers.merged_checkpoint(events), event.stale)
            if (
                reply is not None
                and growth
                and growth.is_due
                and last_metrics.get("seconds_left") != 0
            ):
                return False
        else:
            reply = event.value
        events = workers.resume(reply)
    _report_the_end(events[0].value, workers.merged_checkpoint(events), last_metrics)
    return True


def _report_the_end(
    returned: dict[str, Any], folder: str | None, last_metrics: dict[str, Any]
) -> None:
    """Report once more if the function returned new metrics or left a checkpoint unreported."""
    # Values are compared by repr, since NaN is unequal to itself and arrays compare by element.
    changed = {
        name: value
        for name, value in returned.items()
        if repr(last_metrics.get(name)) != repr(value)
    }
    if folder:
        log.warning("A checkpoint was written after the last report. It is kept, without a score.")
    if not changed and not folder:
        return
    metrics = dict(last_metrics)
    if last_metrics:  # This report amends the last one, so it is not a new iteration.
        metrics["training_iteration"] = _process.iteration
    scores = {name for name, value in last_metrics.items() if isinstance(value, float)}
    _report(metrics | changed, folder, stale=tuple(scores - changed.keys()))


def _report(metrics: dict[str, Any], folder: str | None, stale: tuple[str, ...]) -> Any:
    """Report to Tune, and return the stored checkpoint if there was one."""
    _process.stale = stale
    with _removing_a_partial_copy(tune.get_context().get_storage()):
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder) if folder else None)
    return tune.get_checkpoint() if folder else None


def _trial_info() -> TrialInfo:
    context = tune.get_context()
    return TrialInfo(
        id=context.get_trial_id(),
        name=context.get_trial_name(),
        experiment=context.get_experiment_name(),
        folder=context.get_trial_dir(),
        resources=context.get_trial_resources(),
        storage=context.get_storage(),
        is_elastic=grants().get(context.get_trial_id()) is not None,
    )


def _workers_for_this_trial() -> WorkerGroup:
    """Return the last trial's workers if they are in this placement group, or else start new ones.

    The placement group decides how many there are. The config cannot, because PBT copies configs
    between trials of different sizes.
    """
    placement_group = ray.util.get_current_placement_group()
    if _process.workers is not None and _process.workers.placement_group.id != placement_group.id:
        _shut_down_workers()
    if _process.workers is None:
        _process.workers = WorkerGroup(placement_group)
    return _process.workers


def _shut_down_workers() -> None:
    workers = _process.workers
    _process.workers = None
    if workers is not None:
        workers.shutdown()


@contextlib.contextmanager
def _removing_a_partial_copy(storage: Any) -> Iterator[None]:
    """If Tune fails to copy a reported checkpoint, remove what it has copied."""
    number_before = storage.current_checkpoint_index
    try:
        yield
    except OSError as error:
        if storage.current_checkpoint_index != number_before:
            with contextlib.suppress(OSError):
                storage.storage_filesystem.delete_dir(storage.checkpoint_fs_path)
        raise CheckpointError(f"Cannot write to {storage.trial_fs_path}: {error}") from error


def _itself_or_successor(checkpoint: Any) -> Any:
    """Return a checkpoint if it exists, or else the next one in its folder if there is one."""
    filesystem = checkpoint.filesystem
    if filesystem.get_file_info(checkpoint.path).type != pafs.FileType.NotFound:
        return checkpoint
    folder, name = posixpath.split(checkpoint.path)
    entries = filesystem.get_file_info(pafs.FileSelector(folder, allow_not_found=True))
    later = [
        entry.path
        for entry in entries
        if _TUNE_CHECKPOINT.fullmatch(entry.base_name) and entry.base_name > name
    ]
    if not later or not _TUNE_CHECKPOINT.fullmatch(name):
        return checkpoint
    return type(checkpoint)(min(later), filesystem)
