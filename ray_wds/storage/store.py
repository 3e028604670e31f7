"""What every kind of store offers, how it fails and checks a transfer, and the local store."""

import contextlib
import os
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_64

from ray_wds.base.locks import Handle

Chunks = Generator[bytes, None, None]
Retry = Callable[[Callable[[], Any]], Any]

CHANGED = "it changed while it was being read. Start again once nothing writes to it"
# The server lacks a method, a version or an extension, is set up in a loop, or wants a login.
_PERMANENT_5XX = (501, 505, 506, 508, 510, 511)
_CHUNK_BYTES = 1 << 20
LEAST_BYTES_PER_S = 1000


class Stat(NamedTuple):
    """What a store says about an object without reading it."""

    size: int | None
    version: str  # changes when the object does, as far as the store can tell
    is_versioned: bool = True  # False where the object may change and keep its `version`
    # Only HTTP has these, by which it compares the answers of a server and its replicas.
    etag: str = ""
    modified: str = ""
    is_settled: bool = False  # whether any later change must have another date


class Entry(NamedTuple):
    """One line of a listing."""

    name: str  # relative to the folder that was listed. A folder's ends with a slash
    size: int = 0
    modified: float | None = None


class Session:
    """What one source has learnt from its stores, and holds to. Its views share it."""

    def __init__(self) -> None:
        self.revisions: dict[str, str] = {}  # of the Hub's repositories
        self.addresses: dict[str, str] = {}  # where redirects have led
        self.job = uuid.uuid4().hex  # names the copies of objects that have no version
        self.is_agreed = False  # whether the other ranks have the same `job`
        self.locks: dict[str, Handle] = {}  # by cache folder; they keep those copies there


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class Unavailable(TransientError):
    """The store answered that it cannot serve now, so the location itself is no mistake."""

    def __init__(self, cause: str, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class Stalled(TransientError):
    """A transfer was silent, or only dripped, for the length of the time-out."""


class LikelyMistake(TransientError):
    """A failure that is worth a few more attempts, but does not look like an outage."""


class PermanentError(Exception):
    """A failure that no retry will mend."""


class NotFound(PermanentError):
    """The store knows no such object."""


class Denied(PermanentError):
    """The store has refused access, so the object may well exist."""


class NoRanges(Exception):
    """The store cannot give a part of the object without sending all that comes before it."""


class Pace:
    """Judges a transfer from its first byte on, each time it has been waited for `timeout_s`.

    Only the time spent waiting for bytes counts, so a slow consumer is no stall.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._has_begun = False
        self._received = 0
        self._waited_s = 0.0

    def record(self, received: int, waited_s: float) -> None:
        """Add one read, and raise `Stalled` if too little has come."""
        if not received:
            return
        self._received += received
        if self._has_begun:
            self._waited_s += waited_s
        self._has_begun = True
        if self._waited_s < self._timeout_s:
            return
        if self._received < LEAST_BYTES_PER_S * self._waited_s:
            raise Stalled(
                f"the transfer stalled: {self._received:,} bytes came in {self._waited_s:.1f} s, "
                f"under {LEAST_BYTES_PER_S:,} a second"
            )
        self._received, self._waited_s = 0, 0.0


class Replay:
    """The length and checksum of what one transfer has yielded, over all its attempts."""

    def __init__(self) -> None:
        self.length = 0
        self._checksum = xxh3_64()

    def restarted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield what is new in chunks that begin at the transfer's start."""
        to_repeat, checksum = self.length, xxh3_64()
        for chunk in chunks:
            repeated, new = chunk[:to_repeat], chunk[to_repeat:]
            checksum.update(repeated)
            to_repeat -= len(repeated)
            if repeated and not to_repeat and checksum.digest() != self._checksum.digest():
                raise PermanentError(CHANGED)
            if new:
                self.length += len(new)
                self._checksum.update(new)
                yield new
        if to_repeat:
            raise PermanentError(CHANGED)


class Store(ABC):
    """Access to one location. Each method makes one attempt, and the `Fetcher` retries."""

    def __init__(self, url: str, timeout_s: float, session: Session) -> None:
        self.url, self.timeout_s, self.session = url, timeout_s, session
        self.replay = Replay()  # for a transfer that cannot go on from its last byte

    @abstractmethod
    def stat(self) -> Stat:
        """Return the object's size and version."""

    @abstractmethod
    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        """Yield bytes `start` to `stop` of the version that `stat` describes, in non-empty chunks.

        A `stop` of None means the object's end. With any other, a store that cannot seek raises
        `NoRanges`.
        """

    def list(self, recursive: bool) -> Iterator[Entry]:
        """Yield what this folder holds, or all files below it. A missing one is empty."""
        raise PermanentError("this kind of location cannot be listed")

    def write(self, file: Handle, retry: Retry) -> None:
        """Store a file's content, whole or not at all. Each request goes through `retry`."""
        raise PermanentError("this kind of location cannot be written to")

    def copy_from(self, source: Any) -> None:
        """Take the content of another object of this store, whole or not at all."""
        raise PermanentError("this kind of location cannot copy")

    def delete(self) -> None:
        """Remove the object, if there is one."""
        raise PermanentError("this kind of location cannot be written to")


def is_retryable(status: int) -> bool:
    """Tell whether a later request may get another HTTP status than this one."""
    return status in (408, 425, 429) or (status >= 500 and status not in _PERMANENT_5XX)


def byte_range(chunks: Iterable[bytes], start: int, stop: int | None) -> Iterator[bytes]:
    """Yield bytes `start` to `stop` of a stream that cannot seek, and read no further."""
    position = 0
    for chunk in chunks:
        part = chunk[max(0, start - position) : None if stop is None else stop - position]
        position += len(chunk)
        if part:
            yield part
        if stop is not None and position >= stop:
            return


def read_file(file: BinaryIO, start: int, stop: int | None, chunk_bytes: int) -> Iterator[bytes]:
    """Yield bytes `start` to `stop` of a file that can seek."""
    file.seek(start)
    left = sys.maxsize if stop is None else stop - start
    while left > 0 and (chunk := file.read(min(chunk_bytes, left))):
        yield chunk
        left -= len(chunk)


def chunks_of(file: Handle) -> Iterator[bytes]:
    return (file.read(_CHUNK_BYTES, at) for at in range(0, file.size(), _CHUNK_BYTES))


def stat_of(result: os.stat_result) -> Stat:
    return Stat(result.st_size, f"{result.st_size} {result.st_mtime_ns} {result.st_ctime_ns}")


class LocalStore(Store):
    """A file at an absolute path."""

    def stat(self) -> Stat:
        try:
            return stat_of(os.stat(self.url))
        except OSError as error:
            raise NotFound(error.strerror) from None

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        try:
            with open(self.url, "rb") as file:
                yield from read_file(file, start, stop, _CHUNK_BYTES)
                if stat_of(os.fstat(file.fileno())) != stat:
                    raise PermanentError(CHANGED)
        except OSError as error:
            raise NotFound(error.strerror) from None

    def list(self, recursive: bool) -> Iterator[Entry]:
        def fail(error: OSError) -> None:
            if isinstance(error, PermissionError):  # its shards would be left out unnoticed
                raise Denied(f"{error.strerror} for {error.filename}")

        for parent, folders, files in os.walk(self.url, onerror=fail, followlinks=True):
            within = f"{os.path.relpath(parent, self.url)}/".removeprefix("./")
            yield from (Entry(within + name) for name in files)
            if not recursive:
                yield from (Entry(f"{name}/") for name in folders)
                return

    def write(self, file: Handle, retry: Retry) -> None:
        draft = Path(f"{self.url}.{os.getpid()}.part")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with open(draft, "wb") as written:
                written.writelines(chunks_of(file))
            draft.replace(self.url)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise PermanentError(error.strerror) from None

    def delete(self) -> None:
        try:
            Path(self.url).unlink(missing_ok=True)
        except OSError as error:
            raise PermanentError(error.strerror) from None
