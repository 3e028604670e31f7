"""Reads from any store, with retries that go on from where a transfer broke."""

import contextlib
import logging
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ray_wds.base.errors import ShardError
from ray_wds.data.storage.cache import Cancelled
from ray_wds.data.storage.locations import redact, scrub
from ray_wds.data.storage.stores import store_for
from ray_wds.data.storage.stores.base import Chunks, NotFound, PermanentError, Stat, TransientError

log = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 20
_jitter = random.SystemRandom()  # drawing from the global generator would disturb the user's


@dataclass(frozen=True)
class Fetcher:
    """Calls stores, and retries their transient errors. Setting `cancel` ends a call early."""

    timeout_s: float
    retries: int
    cancel: threading.Event = field(default_factory=threading.Event)

    def stat(self, url: str) -> Stat:
        return self.retry(url, store_for(url, self.timeout_s).stat)

    def read_if_present(self, url: str, limit: int) -> bytes | None:
        """Return a small file's content, or None where it is missing or forbidden."""

        def stat_or_none() -> Stat | None:
            try:
                return store_for(url, self.timeout_s).stat()
            except NotFound:
                return None

        stat = self.retry(url, stat_or_none)
        if stat is None:
            return None
        data = bytearray()
        for chunk in self.chunks(url, stat):
            data += chunk
            if max(len(data), stat.size or 0) > limit:
                raise ShardError(f"{redact(url)} is over the limit of {limit:,} bytes.")
        return bytes(data)

    def chunks(self, url: str, stat: Stat, start: int = 0, stop: int | None = None) -> Chunks:
        """Yield each byte from `start` to `stop`, by default the object's end, once. Or raise."""
        store = store_for(url, self.timeout_s)
        end = stat.size if stop is None else stop
        position, failures = start, 0
        while True:
            log.debug("Opening %s at byte %d", redact(url), position)
            try:
                with contextlib.closing(store.read(position, stop, stat)) as chunks:
                    for chunk in chunks:
                        if self.cancel.is_set():
                            raise Cancelled
                        position += len(chunk)
                        failures = 0
                        yield chunk
                if end is None or position == end:
                    return
                raise TransientError(f"the transfer ended after {position:,} of {end:,} bytes")
            except (TransientError, PermanentError) as error:
                failures += 1
                failure = error
            self._pause_or_fail(url, failure, failures)

    def retry(self, url: str, call: Callable[[], T]) -> T:
        """Make a call to a store, retrying transient errors."""
        failures = 0
        while True:
            try:
                return call()
            except (TransientError, PermanentError) as error:
                failures += 1
                failure = error
            self._pause_or_fail(url, failure, failures)

    def _pause_or_fail(self, url: str, error: Exception, failures: int) -> None:
        """Call this outside `except`, or the store's error and its secrets are chained to ours."""
        cause = scrub(str(error), url).rstrip(".")
        if isinstance(error, PermanentError):
            raise ShardError(f"Cannot read {redact(url)}: {cause}.")
        if failures > self.retries:
            raise ShardError(f"Cannot read {redact(url)} in {failures} attempts: {cause}.")
        longest = min(_FIRST_PAUSE_S * 2 ** (failures - 1), _LONGEST_PAUSE_S)
        pause = longest * _jitter.uniform(0.5, 1)
        log.info("Reading %s again in %.1f s: %s", redact(url), pause, cause)
        if self.cancel.wait(pause):
            raise Cancelled
