"""A run's folder, local or remote: its checkpoints and its logs."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.fs as pafs

from ray_wds.data.storage.locations import redact, scrub
from ray_wds.data.storage.stores.base import PermanentError
from ray_wds.data.storage.stores.object_store import open_filesystem
from ray_wds.training.errors import CheckpointError
from ray_wds.training.state.checkpoint import FILE_NAME

# We number checkpoint folders by their step, and Tune numbers its own consecutively.
_CHECKPOINT_NAME = re.compile(r"checkpoint_(?P<number>\d+)(?P<unscored>_unscored)?")
_DRAFT_PREFIX = ".draft-"


def checkpoint_name(step: int, scored: bool) -> str:
    return f"checkpoint_{step:09d}" + ("" if scored else "_unscored")


@dataclass(frozen=True)
class Folder:
    """A path on a pyarrow filesystem. It usually names a folder, but may name a file in one."""

    filesystem: Any
    path: str

    @classmethod
    def at(cls, location: Any) -> "Folder":
        """Open a URL, an absolute path, or one of Ray's Checkpoints."""
        if hasattr(location, "filesystem"):
            return cls(location.filesystem, location.path)
        try:
            filesystem, path = open_filesystem(location)
        except (PermanentError, OSError) as error:
            cause = scrub(str(error), location)
            raise CheckpointError(f"Cannot open {redact(location)}: {cause}.") from None
        return cls(filesystem, path.rstrip("/"))

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.type_name == "local")

    @property
    def is_object_store(self) -> bool:
        return self.filesystem.type_name in ("s3", "gcs")

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        if self.is_object_store:
            return f"{self.filesystem.type_name}://{self.path}"
        return self.path

    def is_file(self) -> bool:
        with self._as_checkpoint_error("read"):
            return bool(self.filesystem.get_file_info(self.path).is_file)

    def exists(self) -> bool:
        with self._as_checkpoint_error("read"):
            return bool(self.filesystem.get_file_info(self.path).type != pafs.FileType.NotFound)

    def read(self) -> bytes:
        with self._as_checkpoint_error("read"), self.filesystem.open_input_file(self.path) as file:
            return bytes(file.read())

    def checkpoint_file(self) -> "Folder":
        """Return the checkpoint file: this path, the file in this folder, or this run's latest."""
        for candidate in (self, self / FILE_NAME):
            if candidate.is_file():
                return candidate
        latest = self.latest_checkpoint()
        if latest is not None:
            return latest / FILE_NAME
        raise CheckpointError(
            f"There is no {FILE_NAME} in {self}, and no checkpoint folder with one."
        )

    def latest_checkpoint(self) -> "Folder | None":
        return next(self._complete_checkpoints(), None)

    def publish(self, file: str, name: str) -> "Folder":
        """Store a checkpoint file atomically in the subfolder `name`, and return that folder."""
        target = self / name
        with self._as_checkpoint_error("write to"):
            if self.is_object_store:  # An object appears only once it is complete.
                self._upload(file, (target / FILE_NAME).path)
            else:
                draft = self._write_draft(file)
                self.filesystem.create_dir(target.path)
                self.filesystem.move(draft, (target / FILE_NAME).path)
        return target

    def keep_latest(self, count: int) -> None:
        """Delete all complete checkpoints but the latest `count`."""
        with self._as_checkpoint_error("write to"):
            for old in list(self._complete_checkpoints())[count:]:
                self.filesystem.delete_dir(old.path)

    def upload_changed(self, local: str, uploaded: dict[Path, tuple[int, int]]) -> None:
        """Copy the new and changed files under `local` to this folder.

        `uploaded` holds each file's size and modification time at its last copy, and is updated.
        """
        for path in Path(local).rglob("*"):
            if not path.is_file():
                continue
            status = path.stat()
            version = (status.st_size, status.st_mtime_ns)
            if uploaded.get(path) == version:
                continue
            target = f"{self.path}/{path.relative_to(local)}"
            with self._as_checkpoint_error("write to"):
                if not self.is_object_store:
                    self.filesystem.create_dir(os.path.dirname(target))
                self._upload(str(path), target)
            uploaded[path] = version

    def _write_draft(self, file: str) -> str:
        """Bring a local file into this folder under a temporary name, and return its path."""
        self.filesystem.create_dir(self.path)
        for info in self._list():
            if info.base_name.startswith(_DRAFT_PREFIX):  # A killed attempt left this draft.
                self.filesystem.delete_file(info.path)
        draft = f"{self.path}/{_DRAFT_PREFIX}{uuid.uuid4().hex}"
        if self.is_local:
            shutil.move(file, draft)
            with open(draft, "rb") as written:
                os.fsync(written.fileno())
        else:
            self._upload(file, draft)
        return draft

    def _upload(self, file: str, target: str) -> None:
        pafs.copy_files(file, target, pafs.LocalFileSystem(), self.filesystem)

    def _complete_checkpoints(self) -> Iterator["Folder"]:
        """Yield the checkpoint folders that hold their file, the latest first."""
        matches = [_CHECKPOINT_NAME.fullmatch(info.base_name) for info in self._list()]
        for match in sorted(filter(None, matches), key=_order_written, reverse=True):
            folder = self / match.group()
            if (folder / FILE_NAME).is_file():
                yield folder

    def _list(self) -> list[Any]:
        with self._as_checkpoint_error("read"):
            selector = pafs.FileSelector(self.path, allow_not_found=True)
            return list(self.filesystem.get_file_info(selector))

    @contextlib.contextmanager
    def _as_checkpoint_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Cannot {verb} {self}: {error}") from None


def _order_written(name: re.Match[str]) -> tuple[int, bool]:
    """Order checkpoints by number. Of two at the same step, the validated one is the later."""
    is_scored = name["unscored"] is None
    return int(name["number"]), is_scored
