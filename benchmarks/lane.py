"""One contender in a process of its own, which runs a round each time it reads a line."""

import contextlib
import json
import os
import sys
import time
import warnings

import psutil
import torch

from benchmarks.contenders import BATCH, CONTENDERS, WORKS, Work
from benchmarks.recipes import SHAPES

ROUND_S = 1.0


def tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    total = time.process_time() + sum(os.times()[2:4])
    for process in tree()[1:]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_mb() -> float:
    """Return the tree's own memory. Libraries' pages are left out, as other lanes share them."""
    total = 0
    for process in tree():
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/smaps_rollup") as file:
            total += sum(
                int(row.split()[1]) for row in file if row.startswith(("Pss_Anon", "Pss_Shmem"))
            )
    return total * 1024 / 1e6


def settle() -> float:
    """Wait for what the loader reads ahead, which would else be free, and return when it ended."""
    for _ in range(400):
        cpu, now = cpu_seconds(), time.perf_counter()
        time.sleep(0.05)
        if cpu_seconds() - cpu < 0.015:
            break
    return now


def check(work: Work, data, labels) -> None:
    if not work.preset:
        assert (len(data), type(data[0])) == (BATCH, bytes)
        return
    sides = [view.size for view in work.recipe.views for _ in range(view.n)]
    sides = sides if work.preset == "imagenet" else [32]
    for view, side in zip(data if isinstance(data, list) else [data], sides, strict=True):
        assert view.shape[:2] == (len(labels), 3) and view.dtype == torch.float32
        assert view.shape[2:] in (SHAPES if work.recipe.buckets else [(side, side)])
        assert view.abs().max() < 2.7
    assert type(labels[0]) is str if work.captions else labels.dtype == torch.int64
    assert not work.recipe.mask or labels.shape[1:] == (224, 224)


def main(work_name: str, contender: str) -> None:
    answers, _ = os.fdopen(os.dup(1), "w", buffering=1), os.dup2(2, 1)
    warnings.simplefilter("ignore")
    work = WORKS[work_name][0]
    if not work.workers and contender != "Ray Data":  # which is several processes by nature
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    epoch, peak = CONTENDERS[contender](work), 0.0
    for number, (data, labels) in enumerate(epoch()):  # warms up, and checks the output
        check(work, data, labels)
        peak = max(peak, memory_mb()) if number < 16 or number % 16 == 0 else peak
    ended = time.perf_counter if contender == "Ray Data" else settle  # Ray is never idle
    ended()
    print(json.dumps(peak), file=answers)
    for _ in sys.stdin:
        samples, cpu, start = 0, cpu_seconds(), time.perf_counter()
        while time.perf_counter() - start < ROUND_S:
            samples += sum(len(labels if work.preset else data) for data, labels in epoch())
        wall = ended() - start
        print(json.dumps([1e6 * (cpu_seconds() - cpu) / samples, samples / wall]), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
