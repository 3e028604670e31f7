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

# Ours are numbered by step, and Tune's in turn. At one step, the validated one is the later.
_CHECKPOINT = re.compile(r"checkpoint_(\d+)(_unscored)?")
_DRAFT = ".draft-"


def checkpoint_name(step: int, scored: bool) -> str:
    return f"checkpoint_{step:09d}" + ("" if scored else "_unscored")


@dataclass(frozen=True)
class Folder:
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

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        kind = self.filesystem.type_name
        return f"{kind}://{self.path}" if kind in ("s3", "gcs") else self.path

    def is_file(self) -> bool:
        with self._errors("read"):
            return bool(self.filesystem.get_file_info(self.path).is_file)

    def exists(self) -> bool:
        with self._errors("read"):
            return bool(self.filesystem.get_file_info(self.path).type != pafs.FileType.NotFound)

    def read(self) -> bytes:
        with self._errors("read"), self.filesystem.open_input_file(self.path) as file:
            return bytes(file.read())

    def checkpoint_file(self) -> "Folder":
        """Find the checkpoint that this is, holds, or as a run's folder holds last."""
        for candidate in (self, self / FILE_NAME):
            if candidate.is_file():
                return candidate
        if latest := self.latest_checkpoint():
            return latest / FILE_NAME
        raise CheckpointError(
            f"There is no {FILE_NAME} in {self}, and no checkpoint folder with one."
        )

    def latest_checkpoint(self) -> "Folder | None":
        return next((each for each in self._checkpoints() if (each / FILE_NAME).is_file()), None)

    def publish(self, file: str, name: str) -> "Folder":
        """Store a checkpoint file under `name`, whole or not at all, and return its folder."""
        target = self / name
        with self._errors("write to"):
            if self.filesystem.type_name in ("s3", "gcs"):  # an object appears only when whole
                self._upload(file, (target / FILE_NAME).path)
                return target
            self.filesystem.create_dir(self.path)
            for info in self._list():  # of an attempt that was killed
                if info.base_name.startswith(_DRAFT):
                    self.filesystem.delete_file(info.path)
            draft = f"{self.path}/{_DRAFT}{uuid.uuid4().hex}"
            if self.is_local:
                shutil.move(file, draft)
                with open(draft, "rb") as written:
                    os.fsync(written.fileno())
            else:
                self._upload(file, draft)
            self.filesystem.create_dir(target.path)
            self.filesystem.move(draft, (target / FILE_NAME).path)
        return target

    def keep_latest(self, count: int) -> None:
        with self._errors("write to"):
            whole = [each for each in self._checkpoints() if (each / FILE_NAME).is_file()]
            for old in whole[count:]:
                self.filesystem.delete_dir(old.path)

    def upload_changed(self, local: str, uploaded: dict[Path, tuple[int, int]]) -> None:
        """Copy the files under `local` that differ from what `uploaded` remembers."""
        for path in Path(local).rglob("*"):
            if path.is_file() and uploaded.get(path) != (
                now := (path.stat().st_size, path.stat().st_mtime_ns)
            ):
                target = f"{self.path}/{path.relative_to(local)}"
                with self._errors("write to"):
                    if self.filesystem.type_name not in ("s3", "gcs"):
                        self.filesystem.create_dir(target.rpartition("/")[0])
                    self._upload(str(path), target)
                uploaded[path] = now

    def _upload(self, file: str, target: str) -> None:
        pafs.copy_files(file, target, pafs.LocalFileSystem(), self.filesystem)

    def _checkpoints(self) -> list["Folder"]:
        """List the checkpoint folders, the latest first."""
        matches = filter(None, (_CHECKPOINT.fullmatch(info.base_name) for info in self._list()))
        ordered = sorted(matches, key=lambda match: (int(match[1]), not match[2]), reverse=True)
        return [self / match[0] for match in ordered]

    def _list(self) -> list[Any]:
        with self._errors("read"):
            return list(self.filesystem.get_file_info(pafs.FileSelector(self.path, True)))

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Cannot {verb} {self}: {error}") from None
