"""What a tracker is sent, and the interface through which it gets that."""

import enum
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

Values = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a built-in tracker is told about its run."""

    name: str
    id: str  # stays the same when the run resumes
    folder: str
    step: int  # where it starts; what was logged past it belongs to a lost attempt
    shared_folder: str | None = "."  # a lasting local folder for what runs share, if there is one


@dataclass(frozen=True, kw_only=True)
class Row:
    """The metrics of one step, with the time at which the loop logged them."""

    metrics: Values
    step: int
    time: float


class Outcome(enum.Enum):
    """How a run ended."""

    FINISHED = enum.auto()
    FAILED = enum.auto()
    KILLED = enum.auto()


class TrackerError(Exception):
    """A failure in a child process, as `describe` put it there."""


def describe(error: Exception) -> str:
    text = str(error) if isinstance(error, TrackerError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split()).rstrip(".")


class Sink(ABC):
    """One destination of metrics.

    It is made on the training thread, so its constructor must not wait for a disk or a server.
    Its methods may wait and raise. They are called one at a time, on another thread.
    """

    is_retryable = True  # whether a call that raised may be repeated
    rows_per_call = 50
    on_training_thread = False  # if so there is no queue, and no `open`; steps wait for each call

    @abstractmethod
    def open(self) -> None:
        """Start the run, or find it again. This is repeated until it works."""

    @abstractmethod
    def log_params(self, params: Values) -> None:
        """Record the config. This is repeated until it works, but holds up no rows."""

    @abstractmethod
    def log_rows(self, rows: list[Row]) -> None:
        """Record metrics, in this order."""

    def close(self, outcome: Outcome) -> None:  # noqa: B027
        """Record how the run ended."""

    def release(self) -> None:  # noqa: B027
        """Free what is left, at once. The training thread calls this, even during another call."""


class UserTracker(Sink):
    """Calls an object with `log_metrics`, and with `log_params` and `close` if it has them."""

    is_retryable = False  # a call that raised may have done part of its work
    rows_per_call = 1

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._mlflow_run = _active_mlflow_run()
        self.on_training_thread = getattr(tracker, "on_training_thread", False) is True

    def open(self) -> None:
        # `mlflow.log_metrics` goes to the calling thread's active run, or else to a new one.
        if self._mlflow_run is not None and _active_mlflow_run() is None:
            sys.modules["mlflow"].start_run(run_id=self._mlflow_run, log_system_metrics=False)

    def log_params(self, params: Values) -> None:
        if hasattr(self._tracker, "log_params"):
            self._tracker.log_params(dict(params))

    def log_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self._tracker.log_metrics(dict(row.metrics), row.step)

    def close(self, outcome: Outcome) -> None:
        if hasattr(self._tracker, "close"):
            self._tracker.close()


def _active_mlflow_run() -> str | None:
    """Return the id of the run that `mlflow.start_run` began on this thread, if there is one."""
    active_run = getattr(sys.modules.get("mlflow"), "active_run", None)
    run = active_run() if active_run else None
    return run.info.run_id if run else None
