"""Reads from and writes to any store, with the one loop that rides out an outage."""

import contextlib
import functools
import io
import logging
import pkgutil
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray_wds.base.errors import ShardError, tidy
from ray_wds.base.locks import Handle
from ray_wds.storage.cache import Cancelled
from ray_wds.storage.locations import (
    HUB_DATA_SET,
    PIPE,
    origin,
    redact,
    scheme,
    scrub,
    split_query,
    unsigned,
)
from ray_wds.storage.store import (
    LEAST_BYTES_PER_S,
    Chunks,
    Denied,
    Entry,
    LikelyMistake,
    LocalStore,
    NotFound,
    PermanentError,
    Session,
    Stalled,
    Stat,
    Store,
    TransientError,
    Unavailable,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

_STORES = {  # by scheme. A module is loaded when it is first needed
    "pipe": "pipe:PipeStore",
    "http": "http:HttpStore",
    "https": "http:HttpStore",
    "s3": "buckets:S3",
    "gs": "buckets:GoogleStorage",
    "gcs": "buckets:GoogleStorage",
    "az": "buckets:Azure",
}
_DOING = {"read": "Reading", "write": "Writing"}
_LEAST_PROGRESS_BYTES = 1000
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

    def __init__(
        self, url: str, retries: int | None, cancel: threading.Event, verb: str = "read"
    ) -> None:
        self._url, self._retries, self._cancel, self._verb = url, retries, cancel, verb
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
                log.warning("%s works again, after %.0f s.", self._doing, lasted)

    def pause_or_fail(self, error: Exception) -> None:
        """Call this outside `except`, or the store's error and its secrets are chained to ours."""
        cause = scrub(str(error), self._url).rstrip(".")
        if isinstance(error, PermanentError):
            may_have_expired = "403" in cause and unsigned(self._url) != self._url
            hint = " Its signature or login may have expired." if may_have_expired else ""
            raise ShardError(f"Cannot {self._verb} {redact(self._url)}: {cause}.{hint}")
        if isinstance(error, Unavailable):
            self.note_answer()
        if not self._failures:
            self._first_failed_at = self._retried_at = time.monotonic()
        self._failures += 1
        is_outage = self._origin in _answered and not isinstance(error, LikelyMistake)
        self._fail_if_spent(cause, is_outage)
        pause = self._pause_after(error)
        log.info("%s again in %.1f s: %s", self._doing, pause, tidy(cause))
        if isinstance(error, Stalled):  # which has taken long already
            self._warn(cause, is_outage)
        self._wait(pause, cause, is_outage)
        self._retried_at = time.monotonic()

    @property
    def _doing(self) -> str:
        return f"{_DOING[self._verb]} {redact(self._url)}"

    def _fail_if_spent(self, cause: str, is_outage: bool) -> None:
        lasted = time.monotonic() - self._first_failed_at
        what = f"Cannot {self._verb} {redact(self._url)} in {self._failures} attempts"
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
        what = f"{self._doing} has failed for {now - outage.began_at:.0f} s"
        log.warning("%s", tidy(f"{what}: {cause}. {plan}."))


def store_for(url: str) -> type[Store]:
    kind = scheme(url)
    if kind is None:
        return LocalStore
    name = _STORES.get(kind, "fsspec_store:FsspecStore")
    if HUB_DATA_SET.fullmatch(url):
        name = "hub:HubStore"
    elif kind in ("http", "https") and "/resolve/" in url:
        name = "hub:HubUrl"
    return pkgutil.resolve_name(f"ray_wds.storage.{name}")


def works_in_a_fork(url: str) -> bool:
    """fsspec's backends hold event loops, sessions or a JVM, which a forked child cannot use."""
    return scheme(url) in (None, *_STORES) or bool(HUB_DATA_SET.fullmatch(url))


@dataclass(frozen=True)
class Fetcher:
    """Calls stores, and retries their transient errors. Setting `cancel` ends a call early.

    `retries` bounds the attempts that follow one without progress. With None, a store that has
    answered before gets `OUTAGE_S` to come back, and any other a few attempts.

    `on_bytes` is told the length of each chunk that arrives.
    """

    timeout_s: float = 30
    retries: int | None = None
    session: Session = field(default_factory=Session)
    cancel: threading.Event = field(default_factory=threading.Event)
    on_bytes: Callable[[int], None] | None = None

    def stat(self, url: str) -> Stat:
        return self.retry(url, lambda: self._store(url).stat())

    def stat_if_present(self, url: str, or_denied: bool = True) -> Stat | None:
        """Return None for an object that is missing, or forbidden: stores often hide which."""
        absences = (NotFound, Denied) if or_denied else (NotFound,)

        def stat_or_none() -> Stat | None:
            try:
                return self._store(url).stat()
            except absences:
                return None

        return self.retry(url, stat_or_none)

    def list(self, url: str, recursive: bool) -> list[Entry]:
        return self.retry(url, lambda: [*self._store(url).list(recursive)])

    def is_folder(self, url: str) -> bool:
        def has_entries() -> bool:
            store = self._store(url)
            try:
                return next(store.list(recursive=False), None) is not None
            except (NotFound, Denied):  # one may be allowed to read, and not to list
                with contextlib.suppress(NotFound, Denied):
                    store.stat()
                    return False
                raise

        return self.retry(url, has_entries)

    def write(self, url: str, file: Handle) -> None:
        """Store a file's content, whole or not at all."""
        retry = functools.partial(self.retry, url, verb="write")
        try:
            self._store(url).write(file, retry)
        except PermanentError as error:
            raise ShardError(f"Cannot write {redact(url)}: {error}.") from None

    def copy(self, source: str, url: str) -> None:
        """Have a store copy one of its files. There is one attempt, since writing can serve too."""
        try:
            self._store(url).copy_from(self._store(source))
        except (PermanentError, TransientError) as error:
            raise ShardError(f"Cannot copy to {redact(url)}: {error}.") from None

    def check_writable(self, url: str) -> None:
        """Find that out before the work for it, which may take hours."""
        path, query = split_query(url)
        with Handle.in_memory() as nothing:
            self.write(f"{path}.part{query}", nothing)
        with contextlib.suppress(ShardError):  # the user may be allowed only to add
            self.delete(f"{path}.part{query}")

    def delete(self, url: str) -> None:
        self.retry(url, lambda: self._store(url).delete(), verb="write")

    def read_if_present(self, url: str, limit: int) -> bytes | None:
        """Return a small file's content, or None where it is missing or forbidden."""
        stat = self.stat_if_present(url)
        if stat is None:
            return None
        data = bytearray()
        for chunk in self.chunks(url, stat):
            data += chunk
            if max(len(data), stat.size or 0) > limit:
                raise ShardError(f"{redact(url)} is over the limit of {limit:,} bytes.")
        return bytes(data)

    def read(self, url: str, stat: Stat, start: int, stop: int) -> bytes:
        """Return a range of an object.

        Raises:
            NoRanges: If the store would send all that comes before it.
        """
        return b"".join(self.chunks(url, stat, start, stop)) if start < stop else b""

    def chunks(self, url: str, stat: Stat, start: int = 0, stop: int | None = None) -> Chunks:
        """Yield each byte from `start` to `stop`, by default the object's end, once. Or raise."""
        store: Store | None = None
        end = stat.size if stop is None else stop
        attempts = Attempts(url, self.retries, self.cancel)
        enough = _LEAST_PROGRESS_BYTES  # a small range is soon over even in small pieces
        if end is not None:
            enough = min(enough, 1 + (end - start) // 16)
        # An attempt that drips has given less than this when it is found to have stalled.
        more_than_a_drip = 2 * LEAST_BYTES_PER_S * self.timeout_s
        position = start
        while True:
            if log.isEnabledFor(logging.DEBUG):
                log.debug("Opening %s at byte %d", redact(url), position)
            opened_at = position
            try:
                store = store or self._store(url)
                with contextlib.closing(store.read(position, stop, stat)) as chunks:
                    for chunk in chunks:
                        if self.cancel.is_set():
                            raise Cancelled
                        position += len(chunk)
                        attempts.note_answer()
                        if position - opened_at >= more_than_a_drip:
                            attempts.note_progress()
                        if self.on_bytes:
                            self.on_bytes(len(chunk))
                        yield chunk
                if end is None or position == end:
                    attempts.note_progress()
                    return
                raise TransientError(f"the transfer ended after {position:,} of {end:,} bytes")
            except (TransientError, PermanentError) as error:
                failure = error
            if position - opened_at >= enough and not isinstance(failure, Stalled):
                attempts.note_progress()
            attempts.pause_or_fail(failure)

    def retry(self, url: str, call: Callable[[], T], verb: str = "read") -> T:
        """Make a call to a store, retrying transient errors."""
        attempts = Attempts(url, self.retries, self.cancel, verb)
        while True:
            try:
                result = call()
            except (TransientError, PermanentError) as error:
                failure = error
            else:
                if not url.startswith(PIPE):  # only reading runs a command
                    attempts.note_answer()
                attempts.note_progress()
                return result
            attempts.pause_or_fail(failure)

    def _store(self, url: str) -> Store:
        return store_for(url)(url, self.timeout_s, self.session)


class RemoteFile(io.RawIOBase):
    """Each read is a request, and may raise `NoRanges`."""

    def __init__(self, url: str, stat: Stat, fetcher: Fetcher) -> None:
        self._url, self._stat, self._fetcher = url, stat, fetcher
        self._size, self._position = stat.size or 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = self._fetcher.read(self._url, self._stat, self._position, stop)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
