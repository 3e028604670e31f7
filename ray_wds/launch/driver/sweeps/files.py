"""Keeps the files from which Tune continues a sweep whole."""

import contextlib
import json
import logging
import pickletools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ray_wds.launch.hosts.folders import Folder
from ray_wds.training.errors import CheckpointError

log = logging.getLogger(__name__)

_RANKING_FILE = "ranking.json"


@contextlib.contextmanager
def storing_whole_files(folder: Folder) -> Iterator[None]:
    """Copy Tune's files into the sweep's folder atomically, and raise if the last copy failed.

    Tune's own copy overwrites in place and only logs a failure. A full disk or a kill would leave
    half a file where the sweep's only state was.
    """
    from ray_wds.launch.ray_private import sweep_files_uploaded_by

    uploaded: dict[Path, tuple[int, int]] = {}
    failure: CheckpointError | None = None

    def upload(local: str) -> None:
        nonlocal failure
        try:
            folder.upload_changed(local, uploaded)
        except CheckpointError as error:
            if failure is None:
                log.warning("The sweep's state was not saved. %s", error)
            failure = error
        else:
            failure = None

    folder.remove_drafts()
    try:
        with sweep_files_uploaded_by(upload):
            yield
    finally:
        if failure is not None:
            raise failure


class Ranking(NamedTuple):
    """What a sweep began with. The first release did not record it."""

    metric: str
    mode: str
    searched: list[str]

    def write(self, folder: Folder) -> None:
        (folder / _RANKING_FILE).write(json.dumps(self._asdict()).encode())

    @classmethod
    def read(cls, folder: Folder) -> "Ranking | None":
        file = folder / _RANKING_FILE
        with contextlib.suppress(ValueError):  # A kill may have cut it short.
            return cls(**json.loads(file.read())) if file.is_file() else None
        return None


def can_continue(folder: Folder) -> bool:
    """Remove the sweep's files that Tune could not read, and tell whether a sweep is left.

    One that was stopped before Tune listed its first trial starts afresh.
    """
    from ray_wds.launch.ray_private import SWEEP_PICKLES, SWEEP_STATE_PREFIX, TUNER_FILE

    has_trials = False
    for name in folder.modification_times():
        file = folder / name
        if name.startswith(SWEEP_STATE_PREFIX):
            is_usable = _lists_trials(file.read())
            has_trials |= is_usable
        elif name.startswith(SWEEP_PICKLES):
            is_usable = _is_whole_pickle(file.read())
        else:
            continue
        if not is_usable:
            with folder.as_checkpoint_error("write to"):
                file.filesystem.delete_file(file.path)
    if has_trials and (folder / TUNER_FILE).is_file():
        return True
    trials = [folder / name for name in folder.modification_times("trial_")]
    if any(trial.latest_checkpoint() for trial in trials):
        raise CheckpointError(
            f"Tune's record of the sweep in {folder} is lost, so it cannot continue. Use another "
            "name. `ray-wds train --resume-from` takes any of its trials' folders."
        )
    return False


def _lists_trials(state: bytes) -> bool:
    from ray_wds.launch.ray_private import SWEEP_STATE_TRIALS

    try:
        return bool(json.loads(state)[SWEEP_STATE_TRIALS])
    except ValueError:
        return False


def _is_whole_pickle(data: bytes) -> bool:
    try:
        list(pickletools.genops(data))
    except ValueError:
        return False
    return True
