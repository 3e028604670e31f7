"""The training loop: steps, validation, checkpoints, and starting again from one."""

import contextlib
import logging
import math
from typing import Any

from ray_wds.base import sigterm
from ray_wds.training import assembly, loaders
from ray_wds.training.clock import SharedClock
from ray_wds.training.config import TrainConfig, plain_values
from ray_wds.training.evaluation import evaluate
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Metrics, Report
from ray_wds.training.metrics.meter import Meter
from ray_wds.training.metrics.trackers import RunInfo, Trackers
from ray_wds.training.state.checkpoint import CheckpointFile
from ray_wds.training.state.progress import RunProgress, new_run_id
from ray_wds.training.state.run_state import RunState
from ray_wds.training.state.weights import Weights, start_from
from ray_wds.training.step.models import has_batch_norm

log = logging.getLogger(__name__)


class Trainer:
    """One rank of a run. Making one resumes the run, if it has a checkpoint."""

    def __init__(self, config: TrainConfig, host: Host) -> None:
        self.config, self.host = config, host
        self.group = group = Group(host.device)
        file = group.from_first(self._find_checkpoint)
        self.state = state = RunState(file)  # `state.add` also restores what it is given

        global_batch = loaders.first_global_batch(config, group.size)
        progress = RunProgress(global_batch=global_batch, batch_keys=loaders.batch_keys(config))
        self.progress = state.add("progress", progress)
        model = assembly.new_model(config, group.device)
        loader = loaders.train_loader(config, group, progress.global_batch, has_batch_norm(model))
        self.loader = state.add("loader", loader)
        self.val_loader = loaders.val_loader(config, group, progress.global_batch)
        first_micro_batch = loader.peek()[0]
        self.learner = learner = assembly.new_learner(config, model, group, first_micro_batch)
        model_names = plain_values(config)["model"], state.take_saved("config").get("model")
        state.add("model", Weights(learner.model, *model_names))
        state.add("optimizer", learner.optimizer)
        state.add("scaler", learner.scaler)
        self.meter = state.add("meter", Meter(group, config.loader_workers))
        self.metrics: Metrics = state.take_saved("metrics")

        self.lr_schedule = assembly.new_schedule(config, loader)
        self.trackers = Trackers()
        self._host_has_result = file is not None and file.registered
        if file is not None:
            self._say(f"Resuming from {file.origin}, at step {progress.step:,}.")
            if not file.own:
                progress.run_id = new_run_id()
        elif config.init_from:
            start_from(learner.model, group.from_first(self._read_first_weights))
        self.clock = SharedClock(
            group,
            progress.step,
            checkpoint_every_s=config.checkpoint_every_s,
            log_every_s=config.log_every_s,
        )

    @property
    def finished(self) -> bool:
        out_of_steps = self.progress.step >= (self.config.max_steps or math.inf)
        return out_of_steps or self.loader.epoch >= assembly.planned_epochs(self.config)

    def train(self) -> Metrics:
        """Train to the end, and return the last metrics. SIGTERM raises `Preempted`."""
        if self.finished and not self.progress.owes_validation:
            self._say(
                f"This run has already finished, at step {self.progress.step:,}. "
                "Raise epochs or max_steps to continue it."
            )
            if self._host_has_result and self.progress.is_scored:
                return self.metrics
        self.host.begin_training()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.trackers)
            for loader in (self.loader, self.val_loader):
                if loader is not None:
                    stack.callback(loader.close)
            self._stop_if_asked()
            self._start_trackers()
            # A run that has finished gets here only if the host lacks a validated result.
            if self.finished or self.progress.owes_validation:
                self._report(validate=True)
            self.meter.restart_clock()
            while not self.finished:
                for micro_batches in self.meter.timed(self.loader):
                    self._step(micro_batches)
                    self._after_step()
                    if self.finished:
                        break
        return self.metrics

    def _step(self, micro_batches: list[Any]) -> None:
        progress, info, learner = self.progress, self.loader.batch_info, self.learner
        if info.is_first:
            self.meter.begin_epoch()
        learner.optimizer.scale_lr(self.lr_schedule.factor(progress.step, progress.samples_seen))
        results = learner.learn(progress.step, micro_batches, info)
        self.meter.record(results, info.samples, info.skipped)
        progress.step += 1
        progress.samples_seen += info.global_samples
        progress.lr = learner.optimizer.lr

    def _after_step(self) -> None:
        """Log, validate and checkpoint, as far as they are due."""
        config, step = self.config, self.progress.step
        at_an_end = self.loader.batch_info.is_last or self.finished
        validate = at_an_end or _is_multiple(step, config.val_every_steps)
        save = validate or _is_multiple(step, config.checkpoint_every_steps)
        stop = False
        if self.clock.is_meeting(step):
            due = self.clock.meet(step, self.meter.tally.loss_sum)
            stop = due.stop
            save |= stop or self.host.preemption_is_near() or due.checkpoint
            if due.log and not save:
                self._log(self._gather(), say=True)
        if validate:
            self.progress.iteration += 1
        if save:
            self._report(validate, stop)

    def _report(self, validate: bool, stop: bool = False) -> None:
        """Hand the host a checkpoint and its metrics, and end the run there after a SIGTERM."""
        progress = self.progress
        metrics = self._gather()
        if not self.learner.is_finite():
            raise self._diverged("The weights are")
        if not stop and (validate or (self.host.ranks_trials and progress.lacks_fair_score)):
            stop = not self._validate()
        progress.owes_validation = validate and stop
        self.metrics = (metrics | progress.scores) if progress.is_scored else metrics
        if not progress.owes_validation:  # Otherwise the resumed run logs this step.
            self._log(self.metrics, say=validate)
        report = Report(
            metrics=dict(self.metrics),
            scored=progress.is_scored,
            stale={} if progress.is_scored else progress.scores,
            iteration=progress.iteration,
            stopping=stop,
            write=self._write_checkpoint,
        )
        self.trackers.flush_files()
        self.host.report(report)
        self._stop_if_asked()
        self.clock.note_checkpoint()
        self.meter.restart_clock()

    def _stop_if_asked(self) -> None:
        """Raise on all ranks if any has had a SIGTERM. Call it only with nothing left to save."""
        if self.group.any(sigterm.received()):
            raise sigterm.Preempted(self.progress.step)

    def _validate(self) -> bool:
        """Score this step, and return False if SIGTERM cut that short."""
        learner = self.learner
        scores: Metrics | None = {}
        if self.config.val_shards:
            scores = evaluate(learner.model, learner.objective, self.val_loader, self.group)
        if scores is None:
            return False
        self.progress.scores = scores
        self.progress.scored_step = self.progress.step
        return True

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

    def _log(self, metrics: Metrics, say: bool) -> None:
        self.trackers.log(metrics)
        if say:
            shown = (name for name in metrics if name.endswith(("_loss", "_acc")))
            self._say(
                f"epoch {metrics['epoch']}  step {metrics['step']:,}  "
                + "".join(f"{name} {metrics[name]:.4f}  " for name in shown)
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
                shared_folder=self.host.shared_folder,
            )
            self.trackers.start(self.config.trackers, run, plain_values(self.config))

    def _find_checkpoint(self) -> CheckpointFile | None:
        file = self.host.own_checkpoint()
        if file is None and self.config.resume_from:
            return self.host.read_checkpoint(self.config.resume_from)
        return file

    def _read_first_weights(self) -> CheckpointFile:
        return self.host.read_checkpoint(self.config.init_from)

    def _write_checkpoint(self, path: str) -> None:
        self.state.write(path, metrics=self.metrics, config=plain_values(self.config))


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
