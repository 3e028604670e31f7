"""Tells the user about a tracker's trouble, without repeating itself."""

import logging
import os
import time

from ray_wds.base.errors import tidy
from ray_wds.data.storage.locations import scrub
from ray_wds.training.metrics.trackers import courier
from ray_wds.training.metrics.trackers.courier import Status
from ray_wds.training.metrics.trackers.sink import TrackerError

log = logging.getLogger(__name__)

SILENCE_S = 30.0  # a tracker that takes this long over one call counts as silent
REPEAT_AFTER_S = 600.0


class Notices:
    """What has been said about one tracker."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._said_at: dict[str, float] = {}
        self._seen = Status()
        self._owes_good_news = False

    def during_run(self, status: Status) -> None:
        self._say_what_changed(status)
        if status.busy_since is not None and time.monotonic() - status.busy_since > SILENCE_S:
            self._warn(
                "silent",
                f"has not answered for {time.monotonic() - status.busy_since:.0f} s, and training "
                f"goes on. Rows of metrics that wait for it: {status.undelivered:,}.",
            )

    def at_end(self, status: Status, waited_s: float, gave_up: bool) -> None:
        self._say_what_changed(status)
        if status.is_off:
            return
        losses = {
            "still waiting": status.undelivered,
            "dropped from its full queue": status.dropped,
            "refused": status.refused,
        }
        counts = ", ".join(f"{count:,} {how}" for how, count in losses.items() if count)
        problems = []
        if gave_up:
            problems.append(f"was given up {waited_s:.0f} s after the run's end")
        elif not status.is_closed:
            problems.append("could not be closed")
        if counts:
            problems.append(f"lacks rows of metrics: {counts}")
        if problems:
            self._warn("end", " and ".join(problems) + ".")

    def _say_what_changed(self, status: Status) -> None:
        seen, self._seen = self._seen, status
        if status.moved_because and not seen.moved_because:
            self._warn(
                "moved",
                "is called on the training thread from now on, so steps wait for it: "
                f"{status.moved_because}. Give it on_training_thread = True to ask for that.",
            )
        if status.failures > seen.failures:
            cause = _describe(status.last_error)
            if status.is_off:
                way_out = f"In a clone of ray_wds, run pip install '.[{self._name}]'."
                self._warn("off", f"is off: {cause}. {way_out}")
            elif self._warn("failed", f"failed, and training goes on: {cause}. It is tried again."):
                self._owes_good_news = True
        elif self._owes_good_news and status.failing_since is None:
            self._owes_good_news = False
            log.info("The tracker %s works again.", self._name)
        if status.dropped > seen.dropped:
            self._warn(
                "dropping",
                f"is more than {courier.MAX_WAITING_ROWS:,} rows of metrics behind, so the oldest "
                "are dropped. Raise log_every_s to send fewer.",
            )

    def _warn(self, kind: str, message: str) -> bool:
        """Warn, unless the same kind of warning is recent. Return whether it was given."""
        now = time.monotonic()
        if kind in self._said_at and now - self._said_at[kind] < REPEAT_AFTER_S:
            return False
        self._said_at[kind] = now
        without_secrets = scrub(message, os.environ.get("MLFLOW_TRACKING_URI", ""))
        log.warning("%s", tidy(f"The tracker {self._name} {without_secrets}"))
        return True


def _describe(error: Exception | None) -> str:
    text = str(error) if isinstance(error, TrackerError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split()).rstrip(".")
