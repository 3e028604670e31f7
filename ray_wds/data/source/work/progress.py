"""Says how far the work on many shards is."""

import logging
import sys
import threading
import time

from ray_wds.base.progress import Status, tell
from ray_wds.base.sizes import format_size

log = logging.getLogger(__name__)

_EVERY_S = 5


class ShardProgress:
    """Feeds a progress bar, or logs once the work has lasted a while. Threads may share it.

    Args:
        size: The bytes that are expected to be fetched, or 0.
        sharers: The processes that each do a part of the work.
    """

    def __init__(self, what: str, shards: int, size: int = 0, sharers: int = 1) -> None:
        self._what, self._shards, self._size, self._sharers = what, shards, size, sharers
        self._done = self._fetched = 0
        self._began = time.monotonic()
        self._due = self._began + _EVERY_S
        self._lock = threading.Lock()

    def advance(self, shards: int = 1) -> None:
        with self._lock:
            self._done += shards
            self._speak_if_due()

    def add_bytes(self, size: int) -> None:
        with self._lock:
            self._fetched += size
            self._speak_if_due()

    def _speak_if_due(self) -> None:
        if self._done > self._shards or not self._shards:
            return
        detail = f"{self._done:,} of {self._shards:,} shards"
        if self._fetched:
            of_all = f" of about {format_size(self._size)}" if self._size else ""
            detail += f", {format_size(self._fetched)}{of_all} fetched"
        if self._sharers > 1:
            detail += f" by this one of {self._sharers} ranks"
        by_bytes = self._fetched / self._size if self._size else 0
        share = self._sharers * max(self._done / self._shards, by_bytes)
        is_shown = tell(Status(self._what, share, 1, detail))
        if self._done == self._shards:
            tell(None)
        now = time.monotonic()
        if is_shown or now < self._due:
            return
        self._due = now + _EVERY_S
        line = f"{self._what}: {detail}"
        if 0 < share < 1:
            line += f", about {(now - self._began) * (1 - share) / share:,.0f} s left"
        if log.isEnabledFor(logging.INFO):
            log.info(line)
        else:
            sys.stderr.write(line + "\n")
