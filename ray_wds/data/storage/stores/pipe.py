"""Shell commands that write a shard to their standard output."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import tempfile
import zlib
from collections.abc import Iterator

from ray_wds.data.storage.locations import PIPE, shard_words
from ray_wds.data.storage.stores.base import (
    CHANGED,
    Chunks,
    NoRanges,
    PermanentError,
    Stat,
    Store,
    TransientError,
    byte_range,
)
from ray_wds.data.storage.stores.local import stat_of

_CANNOT_RUN = (126, 127)  # the shell's statuses for a program that is missing or not executable
_CHUNK_BYTES = 1 << 20


class PipeStore(Store):
    """A command's output. It cannot seek, so a retry runs it again and checks what it repeats."""

    def __init__(self, url: str, timeout_s: float) -> None:
        super().__init__(url, timeout_s)
        self._command = url.removeprefix(PIPE)
        self._yielded = 0  # bytes, over all attempts
        self._checksum = 0  # of those bytes

    def stat(self) -> Stat:
        """A command has no version of its own, so it takes that of the local shards it names."""
        paths = filter(os.path.isfile, shard_words(self._command))
        versions = [os.path.abspath(path) + stat_of(os.stat(path)).version for path in paths]
        return Stat(None, " ".join(versions))

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        if stop is not None:
            raise NoRanges
        to_repeat, checksum = self._yielded, 0
        with contextlib.closing(self._run()) as output:
            for chunk in byte_range(output, start - self._yielded, stop):
                repeated, new = chunk[:to_repeat], chunk[to_repeat:]
                checksum = zlib.crc32(repeated, checksum)
                to_repeat -= len(repeated)
                if repeated and not to_repeat and checksum != self._checksum:
                    raise PermanentError(CHANGED)
                if new:
                    self._yielded += len(new)
                    self._checksum = zlib.crc32(new, self._checksum)
                    yield new
        if to_repeat:
            raise PermanentError(CHANGED)

    def _run(self) -> Chunks:
        # Without pipefail, `curl ... | gunzip` would hide the exit status of curl.
        shell = ["bash", "-o", "pipefail"] if shutil.which("bash") else ["sh"]
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                [*shell, "-c", self._command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                process_group=0,
            ) as process,
        ):
            assert process.stdout is not None
            try:
                yield from self._output(process.stdout.fileno())
                status = process.wait(self.timeout_s)
            except subprocess.TimeoutExpired:
                silence = f"the command wrote nothing for {self.timeout_s:g} s"
                raise TransientError(silence) from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if status:
                errors.seek(0)
                raise _failure(status, errors.read().decode(errors="replace"))

    def _output(self, fd: int) -> Iterator[bytes]:
        readable = select.poll()
        readable.register(fd, select.POLLIN)
        while True:
            if not readable.poll(1000 * self.timeout_s):
                raise subprocess.TimeoutExpired("", self.timeout_s)
            chunk = os.read(fd, _CHUNK_BYTES)
            if not chunk:
                return
            yield chunk


def _failure(status: int, errors: str) -> Exception:
    cause = f"the command ended with exit status {status}"
    last_line = errors.strip().rpartition("\n")[2]
    if last_line:
        cause += f" ({last_line})"
    return PermanentError(cause) if status in _CANNOT_RUN else TransientError(cause)
