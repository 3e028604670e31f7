"""A path in a run's storage, local or remote, and how checkpoints lie in a run's folder."""

import contextlib
import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow.fs as pafs

from ray_wds.base.errors import ShardError
from ray_wds.base.scratch import Scratch
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.filesystem import StoreError, StoreHandler, open_filesystem
from ray_wds.storage.fsspec_store import as_store_error
from ray_wds.training import checkpoint
from ray_wds.training.checkpoint import FILE_NAME
from ray_wds.training.errors import CheckpointError

# We number checkpoint folders by their step, and Tune numbers its own consecutively.
_CHECKPOINT_NAME = re.compile(r"checkpoint_(?P<number>\d+)(?P<unscored>_unscored)?")
_DRAFT_PREFIX = ".draft-"
_OBJECT_STORES = ("s3", "gcs", "abfs")  # among pyarrow's own file systems

T = TypeVar("T")


def checkpoint_name(number: int, scored: bool, digits: int = 9) -> str:
    return f"checkpoint_{number:0{digits}d}" + ("" if scored else "_unscored")


def checkpoint_order(name: str) -> tuple[int, bool]:
    """Return a folder's number, and whether it was validated. Of two, that one is the later."""
    match = _CHECKPOINT_NAME.fullmatch(name)
    assert match is not None
    return int(match["number"]), match["unscored"] is None


@dataclass(frozen=True)
class StoragePath:
    """A path on a pyarrow filesystem. Its failures are `CheckpointError`s that name it."""

    filesystem: Any
    path: str

    @classmethod
    def at(cls, location: Any) -> "StoragePath":
        """Open a URL, an absolute path, or one of Ray's Checkpoints."""
        if hasattr(location, "filesystem"):
            return cls(location.filesystem, location.path)
        filesystem, path = open_filesystem(location)
        return cls(filesystem, path.rstrip("/"))

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.type_name == "local")

    @property
    def is_object_store(self) -> bool:
        return self._handler is not None or self.filesystem.type_name in _OBJECT_STORES

    @property
    def _handler(self) -> StoreHandler | None:
        handler = getattr(self.filesystem, "handler", None)
        return handler if isinstance(handler, StoreHandler) else None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "StoragePath":
        return StoragePath(self.filesystem, self.path.rpartition("/")[0])

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        if self.is_object_store:
            return f"{self.filesystem.type_name.removeprefix('py::')}://{self.path}"
        return self.path

    def is_file(self) -> bool:
        return bool(self._call("read", lambda files: files.info(self.path)).is_file)

    def exists(self) -> bool:
        info = self._call("read", lambda files: files.info(self.path))
        return bool(info.type != pafs.FileType.NotFound)

    def read(self) -> bytes:
        return self._call("read", lambda files: files.read(self.path))

    def download(self, path: str) -> None:
        self._call("read", lambda files: files.download(self.path, path))

    def read_checkpoint(self, scratch: str | None = None) -> checkpoint.CheckpointFile:
        """Load `checkpoint_file`. A remote one passes through `scratch`, and not through memory."""
        source = self.checkpoint_file()
        with source.as_checkpoint_error("read"), contextlib.ExitStack() as stack:
            path = source.path
            if not source.is_local:
                path = f"{stack.enter_context(Scratch.new(scratch))}/{FILE_NAME}"
                source.download(path)
            with open(path, "rb") as file:
                return checkpoint.read(file, str(source))

    def write(self, data: bytes) -> None:
        """Write a small file in place."""
        self.parent._call("write", lambda files: files.write(self.path, data))  # noqa: SLF001

    def check_writable(self) -> None:
        if self.is_object_store:  # The probe stays, since a run may be allowed to write only.
            (self / ".probe").write(b"probe")
            return
        probe = self / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
        try:
            probe.write(b"probe")
        finally:
            with contextlib.suppress(OSError):
                self.filesystem.delete_file(probe.path)

    def remove(self) -> None:
        """Remove this folder with all that it holds."""
        self._call("write", lambda files: files.delete_dir(self.path))

    def modification_times(self, prefix: str = "") -> dict[str, float | None]:
        """Return the entries whose names have a prefix, with their times if the store tells."""
        selector = pafs.FileSelector(self.path, allow_not_found=True)
        return {
            info.base_name: None if info.mtime_ns is None else info.mtime_ns / 1e9
            for info in self._call("read", lambda files: files.get_file_info_selector(selector))
            if info.base_name.startswith(prefix)
        }

    def checkpoint_file(self) -> "StoragePath":
        """Return the checkpoint file: this path, the file in this folder, or this run's latest."""
        for candidate in (self, self / FILE_NAME):
            if candidate.is_file():
                return candidate
        latest = self.latest_checkpoint()
        if latest is not None:
            return latest / FILE_NAME
        if (self / "model.safetensors").is_file():  # as `export` writes
            return self / "model.safetensors"
        raise CheckpointError(
            f"There is no {FILE_NAME} in {self}, and no checkpoint folder with one. Of a sweep, "
            "name a trial's folder."
        )

    def has_trials(self) -> bool:
        """Tell whether `ray-wds tune` has begun a trial here."""
        return bool(self.modification_times("trial_"))

    def latest_checkpoint(self) -> "StoragePath | None":
        return next(self.checkpoints(), None)

    def publish(self, file: str, name: str, may_move: bool = True) -> "StoragePath":
        """Store a checkpoint file atomically in the subfolder `name`, and return that folder."""
        target = self / name
        with self.as_checkpoint_error("write to"):
            if not self.is_object_store:
                self.remove_drafts()
            self.store(file, target / FILE_NAME, may_move)
        return target

    def copy_in_store(self, target: "StoragePath") -> bool:
        """Have an object store copy this file by itself, and tell whether it did."""
        if not self.is_object_store:
            return False
        copy = self._handler.copy_in_store if self._handler else self.filesystem.copy_file
        try:
            copy(self.path, target.path)
        except OSError:  # It cannot copy, or this run may only write.
            return False
        return True

    def upload_changed(
        self, local: str, uploaded: dict[Path, tuple[int, int]], last: str = ""
    ) -> None:
        """Copy the new and changed files under `local` to this folder.

        `uploaded` holds each file's size and modification time at its last copy, and is updated.
        The files whose names begin with `last` follow the others.
        """
        for path in sorted(Path(local).rglob("*"), key=lambda path: path.name.startswith(last)):
            try:
                status = path.stat()
            except FileNotFoundError:  # Its writer has just renamed it.
                continue
            version = (status.st_size, status.st_mtime_ns)
            if not stat.S_ISREG(status.st_mode) or uploaded.get(path) == version:
                continue
            try:
                with self.as_checkpoint_error("write to"):
                    self.store(str(path), self / str(path.relative_to(local)))
            except CheckpointError:
                if path.exists():
                    raise
            uploaded[path] = version

    def checkpoints(self) -> Iterator["StoragePath"]:
        """Yield the checkpoint folders that hold their file, the latest first."""
        names = filter(_CHECKPOINT_NAME.fullmatch, self.modification_times())
        for name in sorted(names, key=checkpoint_order, reverse=True):
            if (self / name / FILE_NAME).is_file():
                yield self / name

    def store(self, file: str, target: "StoragePath", may_move: bool = False) -> None:
        """Bring a local file to a path below this folder, whole or not at all."""
        if self.is_object_store:  # An object appears only once it is complete.
            self._upload(file, target.path)
            return
        self.create()
        draft = f"{self.path}/{_DRAFT_PREFIX}{uuid.uuid4().hex}"
        try:
            if self.is_local and may_move:
                shutil.move(file, draft)
                with open(draft, "rb") as written:
                    os.fsync(written.fileno())
            else:
                self._upload(file, draft)
            target.parent.create()
            self.filesystem.move(draft, target.path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.filesystem.delete_file(draft)
            raise

    def remove_drafts(self) -> None:
        """Remove the drafts that a killed attempt left."""
        for name in self.modification_times(_DRAFT_PREFIX):
            self.filesystem.delete_file((self / name).path)

    def create(self) -> None:
        if not self.is_object_store:  # It has no folders.
            self.filesystem.create_dir(self.path)

    def _upload(self, file: str, target: str) -> None:
        os.stat(file)  # Its absence is no failure of the store.
        self._call("write", lambda files: files.upload(file, target))

    def _call(self, verb: str, call: Callable[["StoreHandler | _ArrowFiles"], T]) -> T:
        """Ride out an outage. Our own stores do so by themselves, but Ray may bring pyarrow's.

        Ours are called directly: pyarrow aborts a process that ends while a thread is in it.
        """

        def attempt() -> T:
            try:
                return call(_ArrowFiles(self.filesystem))
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)  # of the local disk
                raise (error if is_full else as_store_error(error)) from None

        with self.as_checkpoint_error("read" if verb == "read" else "write to"):
            if self._handler or not self.is_object_store:
                return call(self._handler or _ArrowFiles(self.filesystem))
            return Fetcher().retry(str(self), attempt, verb)

    @contextlib.contextmanager
    def as_checkpoint_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (StoreError, ShardError) as error:
            raise CheckpointError(str(error)) from None
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error).rstrip(".")
            raise CheckpointError(f"Cannot {verb} {self}: {cause}.") from None


class _ArrowFiles:
    """What `StoragePath` asks of a `StoreHandler`, on any of pyarrow's file systems."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        self.info = self.get_file_info_selector = filesystem.get_file_info

    def read(self, path: str) -> bytes:
        with self._filesystem.open_input_file(path) as file:
            return bytes(file.read())

    def write(self, path: str, data: bytes) -> None:
        if self._filesystem.type_name not in _OBJECT_STORES:
            self._filesystem.create_dir(path.rpartition("/")[0])
        with self._filesystem.open_output_stream(path, compression=None) as file:
            file.write(data)

    def download(self, path: str, file: str) -> None:
        pafs.copy_files(path, file, self._filesystem, pafs.LocalFileSystem())

    def upload(self, file: str, path: str) -> None:
        pafs.copy_files(file, path, pafs.LocalFileSystem(), self._filesystem)

    def delete_dir(self, path: str) -> None:
        try:
            self._filesystem.delete_dir(path)
        except OSError:  # Some S3 servers refuse the marker that pyarrow then writes.
            if self.info(path).type != pafs.FileType.NotFound:
                raise
