"""Stores a run's snapshots in the background, and finds the latest and the best checkpoint."""

import contextlib
import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

from ray_wds.training import checkpoint
from ray_wds.training.checkpoint import BEST_FOLDER, FILE_NAME, CheckpointFile
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Result
from ray_wds.training.run_state import Content
from ray_wds.training.storage_path import StoragePath, checkpoint_name

log = logging.getLogger(__name__)


class _Pending(NamedTuple):
    """A checkpoint that has not been reported."""

    result: Result
    stored: futures.Future[None]  # which only rank 0's thread resolves


class Checkpointer:
    """Keeps a run's checkpoints in its folder, and has the host report each once it is whole.

    Every rank calls `begin` and `finish` at the same steps, and gets rank 0's errors. Between the
    two, a thread of rank 0 stores the checkpoint. Only rank 0 reads.

    Args:
        scratch: A temporary folder, in which a file is written before it is moved or uploaded.
    """

    def __init__(self, folder: StoragePath, host: Host, scratch: str) -> None:
        self.folder, self.scratch = folder, scratch
        self._host, self._group = host, Group(host.device)
        self._pending: _Pending | None = None

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def can_finish(self) -> bool:
        """Whether `finish` has something to report or raise, at once. Only rank 0 knows."""
        return self._pending is not None and self._pending.stored.done()

    def check_writable(self) -> None:
        self.folder.check_writable()

    def latest(self) -> CheckpointFile | None:
        latest = self.folder.latest_checkpoint()
        return None if latest is None else self.read(latest)

    def read(self, location: Any) -> CheckpointFile:
        """Return the checkpoint at a location, or a run folder's latest."""
        return StoragePath.at(location).read_checkpoint(self.scratch)

    def begin(self, snapshot: Content, result: Result, first: Callable[[], None]) -> None:
        """Start to store a snapshot, whole or not at all. The thread calls `first` before that."""
        _, stored = self._pending = _Pending(result, futures.Future())
        name = self._name_for(result)

        def store() -> None:
            try:
                first()
                self._store(snapshot, name, result)
                stored.set_result(None)
            except BaseException as error:
                stored.set_exception(error)

        if self._group.is_first:
            threading.Thread(target=store, name="ray_wds-checkpoint", daemon=True).start()

    def finish(self) -> None:
        """Wait for the checkpoint that is pending, if any, and report it."""
        pending, self._pending = self._pending, None
        if pending is not None:
            self._group.from_first(pending.stored.result)
            self.report(pending.result)

    def report(self, result: Result) -> None:
        """Tell the host of a checkpoint that is in the run's folder."""
        folder = self.folder / self._name_for(result)
        self._host.report(result, folder if self._group.is_first else None)

    def close(self) -> None:
        """After a failure, let a pending checkpoint arrive. Other ranks may be gone by now."""
        if self._pending is not None and self._group.is_first:
            futures.wait([self._pending.stored])

    def _name_for(self, result: Result) -> str:
        return checkpoint_name(result.metrics["step"], result.scored)

    def _store(self, snapshot: Content, name: str, result: Result) -> None:
        with contextlib.ExitStack() as stack:
            with StoragePath.at(self.scratch).as_checkpoint_error("write to"):
                staging = stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch))
                checkpoint.write(snapshot, f"{staging}/{FILE_NAME}")
            self._publish(f"{staging}/{FILE_NAME}", name, result)

    def _publish(self, file: str, name: str, result: Result) -> None:
        """The best also goes where no pruning reaches, and first, so that a kill cannot lose it."""
        if result.is_best:
            best = self.folder.publish(file, BEST_FOLDER, may_move=False)
            if (best / FILE_NAME).copy_in_store(self.folder / name / FILE_NAME):
                return
        self.folder.publish(file, name)


def read_best(location: Any) -> CheckpointFile:
    """Return the checkpoint at a location. For a run's folder, that is its best, or its latest."""
    folder = StoragePath.at(location)
    if folder.is_file() or (folder / FILE_NAME).is_file():
        return folder.read_checkpoint()
    has_best = (folder / BEST_FOLDER / FILE_NAME).is_file()
    if has_best and not folder.latest_checkpoint():
        return (folder / BEST_FOLDER).read_checkpoint()
    latest = folder.read_checkpoint()
    record, progress = latest.parts().get("best", {}), latest.parts()["progress"]
    if record.get("step") is None:
        return latest
    if has_best:  # It may be left from another metric, validation set or run.
        best = (folder / BEST_FOLDER).read_checkpoint()
        its_record, its = best.parts().get("best", {}), best.parts()["progress"]
        is_newer = its["run_id"] == progress["run_id"] and its["step"] > progress["step"]
        if is_newer or all(its_record.get(n) == record[n] for n in ("metric", "value", "step")):
            return best
    if record["step"] != progress["step"]:
        log.warning("The best step, %d, was in the run that this one continued.", record["step"])
    return latest
