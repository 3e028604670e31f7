"""Forked worker processes that answer in order, through shared memory that is used again.

torch's DataLoader maps fresh shared memory for each batch, and pays for its page faults twice.
Forking lets a worker run any callable, lambdas and closures included.

Tasks, answers and errors all travel in shared memory. A pipe carries one byte for each, so it never
fills, and neither side can block while it writes.
"""

import contextlib
import ctypes
import functools
import gc
import io
import mmap
import os
import pickle
import select
import signal
import struct
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Pipe
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from ray_wds.base.locks import Handle, thread_lock
from ray_wds.base.waits import exit_after

DEPTH = 2  # tasks that one worker holds at a time
_KEPT_BUFFER_BYTES = 32 << 20  # a larger buffer is given back while the pool is idle
_PR_SET_PDEATHSIG = 1

TensorCopier = Callable[[np.ndarray], Any]  # returns a tensor in memory of its own

_COUNTS = struct.Struct("<2q")
_ALIGNMENT = 64
_MIN_OUT_OF_BAND_BYTES = 4096  # smaller arrays travel inside the pickle, which is quicker


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerTraceback(Exception):
    """Carries the traceback of an error raised in a worker."""


class WorkerDied(RuntimeError):
    """A worker ended before it answered."""


class _Worker:
    """The parent's side of one worker process, with the shared memory for each task it may hold."""

    def __init__(self, role: str) -> None:
        self.role, self.ending = role, f"{role} worker never started"
        self.tasks = [SharedBuffer() for _ in range(DEPTH)]
        self.answers = [SharedBuffer() for _ in range(DEPTH)]
        self.pipe, self.child_pipe = Pipe()
        self.pid: int | None = None  # until it is forked, and after it is reaped

    def descriptors(self) -> list[int]:
        """Return those that the child uses."""
        return [self.child_pipe.fileno(), *(each.file.fd for each in self.tasks + self.answers)]


class WorkerPool:
    """Runs `work` on tasks. At most `capacity` may be unanswered at a time.

    Args:
        role: What messages call a worker.
        afresh_with: Makes each worker a new Python with these variables, which gets `work` pickled.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        size: int,
        copy_tensor: TensorCopier | None = None,
        *,
        role: str = "Loader",
        afresh_with: dict[str, str] | None = None,
    ) -> None:
        self._copy_tensor = copy_tensor
        self.capacity = size * DEPTH
        self._workers = [_Worker(role) for _ in range(size)]
        self._unanswered: deque[tuple[_Worker, int]] = deque()  # a worker, and which buffer
        self._sent = 0
        _flush_output()  # or each worker would print it again
        serve = functools.partial(_serve, work)
        if afresh_with is not None:
            pickled = Handle.in_memory([cloudpickle.dumps(work)])
            serve = functools.partial(_start_afresh, pickled, afresh_with)
        parent = _ParentThread(serve, self._workers)
        self.close = weakref.finalize(self, _stop, self._workers, parent.released, os.getpid())
        # Libraries' fork handlers assume that one thread forks at a time. filelock's raises.
        with thread_lock("fork"):
            parent.start()
            parent.forked.wait()
        if parent.error is not None:
            self.close()
            raise parent.error

    def send(self, task: Any) -> None:
        turn, index = divmod(self._sent, len(self._workers))
        worker, buffer = self._workers[index], turn % DEPTH
        self._sent += 1
        self._unanswered.append((worker, buffer))
        worker.tasks[buffer].store(task)
        with contextlib.suppress(OSError):  # a dead worker is reported when its answer is due
            os.write(worker.pipe.fileno(), bytes([buffer]))

    def fileno(self) -> int:
        """Return the pipe on which the answer to the oldest task is announced."""
        return self._unanswered[0][0].pipe.fileno()

    def wait(self, seconds: float) -> bool:
        """Wait for the answer to the oldest task, and return whether `receive` would not block."""
        worker, _ = self._unanswered[0]
        pipe = select.poll()
        pipe.register(worker.pipe, select.POLLIN)
        if pipe.poll(1000 * seconds):
            return True
        # Another fork may hold the pipe open, so a death need not show as the pipe's end.
        ending = _reap(worker, wait=False)
        if ending:
            raise WorkerDied(ending)
        return False

    def receive(self) -> Any:
        """Return the answer to the oldest task, or raise what it raised."""
        while not self.wait(1):
            pass
        worker, buffer = self._unanswered.popleft()
        try:
            has_answered = os.read(worker.pipe.fileno(), 1)
        except OSError:
            has_answered = b""
        if not has_answered:
            raise WorkerDied(_reap(worker, wait=True))
        answer, error, trace = worker.answers[buffer].load(self._copy_tensor)
        if error is not None:
            raise pickle.loads(error) from WorkerTraceback(trace)
        return answer

    def release_memory(self) -> None:
        """Give back the large buffers, if no task is under way."""
        if not self._unanswered:
            for worker in self._workers:
                for buffer in worker.answers:
                    buffer.release_if_over(_KEPT_BUFFER_BYTES)

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield the answers to all tasks, in order."""
        for task in tasks:
            if len(self._unanswered) == self.capacity:
                yield self.receive()
            self.send(task)
        while self._unanswered:
            yield self.receive()


def answering(pools: Sequence[WorkerPool], seconds: float) -> list[WorkerPool]:
    """Wait for any pool's oldest task, and return the pools whose worker has answered or died."""
    pipes, found = select.poll(), []
    for pool in pools:
        pipes.register(pool, select.POLLIN)
    pipes.poll(1000 * seconds)
    for pool in pools:
        with contextlib.suppress(WorkerDied):
            if not pool.wait(0):
                continue
        found.append(pool)
    return found


class _ParentThread(threading.Thread):
    """Forks the workers and then outlives them.

    A worker asks Linux to kill it when its parent ends, and there "parent" means the thread that
    forked it. The thread that makes the pool may end long before the pool does.
    """

    def __init__(self, serve: Callable[[_Worker, int], NoReturn], workers: list[_Worker]) -> None:
        super().__init__(name="ray_wds-workers", daemon=True)
        self.forked, self.released = threading.Event(), threading.Event()
        self.error: BaseException | None = None
        self._serve, self._workers = serve, workers

    def run(self) -> None:
        parent, was_collecting = os.getpid(), gc.isenabled()
        # A child must never collect its parent's garbage: a Ray handle's finalizer, for one, would
        # write to the parent's socket and corrupt it. Children freeze what they inherit.
        gc.disable()
        # A fork frees the other threads' locals, and PyAV's would wait for threads that are gone.
        kept = _thread_locals() if "av" in sys.modules else []
        try:
            for worker in self._workers:
                pid = os.fork()
                if pid == 0:
                    self._serve(worker, parent)
                worker.pid = pid
                worker.child_pipe.close()
        except BaseException as error:
            self.error = error
        if was_collecting:
            gc.enable()
        del self._serve, kept  # this thread must not keep the pool's owner alive
        self.forked.set()
        self.released.wait()


def _thread_locals() -> list[Any]:
    owners = [each for each in gc.get_objects() if issubclass(type(each), threading.local)]
    return gc.get_referents(*(each for each in gc.get_referents(*owners) if type(each) is dict))


def _serve(work: Callable[[Any], Any], worker: _Worker, parent: int) -> NoReturn:
    """A worker's whole life: for each byte on the pipe, answer the task in that buffer."""
    try:
        gc.freeze()
        gc.enable()
        _die_with(parent)
        # These signals reach the whole job, and the parent may need more batches before it stops.
        # The parent's handlers must not be freed here either: Ray Train's holds an actor's handle.
        _inherited = (
            signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.signal(signal.SIGTERM, lambda *_: None),  # SIG_IGN would pass to subprocesses
        )
        signal.set_wakeup_fd(-1)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        pipe = worker.child_pipe.fileno()
        while True:
            buffer = os.read(pipe, 1)[0]
            _answer(work, worker.tasks[buffer], worker.answers[buffer])
            _flush_output()  # workers are killed, so nothing would flush a transform's prints
            os.write(pipe, b"!")
    finally:
        os._exit(1)


def _start_afresh(
    work: Handle, variables: dict[str, str], worker: _Worker, parent: int
) -> NoReturn:
    """Turn this fork into a new Python, which goes on in `_serve_afresh`."""
    try:
        descriptors = [work.fd, *worker.descriptors()]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        code = f"import {__name__} as pool; pool._serve_afresh({parent}, *{descriptors})"
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        os.execve(sys.executable, [sys.executable, "-c", code], os.environ | path | variables)
    finally:
        os._exit(1)


def _serve_afresh(parent: int, work: int, *descriptors: int) -> NoReturn:
    worker = _Worker("")
    for inherited, own in zip(descriptors, worker.descriptors(), strict=True):
        os.dup2(inherited, own)
    # It is unpickled with the first task, so that a failure is an answer.
    loaded = functools.cache(lambda: pickle.loads(mmap.mmap(work, 0)))
    _serve(lambda task: loaded()(task), worker, parent)


def _answer(work: Callable[[Any], Any], task: "SharedBuffer", answer: "SharedBuffer") -> None:
    try:
        answer.store((work(task.load()), None, None))
    except BaseException as error:
        try:
            pickled = pickle.dumps(error)
            pickle.loads(pickled)
        except Exception:
            pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        answer.store((None, pickled, "\n" + traceback.format_exc()))


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        exit_after(parent)


def _reap(worker: _Worker, wait: bool) -> str | None:
    """Say how a worker ended, or return None if it lives."""
    pid, how = worker.pid, "ended"
    if pid is None:
        return worker.ending
    with contextlib.suppress(ChildProcessError):  # the user's program may reap all children
        ended, status = os.waitpid(pid, 0 if wait else os.WNOHANG)
        if not ended:
            return None
        code = os.waitstatus_to_exitcode(status)
        how = f"exited with status {code}" if code >= 0 else f"got {signal.Signals(-code).name}"
    hint = ", which often means that memory ran out" if how == "got SIGKILL" else ""
    worker.pid, worker.ending = None, f"{worker.role} worker {pid} {how}{hint}"
    return worker.ending


def _stop(workers: list[_Worker], release_parent: threading.Event, owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        if worker.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        _reap(worker, wait=True)
        worker.pipe.close()
        for buffer in worker.tasks + worker.answers:
            buffer.close()
    release_parent.set()


class SharedBuffer:
    """Carries an object between a parent and its worker, arrays by plain copy.

    Its memory grows to fit, and is not in /dev/shm, which containers keep small. It holds how many
    large arrays and tensors there are, the size of each part, and the parts: a pickle, the arrays
    and the tensors.
    """

    def __init__(self) -> None:
        self.file = Handle.in_memory()
        self._memory = memoryview(b"")

    def store(self, value: Any) -> None:
        pickled, arrays = _Pieces(), list[memoryview]()

        def is_in_band(array: pickle.PickleBuffer) -> bool:
            data = array.raw()
            if len(data) < _MIN_OUT_OF_BAND_BYTES or type(data.obj) is memoryview:
                return True
            arrays.append(data)
            return False

        pickler = _Pickler(pickled, is_in_band)
        pickler.dump(value)
        out_of_band = [*arrays, *pickler.tensors]
        sizes = [sum(map(len, pickled)), *map(len, out_of_band)]
        header = _COUNTS.pack(len(arrays), len(pickler.tensors))
        header += struct.pack(f"<{len(sizes)}q", *sizes)
        total = _padded(len(header)) + sum(map(_padded, sizes))
        if total > len(self._memory):
            os.ftruncate(self.file.fd, total + total // 8)
            self._map()
        start = 0
        for pieces in ([memoryview(header)], pickled, *([part] for part in out_of_band)):
            for piece in pieces:
                self._memory[start : start + len(piece)] = piece
                start += len(piece)
            start = _padded(start)

    def load(self, copy_tensor: TensorCopier | None = None) -> Any:
        """Return the stored value in memory of its own, so that the buffer can be used again."""
        if os.fstat(self.file.fd).st_size > len(self._memory):
            self._map()
        arrays, tensors = _COUNTS.unpack_from(self._memory)
        sizes = struct.Struct(f"<{1 + arrays + tensors}q")
        start, parts = _padded(_COUNTS.size + sizes.size), []
        for size in sizes.unpack_from(self._memory, _COUNTS.size):
            parts.append(self._memory[start : start + size])
            start += _padded(size)
        buffers = [np.array(array, np.uint8) for array in parts[1 : 1 + arrays]]
        if not tensors:
            return pickle.loads(parts[0], buffers=buffers)
        return _Unpickler(parts[0], buffers, parts[1 + arrays :], copy_tensor or _copied).load()

    def release_if_over(self, size: int) -> None:
        """Give the memory back, in both processes. The buffer can still be used."""
        if len(self._memory) > size and hasattr(mmap, "MADV_REMOVE"):
            assert isinstance(self._memory.obj, mmap.mmap)
            self._memory.obj.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        self._memory = memoryview(b"")
        self.file.close()

    def _map(self) -> None:
        self._memory = memoryview(mmap.mmap(self.file.fd, 0))


class _Pieces(list[memoryview]):
    """A file that keeps what is written as it is. Pickle hands it large bytes without a copy."""

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class _Pickler(pickle.Pickler):
    """Pickles tensors as arrays, and keeps the data of large ones out of band, in `tensors`."""

    def __init__(self, file: _Pieces, is_in_band: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol=5, buffer_callback=is_in_band)
        self.tensors: list[memoryview] = []

    def reducer_override(self, value: Any) -> Any:
        """torch's own pickling goes through torch.save, which copies the data twice more."""
        if type(value) is memoryview and type(value.obj) is bytes:  # a slice arrives as bytes
            return bytes, (pickle.PickleBuffer(value),)
        torch = sys.modules.get("torch")
        if not torch or type(value) is not torch.Tensor:
            return NotImplemented
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, or needing a gradient
            return NotImplemented
        if array.nbytes < _MIN_OUT_OF_BAND_BYTES or not array.flags.c_contiguous:
            return _as_tensor, (array,)
        self.tensors.append(array.reshape(-1).view(np.uint8).data)
        return _tensor_placeholder, (len(self.tensors) - 1, array.dtype.str, array.shape)


class _Unpickler(pickle.Unpickler):
    """Has `copy` make each tensor that travelled out of band."""

    def __init__(
        self, data: memoryview, buffers: list[Any], tensors: list[memoryview], copy: TensorCopier
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._tensor = lambda at, dtype, shape: copy(
            np.frombuffer(tensors[at], dtype).reshape(shape)
        )

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensor if found is _tensor_placeholder else found


def _tensor_placeholder(*_: Any) -> None:
    """Only a name in the pickle, for `_Unpickler` to replace."""


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _copied(array: np.ndarray) -> Any:
    return _as_tensor(array.copy())


def _as_tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)
