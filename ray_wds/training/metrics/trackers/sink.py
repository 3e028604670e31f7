"""What a tracker is sent, and the interface through which it gets that."""

import enum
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


class NeedsTrainingThread(Exception):
    """A tracker holds something that only the training thread may use."""


class TrackerError(Exception):
    """A tracker's failure, already put into words."""


class Sink(ABC):
    """One destination of metrics.

    It is made on the training thread, so its constructor must not wait for a disk or a server.
    Its methods may wait and raise. They are called one at a time, on another thread.
    """

    is_repeatable = True  # whether rows that failed may be sent again
    rows_per_call = 50
    is_slow_to_start = False  # if so, a long call at the run's end is not taken for silence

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
