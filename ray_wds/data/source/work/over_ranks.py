"""Spreads work on shards over the ranks of a torch.distributed job, so that each is read once.

Ranks take parts from a counter in the job's key-value store. That is no collective: a rank that
asks for `len(source)` alone takes every part itself, and waits for nobody.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ray_wds.base.system.waits import WaitTimer

T = TypeVar("T")

_PARTS_PER_RANK = 4
_PATIENCE_S = 1800  # after this a rank does a missing part itself, in case its taker is gone
_PIECE_BYTES = 4 << 20  # the store refuses a value of twice that
_DONE, _FAILED = b"done", b"failed"

_forked_from_job = False  # a forked child must not use its parent's socket to the store


def _note_fork() -> None:
    global _forked_from_job
    if _distributed() is not None:
        _forked_from_job = True


os.register_at_fork(after_in_child=_note_fork)


def _distributed() -> Any:
    """Return torch.distributed if a job of several ranks is running, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    active = dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist if active else None


class Board:
    """The keys in the job's store under which the ranks share one piece of work."""

    def __init__(self, dist: Any, name: str) -> None:
        self._store = dist.group.WORLD.get_group_store()
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # Later work must see changed shards, and a restarted job must not wait for dead ranks.
        # So each turn gets new keys. The store counts them, as a process may serve several jobs.
        turn = self._store.add(f"ray_wds/{name}/rank{dist.get_rank()}", 1)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._prefix = f"ray_wds/{name}/{restarts}/{turn}"

    @classmethod
    def of_job(cls, name: str) -> "Board | None":
        """Return the board for the work of this name, or None outside a job."""
        dist = None if _forked_from_job else _distributed()
        return None if dist is None else cls(dist, name)

    def in_parts(
        self, shards: int, compute: Callable[[range], list[T]], collect: Callable[[range], list[T]]
    ) -> list[T]:
        """Return a result for each shard. `collect` reads what another rank's `compute` has put."""
        count = min(shards, _PARTS_PER_RANK * self.ranks)
        parts = [range(shards * i // count, shards * (i + 1) // count) for i in range(count)]
        found: dict[int, list[T]] = {}
        part = self._take_part()
        while part < count:
            try:
                found[part] = compute(parts[part])
            finally:  # after a failure the others do the part too, and meet the error themselves
                self._store.set(f"{self._prefix}/part{part}", _DONE if part in found else _FAILED)
            part = self._take_part()
        for part, numbers in enumerate(parts):
            if part not in found:
                found[part] = collect(numbers) if self._wait_for(part) else compute(numbers)
        return [result for part in range(count) for result in found[part]]

    def put(self, name: str, data: bytes) -> None:
        """Store bytes in pieces, of which only the last is short."""
        for piece, start in enumerate(range(0, len(data) + 1, _PIECE_BYTES)):
            self._store.set(f"{self._prefix}/{name}/{piece}", data[start : start + _PIECE_BYTES])
        self._store.add(f"{self._prefix}/puts", 1)

    def get(self, name: str) -> bytes:
        pieces: list[bytes] = []
        while not pieces or len(pieces[-1]) == _PIECE_BYTES:
            pieces.append(self._store.get(f"{self._prefix}/{name}/{len(pieces)}"))
        return b"".join(pieces)

    def agree_on(self, text: str) -> str:
        """Return the text of the rank that came first."""
        first: bytes = self._store.compare_set(f"{self._prefix}/agreed", "", f"={text}")
        return first.decode().removeprefix("=")

    def reserve(self, size: int, most: int) -> bool:
        """Count bytes that the job could do without, and tell whether they are within `most`."""
        return bool(self._store.add("ray_wds/shared_bytes", size) <= most)

    def _take_part(self) -> int:
        """Return the number of a part that no other rank has taken."""
        return int(self._store.add(f"{self._prefix}/taken", 1)) - 1

    def _wait_for(self, part: int) -> bool:
        """Wait while any rank makes progress, and return whether the part was done."""
        key, puts = f"{self._prefix}/part{part}", 0
        timer = WaitTimer(lambda: "another rank to finish its share of the shards", _PATIENCE_S)
        pause = 0.002
        while not self._store.check([key]):
            if self._store.add(f"{self._prefix}/puts", 0) > puts:
                puts = self._store.add(f"{self._prefix}/puts", 0)
                timer.restart()
            if timer.has_run_out():
                return False
            time.sleep(pause)
            pause = min(2 * pause, 0.2)
        return bool(self._store.get(key) == _DONE)
