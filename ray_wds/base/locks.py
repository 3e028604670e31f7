"""Open files with shared or exclusive locks, which the kernel drops when their holder dies.

The cache needs shared locks on the very files it reads, which lock-file libraries do not offer.
"""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator

_locked: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class Handle:
    """A file descriptor that closes once, at the latest when it is collected."""

    fd = -1
    _holds_lock = False

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags, 0o666)

    def lock(self, *, shared: bool = False, wait: bool = True) -> bool:
        """Take or convert the lock, and return whether that worked."""
        _locked.add(self)
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self.fd, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._holds_lock = True
        return True

    def close_inherited(self) -> None:
        """Close a forked child's copy, and leave the lock with the parent."""
        self._holds_lock = False
        self.close()

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            if self._holds_lock:  # closing alone would leave the lock with a forked copy
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    __del__ = close

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Hold the lock file at `path`, against other threads and other processes."""
    with Handle(path, os.O_RDWR | os.O_CREAT) as handle:
        handle.lock()
        yield


def _disown_in_child() -> None:
    """A forked child must neither release its parent's locks nor keep evicted files on disk."""
    for handle in list(_locked):
        handle.close_inherited()


os.register_at_fork(after_in_child=_disown_in_child)
