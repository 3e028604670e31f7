"""What a run tells its log and its trackers. Only rank 0 tells anything."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ray_wds.base.progress import TRAINING, Status, tell
from ray_wds.trackers import RunInfo, Trackers
from ray_wds.training.checkpointer import Checkpointer
from ray_wds.training.config_record import plain_values
from ray_wds.training.errors import CheckpointError
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Metrics
from ray_wds.training.run import RunProgress
from ray_wds.training.train_config import TrainConfig
from ray_wds.training.validation import Best

log = logging.getLogger(__name__)

_MOST_SCORES_SHOWN = 10


class Journal:
    """The trackers' files go into the run's folder. If that is remote, they are uploaded there."""

    def __init__(
        self, config: TrainConfig, host: Host, checkpointer: Checkpointer, group: Group
    ) -> None:
        self._config, self._host, self._group = config, host, group
        self._folder, self._to_upload = checkpointer.folder, f"{checkpointer.scratch}/logs"
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._trackers = Trackers()

    @contextlib.contextmanager
    def tracking(self, progress: RunProgress) -> Iterator[None]:
        """Run the trackers. The exception that leaves the block tells them how the run ended."""
        config, host = self._config, self._host
        above = self._folder.parent.path if self._folder.is_local else None
        try:
            with self._trackers:
                if self._group.is_first and config.trackers:
                    run = RunInfo(
                        name=host.name,
                        id=host.run_id or progress.run_id,
                        folder=self._local_folder(),
                        step=progress.step,
                        shared_folder=host.shared_folder or above,
                    )
                    self._trackers.start(config.trackers, run, plain_values(config))
                yield
        finally:
            self.upload()

    def record(self, metrics: Metrics, say: bool) -> None:
        self._trackers.log(metrics)
        if say:
            self._group.say(
                f"epoch {metrics['epoch']}  step {metrics['step']:,}  "
                + "".join(f"{score}  " for score in shown_scores(metrics))
                + f"{metrics['samples_per_s']:,.0f} samples/s"
            )

    def flush(self) -> None:
        self._trackers.flush_files()

    def upload(self) -> None:
        """Bring what was flushed into the run's folder, before a checkpoint gets ahead of it."""
        try:
            self._folder.upload_changed(self._to_upload, self._uploaded)
        except (CheckpointError, OSError) as error:
            log.warning("The logs were not copied, and training goes on: %s", error)

    def tell_progress(self, share: float, epoch: int, detail: str) -> None:
        """For a progress bar. `epoch` counts from 0."""
        if self._group.is_first:
            epochs = self._config.epochs or (None if self._config.max_steps else 1)
            number = f"{min(epoch + 1, epochs)} of {epochs}" if epochs else epoch + 1
            tell(Status(TRAINING, min(1.0, share), f"epoch {number}, {detail}"))

    def say_already_finished(self, progress: RunProgress, best: Best) -> None:
        self._group.say(f"This run has already finished, at step {progress.step:,}.")
        self.say_ending(progress, best)

    def say_ending(self, progress: RunProgress, best: Best) -> None:
        say = self._group.say
        if progress.was_stopped:
            say(f"A callback stopped the run at step {progress.step:,}.")
        elif best.is_out_of_patience:
            say(f"Stopping early: {best.metric} has not improved in {best.waited} validations.")
        if best.step is not None:
            say(f"The {best.end} {best.metric} was {best.value:.4f}, at step {best.step:,}.")

    def _local_folder(self) -> str:
        local = self._folder.path if self._folder.is_local else self._to_upload
        # If the folder cannot be made, each tracker reports its own failure, and training goes on.
        with contextlib.suppress(OSError):
            os.makedirs(local, exist_ok=True)
            earlier_metrics = self._folder / "metrics.jsonl"
            if not self._folder.is_local and earlier_metrics.is_file():
                Path(local, "metrics.jsonl").write_bytes(earlier_metrics.read())
        return local


def is_score(name: str) -> bool:
    return name.startswith(("train_", "val_")) and not name.endswith("_samples")


def shown_scores(metrics: Metrics) -> list[str]:
    """Return the scores that fit on a line, as name and value. Loss and accuracy come first."""
    names = list(filter(is_score, metrics))
    names.sort(key=lambda name: name.partition("_")[2] not in ("loss", "acc"))
    return [f"{name} {metrics[name]:.4f}" for name in names[:_MOST_SCORES_SHOWN]]
