"""Runs a loader's `Prefetcher` in a child process, so that fetching costs training nothing.

The child plans and fetches. It leaves each step's samples in shared memory, from which a worker
takes them, and answers with the step alone. What it logs or warns of is repeated in the parent.
"""

import contextlib
import itertools
import logging
import logging.handlers
import threading
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe
from typing import Any

import numpy as np

from ray_wds.base.fork_pool import SharedBuffer, WorkerDied, WorkerPool
from ray_wds.loader.prefetch import Prefetcher
from ray_wds.plan.planner import Step
from ray_wds.plan.schedule import Cursor
from ray_wds.storage.storage import Storage

_KEPT_BY_MALLOC = 62 << 20  # about the most that it learns to keep
_POLL_S = 0.2  # for what the child has logged

Begin = Callable[[Cursor, bool], Prefetcher]


class Spool:
    """Shared memory for what was fetched for the steps under way. Make it before forking."""

    def __init__(self, steps: int) -> None:
        self._slots = [SharedBuffer() for _ in range(steps)]
        self._turns = itertools.cycle(range(steps))
        # Once glibc has freed a block of this size, it keeps twice that for reuse. Until then it
        # gives each batch's memory back, and the page faults cost three times the copy.
        np.empty(_KEPT_BY_MALLOC // 2 if steps else 0, np.uint8)

    def put(self, step: Step) -> Step:
        if not step.fetched:
            return step
        slot = next(self._turns)
        self._slots[slot].store(step.fetched)
        return step._replace(fetched=None, slot=slot)

    def get(self, step: Step) -> Step:
        """Return a step with what was fetched for it."""
        return step if step.slot is None else step._replace(fetched=self._slots[step.slot].load())

    def release_memory(self) -> None:
        for slot in self._slots:
            slot.release_if_over(0)


class FetchProcess:
    """Stands in for the `Prefetcher` of each epoch, which `begin` makes in the child.

    Args:
        storages: Learn the versions that the child sees, so that the source keeps to those.
    """

    def __init__(self, begin: Begin, spool: Spool, storages: Sequence[Storage]) -> None:
        self._said, saying = Pipe(duplex=False)
        self._pool = WorkerPool(_Child(begin, spool, storages, saying), 1)
        saying.close()
        self._storages, self.is_asked = storages, False

    def begin(self, cursor: Cursor, is_first: bool) -> None:
        """A new loader's first batch does not share the network with those after it."""
        self._epoch, self._has_more, self._asks_ahead = cursor.epoch, True, not is_first
        self._answer: Step | BaseException | None = None
        self._in_use = 0
        self._ask("begin", cursor, is_first)

    def look_ahead(self, in_use: int = 0) -> bool:
        self._in_use = in_use
        if self._has_more and not self.is_asked and self._answer is None:
            self._ask("next", in_use)
        return self._has_more

    def is_ready(self) -> bool:
        if self.is_asked and self._wait(0):
            self._receive()
        return isinstance(self._answer, Step)

    def take(self) -> Step:
        while self._answer is None:  # no step may come while earlier ones hold the cache's room
            self.look_ahead(self._in_use)
            while not self._wait(_POLL_S):
                pass
            self._receive()
        step, self._answer = self._answer, None
        if isinstance(step, BaseException):
            raise step
        self._has_more = step.span.after.epoch == self._epoch
        if self._asks_ahead:
            self.look_ahead(self._in_use + 1)
        self._asks_ahead = True
        return step

    def end_epoch(self) -> None:
        """Have the child let go of the cache. Call it only after the last step."""
        self._ask("end")
        self._receive()

    def close(self) -> None:
        self._pool.close()
        self._said.close()

    def _ask(self, *task: Any) -> None:
        self._pool.send(task)
        self.is_asked = True

    def _wait(self, seconds: float) -> bool:
        try:
            return self._pool.wait(seconds)
        except WorkerDied as death:
            raise RuntimeError(f"{death}. It was fetching shards.") from None
        finally:
            self._repeat_what_was_said()

    def _receive(self) -> None:
        self.is_asked = False
        try:
            self._answer, stats = self._pool.receive()
        except WorkerDied as death:
            raise RuntimeError(f"{death}. It was fetching shards.") from None
        except Exception as error:  # The batches before this step come first.
            self._answer, stats = error, []
        for storage, new in zip(self._storages, stats, strict=False):
            for url, stat in new:
                storage.adopt(url, stat)

    def _repeat_what_was_said(self) -> None:
        with contextlib.suppress(EOFError):  # The wait reports its death.
            while self._said.poll():
                said = self._said.recv()
                if isinstance(said, logging.LogRecord):
                    logging.getLogger(said.name).handle(said)
                else:
                    warnings.warn(said[0], said[1], stacklevel=1)


class _Child:
    """Answers each task with a step, or with None while the cache has no room for it."""

    def __init__(
        self, begin: Begin, spool: Spool, storages: Sequence[Storage], saying: Any
    ) -> None:
        self._begin, self._spool, self._storages, self._saying = begin, spool, storages, saying
        self._prefetcher: Prefetcher | None = None
        self._told = [len(storage.remote_stats) for storage in storages]
        self._lock = threading.Lock()

    def __call__(self, task: tuple[Any, ...]) -> tuple[Step | None, list[Any]]:
        command, *arguments = task
        if command == "begin":
            self._pass_on_what_is_said()
            self._prefetcher, arguments = self._begin(*arguments), [0]
        assert self._prefetcher is not None
        step = None
        if command == "end":
            self._prefetcher.close()
            self._spool.release_memory()
        elif self._prefetcher.look_ahead(*arguments) and not self._prefetcher.lacks_room():
            step = self._spool.put(self._prefetcher.take())
        return step, list(map(self._new_stats, range(len(self._storages))))

    def _new_stats(self, index: int) -> list[Any]:
        stats = self._storages[index].remote_stats
        if len(stats) == self._told[index]:
            return []
        new = list(stats.items())[self._told[index] :]
        self._told[index] += len(new)
        return new

    def _pass_on_what_is_said(self) -> None:
        logger = logging.getLogger("ray_wds")
        logger.handlers, logger.propagate = [logging.handlers.QueueHandler(self)], False  # type: ignore[arg-type]
        warnings.showwarning = lambda text, kind, *_: self.put_nowait((str(text), kind))  # type: ignore[assignment, misc]

    def put_nowait(self, said: Any) -> None:
        with self._lock:
            self._saying.send(said)
