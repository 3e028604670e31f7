"""Makes up for what a failed write or a kill leaves in a trial's folder."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import pyarrow.fs as pafs

from ray_wds.base.system import full_disk
from ray_wds.training.errors import CheckpointError

_TUNE_CHECKPOINT = re.compile(r"checkpoint_\d{6}")


@contextlib.contextmanager
def removing_a_partial_copy(storage: Any) -> Iterator[None]:
    """If Tune fails to copy a reported checkpoint, remove what it has copied."""
    number_before = storage.current_checkpoint_index
    try:
        yield
    except OSError as error:
        if storage.current_checkpoint_index != number_before:
            with contextlib.suppress(OSError):
                storage.storage_filesystem.delete_dir(storage.checkpoint_fs_path)
        if full_disk.is_full(error):
            raise CheckpointError(full_disk.storage_is_full(storage.trial_fs_path)) from None
        raise


def itself_or_successor(checkpoint: Any) -> Any:
    """Return a checkpoint if it exists, or else the next one in its folder if there is one."""
    filesystem = checkpoint.filesystem
    if filesystem.get_file_info(checkpoint.path).type != pafs.FileType.NotFound:
        return checkpoint
    folder, name = posixpath.split(checkpoint.path)
    entries = filesystem.get_file_info(pafs.FileSelector(folder, allow_not_found=True))
    later = [
        entry.path
        for entry in entries
        if _TUNE_CHECKPOINT.fullmatch(entry.base_name) and entry.base_name > name
    ]
    if not later or not _TUNE_CHECKPOINT.fullmatch(name):
        return checkpoint
    return type(checkpoint)(min(later), filesystem)
