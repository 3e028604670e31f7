"""The training loop: steps, validation, checkpoints, and starting again from one."""

import contextlib
import logging
import math
import uuid
from dataclasses import dataclass, field
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.training import loaders as inputs
from ray_wds.training.clock import SharedClock
from ray_wds.training.config import TrainConfig, plain_values
from ray_wds.training.errors import CheckpointError
from ray_wds.training.evaluation import evaluate
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Metrics, Report
from ray_wds.training.metrics.meter import Meter
from ray_wds.training.metrics.trackers import RunInfo, Trackers
from ray_wds.training.state import checkpoint
from ray_wds.training.state.checkpoint import CheckpointFile
from ray_wds.training.step.learner import Learner
from ray_wds.training.step.lr_schedule import lr_factor, planned_epochs

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Progress:
    """How far a run is. With the config, this is all the state that the schedule has."""

    global_batch: int
    batch_keys: list[int | None]
    step: int = 0
    samples_seen: int = 0
    lr: float = 0.0  # of the latest step
    iteration: int = 0  # scheduled validations, which Tune's schedulers count
    scores: Metrics = field(default_factory=dict)  # of the latest validation
    scored_step: int = 0
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def lacks_fair_score(self) -> bool:
        """Until its first scheduled validation, a trial is scored each time its steps double."""
        return not self.scores or (self.iteration == 0 and self.step >= 2 * self.scored_step)


class Trainer:
    def __init__(self, config: TrainConfig, host: Host) -> None:
        self.config, self.host = config, host
        self.group = group = Group(host.device)
        stored = group.from_first(self._find_checkpoint)
        saved = stored.parts() if stored else None

        keys = inputs.batch_keys(config)
        fresh = {"global_batch": inputs.first_global_batch(config, group.size), "batch_keys": keys}
        self.progress = Progress(**saved["progress"] if saved else fresh)
        if self.progress.batch_keys != keys:
            vars(self.progress).update(fresh)
        size = self.progress.global_batch
        self.loader = inputs.train_loader(config, group, size)
        self.val_loader = inputs.val_loader(config, group, size) if config.val_shards else None
        self.meter, self.trackers = Meter(group, config.loader_workers), Trackers()
        self.metrics: Metrics = {}
        self._registered = bool(stored and stored.registered)

        if stored and saved:
            self._restore(stored, saved)
        else:
            self.learner = Learner(config, group, self.loader._peek())
            if config.init_from:
                weights = group.from_first(lambda: host.read_checkpoint(config.init_from))
                checkpoint.load_weights(self.learner.model, weights)
        self.pacer = SharedClock(config, group, self.progress.step)

    @property
    def finished(self) -> bool:
        out_of_steps = self.progress.step >= (self.config.max_steps or math.inf)
        return out_of_steps or self.loader.epoch >= planned_epochs(self.config)

    def train(self) -> Metrics:
        """Train to the end, and return the last metrics."""
        if self.finished:
            self._say(
                f"This run has already finished, at step {self.progress.step:,}. "
                "Raise epochs or max_steps to continue it."
            )
            if self._registered and self.progress.scored_step == self.progress.step:
                return self.metrics
        with contextlib.ExitStack() as stack:
            for part in (self.loader, self.val_loader, self.trackers):
                if part is not None:
                    stack.callback(part.close)
            self._start_trackers()
            if self.finished:  # whoever runs the loop has yet to get the result
                self._report(validate=True)
            self.meter.restart_clock()
            while not self.finished:
                self._train_epoch()
        return self.metrics

    def _train_epoch(self) -> None:
        config, loader, progress, meter = self.config, self.loader, self.progress, self.meter
        epoch, epoch_samples = loader.epoch, loader._schedule.epoch_samples
        if loader._start.step == 0:
            meter.begin_epoch()
        skipped = loader.skipped_samples
        for batch in meter.timed(loader):
            good, planned = loader._latest
            factor = lr_factor(
                config, progress.step, progress.samples_seen, progress.global_batch, epoch_samples
            )
            self.learner.optimizer.scale_lr(factor)
            self.learner.step(progress.step, batch, good, planned, meter.tally)
            progress.step += 1
            progress.samples_seen += planned
            progress.lr = self.learner.optimizer.lr
            meter.skipped += loader.skipped_samples - skipped
            skipped = loader.skipped_samples

            self._after_step(epoch_is_over=loader.epoch != epoch)
            if self.finished:
                return

    def _after_step(self, epoch_is_over: bool) -> None:
        config, step = self.config, self.progress.step
        validate = epoch_is_over or self.finished or _is_multiple(step, config.val_every_steps)
        save = validate or _is_multiple(step, config.checkpoint_every_steps)
        if step >= self.pacer.next_step:
            due = self.pacer.meet(step, self.meter.tally.sums[:1])
            save |= self.host.preemption_is_near() or due.checkpoint
            if due.log and not save:
                self._record(self._gather(), say=True)
        if save:
            self.progress.iteration += validate
            self._report(validate)

    def _report(self, validate: bool) -> None:
        progress = self.progress
        metrics = self._gather()
        if not self.learner.is_finite():
            raise self._diverged("The weights are")
        if validate or (self.host.ranks_trials and progress.lacks_fair_score):
            progress.scores = {}
            if self.config.val_shards:
                progress.scores = evaluate(self.learner, self.val_loader, self.group)
            progress.scored_step = progress.step
        is_scored = progress.scored_step == progress.step
        self.metrics = metrics | progress.scores if is_scored else metrics
        self._record(self.metrics, say=validate)
        report = Report(
            metrics=dict(self.metrics),
            scored=is_scored,
            stale={} if is_scored else progress.scores,
            iteration=progress.iteration,
            write=self._write,
        )
        self.host.report(report)
        self.pacer.note_checkpoint()
        self.meter.restart_clock()

    def _gather(self) -> Metrics:
        progress, running = self.progress, self.meter.gather()
        if not self.meter.is_finite:
            raise self._diverged("The training loss is")
        counters = {"step": progress.step, "samples_seen": progress.samples_seen, "lr": progress.lr}
        return {"epoch": self.loader.epoch, **counters, **running}

    def _diverged(self, subject: str) -> FloatingPointError:
        return FloatingPointError(
            f"{subject} not finite (NaN or infinite) by step {self.progress.step:,}, at lr "
            f"{self.progress.lr:g}. The last good checkpoint is kept. Lower lr, or set "
            "warmup_epochs or clip_grad."
        )

    def _record(self, metrics: Metrics, say: bool) -> None:
        self.trackers.log(metrics)
        if say:
            scores = (name for name in metrics if name.endswith(("_loss", "_acc")))
            self._say(
                f"epoch {metrics['epoch']}  step {metrics['step']:,}  "
                + "".join(f"{name} {metrics[name]:.4f}  " for name in scores)
                + f"{metrics['samples_per_s']:,.0f} samples/s"
            )

    def _say(self, message: str) -> None:
        if self.group.rank == 0:
            log.info("%s", message)

    def _start_trackers(self) -> None:
        if self.group.rank == 0 and self.config.trackers:
            run = RunInfo(
                name=self.host.name,
                id=self.host.run_id or self.progress.run_id,
                folder=self.host.log_folder(),
                step=self.progress.step,
            )
            self.trackers.start(self.config.trackers, run, plain_values(self.config))

    def _find_checkpoint(self) -> CheckpointFile | None:
        own, other = self.host.own_checkpoint(), self.config.resume_from
        return own or (self.host.read_checkpoint(other) if other else None)

    def _write(self, path: str) -> None:
        parts = {
            "model": self.learner.model.state_dict(),
            "optimizer": self.learner.optimizer.state_dict(),
            "scaler": self.learner.scaler.state_dict(),
            "meter": self.meter.state_dict(),
            "loader": self.loader.state_dict(),
            "progress": vars(self.progress),
            "metrics": self.metrics,
            "config": plain_values(self.config),
        }
        checkpoint.write(path, parts)

    def _restore(self, stored: CheckpointFile, saved: dict[str, Any]) -> None:
        way_out = "To start from its weights alone, use init_from under another name."
        try:
            self.loader.load_state_dict(saved["loader"])
        except ConfigError as error:
            raise CheckpointError(
                f"Cannot resume from {stored.origin}. {error} {way_out}"
            ) from None
        self.learner = Learner(self.config, self.group, self.loader._peek())
        try:
            if found := checkpoint.differences(self.learner.model, saved["model"]):
                raise CheckpointError(
                    f"its model is {saved['config']['model']} and the config's is "
                    f"{plain_values(self.config)['model']}; {checkpoint.summarize(found)}"
                )
            self.learner.optimizer.load_state_dict(saved["optimizer"])
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {stored.origin}: {error}.") from None
        self.learner.model.load_state_dict(saved["model"])
        if saved["scaler"]:
            self.learner.scaler.load_state_dict(saved["scaler"])
        self.meter.load_state_dict(saved["meter"])
        self.metrics = saved["metrics"]
        if not stored.own:
            self.progress.run_id = uuid.uuid4().hex
        self._say(f"Resuming from {stored.origin}, at step {self.progress.step:,}.")


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
