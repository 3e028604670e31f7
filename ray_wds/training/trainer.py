"""The training loop: steps, validation and checkpoints, until the run ends or is told to."""

import contextlib
import math
import time
from typing import Any

from ray_wds.base.sigterm import Preempted
from ray_wds.plan.schedule import Schedule
from ray_wds.training import assembly
from ray_wds.training.checkpointer import Checkpointer
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Metrics, Result
from ray_wds.training.journal import Journal
from ray_wds.training.poll import PERIOD_S, Flags, Poll
from ray_wds.training.run import Run
from ray_wds.training.train_config import TrainConfig

_NO_FLAGS = Flags()


class Trainer:
    """One rank of a run. Making one resumes the run, if it has a checkpoint."""

    def __init__(self, config: TrainConfig, host: Host, checkpointer: Checkpointer) -> None:
        self.config, self.host, self.checkpointer = config, host, checkpointer
        self.group = Group(host.device)
        self.run = Run(config, host, checkpointer, self.group)
        self.progress = self.run.progress
        self.journal = Journal(config, host, checkpointer, self.group)
        self._epochs, self._steps = assembly.planned_epochs(config), config.max_steps or math.inf
        self._save_every_s = config.checkpoint_every_s or math.inf
        self._saved_at = self._logged_at = time.monotonic()
        self._began = time.monotonic(), self._share()
        self.poll = Poll(self.group, min(PERIOD_S, self._save_every_s / 4, config.log_every_s))

    def train(self) -> Metrics:
        """Train to the end, and return the last metrics. SIGTERM raises `Preempted`."""
        run, progress = self.run, self.progress
        if self.finished and not progress.owes_validation:
            self.journal.say_already_finished(progress, run.best)
            if run.host_has_result and progress.is_scored:
                return run.metrics
        self.group.from_first(self.checkpointer.check_writable)
        with contextlib.closing(run):
            self._exit_if_preempted()
            with self.journal.tracking(progress), contextlib.closing(self.checkpointer):
                # A run that has finished gets here only if the host lacks a validated result.
                if self.finished or progress.owes_validation:
                    self._save(validate=True)
                    self.checkpointer.finish()  # The loader is about to fork.
                elif run.has_own_checkpoint and not (run.host_has_result or self.host.ranks_trials):
                    self.checkpointer.report(self._result(preempted=False))  # A failure came first.
                run.meter.restart_clock()
                while not self.finished:
                    self._train_epoch()
                self.journal.say_ending(progress, run.best)
        return run.metrics

    def _train_epoch(self) -> None:
        config, run, progress = self.config, self.run, self.progress
        for micro_batches in run.meter.timed(run.loader):
            self._step(micro_batches)
            run.callbacks.after_step(progress.step, run.metrics)
            is_due = self.poll.tick(hurry=self.checkpointer.is_pending) or run.callbacks.need_poll
            flags = self._poll() if is_due else _NO_FLAGS
            progress.was_stopped = flags.stop
            is_end = run.loader.batch_info.is_last or self.finished
            if is_end or self._is_every(config.val_every_steps):
                progress.iteration += 1
                self._save(validate=True, preempted=flags.preempted)
            elif (
                flags.checkpoint or flags.preempted or self._is_every(config.checkpoint_every_steps)
            ):
                self._save(validate=False, preempted=flags.preempted)
                if flags.awaited and self.host.ranks_trials:  # It goes on there, on other workers.
                    self.checkpointer.finish()
            elif flags.log:
                self.journal.record(self._gather_metrics(), say=True)
            if self.finished:
                return

    @property
    def finished(self) -> bool:
        return (
            self.progress.step >= self._steps
            or self.run.loader.epoch >= self._epochs
            or self.progress.was_stopped
            or self.run.best.is_out_of_patience
        )

    def _is_every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step % steps == 0

    def _step(self, micro_batches: list[Any]) -> None:
        run, progress, info = self.run, self.progress, self.run.loader.batch_info
        run.learner.optimizer.scale_lr(run.lr_schedule.factor(progress.step, progress.samples_seen))
        results = run.learner.learn(progress.step, micro_batches, info)
        if run.ema:
            run.ema.update()
        run.meter.record(results, info)
        progress.step += 1
        progress.samples_seen += info.global_samples
        progress.lr = run.learner.optimizer.lr

    def _poll(self) -> Flags:
        """A loss that is not finite on any rank asks for a log line, whose gathering raises."""
        now, is_first = time.monotonic(), self.group.is_first
        is_wanted = is_first and self.host.wants_checkpoint()
        is_log_due = is_first and now - self._logged_at >= self.config.log_every_s
        is_stored = self.checkpointer.can_finish
        is_free = is_first and (is_stored or not self.checkpointer.is_pending)
        flags = self.poll.agree(
            stop=self.run.callbacks.want_to_stop,
            checkpoint=is_wanted or (is_free and now - self._saved_at >= self._save_every_s),
            awaited=is_wanted,
            log=is_log_due or not self.run.meter.tally.is_finite(),
            stored=is_stored,
        )
        if flags.stored:
            self.checkpointer.finish()
        if flags.log:
            self._logged_at = now
        self._tell_progress(self.run.loader.epoch, f"step {self.progress.step:,}")
        return flags

    def _save(self, validate: bool, preempted: bool = False) -> None:
        """Begin a checkpoint with its metrics, and end the run there after a SIGTERM."""
        run, progress, checkpointer = self.run, self.progress, self.checkpointer
        metrics = self._gather_metrics()
        checkpointer.finish()
        if not run.learner.is_finite():
            raise self._diverged("The weights are")
        needs_score = validate or (self.host.ranks_trials and progress.needs_early_validation)
        if needs_score and not preempted:
            preempted = not self._validate(metrics, is_scheduled=validate)
        progress.owes_validation = validate and preempted
        run.metrics = (metrics | progress.scores) if progress.is_scored else metrics
        if not progress.owes_validation:  # Otherwise the resumed run logs this step.
            self.journal.record(run.metrics, say=validate)
        self.journal.flush()
        checkpointer.begin(run.snapshot(), self._result(preempted), first=self.journal.upload)
        mistake = run.mistake() if validate and not preempted else None
        # A scheduler may stop or pause a trial when it hears of a validation.
        if self.finished or mistake or (validate and self.host.ranks_trials):
            checkpointer.finish()
        self._exit_if_preempted()
        if mistake:
            raise mistake
        self._saved_at = time.monotonic()
        run.meter.restart_clock()

    def _result(self, preempted: bool) -> Result:
        progress = self.progress
        return Result(
            metrics=dict(self.run.metrics),
            scored=progress.is_scored,
            stale={} if progress.is_scored else progress.scores,
            iteration=progress.iteration,
            is_best=self.run.best.step == progress.step,
            preempted=preempted,
            pace=self._pace(),
        )

    def _pace(self) -> Metrics:
        """A rank needs two samples in each forward pass, or BatchNorm could not train."""
        loader, (began, first_share), share = self.run.loader, self._began, self._share()
        seconds = (time.monotonic() - began) * (1 - share) / ((share - first_share) or math.inf)
        samples, batch = loader.samples_per_epoch, loader.global_batch_size
        if loader.source.shard_list.has_buckets:  # whose steps are the same on any ranks
            samples = batch = samples // len(loader)
        schedule = Schedule(total=samples, global_batch=batch, world_size=self.group.size)
        most = min(schedule.most_ranks, max(1, batch // (2 * self.config.grad_accum_steps)))
        return {"global_batch": batch, "most_workers": most, "seconds_left": seconds}

    def _validate(self, metrics: Metrics, is_scheduled: bool) -> bool:
        """Score this step, and return False if SIGTERM cut that short."""
        run, progress = self.run, self.progress
        epoch = run.loader.epoch - run.loader.batch_info.is_last

        def after_step(number: int, steps: int) -> None:
            self._tell_progress(epoch, f"validating {number:,} of {steps:,}")

        self._tell_progress(epoch, f"step {progress.step:,}")
        scores = run.validation.run(after_step) if run.validation else {}
        if scores is None:
            return False
        if progress.last_callback_step == progress.step:  # They heard of it before a restart.
            scores = progress.scores | scores
        elif is_scheduled:
            scores |= run.callbacks.after_validation(progress.step, metrics | scores)
            run.best.update(metrics | scores)
            progress.was_stopped |= self.poll.agree(stop=run.callbacks.want_to_stop).stop
            progress.last_callback_step = progress.step
        progress.scores, progress.scored_step = scores, progress.step
        return True

    def _exit_if_preempted(self) -> None:
        """Raise on all ranks if any has had a SIGTERM. Call it only with nothing left to save."""
        if self.poll.agree().preempted:
            self.checkpointer.finish()
            raise Preempted(self.progress.step)

    def _gather_metrics(self) -> Metrics:
        progress, loader, meter = self.progress, self.run.loader, self.run.meter
        running = meter.gather()
        if not meter.is_finite:
            self.checkpointer.finish()
            raise self._diverged("The training loss is")
        # With groups, the schedule counts those and not their samples.
        seen = meter.drawn if loader.source.shard_list.is_grouped else progress.samples_seen
        counters = {"step": progress.step, "samples_seen": seen, "lr": progress.lr}
        of_mixture = {
            f"mix_{unit}_{name}": amount
            for name, drawn in loader.drawn.items()
            for unit, amount in drawn._asdict().items()
        }
        return {"epoch": loader.epoch, **counters, **running, **of_mixture}

    def _tell_progress(self, epoch: int, detail: str) -> None:
        self.journal.tell_progress(self._share(), epoch, detail)

    def _share(self) -> float:
        samples = self._epochs * self.run.loader.samples_per_epoch
        share = max(self.progress.samples_seen / samples, self.progress.step / self._steps)
        return 1.0 if self.finished else share

    def _diverged(self, subject: str) -> FloatingPointError:
        return FloatingPointError(
            f"{subject} not finite (NaN or infinite) by step {self.progress.step:,}, at lr "
            f"{self.progress.lr:g}. The last good checkpoint is kept. Lower lr, or set "
            "warmup_epochs or clip_grad."
        )
