"""S3 and Google Cloud Storage through pyarrow, and every other scheme through fsspec."""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Generator, Iterator
from glob import has_magic
from typing import Any
from urllib.parse import parse_qsl, unquote

import pyarrow.fs as pafs

from ray_wds.data.storage.locations import scheme, split_query
from ray_wds.data.storage.stores.base import (
    CHANGED,
    NotFound,
    PermanentError,
    Stat,
    Store,
    TransientError,
)

_RANGE_BYTES = 8 << 20
_DENIED = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH"
    r"|HTTP status 40[13]"
)
_NATIVE = ("s3", "gs", "gcs")
_native_pid: int | None = None


class ObjectStore(Store):
    def stat(self) -> Stat:
        with _translated():
            filesystem, path = open_filesystem(self.url, self.timeout_s)
            if scheme(self.url) not in _NATIVE:
                info = filesystem.handler.fs.info(path)
                return _stat(info["size"], info)
            with filesystem.open_input_file(path) as file:
                return _stat(file.size(), file.metadata())

    def read(self, offset: int, stat: Stat) -> Generator[bytes, None, None]:
        with _translated():
            filesystem, path = open_filesystem(self.url, self.timeout_s)
            with filesystem.open_input_file(path) as file:
                file.seek(offset)
                yield from iter(lambda: file.read(_RANGE_BYTES), b"")
        if self.stat() != stat:
            raise PermanentError(CHANGED)

    def is_folder(self) -> bool:
        with _translated():
            filesystem, path = open_filesystem(self.url, self.timeout_s)
            return bool(filesystem.get_file_info(path).type == pafs.FileType.Directory)

    def glob(self) -> list[str]:
        """List the files that match this URL's wildcards, as URLs."""
        pattern, query = split_query(self.url)
        parts = pattern.split("/")
        fixed = next(i for i, part in enumerate(parts) if has_magic(part))
        folder, wanted = "/".join(parts[:fixed]), parts[fixed:]
        with _translated():
            filesystem, path = open_filesystem(folder + query, self.timeout_s)
            selector = pafs.FileSelector(path, True, recursive=len(wanted) > 1 or "**" in wanted)
            files = [info.path for info in filesystem.get_file_info(selector) if info.is_file]
        names = (file.lstrip("/").removeprefix(path.strip("/")).lstrip("/") for file in files)
        return [f"{folder}/{name}" for name in names if _matches(name.split("/"), wanted)]


def open_filesystem(url: str, timeout_s: float = 30) -> tuple[Any, str]:
    """Return a pyarrow file system for any URL or absolute path, and the path within it."""
    global _native_pid
    kind = scheme(url)
    if not kind:
        return pafs.LocalFileSystem(), url
    if kind not in _NATIVE:
        import fsspec

        try:
            filesystem, path = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise PermanentError(f"fsspec cannot open {kind}: URLs ({error})") from None
        return pafs.PyFileSystem(pafs.FSSpecHandler(filesystem)), path
    if _native_pid not in (None, os.getpid()):
        raise PermanentError(
            "pyarrow's client returns wrong bytes or hangs in a forked process. Read through "
            "ray_wds.Loader, which fetches in the parent, or start the process with 'spawn'"
        )
    _native_pid = os.getpid()
    location, query = split_query(url)
    path = location.partition("://")[2]
    login = ""
    if match := re.match(r"([^/@:]*(?::[^@]*)?)@(.*)", path):
        login, path = match.groups()
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _client(kind, path.partition("/")[0], login, query, timeout_s, settings), path


@functools.lru_cache(maxsize=32)
def _client(kind: str, bucket: str, login: str, query: str, timeout_s: float, _: object) -> Any:
    """Make a client once per bucket and AWS environment, since each looks for credentials."""
    if kind != "s3":
        options = f"{query}&" if query else "?"
        limit = "" if "retry_limit" in query else f"retry_limit_seconds={timeout_s}"
        user = f"{login}@" if login else ""
        return pafs.FileSystem.from_uri(f"gs://{user}{bucket}{options}{limit}".rstrip("&"))[0]
    given: dict[str, Any] = dict(parse_qsl(query[1:]))
    if others := given.keys() - {"endpoint_override", "region", "scheme"}:
        raise PermanentError(
            f"an s3:// URL takes endpoint_override, region and scheme, not {min(others)}"
        )
    if login == "anonymous":
        given["anonymous"] = True
    elif login:
        given["access_key"], given["secret_key"] = map(unquote, login.partition(":")[::2])
    env = os.environ
    given.setdefault(
        "endpoint_override", env.get("AWS_ENDPOINT_URL_S3", env.get("AWS_ENDPOINT_URL"))
    )
    if "region" not in given:
        named = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"
        given["region"] = named if given["endpoint_override"] else pafs.resolve_s3_region(bucket)
    return pafs.S3FileSystem(request_timeout=timeout_s, connect_timeout=timeout_s, **given)


def _stat(size: int, facts: dict[str, Any]) -> Stat:
    stamps = ("ETag", "etag", "generation", "md5", "blob_id", "Last-Modified", "mtime", "created")
    return Stat(size, f"{size} {[facts.get(key) for key in stamps]}")


def _matches(names: list[str], patterns: list[str]) -> bool:
    if not names or not patterns:
        return not names and not patterns
    if patterns[0] == "**":
        return any(_matches(names[i:], patterns[1:]) for i in range(len(names) + 1))
    hidden = names[0].startswith(".") and not patterns[0].startswith(".")
    same = not hidden and fnmatch.fnmatchcase(names[0], patterns[0])
    return same and _matches(names[1:], patterns[1:])


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError):
        raise NotFound("404, no such object") from None
    except OSError as error:
        if isinstance(error, PermissionError) or _DENIED.search(str(error)):
            raise NotFound(f"403, access denied; check the credentials ({error})") from None
        if "NO_SUCH_BUCKET" in str(error):
            raise NotFound("404, no such bucket") from None
        raise TransientError(str(error)) from None
    except ValueError as error:
        raise PermanentError(str(error)) from None
    except (TransientError, PermanentError):
        raise
    except Exception as error:  # each of fsspec's backends has errors of its own
        raise TransientError(f"{type(error).__name__}: {error}") from None
