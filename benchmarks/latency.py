"""rclone's HTTP or S3 server on loopback, behind a relay that delays each request by 30 ms."""

import contextlib
import fcntl
import multiprocessing
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.processes import free_port, wait_until
from tests.support.servers import find_rclone

DELAY_S = 0.030
_PIPE_BYTES = 256 << 10
_KEY = "test", "not-a-real-secret"


@dataclass
class Served:
    root: Path
    url: str  # of `root`
    http: str
    counter: Any

    def remote(self, local) -> str:
        return str(local).replace(str(self.root), self.url)

    def sent(self) -> int:
        """Return the bytes that were sent since the last call, headers included."""
        total, self.counter.value = self.counter.value, 0
        return total


def _relay(listener: socket.socket, port: int, counter) -> None:
    """It stands for a network, so it splices the answers through without copying them."""
    counting = threading.Lock()

    def requests(client, server):
        while data := client.recv(1 << 16):
            time.sleep(DELAY_S)
            server.sendall(data)

    def answers(server, client):
        outlet, inlet = os.pipe()
        with open(outlet, "rb"), open(inlet, "wb"):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while left := os.splice(server.fileno(), inlet, _PIPE_BYTES):
                with counting:
                    counter.value += left
                while left:
                    left -= os.splice(outlet, client.fileno(), left)

    def carry(direction, *ends):
        with contextlib.suppress(OSError):  # a client may hang up
            direction(*ends)
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for work in ((requests, client, server), (answers, server, client)):
            work[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=carry, args=work, daemon=True).start()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def served(root: Path, kind: str) -> Iterator[Served]:
    """Serve a folder as "http" or "s3". For S3, its folders are the buckets."""
    port, listener = free_port(), socket.create_server(("127.0.0.1", 0), backlog=1024)
    options = f"--addr 127.0.0.1:{port} --config /dev/null --log-level EMERGENCY --buffer-size 0"
    options += " --dir-cache-time 1s"
    if kind == "s3":  # or rclone would hash the whole shard for each request
        options += f" --auth-key {','.join(_KEY)} --etag-hash="
    http = f"http://127.0.0.1:{listener.getsockname()[1]}"
    os.environ.update(
        AWS_ENDPOINT_URL=http, AWS_ACCESS_KEY_ID=_KEY[0], AWS_SECRET_ACCESS_KEY=_KEY[1]
    )
    context = multiprocessing.get_context("fork")
    counter = context.RawValue("q")
    relay = context.Process(target=_relay, args=(listener, port, counter), daemon=True)
    relay.start()
    with subprocess.Popen([find_rclone(), "serve", kind, root, "-L", *options.split()]) as rclone:
        try:
            wait_until(lambda: _is_open(port))
            yield Served(root, "s3:/" if kind == "s3" else http, http, counter)
        finally:
            rclone.kill()
            relay.kill()
            listener.close()
