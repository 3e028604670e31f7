"""Shell commands that write a shard to their standard output."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator

from ray_wds.storage.locations import PIPE, without_arguments
from ray_wds.storage.store import (
    Chunks,
    LikelyMistake,
    NoRanges,
    Pace,
    PermanentError,
    Stalled,
    Stat,
    Store,
    TransientError,
    byte_range,
)

_CANNOT_RUN = (126, 127)  # the shell's statuses for a program that is missing or not executable
_CHUNK_BYTES = 1 << 20


class PipeStore(Store):
    """A command's output. It cannot seek, so a retry runs it again and checks what it repeats."""

    _written = 0  # bytes, by the latest run

    def stat(self) -> Stat:
        return Stat(None, "", is_versioned=False)

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        if stop is not None:
            raise NoRanges
        with contextlib.closing(self._run()) as output:
            yield from self.replay.restarted(byte_range(output, start - self.replay.length, None))

    def _run(self) -> Chunks:
        # Without pipefail, `curl ... | gunzip` would hide the exit status of curl.
        shell = ["bash", "-o", "pipefail"] if shutil.which("bash") else ["sh"]
        written_before, self._written = self._written, 0
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                [*shell, "-c", self.url.removeprefix(PIPE)],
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
                raise Stalled(silence) from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if status:
                errors.seek(0)
                last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                cause = f"the command ended with exit status {status}"
                cause += f" ({without_arguments(last_line, self.url)})" if last_line else ""
                if status in _CANNOT_RUN:
                    raise PermanentError(cause)
                at_the_same_byte = 0 < self._written == written_before
                raise LikelyMistake(cause) if at_the_same_byte else TransientError(cause)

    def _output(self, fd: int) -> Iterator[bytes]:
        readable = select.poll()
        readable.register(fd, select.POLLIN)
        pace = Pace(self.timeout_s)
        while True:
            asked_at = time.monotonic()
            if not readable.poll(1000 * self.timeout_s):
                raise subprocess.TimeoutExpired("", self.timeout_s)
            chunk = os.read(fd, _CHUNK_BYTES)
            if not chunk:
                return
            pace.record(len(chunk), time.monotonic() - asked_at)
            self._written += len(chunk)
            yield chunk
