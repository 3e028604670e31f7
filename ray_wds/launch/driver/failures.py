"""Names a full disk behind whatever error Ray raises for it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from ray_wds.base.system import full_disk
from ray_wds.launch.hosts.folders import Folder
from ray_wds.training.errors import USER_ERRORS, CheckpointError


@contextlib.contextmanager
def naming_a_full_disk(folder: Folder) -> Iterator[None]:
    """Ray's errors do not say where it wrote, so the disk with the least free space is named."""
    try:
        yield
    except USER_ERRORS:
        raise
    except Exception as error:
        if not full_disk.is_full(error):
            raise
        variable = "RAY_TMPDIR" if "RAY_TMPDIR" in os.environ else "TMPDIR"
        temporary = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        if folder.is_local and _free_bytes(folder.path) <= _free_bytes(temporary):
            raise CheckpointError(full_disk.storage_is_full(folder)) from None
        raise CheckpointError(full_disk.temporary_folder_is_full(temporary, variable)) from None


def _free_bytes(path: str) -> int:
    return shutil.disk_usage(path).free
