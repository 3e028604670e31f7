"""Sweeps `train_loop` with Tune, for the command line."""

import contextlib
import dataclasses
import logging
import math
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ray_wds.base.environment import environment
from ray_wds.base.errors import ConfigError, unknown
from ray_wds.launch.driver.cluster import cluster_for
from ray_wds.launch.driver.cluster_options import ClusterOptions
from ray_wds.launch.driver.jobs import check_checkpoints, quiet_train_loop
from ray_wds.launch.driver.search_space import Dimension, parse_space
from ray_wds.launch.hosts.folders import Folder
from ray_wds.training.config import TrainConfig
from ray_wds.training.preflight import check_names

log = logging.getLogger(__name__)

_METRICS = ("val_acc", "val_loss", "train_acc", "train_loss", "samples_per_s")
# These may hold credentials, and Tune writes a trial's config to storage.
_LOCATIONS = ("train_shards", "val_shards", "counts", "resume_from", "init_from", "storage_path")
_MUTABLE = ("lr", "momentum", "weight_decay", "batch_size", "global_batch_size", "clip_grad")


@dataclass(frozen=True)
class Ranked:
    name: str
    score: float | None
    epochs: int
    values: dict[str, Any]
    checkpoint: str | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Sweep:
    config: TrainConfig
    search: tuple[str, ...]
    trials: int
    scheduler: Literal["random", "asha", "pbt"]
    metric: str
    time_budget_s: float | None
    cluster: ClusterOptions

    @property
    def mode(self) -> str:
        return "min" if self.metric.endswith("loss") else "max"

    def run(self) -> list[Ranked]:
        """Run the sweep, or continue the one of this name. Return its trials, the best first."""
        config, space = self.config, self._checked_space()
        folder = Folder.at(config.storage_path) / str(config.name)
        check_checkpoints(config, folder)
        largest = {key: max(space[key].values) for key in space.keys() & {"num_workers", "use_gpu"}}
        os.environ.setdefault("TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S", "0")
        with cluster_for(dataclasses.replace(config, **largest), self.cluster, True) as workers:
            from ray import tune

            from ray_wds.launch.tune.creator import DistributedTrainableCreator

            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
            trainable = DistributedTrainableCreator(
                _trial_loop({k: v for k, v in config.to_dict().items() if k in _LOCATIONS}),
                workers.use_gpu,
                workers.count,
                workers.cpus_each,
                self.cluster.backend,
            )
            if tune.Tuner.can_restore(folder.path, folder.filesystem):
                log.info("Continuing the sweep in %s, with the settings it began with.", folder)
                tuner = tune.Tuner.restore(
                    folder.path,
                    trainable,
                    resume_errored=True,
                    storage_filesystem=folder.filesystem,
                )
            else:
                log.info("Sweeping in %s.", folder)
                tuner = self._new_tuner(trainable, space, folder)
            # Tune's own banner points TensorBoard at a temporary folder.
            with _passing_on_ctrl_c(), environment(RAY_AIR_NEW_OUTPUT="0"):
                results = tuner.fit()
            ranked = [self._rank(result, space) for result in results if result.config]
        sign = 1 if self.mode == "min" else -1
        return sorted(ranked, key=lambda row: math.inf if row.score is None else sign * row.score)

    def _checked_space(self) -> dict[str, Dimension]:
        space = parse_space(self.search, self.config)
        for key, dimension in space.items():
            for value in dimension.values:
                check_names(dataclasses.replace(self.config, **{key: value}))
        if self.metric not in _METRICS:
            raise unknown("metric", self.metric, _METRICS)
        if self.metric.startswith("val_") and not self.config.val_shards:
            raise ConfigError(f"Ranking by {self.metric} needs --val-shards.")
        fixed = sorted(space.keys() - _MUTABLE)
        if self.scheduler == "pbt" and (fixed or not space):
            raise ConfigError(f"PBT searches only over {', '.join(_MUTABLE)}; give at least one.")
        return space

    def _new_tuner(self, trainable: Any, space: dict[str, Dimension], folder: Folder) -> Any:
        from ray import tune

        config, scheduler = self.config, None
        if self.scheduler == "asha":  # a trial ends by itself, so max_t only bounds the rungs
            scheduler = tune.schedulers.ASHAScheduler(max_t=1 << 20, reduction_factor=2)
        elif self.scheduler == "pbt":
            scheduler = tune.schedulers.PopulationBasedTraining(
                "training_iteration",
                perturbation_interval=1,
                hyperparam_mutations={key: each.mutation() for key, each in space.items()},
                custom_explore_fn=lambda new: new | {k: d.clip(new[k]) for k, d in space.items()},
            )
        fixed = {key: value for key, value in config.to_dict().items() if key not in _LOCATIONS}
        if self.time_budget_s:  # a trial is ranked, and can be stopped, only when it reports
            fixed.setdefault("checkpoint_every_s", min(600, self.time_budget_s / 10))
        return tune.Tuner(
            trainable,
            param_space=fixed | {key: dimension.domain() for key, dimension in space.items()},
            tune_config=tune.TuneConfig(
                metric=self.metric,
                mode=self.mode,
                scheduler=scheduler,
                num_samples=self.trials,
                time_budget_s=self.time_budget_s,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: f"trial_{trial.trial_id}",
            ),
            run_config=tune.RunConfig(
                name=config.name,
                storage_path=folder.path.removesuffix(f"/{config.name}"),
                storage_filesystem=folder.filesystem,
                failure_config=tune.FailureConfig(max_failures=self.cluster.max_failures),
                checkpoint_config=tune.CheckpointConfig(
                    config.keep_checkpoints, self.metric, self.mode
                ),
                callbacks=[_progress(self.metric)],
                verbose=0,
            ),
        )

    def _rank(self, result: Any, space: dict[str, Dimension]) -> Ranked:
        """Score a trial by its best checkpoint, so that the table and the checkpoint agree."""
        scored = [
            (metrics[self.metric], checkpoint)
            for checkpoint, metrics in result.best_checkpoints or ()
            if math.isfinite(metrics.get(self.metric, math.nan))
        ]
        best = min if self.mode == "min" else max
        score, checkpoint = best(scored, key=lambda pair: pair[0], default=(None, None))
        return Ranked(
            name=result.path.rpartition("trial_")[2],
            score=score,
            epochs=result.metrics.get("epoch", 0),
            values={key: result.config.get(key) for key in space},
            checkpoint=checkpoint and str(Folder.at(checkpoint)),
            error=result.error and str(result.error).strip().rpartition("\n")[2],
        )


@contextlib.contextmanager
def _passing_on_ctrl_c() -> Iterator[None]:
    """Tune answers Ctrl-C by saving the sweep and returning as if it were done."""
    pressed = []

    def stop_gracefully(*_: Any) -> None:
        pressed.append(signal.signal(signal.SIGINT, before))
        if callable(tunes := signal.getsignal(signal.SIGUSR1)):  # its other way to be stopped
            tunes(signal.SIGUSR1, None)
        else:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, stop_gracefully)
    try:
        with environment(TUNE_DISABLE_SIGINT_HANDLER="1"):
            yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed:
        raise KeyboardInterrupt


def _trial_loop(locations: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
    def trial(config: dict[str, Any]) -> None:
        logging.getLogger("ray_wds").setLevel(logging.WARNING)  # the driver tells of progress
        quiet_train_loop(locations | config)

    return trial


def _progress(metric: str) -> Any:
    from ray import tune

    shown: dict[str, tuple[int, float]] = {}

    class Progress(tune.Callback):
        def on_trial_result(
            self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
        ) -> None:
            name, score = trial.trial_id, result[metric]
            # A checkpoint between two validations repeats the earlier one's score.
            if shown.get(name) != (news := (result["training_iteration"], score)):
                shown[name] = news
                line = "trial %s  epoch %d  step %d  %s %.4f"
                log.info(line, name, result["epoch"], result["step"], metric, score)

    return Progress()
