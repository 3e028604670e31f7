"""S3 and Google Cloud Storage through pyarrow, and every other scheme through fsspec."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from glob import has_magic
from typing import Any
from urllib.parse import parse_qsl, unquote

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from ray_wds.data.storage.locations import scheme, split_query
from ray_wds.data.storage.stores.base import (
    CHANGED,
    Chunks,
    NotFound,
    PermanentError,
    Stat,
    Store,
    TransientError,
    read_file,
)

_RANGE_BYTES = 8 << 20
_DENIED = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH"
    r"|HTTP status 40[13]"
)
_NATIVE = ("s3", "gs", "gcs")
_native_pid: int | None = None  # the process that first used pyarrow's own clients


class ObjectStore(Store):
    """An object in a bucket, or in any file system that fsspec knows."""

    def stat(self) -> Stat:
        with _translated():
            filesystem, path = open_filesystem(self.url, self.timeout_s)
            if scheme(self.url) not in _NATIVE:
                info = filesystem.handler.fs.info(path)
                return _stat(info["size"], info)
            with filesystem.open_input_file(path) as file:
                return _stat(file.size(), file.metadata())

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        with _translated():
            filesystem, path = open_filesystem(self.url, self.timeout_s)
            with filesystem.open_input_file(path) as file:
                file.seek(start)
                yield from read_file(file, None if stop is None else stop - start, _RANGE_BYTES)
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
        folder = "/".join(parts[:fixed])
        wanted = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts[fixed:]]
        recursive = len(wanted) > 1 or "**" in wanted
        with _translated():
            filesystem, path = open_filesystem(folder + query, self.timeout_s)
            selector = pafs.FileSelector(path, allow_not_found=True, recursive=recursive)
            files = [info.path for info in filesystem.get_file_info(selector) if info.is_file]
        matches = re.compile(glob_translate("/".join(wanted))).match
        names = [file.lstrip("/").removeprefix(path.strip("/")).lstrip("/") for file in files]
        if not _is_hidden("/".join(wanted)):  # as in a shell, a wildcard skips hidden names
            names = [name for name in names if not _is_hidden(name)]
        return [f"{folder}/{name}" for name in names if matches(name)]


def _is_hidden(path: str) -> bool:
    return path.startswith(".") or "/." in path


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
    with_login = re.match(r"([^/@:]*(?::[^@]*)?)@(.*)", path)
    if with_login:
        login, path = with_login.groups()
    bucket = path.partition("/")[0]
    if kind != "s3":
        return _google_client(bucket, login, query, timeout_s), path
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _s3_client(bucket, login, query, timeout_s, settings), path


# Making a client means looking for credentials, which is slow. So each is made once.
@functools.lru_cache(maxsize=32)
def _google_client(bucket: str, login: str, query: str, timeout_s: float) -> Any:
    options = [query[1:]] if query else []
    if "retry_limit" not in query:
        options.append(f"retry_limit_seconds={timeout_s}")
    user = f"{login}@" if login else ""
    return pafs.FileSystem.from_uri(f"gs://{user}{bucket}?{'&'.join(options)}")[0]


@functools.lru_cache(maxsize=32)
def _s3_client(
    bucket: str, login: str, query: str, timeout_s: float, settings: tuple[tuple[str, str], ...]
) -> Any:
    """`settings` holds the AWS_ variables, so that a change in them makes a new client."""
    env = dict(settings)
    options: dict[str, Any] = dict(parse_qsl(query[1:]))
    others = options.keys() - {"endpoint_override", "region", "scheme"}
    if others:
        raise PermanentError(
            f"an s3:// URL takes endpoint_override, region and scheme, not {min(others)}"
        )
    if login == "anonymous":
        options["anonymous"] = True
    elif login:
        access_key, _, secret_key = login.partition(":")
        options |= {"access_key": unquote(access_key), "secret_key": unquote(secret_key)}
    endpoint = env.get("AWS_ENDPOINT_URL_S3", env.get("AWS_ENDPOINT_URL"))
    options.setdefault("endpoint_override", endpoint)
    if "region" not in options and options["endpoint_override"]:
        options["region"] = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"
    elif "region" not in options:
        options["region"] = pafs.resolve_s3_region(bucket)
    return pafs.S3FileSystem(request_timeout=timeout_s, connect_timeout=timeout_s, **options)


def _stat(size: int, facts: dict[str, Any]) -> Stat:
    stamps = ("ETag", "etag", "generation", "md5", "blob_id", "Last-Modified", "mtime", "created")
    return Stat(size, f"{size} {[facts.get(key) for key in stamps]}")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Turn the errors of pyarrow and fsspec into a store's."""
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
