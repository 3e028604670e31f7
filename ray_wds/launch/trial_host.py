"""The host and the checkpointer of a Tune trial's worker.

Tune saves a sweep's state only every ten seconds or more, so a kill makes it forget the latest
checkpoints. They are found in the trial's folder, and reported again.
"""

import json
import logging
import tempfile
from dataclasses import dataclass
from typing import Any

import ray.train
import torch

from ray_wds.launch.sweep_resume import LENGTHS
from ray_wds.launch.tune_session import current_session
from ray_wds.training.checkpoint import FILE_NAME, CheckpointFile
from ray_wds.training.checkpointer import Checkpointer
from ray_wds.training.config_record import plain_values
from ray_wds.training.errors import DamagedCheckpoint
from ray_wds.training.host import Host, Result
from ray_wds.training.journal import is_score
from ray_wds.training.storage_path import StoragePath, checkpoint_name, checkpoint_order
from ray_wds.training.train_config import TrainConfig

log = logging.getLogger(__name__)

_TUNE_DIGITS = 6  # of the number in a checkpoint folder's name
_RECORD_FILE = ".origin"


def open_trial(
    config: TrainConfig, device: torch.device, scratch: str
) -> tuple[Host, Checkpointer]:
    trial = current_session().trial
    folder = StoragePath(trial.storage.storage_filesystem, trial.storage.trial_fs_path)
    # PBT may give this trial another's checkpoint, but its trackers must keep their own run.
    host = TrialHost(device, trial.name, run_id=trial.id, best_metric=config.best_metric)
    checkpointer = TrialCheckpointer(folder, host, scratch)
    checkpointer.report_forgotten(config)
    return host, checkpointer


@dataclass
class TrialHost(Host):
    """Reports to Tune, which copies what the folder holds, and may answer with `SystemExit`."""

    best_metric: str | None = None
    ranks_trials = True

    def report(self, result: Result, checkpoint: StoragePath | None) -> None:
        if checkpoint is None:
            current_session().report({})
            return
        # Only validations count as iterations, so that mid-epoch checkpoints do not use up the
        # budget that a scheduler gives the trial.
        metrics = result.metrics | result.stale | {"training_iteration": result.iteration}
        if current_session().trial.is_elastic:  # A forgotten result, told again, has no pace.
            metrics |= result.pace or {"most_workers": 1}
        metrics = dict(sorted(metrics.items(), key=lambda item: self._prominence(item[0])))
        staged = ray.train.Checkpoint.from_directory(checkpoint.path)
        current_session().report(metrics, staged, stale=tuple(result.stale))

    def has_reported(self, origin: str) -> bool:
        return False  # A trial that ends without a report has no result.

    def wants_checkpoint(self) -> bool:
        session = current_session()
        is_wanted, session.wants_checkpoint = session.wants_checkpoint, False
        return is_wanted

    def _prominence(self, name: str) -> int:
        """Return a sort key that puts scores first, since Tune's table shows the first four."""
        leading = (self.best_metric, "val_acc", "val_loss", "train_loss")
        if name in leading:
            return leading.index(name)
        return len(leading) + (not is_score(name))


class TrialCheckpointer(Checkpointer):
    """Stores each checkpoint in the folder that Tune will give it. Tune picks the one to resume.

    An unvalidated checkpoint on SIGTERM gets another name and no report, since Tune takes none
    without a score and may be ending too.
    """

    _unreported: StoragePath | None = None  # an earlier SIGTERM's checkpoint; on rank 0

    def latest(self) -> CheckpointFile | None:
        start = self._unreported or current_session().checkpoint
        return None if start is None else self.read(start)

    def report_forgotten(self, config: TrainConfig) -> None:
        """Report again the checkpoints that Tune has forgotten, so that it ranks them."""
        for name, result in self._group.from_first(lambda: self._find_forgotten(config)):
            self._hand_to_tune(name, result)

    def _name_for(self, result: Result) -> str:
        return _next_name(is_for_tune=result.scored or not result.preempted)

    def report(self, result: Result) -> None:
        name = self._name_for(result)
        try:
            if not _is_unreported(self.folder / name):
                self._hand_to_tune(name, result)
        finally:  # Tune may have stopped or paused the trial, once it had the checkpoint.
            if self._unreported != self.folder / name:
                self._remove_unreported()

    def _hand_to_tune(self, name: str, result: Result) -> None:
        """Tune copies nothing if the file is in its place. It leaves no gaps between numbers."""
        if not self._group.is_first:
            self._host.report(result, None)
            return
        is_in_place = name == _next_name(is_for_tune=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as handed:
            if not is_in_place:
                (self.folder / name / FILE_NAME).download(f"{handed}/{FILE_NAME}")
            self._host.report(result, StoragePath.at(handed))
        if not is_in_place:
            (self.folder / name).remove()

    def _remove_unreported(self) -> None:
        if self._unreported is not None:
            self._unreported.remove()
            self._unreported = None

    def _find_forgotten(self, config: TrainConfig) -> list[tuple[str, Result]]:
        """Return what to report again, and note a SIGTERM's checkpoint if it is the last."""
        session = current_session()
        found = forgotten_checkpoints(
            self.folder,
            first_number=session.next_checkpoint_number,
            handed=session.checkpoint,
            trial_id=session.trial.id,
            config=config,
        )
        sound = []
        for folder in found:
            try:
                sound.append((folder, _result_in(self.read(folder).parts())))
            except DamagedCheckpoint:  # Where Tune made the copy, a kill can have left half a file.
                log.warning("%s is incomplete, and is passed over.", folder)
        if sound and _is_unreported(sound[-1][0]):
            self._unreported = sound[-1][0]
        for folder in self.folder.checkpoints():
            if _is_unreported(folder) and folder != self._unreported:
                folder.remove()
        return [(folder.name, result) for folder, result in sound if not _is_unreported(folder)]


def forgotten_checkpoints(
    folder: StoragePath, *, first_number: int, handed: Any, trial_id: str, config: TrainConfig
) -> list[StoragePath]:
    """Return the checkpoints from `first_number` on, in order, that continue `handed`.

    Those that are there when PBT gives the trial another's checkpoint or config do not. So a file
    in the folder records the trial's latest origin, and which checkpoints came before that.
    """
    written = {
        each.name: each.modification_times(FILE_NAME).get(FILE_NAME)
        for each in folder.checkpoints()
        if checkpoint_order(each.name)[0] >= first_number
    }
    record_file = folder / _RECORD_FILE
    record = _read_record(record_file)
    copied = record["origin"]["copied"] if record else None
    if handed is not None and StoragePath.at(handed).parent.name != folder.name:
        copied = handed.path.split("/")[-2:]  # The sweep's folder may move.
    origin: dict[str, Any] = {"trial": trial_id, "copied": copied, "settings": _numbers_in(config)}
    for each in (origin, record["origin"]) if record else (origin,):
        for key in LENGTHS:  # A sweep that was made longer goes on from the same checkpoints.
            each["settings"].pop(key, None)
    if record is None or record["origin"] != origin:
        # The first release kept no record, so what it wrote is trusted unless PBT steps in.
        is_trusted = record is None and copied is None
        record = {"origin": origin, "earlier": {} if is_trusted else written}
        record_file.write(json.dumps(record).encode())
    earlier = record["earlier"].items()
    return [folder / name for name in reversed(written) if (name, written[name]) not in earlier]


def _read_record(file: StoragePath) -> dict[str, Any] | None:
    try:
        return json.loads(file.read()) if file.is_file() else None
    except ValueError:  # A kill cut it short.
        return None


def _numbers_in(config: TrainConfig) -> dict[str, float]:
    """Return the settings that PBT can change. Locations are left out, since data may move."""
    values = plain_values(config)
    return {key: values[key] for key in config.to_dict() if isinstance(values[key], int | float)}


def _next_name(is_for_tune: bool) -> str:
    return checkpoint_name(current_session().next_checkpoint_number, is_for_tune, _TUNE_DIGITS)


def _is_unreported(folder: StoragePath) -> bool:
    _, has_tunes_name = checkpoint_order(folder.name)
    return not has_tunes_name


def _result_in(parts: dict[str, Any]) -> Result:
    progress = parts["progress"]
    scored = progress["scored_step"] == progress["step"]
    stale = {} if scored else progress["scores"]
    return Result(
        metrics=parts["metrics"], scored=scored, stale=stale, iteration=progress["iteration"]
    )
