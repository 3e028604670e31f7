"""Open files with shared or exclusive locks, which the kernel drops when their holder dies.

The cache needs shared locks on the very files it reads, which lock-file libraries do not offer.
"""

import contextlib
import errno
import fcntl
import functools
import os
import resource
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from ray_wds.base.waits import WaitTimer

LONGEST_WAIT_S = 1800
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0002, 0.02

_locked: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_thread_locks: dict[tuple[int, Hashable], threading.Lock] = {}  # by process and name


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """As from Python 3.12 on. Before, all instances shared a lock, which forks inherited."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


def most_open_files(share: int) -> int:
    """Return one part in `share` of the files that this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(1, limit // share)


def thread_lock(name: Hashable) -> threading.Lock:
    """Return this process's lock of that name. A fork gets its own, which nobody holds."""
    return _thread_locks.setdefault((os.getpid(), name), threading.Lock())


class Closing:
    """Calls `close` at the end of a `with` block."""

    close: Callable[..., None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Handle(Closing):
    """A file descriptor that closes once, at the latest when it is collected."""

    fd = -1
    holds_lock = False

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags, 0o666)

    @classmethod
    def in_memory(cls, chunks: Iterable[bytes] = ()) -> "Handle":
        """Return a file with this content and no name, which on Linux is on no disk."""
        handle = cls.__new__(cls)
        handle.path = "memory"
        if hasattr(os, "memfd_create"):
            handle.fd = os.memfd_create("ray_wds")
        else:
            with tempfile.TemporaryFile() as file:
                handle.fd = os.dup(file.fileno())
        handle.append(chunks)
        return handle

    def append(self, chunks: Iterable[bytes]) -> None:
        with open(self.fd, "ab", closefd=False) as file:
            file.writelines(chunks)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, length: int, offset: int) -> bytes:
        return os.pread(self.fd, length, offset)

    def lock(self, *, shared: bool = False, wait: bool = True) -> bool:
        """Take or convert the lock, and return whether that worked.

        Raises:
            TimeoutError: If its holder keeps it for `LONGEST_WAIT_S`.
        """
        _locked.add(self)
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if self._try_lock(mode):
            return True
        if not wait:
            return False
        timer = WaitTimer(lambda: f"the process that has locked {self.path}", LONGEST_WAIT_S)
        pause = _FIRST_PAUSE_S
        while not self._try_lock(mode):
            if timer.has_run_out():
                cause = f"another process has kept {self.path} locked for {LONGEST_WAIT_S:g} s"
                raise TimeoutError(errno.ETIMEDOUT, cause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        return True

    def _try_lock(self, mode: int) -> bool:
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.holds_lock = True
        return True

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            if self.holds_lock:  # closing alone would leave the lock with a forked copy
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    __del__ = close


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Hold the lock file at `path`, against other threads and other processes."""
    with Handle(path, os.O_RDWR | os.O_CREAT) as handle:
        handle.lock()
        yield


def is_held(path: str) -> bool:
    """Tell whether anybody has a lock on the file at `path`."""
    try:
        with Handle(path, os.O_RDWR) as handle:
            return not handle.lock(wait=False)
    except FileNotFoundError:
        return False


def _disown_in_child() -> None:
    """A forked child must neither release its parent's locks nor keep evicted files on disk."""
    for handle in list(_locked):
        handle.holds_lock = False
        handle.close()


os.register_at_fork(after_in_child=_disown_in_child)
