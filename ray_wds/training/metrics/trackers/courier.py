"""A queue and a thread that carry rows to one sink, so that the loop never waits for it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ray_wds.training.metrics.trackers.sink import NeedsTrainingThread, Outcome, Row, Sink, Values
from ray_wds.training.metrics.trackers.threads import start_thread

MAX_WAITING_ROWS = 10_000
FIRST_PAUSE_S = 0.1  # between the attempts of a sink that fails; it doubles up to the longest
LONGEST_PAUSE_S = 10.0
FAILING_WAIT_S = 5.0  # how long a sink that fails is tried again once the run has ended


@dataclass
class Status:
    """How a courier is doing. Times are of `time.monotonic`."""

    undelivered: int = 0  # rows that wait, or are being sent
    dropped: int = 0  # rows that a full queue pushed out
    refused: int = 0  # rows whose only attempt failed
    failures: int = 0
    last_error: Exception | None = None
    failing_since: float | None = None
    busy_since: float | None = None
    last_call_s: float = 0.0
    last_answer: float = 0.0
    moved_because: str | None = None  # why the training thread has taken the calls over
    is_off: bool = False  # because its library is missing
    is_closed: bool = False


class Courier:
    """Delivers in order, and retries what may be repeated.

    Its thread never logs, since a worker forked at that moment would inherit a locked stream. The
    training thread reads `status` and speaks for it.
    """

    def __init__(self, sink: Sink, params: Values, on_training_thread: bool = False) -> None:
        self._sink = sink
        self._params: Values | None = params  # until they are delivered
        self._is_open = False
        self._changed = threading.Condition()  # guards all that follows
        self._status = Status()
        self._rows: deque[Row] = deque()
        self._is_idle = False
        self._outcome: Outcome | None = None
        self._ended_at = 0.0
        self._rows_deadline = float("inf")
        self._is_abandoned = False
        self._exit_request: BaseException | None = None
        self._needs_training_thread = on_training_thread
        self._has_thread = not on_training_thread
        if self._has_thread:
            start_thread(self._run)

    # What the training thread calls

    def status(self) -> Status:
        with self._changed:
            return replace(self._status)

    def put(self, row: Row) -> None:
        with self._changed:
            if self._status.is_off:
                return
            self._rows.append(row)
            self._status.undelivered += 1
            self._drop_excess()
            self._is_idle = False
            self._changed.notify_all()

    def wait_if_quick(self, limit_s: float, since: float) -> None:
        """Wait until all is delivered, or `limit_s` after `since`. A slow sink gets no wait."""

        def is_pointless() -> bool:
            status = self._status
            is_stuck = status.busy_since is not None and since - status.busy_since > limit_s
            is_retrying = status.failing_since is not None and self._sink.is_repeatable
            is_slow = status.last_call_s > limit_s
            return self._is_idle or not self._has_thread or is_stuck or is_retrying or is_slow

        with self._changed:
            self._changed.wait_for(is_pointless, since + limit_s - time.monotonic())

    def take_turn(self) -> None:
        """Make the calls that need the training thread, and pass on a tracker's `sys.exit`."""
        if self._needs_training_thread:
            if not self._is_open or self._rows:
                self._deliver()
            while self._is_open and self._rows and self._exit_request is None:
                self._deliver()
            if self._outcome is not None:
                self._close(self._outcome)
        with self._changed:
            request, self._exit_request = self._exit_request, None
        if request is not None:
            raise request

    def end(self, outcome: Outcome, rows_deadline: float) -> None:
        """Have the sink closed: after the last row, or at the deadline in place of the rest."""
        with self._changed:
            self._outcome = outcome
            self._ended_at = time.monotonic()
            self._rows_deadline = rows_deadline
            self._changed.notify_all()

    def wait_for_thread(self, timeout_s: float) -> bool:
        """Return whether the thread has nothing more to do."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._has_thread, timeout_s)

    def abandon(self) -> None:
        """Start no more calls. One that is under way cannot be stopped on a thread."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()
        self._sink.release()

    # The courier's own thread

    def _run(self) -> None:
        try:
            self._deliver_until_the_end()
            while self._outcome is not None and not self._is_abandoned:
                if self._close(self._outcome) or not self._sink.is_repeatable:
                    break
                if not self._pause(FIRST_PAUSE_S):
                    break
        except NeedsTrainingThread as reason:
            self._status.moved_because = str(reason)
        finally:
            with self._changed:
                self._has_thread = False
                self._needs_training_thread = self._status.moved_because is not None
                self._changed.notify_all()

    def _deliver_until_the_end(self) -> None:
        pause_s = FIRST_PAUSE_S
        while not self._is_abandoned and time.monotonic() < self._rows_deadline:
            if self._deliver():
                pause_s = FIRST_PAUSE_S
                if not self._wait_for_rows():
                    return
            elif self._pause(pause_s):
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            else:
                return

    def _wait_for_rows(self) -> bool:
        with self._changed:
            self._is_idle = not self._rows
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._rows or self._outcome or self._is_abandoned)
            return bool(self._rows)

    def _pause(self, seconds: float) -> bool:
        """Wait after a failure, and return whether another attempt is worth making."""
        with self._changed:
            if self._status.is_off:
                return False
            if self._outcome is None:
                self._changed.wait_for(lambda: self._outcome or self._is_abandoned, seconds)
                return True
            since = max(self._ended_at, self._status.failing_since or 0.0)
            left_s = since + FAILING_WAIT_S - time.monotonic()
            if left_s <= 0:
                return False
            self._changed.wait_for(lambda: self._is_abandoned, min(left_s, FAILING_WAIT_S / 10))
            return True

    # Whichever thread makes the calls

    def _deliver(self) -> bool:
        """Send what is next. Return False if that has to be tried again."""
        if not self._is_open:
            self._is_open = self._attempt(self._sink.open)
            if not self._is_open:
                return False
        self._deliver_params()
        with self._changed:
            count = 0 if self._is_abandoned else min(len(self._rows), self._sink.rows_per_call)
            rows = [self._rows.popleft() for _ in range(count)]
        if not rows:
            return True
        try:
            worked = self._attempt(self._sink.log_rows, rows)
        except NeedsTrainingThread:
            self._put_back(rows)
            raise
        if not worked and self._sink.is_repeatable:
            self._put_back(rows)
            return False
        with self._changed:
            self._status.undelivered -= len(rows)
            if not worked:
                self._status.refused += len(rows)
        return True

    def _deliver_params(self) -> None:
        if self._params is not None and self._attempt(self._sink.log_params, self._params):
            self._params = None

    def _close(self, outcome: Outcome) -> bool:
        """Return whether the sink needs no further attempt at closing."""
        if self._is_open:
            if self._sink.is_repeatable:
                self._deliver_params()
            self._status.is_closed = self._attempt(self._sink.close, outcome)
        return self._status.is_closed or not self._is_open

    def _put_back(self, rows: list[Row]) -> None:
        with self._changed:
            self._rows.extendleft(reversed(rows))
            self._drop_excess()

    def _drop_excess(self) -> None:
        while len(self._rows) > MAX_WAITING_ROWS:
            self._rows.popleft()
            self._status.undelivered -= 1
            self._status.dropped += 1

    def _attempt(self, method: Callable[..., None], *arguments: Any) -> bool:
        """Call the sink, note how that went, and return whether it worked."""
        began = time.monotonic()
        self._status.busy_since = began
        failure: Exception | None = None
        try:
            method(*arguments)
        except Exception as error:
            if isinstance(error, NeedsTrainingThread) and self._has_thread:
                raise
            failure = error
        except BaseException as request:
            self._exit_request = request
        finally:
            self._status.busy_since = None
        with self._changed:
            status = self._status
            status.last_answer = time.monotonic()
            status.last_call_s = status.last_answer - began
            if failure is None:
                status.failing_since = None
            else:
                status.failures += 1
                status.last_error = failure
                status.failing_since = status.failing_since or status.last_answer
                status.is_off = isinstance(failure, ImportError) and not self._is_open
            self._changed.notify_all()
        return failure is None
