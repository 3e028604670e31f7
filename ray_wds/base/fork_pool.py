"""Forked worker processes that answer in order, through shared memory that is used again.

torch's DataLoader maps fresh shared memory for each batch, and pays for its page faults twice.
Forking lets a worker run any callable, lambdas and closures included.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from ray_wds.base.shared_memory import Slot

DEPTH = 2  # tasks that one worker holds at a time
_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerTraceback(Exception):
    """Carries the traceback of an error raised in a worker."""


class _Worker:
    def __init__(self) -> None:
        self.slots = [Slot() for _ in range(DEPTH)]
        self.pipe, self.far_end = Pipe()
        self.pid = 0


class WorkerPool:
    """Runs `work` on tasks. At most `capacity` may be unanswered at a time."""

    def __init__(self, work: Callable[[Any], Any], size: int) -> None:
        self.capacity = size * DEPTH
        self._workers = [_Worker() for _ in range(size)]
        self._unanswered: deque[tuple[_Worker, int]] = deque()
        self._sent = 0
        _flush_output()  # or each worker would print it again
        forked, closed = threading.Event(), threading.Event()
        self.close = weakref.finalize(self, _stop, self._workers, closed, os.getpid())
        failures: list[BaseException] = []
        arguments = ([work], self._workers, failures, forked, closed)
        threading.Thread(target=_keep, args=arguments, name="ray_wds-keeper", daemon=True).start()
        forked.wait()
        if failures:
            self.close()
            raise failures[0]

    def send(self, task: Any) -> None:
        turn, number = divmod(self._sent, len(self._workers))
        worker, slot = self._workers[number], turn % DEPTH
        self._sent += 1
        self._unanswered.append((worker, slot))
        with contextlib.suppress(OSError):  # a dead worker is reported when its answer is due
            worker.pipe.send((slot, task))

    def receive(self) -> Any:
        """Return the answer to the oldest task, or raise what it raised."""
        worker, slot = self._unanswered.popleft()
        try:
            # Another fork may hold the pipe open, so its silence alone does not tell of a death.
            while not worker.pipe.poll(1):
                if ending := _ending(worker, wait=False):
                    raise RuntimeError(ending)
            layout, error, trace = worker.pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError(_ending(worker, wait=True)) from None
        if error is not None:
            raise pickle.loads(error) from WorkerTraceback(trace)
        return worker.slots[slot].load(layout)


def _keep(
    work: list[Callable[[Any], Any]],
    workers: list[_Worker],
    failures: list[BaseException],
    forked: threading.Event,
    closed: threading.Event,
) -> None:
    """Fork the workers and outlive them: Linux signals a child when its parent *thread* ends."""
    parent, collecting = os.getpid(), gc.isenabled()
    # A child must never collect its parent's garbage: a Ray handle's finalizer, for one, would
    # write to the parent's socket and corrupt it. Children freeze what they inherit.
    gc.disable()
    try:
        for worker in workers:
            worker.pid = os.fork()
            if worker.pid == 0:
                _serve(work[0], worker, parent)
            worker.far_end.close()
    except BaseException as error:
        failures.append(error)
    if collecting:
        gc.enable()
    work.clear()  # this thread must not keep the pool's owner alive
    forked.set()
    closed.wait()


def _serve(work: Callable[[Any], Any], worker: _Worker, parent: int) -> NoReturn:
    try:
        gc.freeze()
        gc.enable()
        _die_with(parent)
        # The old handlers are kept alive for the same reason: Ray Train's holds an actor's handle.
        _inherited = (
            signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.signal(signal.SIGTERM, signal.SIG_DFL),
        )
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        while True:
            slot, task = worker.far_end.recv()
            _answer(worker.far_end, worker.slots[slot], work, task)
    finally:
        os._exit(1)


def _answer(pipe: Connection, slot: Slot, work: Callable[[Any], Any], task: Any) -> None:
    try:
        layout = slot.store(work(task))
    except Exception as error:
        try:
            pickled = pickle.dumps(error)
            pickle.loads(pickled)
        except Exception:
            pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        pipe.send((None, pickled, "\n" + traceback.format_exc()))
    else:
        _flush_output()  # workers are killed, so nothing would flush a transform's prints
        pipe.send((layout, None, None))


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
        return

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _ending(worker: _Worker, wait: bool) -> str | None:
    """Say how a worker ended, or return None if it lives."""
    how = "ended"
    with contextlib.suppress(ChildProcessError):
        pid, status = os.waitpid(worker.pid, 0 if wait else os.WNOHANG)
        if pid == 0:
            return None
        code = os.waitstatus_to_exitcode(status)
        how = f"exited with status {code}" if code >= 0 else f"got {signal.Signals(-code).name}"
    pid, worker.pid = worker.pid, 0
    return (
        f"Loader worker {pid} {how}. SIGKILL often means that memory ran out; "
        "with no loader workers, a crash shows in the main process."
    )


def _stop(workers: list[_Worker], closed: threading.Event, owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        if worker.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        if worker.pid:
            _ending(worker, wait=True)
        worker.pipe.close()
        for slot in worker.slots:
            slot.close()
    closed.set()
