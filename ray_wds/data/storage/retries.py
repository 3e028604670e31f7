"""Decides whether and when a failed call to a store is tried again, and reports outages."""

import logging
import random
import threading
import time
from dataclasses import dataclass

from ray_wds.base.errors import ShardError, tidy
from ray_wds.data.storage.cache import Cancelled
from ray_wds.data.storage.locations import origin, redact, scrub, unsigned
from ray_wds.data.storage.stores.base import LikelyMistake, PermanentError, Unavailable

log = logging.getLogger(__name__)

OUTAGE_S = 300  # ridden out by default; also the longest Retry-After that is heeded
_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 20
# What looks like a mistake, such as a host that has never answered, ends at either of these.
_MISTAKE_RETRIES = 6
_MISTAKE_S = 45
_FIRST_WARNING_S = 2
_WARNING_INTERVAL_S = 30
_jitter = random.SystemRandom()  # drawing from the global generator would disturb the user's


@dataclass
class _Outage:
    """An outage that the log has been told of. The times are those of `time.monotonic`."""

    began_at: float
    warned_at: float


# By origin, and shared by this process's threads, so that many transfers give one warning.
_answered: set[str] = set()
_outages: dict[str, _Outage] = {}


class Attempts:
    """Counts one call's failures since it last made progress. See `Fetcher` for `retries`."""

    def __init__(self, url: str, retries: int | None, cancel: threading.Event) -> None:
        self._url, self._retries, self._cancel = url, retries, cancel
        self._origin = origin(url)
        self._failures = 0
        self._first_failed_at = self._retried_at = 0.0

    def note_answer(self) -> None:
        """Remember that the store exists, so that its later failures are an outage."""
        _answered.add(self._origin)

    def note_progress(self) -> None:
        """Count failures from zero again, and say so if that ends an outage."""
        if self._failures:
            self._failures = 0
            outage = _outages.pop(self._origin, None)
            if outage:
                lasted = time.monotonic() - outage.began_at
                log.warning("Reading %s works again, after %.0f s.", redact(self._url), lasted)

    def pause_or_fail(self, error: Exception) -> None:
        """Call this outside `except`, or the store's error and its secrets are chained to ours."""
        cause = scrub(str(error), self._url).rstrip(".")
        if isinstance(error, PermanentError):
            may_have_expired = "403" in cause and unsigned(self._url) != self._url
            hint = " Its signature or login may have expired." if may_have_expired else ""
            raise ShardError(f"Cannot read {redact(self._url)}: {cause}.{hint}")
        if isinstance(error, Unavailable):
            self.note_answer()
        if not self._failures:
            self._first_failed_at = self._retried_at = time.monotonic()
        self._failures += 1
        is_outage = self._origin in _answered and not isinstance(error, LikelyMistake)
        self._fail_if_spent(cause, is_outage)
        pause = self._pause_after(error)
        log.info("Reading %s again in %.1f s: %s", redact(self._url), pause, tidy(cause))
        self._wait(pause, cause, is_outage)
        self._retried_at = time.monotonic()

    def _fail_if_spent(self, cause: str, is_outage: bool) -> None:
        lasted = time.monotonic() - self._first_failed_at
        what = f"Cannot read {redact(self._url)} in {self._failures} attempts"
        if self._retries is not None:
            if self._failures > self._retries:
                raise ShardError(f"{what}: {cause}.")
        elif is_outage:
            # The last attempt must have begun after the whole time, and not only ended then.
            if self._retried_at - self._first_failed_at >= OUTAGE_S:
                raise ShardError(
                    f"{what} over {lasted:.0f} s: {cause}. Start again when the store is back. To "
                    "wait longer, set retries: 100 last about 25 minutes."
                )
        elif self._failures > _MISTAKE_RETRIES or lasted >= _MISTAKE_S:
            raise ShardError(f"{what}: {cause}. Check the location.")

    def _pause_after(self, error: Exception) -> float:
        doublings = min(self._failures - 1, 32)
        pause = min(_FIRST_PAUSE_S * 2.0**doublings, _LONGEST_PAUSE_S) * _jitter.uniform(0.5, 1)
        if not isinstance(error, Unavailable):
            return pause
        asked = min(error.retry_after_s, OUTAGE_S)
        if self._retries is not None:  # whoever allows few retries does not want to wait long
            asked = min(asked, self._retries * _LONGEST_PAUSE_S)
        return asked + pause if asked >= pause else pause

    def _wait(self, pause: float, cause: str, is_outage: bool) -> None:
        while pause > 0:
            if time.monotonic() + pause - self._first_failed_at >= _FIRST_WARNING_S:
                self._warn(cause, is_outage)
            part = min(pause, _WARNING_INTERVAL_S)
            if self._cancel.wait(part):
                raise Cancelled
            pause -= part

    def _warn(self, cause: str, is_outage: bool) -> None:
        now = time.monotonic()
        outage = _outages.get(self._origin)
        if outage and now - outage.warned_at < _WARNING_INTERVAL_S:
            return
        if outage is None or now - outage.warned_at > OUTAGE_S:  # nobody saw the old one end
            outage = _outages[self._origin] = _Outage(self._first_failed_at, now)
        outage.warned_at = now
        if self._retries is not None:
            plan = f"Making retry {self._failures} of {self._retries}"
        elif is_outage:
            plan = f"Trying again until it has lasted {OUTAGE_S:g} s"
        else:
            plan = "Trying a few more times"
        what = f"Reading {redact(self._url)} has failed for {now - outage.began_at:.0f} s"
        log.warning("%s", tidy(f"{what}: {cause}. {plan}."))
