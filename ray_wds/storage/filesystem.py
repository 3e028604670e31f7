"""Any store as a pyarrow file system, which is what Ray keeps its runs in.

So Ray's own writes use the same credentials as ours, and ride out the same outages.
"""

import contextlib
import errno
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from ray_wds.base.errors import ShardError
from ray_wds.base.locks import Handle
from ray_wds.base.migrations import reduce_by_name
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import redact, scheme, split_query
from ray_wds.storage.store import Entry

_TIMEOUT_S = 15  # so that a store that is silent is named soon
_ROOT = re.compile(r"(.*://(?:[^/@:]*(?::[^@]*)?@)?)(.*)")  # with its login


def open_filesystem(url: str) -> tuple[Any, str]:
    """Return a pyarrow file system for any URL or absolute path, and the path within it."""
    location, query = split_query(url)
    found = _ROOT.fullmatch(location) if scheme(url) else None
    if found is None:
        return pafs.LocalFileSystem(), url
    return pafs.PyFileSystem(StoreHandler(found[1], query)), found[2]


@dataclass(repr=False)  # which would show a login or a signature
class StoreHandler(pafs.FileSystemHandler):
    """Folders exist only as the beginnings of files' names, and a file appears once it is whole."""

    root: str
    query: str

    __reduce__ = reduce_by_name

    def get_type_name(self) -> str:
        return redact(self.root).removesuffix("://")

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return list(map(self.info, paths))

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        folder = selector.base_dir.rstrip("/")
        with self._using(folder) as (fetcher, url):
            entries = fetcher.list(url, selector.recursive)
        if selector.recursive:  # pyarrow makes the folders that it is told of, when it copies
            ends = ((e.name, slash.end()) for e in entries for slash in re.finditer("/", e.name))
            entries = sorted({*entries, *(Entry(name[:end]) for name, end in ends)}, key=str)
        if not entries and not selector.allow_not_found:
            raise FileNotFoundError(errno.ENOENT, "No such folder", folder)
        return [_file_info(f"{folder}/{entry.name}", entry) for entry in entries]

    def open_input_file(self, path: str) -> Any:
        """Return a copy, which no change in the store can then disturb."""
        if not self.info(path).is_file:
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        with tempfile.NamedTemporaryFile() as copy:
            self.download(path, copy.name)
            return pa.OSFile(copy.name)

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pa.PythonFile(_Upload(self, path), mode="w")

    def read(self, path: str) -> bytes:
        with self._using(path) as (fetcher, url):
            return b"".join(fetcher.chunks(url, fetcher.stat(url)))

    def write(self, path: str, data: bytes) -> None:
        with self._using(path) as (fetcher, url), Handle.in_memory([data]) as content:
            fetcher.write(url, content)

    def upload(self, file: str, path: str) -> None:
        with self._using(path) as (fetcher, url), Handle(file) as content:
            fetcher.write(url, content)

    def download(self, path: str, file: str) -> None:
        with self._using(path) as (fetcher, url), open(file, "wb") as copy:
            copy.writelines(fetcher.chunks(url, fetcher.stat(url)))

    def copy_file(self, source: str, target: str) -> None:
        with tempfile.NamedTemporaryFile() as copy:
            self.download(source, copy.name)
            self.upload(copy.name, target)

    def copy_in_store(self, source: str, target: str) -> None:
        """Copy a file without passing it through this machine, which only some stores can."""
        with self._using(target) as (fetcher, url):
            fetcher.copy(self.root + source + self.query, url)

    def move(self, source: str, target: str) -> None:
        self.copy_file(source, target)
        self.delete_file(source)

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def delete_file(self, path: str) -> None:
        with self._using(path) as (fetcher, url):
            fetcher.delete(url)

    def delete_dir(self, path: str) -> None:
        with self._using(path) as (fetcher, url):
            entries = fetcher.list(url, recursive=True)
        for name in sorted((entry.name for entry in entries), reverse=True):
            self.delete_file(f"{path.rstrip('/')}/{name}")
        with contextlib.suppress(ShardError):  # a real folder, or the marker that some tools write
            Fetcher(_TIMEOUT_S, retries=0).delete(f"{self.root}{path.rstrip('/')}/{self.query}")

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self.delete_dir(path)

    def delete_root_dir_contents(self) -> None:
        raise NotImplementedError

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        raise NotImplementedError

    def info(self, path: str) -> Any:
        with self._using(path) as (fetcher, url):
            stat = fetcher.stat_if_present(url, or_denied=False)
            if stat is not None:
                return pafs.FileInfo(path, pafs.FileType.File, size=stat.size)
            kind = pafs.FileType.Directory if fetcher.is_folder(url) else pafs.FileType.NotFound
        return pafs.FileInfo(path, kind)

    @contextlib.contextmanager
    def _using(self, path: str) -> Iterator[tuple[Fetcher, str]]:
        try:
            yield Fetcher(_TIMEOUT_S), self.root + path + self.query
        except ShardError as error:
            raise StoreError(str(error)) from None


class StoreError(OSError):
    """A store has failed for good. The message names the location."""


class _Upload(io.FileIO):
    """Collects what is written in a temporary file, and stores that when it is closed."""

    def __init__(self, handler: StoreHandler, path: str) -> None:
        self._handler, self._path, self._draft = handler, path, tempfile.NamedTemporaryFile()  # noqa: SIM115
        super().__init__(self._draft.name, "w")

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._draft:
                self._handler.upload(self._draft.name, self._path)


def _file_info(path: str, entry: Entry) -> Any:
    if path.endswith("/"):
        return pafs.FileInfo(path.rstrip("/"), pafs.FileType.Directory)
    return pafs.FileInfo(path, pafs.FileType.File, size=entry.size, mtime=entry.modified)
