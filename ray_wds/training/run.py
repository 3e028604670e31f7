"""The parts of one rank of a run, built from its config and restored from its checkpoint."""

import contextlib
import dataclasses
import functools
import logging
import math
import uuid
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ray_wds.base.errors import ConfigError, listed, unknown
from ray_wds.training import assembly, loaders
from ray_wds.training.callbacks import Callbacks, RunView
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.checkpointer import Checkpointer, Content, RunState
from ray_wds.training.config_record import plain_values
from ray_wds.training.errors import CheckpointError
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Metrics
from ray_wds.training.losses import hugging_face_parts
from ray_wds.training.meter import Meter
from ray_wds.training.train_config import TrainConfig, own_parts, set_of_metric, validation_sets
from ray_wds.training.trained import record_of
from ray_wds.training.transforms import declared_normalising, transform_for
from ray_wds.training.validation import Validation, ValidationSet, find_metrics
from ray_wds.training.weights import Ema, Frozen, Weights, fill_in, start_from

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class RunProgress:
    """The run's counters. With the config, they are all the state that the schedule has."""

    global_batch: int
    batch_keys: list[int | None]  # the config's values that `global_batch` came from
    step: int = 0
    samples_seen: int = 0
    lr: float = 0.0  # of the latest step
    iteration: int = 0  # scheduled validations, which Tune's schedulers count
    scores: dict[str, Any] = field(default_factory=dict)  # of the latest validation
    scored_step: int = 0
    owes_validation: bool = False  # whether SIGTERM cut this step's scheduled validation short
    last_callback_step: int = -1  # the latest whose validation the callbacks and `Best` have seen
    was_stopped: bool = False  # by a callback
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_scored(self) -> bool:
        """Whether `scores` describes the weights of this very step."""
        return self.scored_step == self.step

    @property
    def needs_early_validation(self) -> bool:
        """Until its first scheduled validation, a trial is scored each time its steps double."""
        return not self.scores or (self.iteration == 0 and self.step >= 2 * self.scored_step)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The global batch stays what it was at any world size, unless the config changes it."""
        if state["batch_keys"] != self.batch_keys:
            state = state | {"global_batch": self.global_batch, "batch_keys": self.batch_keys}
        vars(self).update(state)


class Run:
    """Making one resumes the run, if it has a checkpoint: `state.add` restores what it is given.

    Attributes:
        host_has_result: Whether the checkpoint that it resumes from has been reported.
    """

    def __init__(
        self, config: TrainConfig, host: Host, checkpointer: Checkpointer, group: Group
    ) -> None:
        self._config, self._group = config, group
        strategy = assembly.new_strategy(config, group)
        file = own = strategy.read(checkpointer.latest)
        self.has_own_checkpoint = own is not None
        self.host_has_result = own is not None and group.from_first(
            lambda: host.has_reported(own.origin)
        )
        first = None  # the weights that a new run starts from, or that a checkpoint has left out
        if file is None and config.resume_from:
            file = strategy.read(lambda: checkpointer.read(config.resume_from))
        if config.init_from and (file is None or file.part("frozen")):
            first = strategy.read(lambda: checkpointer.read(config.init_from))
        self.state = state = RunState(file, group, strategy.is_sharded)
        saved_best = file.parts().get("best", {}) if file else {}
        best = assembly.new_best(config, saved_best)

        progress = RunProgress(
            global_batch=loaders.first_global_batch(config, group.size),
            batch_keys=loaders.batch_keys(config),
        )
        new_id = progress.run_id
        self.progress = state.add("progress", progress)
        if own is None:  # It may continue another run, but is not that run.
            progress.run_id, progress.was_stopped = new_id, False

        model = self._new_model([each for each in (file, first) if each])
        transform = transform_for(config, True, self._normalising)
        loader = loaders.train_loader(config, group, progress.global_batch, transform)
        self.loader = state.add("loader", loader)
        up_to = "up to " if loader.source.shard_list.has_buckets else ""
        group.say(
            f"Training on {group.describe()}, in global batches of {up_to}"
            f"{loader.global_batch_size:,}, with {loader.samples_per_epoch:,} samples an epoch "
            f"from {loaders.describe_data(config)}."
        )
        self._about_data = group.from_first(lambda: loaders.about_data(config, loader.source))

        self.learner = learner = assembly.new_learner(config, model, strategy, group, loader)
        model, loss = learner.model, learner.objective.loss
        if first is not None:
            start_from(first, model)
            with contextlib.suppress(CheckpointError):  # a loss for other classes starts fresh
                loss.load_state_dict(first.part("loss"))
        self._frozen = None if config.save_frozen else Frozen(model)
        if file is not None:
            fill_in(file, model)
        state.add("model", Weights(model))
        state.add("loss", loss, optional=True)
        state.add("optimizer", learner.optimizer)
        state.add("scaler", learner.scaler)
        self.ema = None
        if config.ema_decay:
            self.ema = state.add("ema", Ema(model, config.ema_decay), optional=True)
        assembly.compile_if_asked(config, model)
        self.lr_schedule = assembly.new_schedule(config, loader, learner.optimizer.peak_lr)

        sets = [self._new_set(name, each) for name, each in validation_sets(config).items()]
        self.validation = Validation(sets, self.ema, strategy) if sets else None
        if config.val_every_steps and sets:
            loader.leave_room_for(max((each.loader for each in sets), key=len))
        now, then = plain_values(config), state.take_saved("config")
        if any(then.get(key, now[key]) != now[key] for key in ("val_shards", "val_select")):
            progress.scored_step = 0  # so a finished run validates on what it is given
        if self.validation and best.metric and not best.metric.startswith("train_"):
            its_set, _ = set_of_metric(config, best.metric)
            best.data = group.from_first(functools.partial(self.validation.describe, its_set))
            counts_tokens = config.compute_loss and hugging_face_parts(model)
            if counts_tokens and saved_best.get("ignores_tokens"):
                saved_best.clear()  # Its loss is now a mean over tokens, and was over samples.
        self.best = state.add("best", best, optional=True)
        view = RunView(model, learner.optimizer.inner, group.rank)
        callbacks = Callbacks(config.callbacks, view, group, strategy.gathered_on_call)
        self.callbacks = state.add("callbacks", callbacks, optional=True)
        drawn = progress.samples_seen * loader.source.shard_list.samples_per_item  # unless stored
        self.meter = state.add("meter", Meter(group, round(drawn)))
        self.metrics: Metrics = state.take_saved("metrics")
        state.drop_the_rest()

        if best.metric:
            group.say(f"The best checkpoint is that with the {best.end} {best.metric}.")
        if file is not None:
            group.say(f"Resuming from {file.origin}, at step {progress.step:,}.")

    def snapshot(self) -> Content:
        """Return a checkpoint's content on rank 0, with the entries that only describe the run."""
        data = self._about_data | record_of(self._config) | {"normalising": self._normalising}
        record = {"metrics": self.metrics, "config": plain_values(self._config), "data": data}
        return self.state.snapshot(record, self._frozen.unchanged() if self._frozen else {})

    def mistake(self) -> ConfigError | None:
        """Return why the run cannot be doing what was meant, to raise once this step is stored."""
        if self.best.metric not in (None, *self.metrics):
            error = unknown("best_metric", self.best.metric, self.metrics)
            return ConfigError(f"{error} This step has a checkpoint, so correct it and run again.")
        unfrozen = self._group.from_first(self.learner.unfrozen)
        if unfrozen:
            return ConfigError(
                f"{listed(unfrozen)} now require gradients, but neither the optimizer nor DDP has "
                "them. To train more layers, start another run with init_from."
            )
        if self.loader.batch_info.is_last and math.isnan(self.metrics["train_loss"]):
            log.warning("Nothing counted in this epoch: all targets were ignored or skipped.")
        return None

    def close(self) -> None:
        self.loader.close()
        for each in self.validation.sets if self.validation else ():
            each.loader.close()

    def _new_model(self, files: list[CheckpointFile]) -> nn.Module:
        """Build the model, and note how the inputs of its first weights were normalised."""
        config, group = self._config, self._group
        model = assembly.new_model(config, group, files)
        self._normalising = group.from_first(
            lambda: files[0].normalising() if files else declared_normalising(config, model)
        )
        if self._normalising:
            group.say(f"The weights expect the normalising {self._normalising}.")
        return model

    def _new_set(self, name: str, config: TrainConfig) -> ValidationSet:
        """`config` is the set's own."""
        group, own = self._group, own_parts(self._config, name)
        source = loaders.source_for(config, train=False, beside=self.loader.source)
        if config.val_split and self.progress.step:  # the loader's state was of these shards too
            source.shard_list.vouch()
        transform = transform_for(config, False, self._normalising)
        size = self.progress.global_batch
        if own.get("batch_size"):
            size = loaders.first_global_batch(config, group.size)
        return ValidationSet(
            name=name,
            is_pooled=not own,
            model=self.learner.model,
            objective=assembly.objective_for_set(config, own, self.learner.objective, group),
            loader=loaders.val_loader(config, source, group, size, transform=transform),
            metrics=find_metrics(config.metrics),
            group=group,
            seed=config.seed,
        )
