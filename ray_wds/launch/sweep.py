"""Sweeps `train_loop` with Tune, for the command line.

Tune pickles the scheduler and the trials' settings into the sweep's folder. Those pickles must name
nothing in this package, so that a later release continues the sweep wherever its code has moved.
"""

import contextlib
import functools
import importlib.util
import logging
import math
import shutil
import signal
import statistics
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ray_wds.base import migrations
from ray_wds.base.environment import environment
from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_count, as_optional_count, format_size
from ray_wds.launch import jobs, ray_private, sweep_files
from ray_wds.launch.channel import Channel
from ray_wds.launch.cluster import ClusterOptions, Workers, cluster_for, quieten_worker
from ray_wds.launch.loop import train_loop
from ray_wds.launch.sweep_files import Ranking
from ray_wds.launch.sweep_resume import LENGTHS, continuing
from ray_wds.launch.sweep_space import Space, check_space, first_trial, parse_space
from ray_wds.loader.stages import cache_key_of
from ray_wds.storage.cache import Cache
from ray_wds.storage.locations import unsigned
from ray_wds.training import assembly, transforms
from ray_wds.training.errors import PreemptedError
from ray_wds.training.preflight import check_metric
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.train_config import (
    TrainConfig,
    changed,
    own_parts,
    set_of_metric,
    takes_pairs,
    top_key,
)

if TYPE_CHECKING:
    from ray_wds.launch.sweep_watcher import Overview

log = logging.getLogger(__name__)

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's banner points TensorBoard at a temporary folder.
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # See `_raising_on_ctrl_c`.
}
_SIGNS = {"min": 1, "max": -1}
_DECODED_CACHE_SHARE = 0.5  # of a node's memory, since pixels that come from a disk gain little


@dataclass(frozen=True)
class TrialResult:
    """How a trial has ended."""

    name: str
    score: float | None
    epochs: int
    workers: int | None  # at its end, if trials may grow
    values: dict[str, Any]  # of the keys that were searched
    checkpoint: str | None
    error: str | None


@dataclass(frozen=True)
class Setting:
    """The trials that differ only in their seed, the best first."""

    trials: list[TrialResult]

    @property
    def values(self) -> dict[str, Any]:
        return {key: value for key, value in self.trials[0].values.items() if key != "seed"}

    @property
    def scores(self) -> list[float]:
        return [trial.score for trial in self.trials if trial.score is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def over_seeds(trials: list[TrialResult], mode: str) -> list[Setting]:
    """Rank the settings of ranked trials by their mean. One with a seed that failed comes last."""
    groups: dict[str, list[TrialResult]] = {}
    for trial in trials:
        groups.setdefault(repr(Setting([trial]).values), []).append(trial)

    def place(setting: Setting) -> tuple[bool, float]:
        has_failed = any(trial.error or trial.score is None for trial in setting.trials)
        return has_failed, math.inf if setting.mean is None else _SIGNS[mode] * setting.mean

    return sorted(map(Setting, groups.values()), key=place)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A search over `config`. The other fields are the flags of `ray-wds tune`."""

    config: TrainConfig
    cluster: ClusterOptions
    search: tuple[str, ...]
    trials: int
    scheduler: Literal["random", "asha", "pbt"]
    grace_period: int | None
    reduction_factor: float | None
    searcher: Literal["random", "optuna"]
    max_workers: int | None
    metric: str | None
    time_budget_s: float | None

    def run(
        self, show: Callable[["Overview"], None] | None = None
    ) -> tuple[Ranking, list[TrialResult]]:
        """Run the sweep, or continue the one of this name. Return its trials, the best first.

        `show` draws the sweep while it runs. Without it, lines are logged.
        """
        config, folder = self.config, jobs.run_folder(self.config)
        location = str(config.storage_path).replace("://anonymous@", "://")
        if unsigned(location) != location:
            raise ConfigError(
                f"storage_path has a login or a signature, which Tune would store in {folder} for "
                "all who can read that. Leave it out, and put the credentials in the environment "
                "here and on each node, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        space = parse_space(self.search, config)
        check_space(config, space, self.scheduler)
        self._check_options(space)
        metric = self.metric or default_metric(config)
        check_metric(first_trial(config, space), "metric", metric)
        largest_trial = _largest_trial(config, space)
        with jobs.claimed_and_checked(largest_trial, self.cluster):
            ranking, is_new = self._begin_or_continue(folder, metric, space)
            with cluster_for(largest_trial, self.cluster, one_worker_by_default=True) as workers:
                from ray import tune

                from ray_wds.launch.sweep_watcher import Watcher

                logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
                if self.searcher == "optuna":
                    importlib.import_module("optuna").logging.set_verbosity(logging.ERROR)
                    warnings.filterwarnings("ignore", module=r"optuna|ray\.tune\.search")
                channel = Channel()
                trainable = self._trainable(workers, ranking, channel)
                if is_new:
                    tuner = self._new_tuner(trainable, folder, ranking, space)
                else:
                    tuner = tune.Tuner.restore(
                        folder.path,
                        trainable,
                        resume_errored=True,
                        storage_filesystem=folder.filesystem,
                    )
                if self.max_workers:
                    from ray_wds.launch.elastic import ElasticScheduler

                    elastic = functools.partial(ElasticScheduler, max_workers=self.max_workers)
                    ray_private.wrap_scheduler(tuner, elastic)
                watcher = Watcher(ranking, channel, show, config.log_every_s, self.time_budget_s)
                ray_private.set_callbacks(tuner, [watcher])
                lengths = {key: getattr(config, key) for key in LENGTHS if key not in space}
                with continuing(self.trials, lengths):
                    return ranking, _ranked(_fit(tuner, folder, channel), ranking)

    def _check_options(self, space: Space) -> None:
        as_count("--trials", self.trials)
        least = _largest_trial(self.config, space).num_workers or 1
        as_optional_count("--max-workers", self.max_workers, least)
        if self.scheduler != "asha" and (self.grace_period, self.reduction_factor) != (None, None):
            raise ConfigError("--grace-period and --reduction-factor need --scheduler asha.")
        as_optional_count("--grace-period", self.grace_period)
        if self.reduction_factor is not None and not self.reduction_factor > 1:
            raise ConfigError(f"--reduction-factor must be over 1, not {self.reduction_factor:g}.")
        if self.searcher == "optuna":
            has_grid = any(dimension.form == "grid" for dimension in space.values())
            if has_grid or not space or self.scheduler == "pbt":
                raise ConfigError("optuna needs a --search without grid:, and no --scheduler pbt.")
            if not importlib.util.find_spec("optuna"):
                raise ConfigError("--searcher optuna needs the extra `optuna`.")

    def _begin_or_continue(
        self, folder: StoragePath, metric: str, space: Space
    ) -> tuple[Ranking, bool]:
        """Record a new sweep's settings or check an earlier one's, and tell whether it is new."""
        options = {
            "search": self.search,
            "trials": self.trials,
            "scheduler": self.scheduler,
            "grace_period": self.grace_period,
            "reduction_factor": self.reduction_factor,
            "searcher": self.searcher,
            "metric": metric,
            "time_budget_s": self.time_budget_s,
            "max_failures": self.cluster.max_failures,
        }
        began_with = sweep_files.first_trial_config(folder)
        recorded = None if began_with is None else Ranking.read(folder)
        ranking = recorded or Ranking(metric, ranking_mode(self.config, metric), list(space))
        if began_with is None:
            assembly.new_best(self.config, {})  # This raises if best_metric has no direction.
            _check_comparable(self.config, metric, space)
            if self.trials > 1 and self.scheduler != "pbt" and _is_only_grids(space):
                log.warning(
                    "Nothing is drawn, so the same runs come %d times. Pass --trials 1.",
                    self.trials,
                )
            sweep_files.record(folder, ranking, options, self.config)
            log.info("Sweeping in %s.", folder)
        else:
            sweep_files.check_unchanged(folder, ranking, options, self.config, began_with)
            log.info("Continuing the sweep in %s.", folder)
        return ranking, began_with is None

    def _trainable(self, workers: Workers, ranking: Ranking, channel: Channel) -> Any:
        from ray import tune

        from ray_wds.launch.tune_creator import DistributedTrainableCreator

        unstored = sweep_files.split_secrets(self.config)[1]
        unstored |= migrations.keys_for_old_trials(self.config, ranking)

        # Tune continues a stored sweep only with a trainable of the same name, so keep this name.
        def trial(stored: dict[str, Any]) -> None:
            quieten_worker()
            logging.getLogger("ray_wds").setLevel(logging.WARNING)  # The command logs the scores.
            context = tune.get_context()
            is_first = context.get_world_rank() == 0
            try:
                with (
                    channel.connected(context.get_trial_id())
                    if is_first
                    else contextlib.nullcontext()
                ):
                    train_loop(unstored | stored)
            except PreemptedError:
                if not channel.is_stopping():
                    raise
                # The command ends this process. Tune must take the trial for neither done nor
                # failed.
                threading.Event().wait()

        return DistributedTrainableCreator(
            trial, workers.use_gpu, workers.count, workers.cpus_each, self.cluster.backend
        )

    def _new_tuner(
        self, trainable: Any, folder: StoragePath, ranking: Ranking, space: Space
    ) -> Any:
        from ray import tune

        config = self.config
        fixed = sweep_files.split_secrets(config)[0]
        if config.decoded_cache is None and _can_cache_pixels(config, space):
            fixed["decoded_cache"] = size = _room_for_pixels(config, self.cluster.is_local)
            log.info("The decoded cache is on, with up to %s on each node.", format_size(size))
        if self.time_budget_s:  # Tune can score or stop a trial only when it reports.
            fixed.setdefault("checkpoint_every_s", min(600, self.time_budget_s / 10))
        return tune.Tuner(
            trainable,
            param_space=fixed | {key: dimension.domain() for key, dimension in space.items()},
            tune_config=tune.TuneConfig(
                metric=ranking.metric,
                mode=ranking.mode,
                scheduler=self._new_scheduler(space),
                search_alg=self._new_searcher(),
                num_samples=self.trials,
                time_budget_s=self.time_budget_s,
                reuse_actors=True,
                trial_dirname_creator="trial_{0.trial_id}".format,
            ),
            run_config=tune.RunConfig(
                name=config.name,
                storage_path=folder.path.removesuffix(f"/{config.name}"),
                storage_filesystem=folder.filesystem,
                failure_config=tune.FailureConfig(max_failures=self.cluster.max_failures),
                checkpoint_config=tune.CheckpointConfig(
                    config.keep_checkpoints, ranking.metric, ranking.mode
                ),
                verbose=0,
            ),
        )

    def _new_scheduler(self, space: Space) -> Any:
        from ray.tune.schedulers import ASHAScheduler

        if self.scheduler != "asha":
            return _population(space) if self.scheduler == "pbt" else None
        return ASHAScheduler(
            max_t=1 << 20,  # A trial ends by itself after its epochs.
            grace_period=self.grace_period or 1,
            reduction_factor=self.reduction_factor or 2,
        )

    def _new_searcher(self) -> Any:
        from ray.tune.search import BasicVariantGenerator

        if self.searcher == "random":
            return BasicVariantGenerator(constant_grid_search=True)
        from ray.tune.search.optuna import OptunaSearch

        return OptunaSearch()


def default_metric(config: TrainConfig) -> str:
    return config.best_metric or ("val_acc" if takes_pairs(config) else "val_loss")


def ranking_mode(config: TrainConfig, metric: str) -> str:
    if metric == config.best_metric:
        return assembly.new_best(config, {}).mode
    way_out = f"Pass --best-metric {metric} with --best-mode min or max."
    return assembly.mode_for(config, metric, way_out)


def _check_comparable(config: TrainConfig, metric: str, space: Space) -> None:
    """Less label smoothing, say, gives a lower loss to a model that is no better."""
    name, bare = set_of_metric(config, metric)
    is_runs_loss = bare.endswith("_loss") and not (
        name and own_parts(config, name).get("compute_loss")
    )
    for key in space if is_runs_loss else ():
        if top_key(key) in ("loss", "loss_args", "compute_loss", "global_loss"):
            raise ConfigError(
                f"{key} changes what {metric} means, so that cannot rank the trials. Name another "
                "score with --metric, such as val_acc or one of metrics."
            )


def _is_only_grids(space: Space) -> bool:
    return all(dimension.form == "grid" for dimension in space.values())


def _largest_trial(config: TrainConfig, space: Space) -> TrainConfig:
    """Return the config with the most workers and GPUs that a trial can ask for."""
    searched = space.keys() & {"num_workers", "use_gpu"}
    largest = {key: max(space[key].values, key=lambda value: value or 0) for key in searched}
    return changed(first_trial(config, space), largest)


def _can_cache_pixels(config: TrainConfig, space: Space) -> bool:
    if space.keys() & {"decoded_cache", "transform"}:
        return False
    transform = transforms.unchecked_transform(first_trial(config, space), True, {})
    return cache_key_of(transform) is not None


def _room_for_pixels(config: TrainConfig, is_local: bool) -> int:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Resources"].get("CPU")]
    sizes = [node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes]
    if is_local:
        folder = Path(Cache(config.to_dict().get("cache_dir"), None).folder)
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        sizes.append(shutil.disk_usage(nearest).free)
    return int(_DECODED_CACHE_SHARE * min(sizes, default=0))  # A cluster may have no worker yet.


def _population(space: Space) -> Any:
    from ray import tune

    ranges = {key: dimension.values for key, dimension in space.items() if dimension.is_range}

    def clip(mutated: dict[str, Any]) -> dict[str, Any]:
        """PBT scales a value from a range even past its ends."""
        clipped = {key: min(max(mutated[key], low), high) for key, (low, high) in ranges.items()}
        return mutated | clipped

    return tune.schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={key: dimension.mutation() for key, dimension in space.items()},
        custom_explore_fn=clip,
    )


def _fit(tuner: Any, folder: StoragePath, channel: Channel) -> Any:
    with (
        channel.relaying_sigterm(folder.name, _stop_tune),
        _raising_on_ctrl_c(),
        sweep_files.keeping_state_whole(folder),
        environment(**_TUNE_ENVIRONMENT),
    ):
        return tuner.fit()


def _stop_tune(done: threading.Event, _: bool) -> None:
    """Have Tune save the sweep and stop, as soon as it has its SIGUSR1 handler for that."""
    while not callable(signal.getsignal(signal.SIGUSR1)):
        if done.wait(0.1):
            return
    signal.raise_signal(signal.SIGUSR1)


@contextlib.contextmanager
def _raising_on_ctrl_c() -> Iterator[None]:
    """On Ctrl-C, let Tune save the sweep and stop, and then raise `KeyboardInterrupt`.

    Tune's own handler also saves the sweep, but then `fit` returns as if the sweep were complete.
    """
    interrupted = False

    def stop_gracefully(*_: Any) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, previous_handler)  # A second Ctrl-C stops at once.
        if not callable(signal.getsignal(signal.SIGUSR1)):  # Tune has not begun.
            raise KeyboardInterrupt
        signal.raise_signal(signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGINT, stop_gracefully)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupted:
        raise KeyboardInterrupt


def _ranked(results: Any, ranking: Ranking) -> list[TrialResult]:
    """The best comes first, and those without a score last."""
    sign = _SIGNS[ranking.mode]
    trials = [_trial_result(result, ranking) for result in results if result.config]
    return sorted(trials, key=lambda trial: math.inf if trial.score is None else sign * trial.score)


def _trial_result(result: Any, ranking: Ranking) -> TrialResult:
    """Score a trial by its best checkpoint, so that the table and the checkpoint agree."""
    scored = [
        (metrics[ranking.metric], str(StoragePath.at(checkpoint)))
        for checkpoint, metrics in result.best_checkpoints or ()
        if math.isfinite(metrics.get(ranking.metric, math.nan))
    ]
    best = min if ranking.mode == "min" else max
    score, checkpoint = best(scored, key=lambda pair: pair[0], default=(None, None))
    return TrialResult(
        name=result.path.rpartition("trial_")[2],
        score=score,
        epochs=result.metrics.get("epoch", 0),
        workers=result.metrics.get("workers"),
        values={key: result.config.get(key) for key in ranking.searched},
        checkpoint=checkpoint,
        error=None if result.error is None else str(result.error).strip().rpartition("\n")[2],
    )
