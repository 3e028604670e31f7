"""The warning that a shard uses a key for several samples, given once for a source."""

import mmap
import os
import warnings

from ray_wds.base.errors import tidy
from ray_wds.data.storage.locations import redact

_NOTHING, _NOTED, _WARNED = range(3)
_NAME_BYTES = 1000


class RepeatedKeysWarning:
    """Is told of such shards by any thread or forked process, and warns of the first."""

    def __init__(self) -> None:
        # Shared with forked processes: a byte for the state, and then the shard's name.
        self._memory = mmap.mmap(-1, 1 + _NAME_BYTES)
        self._speaker: int | None = None

    def leave_to_this_process(self) -> None:
        """Have the processes that are forked from now on only take note. Call `give` for them."""
        self._speaker = os.getpid()

    def note(self, url: str) -> None:
        name = os.fsencode(redact(url))[-_NAME_BYTES:].ljust(_NAME_BYTES, b"\0")
        if self._memory[0] == _NOTHING:
            self._memory[1:] = name
            self._memory[0] = _NOTED
        if self._speaker in (None, os.getpid()):
            self.give()

    def give(self) -> None:
        """Warn, if a shard was noted and nobody has warned yet."""
        if self._memory[0] != _NOTED:
            return
        self._memory[0] = _WARNED
        name = os.fsdecode(self._memory[1:].rstrip(b"\0"))
        message = (
            f"{name} uses a key for more than one sample, and other shards "
            "may too. Each is read as a sample of its own, as in webdataset. If the later ones "
            "were meant to replace the earlier, unpack the shard and pack it again."
        )
        warnings.warn(tidy(message), stacklevel=1)
