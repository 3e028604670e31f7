"""`report` and `distributed_checkpoint_dir`, for a worker of the Tune adapter or a TorchTrainer."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ray_wds.base.errors import ConfigError

if TYPE_CHECKING:
    from ray_wds.launch.tune.session import Session

log = logging.getLogger(__name__)

_REPORT_OPTIONS = (
    "checkpoint_dir_name",
    "checkpoint_upload_mode",
    "checkpoint_upload_fn",
    "delete_local_checkpoint_after_upload",
    "validation",
    "validate_fn",
    "validate_config",
)
_session: "Session | None" = None
_pending: str | None = None  # rank 0's checkpoint folder, until it is reported
_thread = threading.local()


def is_distributed_trainable() -> bool:
    """Tell whether this is a worker of a `DistributedTrainableCreator` trial."""
    return _session is not None


def report(metrics: Mapping[str, Any] | None = None, checkpoint: Any = None, **more: Any) -> None:
    """Report metrics, as a dict or as keywords, with the pending checkpoint if there is one.

    Every rank must call it, and rank 0's metrics are kept. `checkpoint` and the other arguments of
    `ray.train.report` are passed on.
    """
    _require_worker("report")
    import ray.train

    options = {name: more.pop(name) for name in _REPORT_OPTIONS if name in more}
    metrics = {**(metrics or {}), **more}
    if _session:  # which takes the pending checkpoint itself, however it is reached
        ray.train.report(metrics, checkpoint, **options)
        return
    mode = options.get("checkpoint_upload_mode")
    if _pending and mode not in (None, ray.train.CheckpointUploadMode.SYNC):
        raise ValueError("A distributed_checkpoint_dir is removed after its report, so use SYNC.")
    with taking_pending(checkpoint) as taken:
        ray.train.report(metrics, taken, **options)


@contextlib.contextmanager
def distributed_checkpoint_dir(step: int, disable: bool = False) -> Iterator[str]:
    """Give every rank a folder to write to. Rank 0's goes with the next `report`.

        with distributed_checkpoint_dir(step=epoch) as path:
            torch.save(state, os.path.join(path, "checkpoint"))
        report(mean_loss=loss)

    Nothing is kept if the block raises, or if `disable` is set.
    """
    global _pending
    _require_worker("distributed_checkpoint_dir")
    import ray.train

    folder = tempfile.mkdtemp(prefix=f"ray_wds-step{step}-", dir=_session and _session.scratch)
    try:
        yield folder
        if not disable and ray.train.get_context().get_world_rank() == 0 and os.listdir(folder):
            if _pending:
                log.warning("The checkpoint of step %s replaces one that was never reported.", step)
                shutil.rmtree(_pending, ignore_errors=True)
            _pending = folder
            if not _session:
                _warn_at_thread_end()
    finally:
        if _pending != folder:
            shutil.rmtree(folder, ignore_errors=True)


def current_session() -> "Session | None":
    return _session


def set_session(session: "Session | None") -> None:
    global _session, _pending
    _session, _pending = session, None


def has_pending() -> bool:
    return _pending is not None


@contextlib.contextmanager
def taking_pending(given: Any) -> Iterator[Any]:
    """Yield the checkpoint that a report should carry: the given one, or the pending one."""
    global _pending
    if _pending is None:
        yield given
        return
    if given is not None:
        raise ValueError(
            "This report has two checkpoints: its argument, and one from "
            "distributed_checkpoint_dir. Use only one of them."
        )
    from ray.train import Checkpoint

    folder, _pending = _pending, None
    yield Checkpoint.from_directory(folder)
    shutil.rmtree(folder, ignore_errors=True)


def in_train_worker() -> bool:
    """Tell whether this is a TorchTrainer's worker, without importing Ray."""
    if (train := sys.modules.get("ray.train")) is None:
        return False
    try:
        train.get_context().get_world_rank()
    except DeprecationWarning:  # which Ray raises in a plain Tune trial
        raise ConfigError(
            "Under Tune, wrap the function: tune.run(DistributedTrainableCreator(function))."
        ) from None
    except RuntimeError:
        return False
    return True


def _require_worker(name: str) -> None:
    if not _session and not in_train_worker():
        raise RuntimeError(
            f"{name} works only in a function that a DistributedTrainableCreator or a "
            "TorchTrainer runs."
        )


def _warn_at_thread_end() -> None:
    """A TorchTrainer has no hook for the function's end, but its thread's locals go with it."""

    def warn(pid: int) -> None:
        if _pending and os.getpid() == pid:  # a fork drops the other threads' locals too
            log.warning("A checkpoint was written but never reported. It is still in %s.", _pending)

    if not hasattr(_thread, "watch"):
        _thread.watch = threading.Event()  # anything that can be referred to weakly
        weakref.finalize(_thread.watch, warn, os.getpid())
