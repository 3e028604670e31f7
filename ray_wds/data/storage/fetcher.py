"""Reads whole objects from any store, with retries that go on from where a transfer broke."""

import contextlib
import logging
import random
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from ray_wds.base.errors import ShardError
from ray_wds.data.storage.cache import Cancelled
from ray_wds.data.storage.locations import redact, scrub
from ray_wds.data.storage.stores import store_for
from ray_wds.data.storage.stores.base import NotFound, PermanentError, Stat, TransientError

log = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 20
_jitter = random.SystemRandom()  # the global generator is the caller's


@dataclass(frozen=True)
class Fetcher:
    timeout_s: float
    retries: int
    cancel: threading.Event = field(default_factory=threading.Event)

    def stat(self, url: str) -> Stat:
        return self.attempt(url, store_for(url, self.timeout_s).stat)

    def read_if_present(self, url: str, limit: int) -> bytes | None:
        """Return a small file's content, or None where it is missing or forbidden."""

        def stat_or_none() -> Stat | None:
            with contextlib.suppress(NotFound):
                return store_for(url, self.timeout_s).stat()
            return None

        if (stat := self.attempt(url, stat_or_none)) is None:
            return None
        data = bytearray()
        for chunk in self.chunks(url, stat):
            data += chunk
            if max(len(data), stat.size or 0) > limit:
                raise ShardError(f"{redact(url)} is over the limit of {limit:,} bytes.")
        return bytes(data)

    def chunks(self, url: str, stat: Stat) -> Generator[bytes, None, None]:
        """Yield every byte of the object once, or raise."""
        store = store_for(url, self.timeout_s)
        offset = failures = 0
        while True:
            log.debug("Opening %s at byte %d", redact(url), offset)
            try:
                with contextlib.closing(store.read(offset, stat)) as chunks:
                    for chunk in chunks:
                        if self.cancel.is_set():
                            raise Cancelled
                        offset, failures = offset + len(chunk), 0
                        yield chunk
                if stat.size is None or offset == stat.size:
                    return
                raise TransientError(f"the transfer ended after {offset:,} of {stat.size:,} bytes")
            except (TransientError, PermanentError) as error:
                failures += 1
                failure = error
            self._pause_or_fail(url, failure, failures)

    def attempt(self, url: str, call: Callable[[], T]) -> T:
        """Make a call to a store, again while it fails in passing."""
        failures = 0
        while True:
            try:
                return call()
            except (TransientError, PermanentError) as error:
                failures += 1
                failure = error
            self._pause_or_fail(url, failure, failures)

    def _pause_or_fail(self, url: str, error: Exception, failures: int) -> None:
        """Called outside `except`, so that no unscrubbed error is chained to the one raised."""
        cause = scrub(str(error), url).rstrip(".")
        if isinstance(error, PermanentError):
            raise ShardError(f"Cannot read {redact(url)}: {cause}.")
        if failures > self.retries:
            raise ShardError(f"Cannot read {redact(url)} in {failures} attempts: {cause}.")
        pause = min(_FIRST_PAUSE_S * 2 ** (failures - 1), _LONGEST_PAUSE_S) * _jitter.uniform(
            0.5, 1
        )
        log.info("Reading %s again in %.1f s: %s", redact(url), pause, cause)
        if self.cancel.wait(pause):
            raise Cancelled
