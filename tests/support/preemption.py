"""Parts of configs that send or await SIGTERM, and a disk that fills up."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.processes import wait_until


def loss_that_can_be_held(output, target):
    """Cross-entropy that, while the folder `~/held` exists, signs in there and is slow."""
    held = Path.home() / "held"
    if held.exists():
        (held / str(os.getpid())).touch()
        time.sleep(0.2)
    return torch.nn.functional.cross_entropy(output, target)


HELD_LOSS = f"{__name__}:loss_that_can_be_held"


def held_ranks():
    return [int(pid) for pid in os.listdir(Path.home() / "held")]


@contextlib.contextmanager
def held_command(arguments, folder, ranks):
    """Start Python, and yield the process and its ranks once they train with `HELD_LOSS`."""
    held = Path.home() / "held"
    held.mkdir()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if "RAY_DEDUP" not in name},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    try:
        wait_until(lambda: len(held_ranks()) >= ranks or process.poll() is not None, 200)
        assert process.poll() is None, process.stdout.read()
        time.sleep(1)  # With several ranks, the first call is only DDP's warm-up.
        yield process, held_ranks()
    finally:
        process.kill()
        held.rename(folder / f"held-{process.pid}")


def terminate_all(process):
    """Send SIGTERM to a process and all its descendants, as Slurm does. Return the latter."""
    children = psutil.Process(process.pid).children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.terminate()
    process.send_signal(signal.SIGTERM)
    return [child.pid for child in children]


@contextlib.contextmanager
def small_disk(folder, size):
    """Yield a path on a file system of `size` bytes, which ends with the block."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system allows no private mounts")
        yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(folder, leave=0):
    """Fill a small disk up to its last `leave` bytes."""
    status = os.statvfs(folder)
    with Path(folder, "filler").open("ab") as file:
        file.write(bytes(max(0, status.f_bavail * status.f_frsize - leave)))
