"""Every other scheme, through fsspec.

It avoids fsspec's `isfile`, `isdir`, `exists` and `find`, which take any error for a missing file.
"""

import contextlib
import uuid
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import fsspec

from ray_wds.base.locks import Handle
from ray_wds.storage.locations import scheme
from ray_wds.storage.store import (
    CHANGED,
    Chunks,
    Denied,
    Entry,
    LikelyMistake,
    NotFound,
    PermanentError,
    Retry,
    Stat,
    Store,
    TransientError,
    Unavailable,
    chunks_of,
    is_retryable,
    read_file,
)

_CHUNK_BYTES = 8 << 20
_VERSIONS = (
    *("ETag", "etag", "generation", "md5", "blob_id", "Last-Modified", "mtime", "created"),
    *("LastModified", "last_modified", "modify", "modificationTime", "sha", "CRC"),
)


class FsspecStore(Store):
    """A file in any file system that fsspec knows. Its version costs a request of its own."""

    def stat(self) -> Stat:
        with self._opened() as (filesystem, path):
            facts = filesystem.info(path)
        if facts["type"] == "directory":
            raise NotFound("it is a folder")
        versions = [facts[key] for key in _VERSIONS if facts.get(key)]
        return Stat(facts["size"], f"{facts['size']} {versions}", is_versioned=bool(versions))

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        options = {} if stop is None else {"cache_type": "none"}  # it would read megabytes ahead
        with self._opened() as (filesystem, path), filesystem.open(path, "rb", **options) as file:
            yield from read_file(file, start, stop, _CHUNK_BYTES)
        if not stat.version.startswith(self.stat().version):
            raise PermanentError(CHANGED)

    def list(self, recursive: bool, within: str = "") -> Iterator[Entry]:
        try:
            with self._opened() as (filesystem, path):
                folder = f"{path.rstrip('/')}/{within}".rstrip("/") if within else path
                listing = filesystem.ls(folder, detail=True)
        except NotFound:
            return
        for facts in listing:
            if facts["name"].strip("/") == folder.strip("/"):
                continue
            name = within + facts["name"].rstrip("/").rpartition("/")[2]
            time = facts.get("mtime")
            time = time.timestamp() if isinstance(time, datetime) else time
            if facts["type"] != "directory":
                yield Entry(name, facts["size"], time if isinstance(time, int | float) else None)
            elif recursive:
                yield from self.list(recursive, f"{name}/")
            else:
                yield Entry(f"{name}/")

    def write(self, file: Handle, retry: Retry) -> None:
        def attempt() -> None:
            with self._opened() as (filesystem, path):
                folder, slash, _ = path.rpartition("/")
                if folder:
                    filesystem.makedirs(folder, exist_ok=True)
                draft = f"{folder}{slash}.draft-{name}"
                try:
                    with filesystem.open(draft, "wb") as written:
                        for chunk in chunks_of(file):
                            written.write(chunk)
                    filesystem.mv(draft, path)
                except BaseException:
                    with contextlib.suppress(Exception):
                        filesystem.rm_file(draft)
                    raise

        name = uuid.uuid4().hex  # one for all attempts, so that the last covers the others' remains
        retry(attempt)

    def delete(self) -> None:
        with self._opened() as (filesystem, path), contextlib.suppress(FileNotFoundError):
            (filesystem.rmdir if self.url.endswith("/") else filesystem.rm_file)(path)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        try:
            opened = fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise PermanentError(f"fsspec cannot open {scheme(self.url)}: URLs ({error})") from None
        except Exception as error:
            raise as_store_error(error) from None
        try:
            yield opened
        except Exception as error:  # each backend has errors of its own
            raise as_store_error(error) from None


def as_store_error(error: BaseException) -> Exception:
    """Judge an error of fsspec's or pyarrow's. Some backends report any as a missing file."""
    cause = error.__cause__
    is_from_aiohttp = any(kind.__name__ == "ClientConnectionError" for kind in type(cause).__mro__)
    is_network = is_from_aiohttp or isinstance(cause, ConnectionError | TimeoutError)
    if cause is not None and (is_network or is_retryable(_status_of(cause))):
        error = cause
    text = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    status = _status_of(error)
    is_absent = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
    if is_absent or status == 404:
        return NotFound("404, no such object")
    if isinstance(error, PermissionError) or status in (401, 403) or "ACCESS_DENIED" in text:
        return Denied(f"403, access denied; check the credentials ({error})")
    if status:
        return Unavailable(text) if is_retryable(status) else LikelyMistake(text)
    if isinstance(error, NotImplementedError):
        return PermanentError(f"its file system cannot do that ({text.rstrip(': ')})")
    return PermanentError(str(error)) if isinstance(error, ValueError) else TransientError(text)


def _status_of(error: BaseException) -> int:
    """Return the HTTP status in an error of aiohttp, requests, httpx or a cloud's SDK, or 0."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return 0
