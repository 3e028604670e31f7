"""The trackers of one run: makes them, hands them each row, and ends them in bounded time."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError, tidy, unknown
from ray_wds.training.metrics.trackers import notices
from ray_wds.training.metrics.trackers.courier import Courier
from ray_wds.training.metrics.trackers.files import JsonLines, TensorBoard
from ray_wds.training.metrics.trackers.own import OwnTracker
from ray_wds.training.metrics.trackers.process import Isolated
from ray_wds.training.metrics.trackers.services import MLflow, Neptune, WeightsAndBiases
from ray_wds.training.metrics.trackers.sink import Outcome, Row, RunInfo, Sink, Values

log = logging.getLogger(__name__)

END_WAIT_S = 60.0  # for all trackers together, after a run that finished or failed
KILLED_WAIT_S = 5.0  # the same after Ctrl-C or preemption
CLOSING_S = 2.0  # the last part of either wait, kept for marking how the run ended
ANNOUNCE_WAIT_S = 3.0
FILES_WAIT_S = 0.5  # at a checkpoint, while the disk is healthy
OWN_WAIT_S = 0.01  # at each row, for the user's trackers that answer within this time


def _mlflow(run: RunInfo) -> Sink:
    sink = MLflow(run)
    how_to_view = sink.how_to_view()
    if how_to_view:
        log.info("%s", how_to_view)
    return Isolated(sink)


def _wandb(run: RunInfo) -> Sink:
    sink = WeightsAndBiases(run)
    # A run that the program has begun can only be reached from its own process.
    return Isolated(sink) if sink.programs_run() is None else sink


_BY_NAME: dict[str, Callable[[RunInfo], Sink]] = {
    "jsonl": JsonLines,
    "tensorboard": TensorBoard,
    "mlflow": _mlflow,
    "wandb": _wandb,
    "neptune": lambda run: Isolated(Neptune(run)),
}


def check_trackers(trackers: Sequence[Any]) -> None:
    for tracker in trackers:
        if isinstance(tracker, str) and tracker not in _BY_NAME:
            raise unknown("tracker", tracker, _BY_NAME)
        if not isinstance(tracker, str) and not hasattr(tracker, "log_metrics"):
            raise ConfigError(
                f"The tracker {type(tracker).__name__} needs a method log_metrics(metrics, step). "
                "log_params(params) and close() are optional."
            )


@dataclass(frozen=True)
class _Tracker:
    """One entry of the config's `trackers`, at work."""

    name: str
    sink: Sink
    courier: Courier
    notices: notices.Notices


class Trackers:
    """Feeds each tracker through a queue of its own, so that none holds up the loop or another.

    It is a context manager, and the exception that leaves it tells how the run ended.
    """

    def __init__(self) -> None:
        self._trackers: list[_Tracker] = []

    def start(self, trackers: Sequence[Any], run: RunInfo, params: Values) -> None:
        for entry in trackers:
            is_built_in = isinstance(entry, str)
            name = entry if is_built_in else type(entry).__name__
            try:
                sink = _BY_NAME[entry](run) if is_built_in else OwnTracker(entry)
            except Exception as error:  # a broken installation, since constructors only import
                log.warning("%s", tidy(f"The tracker {name} is off: {error!r}. Install it again."))
                continue
            on_training_thread = getattr(entry, "on_training_thread", False) is True
            courier = Courier(sink, params, on_training_thread)
            self._trackers.append(_Tracker(name, sink, courier, notices.Notices(name)))
        self._attend()

    def log(self, metrics: Values) -> None:
        row = Row(metrics=dict(metrics), step=metrics["step"], time=time.time())
        for tracker in self._trackers:
            tracker.courier.put(row)
        self._attend()

    def flush_files(self) -> None:
        """Let a healthy disk take what was logged, before the host copies the run's logs."""
        self._wait_for_quick((JsonLines, TensorBoard), FILES_WAIT_S)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        outcome = _outcome_of(kind)
        wait_s = KILLED_WAIT_S if outcome is Outcome.KILLED else END_WAIT_S
        began = time.monotonic()
        trackers, self._trackers = self._trackers, []
        # Every callback runs, also if Ctrl-C cuts the wait short.
        with contextlib.ExitStack() as stack:
            for tracker in trackers:
                tracker.courier.end(outcome, rows_deadline=began + wait_s - CLOSING_S)
                stack.callback(_finish, tracker, began)
            for tracker in trackers:
                _wait_for_end(tracker, began, wait_s)

    def _attend(self) -> None:
        # A quick tracker of the user's thus runs between two steps, and sees the model at rest.
        self._wait_for_quick((OwnTracker,), OWN_WAIT_S)
        for tracker in self._trackers:
            tracker.courier.take_turn()
            tracker.notices.during_run(tracker.courier.status())

    def _wait_for_quick(self, kinds: tuple[type[Sink], ...], limit_s: float) -> None:
        began = time.monotonic()
        for tracker in self._trackers:
            if isinstance(tracker.sink, kinds):
                tracker.courier.wait_if_quick(limit_s, since=began)


def _outcome_of(kind: type[BaseException] | None) -> Outcome:
    if kind is None:
        return Outcome.FINISHED
    return Outcome.FAILED if issubclass(kind, Exception) else Outcome.KILLED


def _wait_for_end(tracker: _Tracker, began: float, wait_s: float) -> None:
    """Wait until a tracker is done, has fallen silent, or has used up the time."""
    is_announced = False
    while not tracker.courier.wait_for_thread(0.05):
        now, status = time.monotonic(), tracker.courier.status()
        silent_s = now - max(began, status.last_answer)
        is_silent = silent_s > notices.SILENCE_S and not tracker.sink.is_slow_to_start
        if is_silent or now - began > wait_s:
            return
        if now - began > ANNOUNCE_WAIT_S and not is_announced:
            is_announced = True
            log.info(
                "Waiting up to %.0f s for the tracker %s. Rows of metrics still to send: %d.",
                began + wait_s - now,
                tracker.name,
                status.undelivered,
            )


def _finish(tracker: _Tracker, began: float) -> None:
    gave_up = not tracker.courier.wait_for_thread(0)
    try:
        tracker.courier.take_turn()
    finally:
        status = tracker.courier.status()
        tracker.courier.abandon()
        tracker.notices.at_end(status, time.monotonic() - began, gave_up)
