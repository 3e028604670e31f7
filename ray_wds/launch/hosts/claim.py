"""Keeps a second run out of a live run's folder: by a file lock, or else by a lease."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from ray_wds.base.system.locks import Handle
from ray_wds.launch.hosts.folders import Folder
from ray_wds.launch.hosts.lease import Lease, name_in_use

_LOCK_FILE = ".lock"
_NO_FILE_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


@contextlib.contextmanager
def claimed(folder: Folder) -> Iterator[Lease | None]:
    """Hold a run's name, and yield the lease if it takes one.

    Raises:
        ConfigError: A live run has the name.
        CheckpointError: The folder cannot be written to.
    """
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    with contextlib.ExitStack() as stack:
        if folder.is_local:
            with folder.as_checkpoint_error("write to"):
                if not os.path.isdir(folder.path):
                    stack.callback(_remove_if_empty, folder.path)
                is_locked = stack.enter_context(_file_lock(folder, holder))
            if is_locked:
                yield None
                return
        yield stack.enter_context(Lease(folder, holder))


@contextlib.contextmanager
def _file_lock(folder: Folder, holder: str) -> Iterator[bool]:
    """Hold the folder's lock file, and yield False if the file system has no locks."""
    path = f"{folder.path}/{_LOCK_FILE}"
    while True:
        os.makedirs(folder.path, exist_ok=True)
        handle = Handle(path, os.O_RDWR | os.O_CREAT)
        try:
            if not handle.lock(wait=False):
                with handle:
                    raise name_in_use(folder, os.read(handle.fd, 200).decode(errors="replace"))
        except OSError as error:
            if error.errno not in _NO_FILE_LOCKS:
                raise
            handle.close()
            _remove(path)
            break
        with handle:
            if not _is_still_at_its_path(handle):  # The last holder removed it as we opened it.
                continue
            try:
                os.ftruncate(handle.fd, 0)
                os.write(handle.fd, holder.encode())
                yield True
            finally:
                _remove(path)
            return
    yield False


def _is_still_at_its_path(handle: Handle) -> bool:
    try:
        return os.path.samestat(os.fstat(handle.fd), os.stat(handle.path))
    except FileNotFoundError:
        return False


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def _remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)
