"""A trial's own process: passes its workers' reports to Tune, and Tune's decisions back."""

import logging
import math
import os
import threading
from numbers import Number
from typing import Any

import ray
from ray import cloudpickle, tune

from ray_wds.base.environment import environment
from ray_wds.launch.ray_private import UnsupportedRay
from ray_wds.launch.tune.messages import Event, Job, TrialFacts
from ray_wds.launch.tune.worker_group import Team

log = logging.getLogger(__name__)

_CLEANUP_S = 45


class _Process:
    """What outlasts a trial in this process, which Tune may reuse for the next."""

    team: Team | None = None
    in_trial = threading.Lock()
    has_mixin = False
    iteration = 0  # of the latest result
    stale: tuple[str, ...] = ()  # metrics of the latest report that do not describe its checkpoint


class TrialMixin:
    """Extends the Trainable that Tune builds around `run_trial`."""

    def step(self) -> dict[str, Any]:
        _Process.has_mixin = True
        result: Any = super().step()  # type: ignore[misc]
        _Process.iteration = result.get("training_iteration", self.iteration + 1)  # type: ignore[attr-defined]
        return result

    def save(self, *arguments: Any, **options: Any) -> Any:
        """Keep old scores off a new checkpoint. The trial is still ranked by them."""
        saved = super().save(*arguments, **options)  # type: ignore[misc]
        saved.metrics.update(dict.fromkeys(_Process.stale, math.nan))
        return saved

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Give the workers time to stop. After its own two seconds, Tune fails the next trial."""
        seconds = max(_CLEANUP_S, int(os.environ.get("TUNE_FUNCTION_THREAD_TIMEOUT_S", 0)))
        with environment(TUNE_FUNCTION_THREAD_TIMEOUT_S=str(seconds)):
            return bool(super().reset_config(new_config))  # type: ignore[misc]

    def cleanup(self) -> None:
        """Hold Tune back until the workers are gone, since it kills this process next."""
        try:
            super().cleanup()  # type: ignore[misc]
        finally:
            if _Process.in_trial.acquire(timeout=_CLEANUP_S):
                _dismiss()
                _Process.in_trial.release()


def run_trial(
    function: bytes, config: dict[str, Any], backend: str | None, timeout_s: float
) -> None:
    if not _Process.has_mixin:
        raise UnsupportedRay("did not build this trial from the trainable's mixins")
    with _Process.in_trial:
        team = _team()
        at_rest = False
        try:
            checkpoint = tune.get_checkpoint()
            job = Job(
                function=function,
                config=cloudpickle.dumps(config),
                trial=_facts(),
                checkpoint=checkpoint,
                backend=backend or ("nccl" if team.use_gpu else "gloo"),
                timeout_s=timeout_s,
                store=team.prepare(checkpoint, timeout_s),
            )
            _relay(team, team.start(job))
            at_rest = True
        except SystemExit:  # how Tune stops or pauses a function, while the ranks wait in a report
            at_rest = True
            raise
        finally:
            if not (at_rest and team.finish()):
                _dismiss()


def _relay(team: Team, events: list[Event]) -> None:
    latest: dict[str, Any] = {}
    while (first := events[0]).kind != "return":
        reply = first.value
        if first.kind == "report":
            latest = first.value
            reply = _report(latest, team.merged_checkpoint(events), first.stale)
        events = team.resume(reply)

    returned = {"_metric": first.value} if isinstance(first.value, Number) else first.value or {}
    news = {
        name: value for name, value in returned.items() if repr(latest.get(name)) != repr(value)
    }
    if folder := team.merged_checkpoint(events):
        log.warning("A checkpoint was written after the last report. It is kept, without a score.")
    if news or folder:
        scores = [name for name, value in latest.items() if isinstance(value, float)]
        same_iteration = {"training_iteration": _Process.iteration} if latest else {}
        _report(latest | same_iteration | news, folder, tuple(set(scores) - news.keys()))


def _report(metrics: dict[str, Any], folder: str | None, stale: tuple[str, ...]) -> Any:
    """Report to Tune, and return the stored checkpoint if there was one."""
    _Process.stale = stale
    tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder) if folder else None)
    return tune.get_checkpoint() if folder else None


def _facts() -> TrialFacts:
    context = tune.get_context()
    return TrialFacts(
        id=context.get_trial_id(),
        name=context.get_trial_name(),
        experiment=context.get_experiment_name(),
        folder=context.get_trial_dir(),
        resources=context.get_trial_resources(),
        storage=context.get_storage(),
    )


def _team() -> Team:
    """Return workers for this trial's reservation. PBT copies a config, so that cannot say."""
    placement_group = ray.util.get_current_placement_group()
    if _Process.team and _Process.team.placement_group.id != placement_group.id:
        _dismiss()
    _Process.team = _Process.team or Team(placement_group)
    return _Process.team


def _dismiss() -> None:
    team, _Process.team = _Process.team, None
    if team:
        team.dismiss()
