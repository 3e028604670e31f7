"""`ElasticScheduler`: shares out the workers that a sweep's ended trials have left free.

It only decides how many each trial may have. The trial adds them itself (`tune_growth.py`) and is
never paused: Tune's own resizing would start all of its processes anew while nothing trains.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_count, as_number
from ray_wds.launch import ray_private
from ray_wds.launch.tune_growth import grants

_EVERY_S = 0.5
_SETTLING_S = 3  # after a grant, until Ray counts its resources as taken
_LONGEST_WAIT_S = 10  # A trial that has waited so long gets back what others were granted.


@dataclass
class _Claim:
    """What a running trial could do with more workers."""

    workers: int  # that it has or was granted
    most: int
    batch: float  # over all ranks
    work_s: float  # what is left, if one worker did it all

    def seconds_left(self, workers: int) -> float:
        """A step takes as long as the rank with the most samples."""
        return self.work_s * math.ceil(self.batch / workers) / self.batch

    def next_size(self, free: int) -> int | None:
        """Return the fewest workers with which a step would be shorter."""
        sizes = range(self.workers + 1, min(self.most, self.workers + free) + 1)
        now = self.seconds_left(self.workers)
        return next((size for size in sizes if self.seconds_left(size) < now), None)


class ElasticScheduler(TrialScheduler):
    """A Tune scheduler that gives idle workers to the trials that are still running.

        scheduler = ElasticScheduler(ASHAScheduler(), max_workers=8)

    The trainable must be a `DistributedTrainableCreator`'s. A trial grows once no other is waiting,
    by going on from its latest checkpoint. `train_loop` keeps its global batches, and so its scores
    to rounding, but BatchNorm and dropout depend on the world size. Results tell the `workers`.

    Args:
        scheduler: Decides all else. Without one, every trial runs to its end.
        max_workers: The most for one trial. Each rank also keeps two samples a forward pass.
        least_gain_s: A trial grows only if that would end it sooner by so many seconds.
    """

    __module__ = "ray_wds"  # which is what pickles name

    def __init__(
        self, scheduler: Any = None, *, max_workers: int, least_gain_s: float = 10
    ) -> None:
        super().__init__()
        self.scheduler = scheduler or FIFOScheduler()
        if not isinstance(self.scheduler, TrialScheduler):
            raise ConfigError(f"scheduler must be one of Tune's, not {scheduler!r}.")
        self.max_workers = as_count("max_workers", max_workers)
        self.least_gain_s = as_number("least_gain_s", least_gain_s)
        self._granted: dict[str, int] = {}  # by trial
        self._next_look, self._waiting_since = 0.0, math.inf

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scheduler", "max_workers", "least_gain_s")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ElasticScheduler.__init__(self, **state)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """Tune calls this also when it retries or restores a trial, which then begins small."""
        reserved = trial.placement_group_factory
        if not reserved.head_bundle_is_empty:
            raise ConfigError("ElasticScheduler needs a trainable of DistributedTrainableCreator.")
        labels = ray_private.labels_of(reserved)
        if reserved.strategy.startswith("STRICT") or any(each != labels[0] for each in labels):
            raise ConfigError(
                "ElasticScheduler adds workers wherever there is room, so it does not go with a "
                "strict placement_strategy, or with a label_selector for each worker."
            )
        if len(reserved.bundles) > self.max_workers:
            raise ConfigError(
                f"max_workers is {self.max_workers}, but a trial has {len(reserved.bundles)}."
            )
        self._grant(trial, len(reserved.bundles))
        self.scheduler.on_trial_add(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Tune asks this in each turn of its loop."""
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + _EVERY_S
            trials = [
                trial for trial in tune_controller.get_live_trials() if not trial.is_finished()
            ]
            running = [trial for trial in trials if trial.status == "RUNNING"]
            is_waiting = len(running) < len(trials)
            self._waiting_since = min(self._waiting_since, now) if is_waiting else math.inf
            for trial in running if now - self._waiting_since > _LONGEST_WAIT_S else ():
                self._grant(trial, len(trial.placement_group_factory.bundles))
            search, drawn = tune_controller.search_alg, len(tune_controller.get_trials())
            if not is_waiting and (search.is_finished() or drawn >= search.total_samples):
                self._share_out(running)
        return self.scheduler.choose_trial_to_run(tune_controller)

    def _share_out(self, running: list[Any]) -> None:
        """Give each free worker to the trial that would end last, while that one can use more."""
        reported = {
            trial: self._claim_of(trial) for trial in running if "workers" in trial.last_result
        }
        if not reported:
            return
        longest = max(reported.values(), key=lambda claim: claim.work_s)
        claims = {  # One that has yet to report has its share held for it.
            trial: reported.get(trial) or replace(longest, workers=self._granted[trial.trial_id])
            for trial in running
        }
        free, growing = ray.available_resources(), list(claims)
        while growing:
            trial = max(growing, key=lambda t: claims[t].seconds_left(claims[t].workers))
            claim, bundle = claims[trial], trial.placement_group_factory.bundles[0]
            size = claim.next_size(
                min(int(free.get(n, 0) / each + 1e-6) for n, each in bundle.items())
            )
            if size is None:
                growing.remove(trial)
                continue
            for name, each in bundle.items():
                free[name] -= each * (size - claim.workers)
            claim.workers = size
        for trial, claim in reported.items():
            before = self._granted[trial.trial_id]
            gain_s = claim.seconds_left(before) - claim.seconds_left(claim.workers)
            if claim.workers > before and gain_s >= self.least_gain_s:
                self._grant(trial, claim.workers)
                self._next_look += _SETTLING_S

    def _claim_of(self, trial: Any) -> _Claim:
        """Another function than `train_loop` tells nothing, and is taken to gain from any."""
        result = trial.last_result
        most = min(self.max_workers, result.get("most_workers", self.max_workers))
        claim = _Claim(self._granted[trial.trial_id], most, result.get("global_batch", 1e9), 1.0)
        left_s = result.get("seconds_left", 1e9) - (time.time() - result["timestamp"])
        claim.work_s = max(0.0, left_s) / claim.seconds_left(result["workers"])
        return claim

    def _grant(self, trial: Any, workers: int) -> None:
        self._granted[trial.trial_id] = workers
        grants().put(trial.trial_id, b"%d" % workers)

    # The rest is the other scheduler's.

    @property
    def metric(self) -> Any:
        return self.scheduler.metric

    @property
    def supports_buffered_results(self) -> bool:
        return bool(self.scheduler.supports_buffered_results)

    def set_search_properties(self, metric: Any, mode: Any, **spec: Any) -> bool:
        return bool(self.scheduler.set_search_properties(metric, mode, **spec))

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Any) -> Any:
        return self.scheduler.on_trial_result(tune_controller, trial, result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: Any) -> None:
        grants().delete(trial.trial_id)
        self.scheduler.on_trial_complete(tune_controller, trial, result)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        grants().delete(trial.trial_id)
        self.scheduler.on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        grants().delete(trial.trial_id)
        self.scheduler.on_trial_remove(tune_controller, trial)

    def debug_string(self) -> str:
        return f"Trials may grow to {self.max_workers} workers. {self.scheduler.debug_string()}"
