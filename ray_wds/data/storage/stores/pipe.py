"""Shell commands that write a shard to their standard output."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import tempfile
import zlib
from collections.abc import Generator

from ray_wds.data.storage.locations import PIPE, shard_words
from ray_wds.data.storage.stores.base import CHANGED, PermanentError, Stat, Store, TransientError
from ray_wds.data.storage.stores.local import stat_of

_CANNOT_RUN = (126, 127)


class PipeStore(Store):
    _checksum = 0  # of the bytes handed out so far

    def stat(self) -> Stat:
        """A command has no version, unless it names a local shard: `cat 0.tar` depends on where."""
        paths = filter(os.path.isfile, shard_words(self.url[len(PIPE) :]))
        return Stat(None, " ".join(os.path.abspath(p) + stat_of(os.stat(p)).version for p in paths))

    def read(self, offset: int, stat: Stat) -> Generator[bytes, None, None]:
        """A command cannot seek, so a later attempt runs it again and compares what it repeats."""
        repeated, seen = 0, 0
        with contextlib.closing(self._run()) as chunks:
            for chunk in chunks:
                old, new = chunk[: offset - seen], chunk[offset - seen :]
                repeated, seen = zlib.crc32(old, repeated), seen + len(old)
                if old and seen == offset and repeated != self._checksum:
                    raise PermanentError(CHANGED)
                if new:
                    self._checksum = zlib.crc32(new, self._checksum)
                    yield new
        if seen < offset:
            raise PermanentError(CHANGED)

    def _run(self) -> Generator[bytes, None, None]:
        # Without pipefail, `curl ... | gunzip` would hide the exit status of curl.
        shell = ["bash", "-o", "pipefail"] if shutil.which("bash") else ["sh"]
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                [*shell, "-c", self.url[len(PIPE) :]],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                process_group=0,
            ) as process,
        ):
            assert process.stdout is not None
            output = select.poll()
            output.register(process.stdout, select.POLLIN)
            try:
                while True:
                    if not output.poll(1000 * self.timeout_s):
                        raise subprocess.TimeoutExpired("", self.timeout_s)
                    if not (chunk := os.read(process.stdout.fileno(), 1 << 20)):
                        break
                    yield chunk
                status = process.wait(self.timeout_s)
            except subprocess.TimeoutExpired:
                raise TransientError(
                    f"the command wrote nothing for {self.timeout_s:g} s"
                ) from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if status:
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                cause = f"the command ended with exit status {status}" + (said and f" ({said})")
                raise (PermanentError if status in _CANNOT_RUN else TransientError)(cause)
