"""Runs a service's sink in a child process.

The services' clients import lazily, set environment variables, draw from `random` and wait for
their server at exit. None of that is safe on a thread of the training process. A process can also
be killed when it hangs.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ray_wds.base.waits import exit_after
from ray_wds.trackers.sink import Outcome, Row, Sink, TrackerError, Values, describe

ORPHAN_WAIT_S = 5.0  # how long the child may take to mark the run, once training has been killed
EXIT_WAIT_S = 1.0  # for a closed client to stop its own helpers

# Not multiprocessing's "spawn", which would run the user's script again.
_CHILD_PROGRAM = f"""\
import json, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process of a job
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve
serve(int(sys.argv[2]), int(sys.argv[3]))
"""


class InChildProcess(Sink):
    """Passes each call to a copy of `sink` in a child process, and replaces a child that dies."""

    _process: "subprocess.Popen[bytes]"
    _is_open: bool

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._is_released = False
        # A fork during the start would inherit a pipe that the start waits on. None can happen now.
        self._start()

    def open(self) -> None:
        if self._process.poll() is not None and not self._is_released:
            self._start()
        if not self._is_open:
            self._call("open")
            self._is_open = True

    def log_params(self, params: Values) -> None:
        self.open()
        self._call("log_params", params)

    def log_rows(self, rows: list[Row]) -> None:
        self.open()
        self._call("log_rows", rows)

    def close(self, outcome: Outcome) -> None:
        self.open()
        self._call("close", outcome)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_WAIT_S)

    def release(self) -> None:
        self._is_released = True
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait(EXIT_WAIT_S)

    def _start(self) -> None:
        self._is_open = False
        self._pipe, theirs = Pipe()
        self._pipe.send(self._sink)
        import_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        arguments = [import_path, str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that it outlives Ctrl-C, and can record it
            )

    def _call(self, method: str, *arguments: Any) -> None:
        try:
            self._pipe.send((method, arguments))
            error = self._pipe.recv()
        except (EOFError, OSError):
            error = "its process has died"
        if error is not None:
            raise TrackerError(error)


def serve(descriptor: int, parent: int) -> None:
    """Answer each of the parent's calls with None or an error's text, until the sink is closed."""
    exit_after(parent, ORPHAN_WAIT_S)
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    sink, is_closed = pipe.recv(), False
    with contextlib.suppress(EOFError, OSError):
        while not is_closed:
            method, arguments = pipe.recv()
            error = _error_of(sink, method, *arguments)
            is_closed = method == "close" and error is None
            pipe.send(error)
    if not is_closed:  # the training process was killed
        _error_of(sink, "close", Outcome.KILLED)


def _error_of(sink: Sink, method: str, *arguments: Any) -> str | None:
    try:
        getattr(sink, method)(*arguments)
    except Exception as error:
        return describe(error)
    return None
