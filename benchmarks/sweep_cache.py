"""The same 8-trial image sweep by `ray-wds tune`, with the decoded cache and without."""

import os
import subprocess
import sys
import tempfile
import time

from torch import nn

from benchmarks import DATA
from benchmarks.datasets import shards

EPOCHS = 12
SWEEP = (
    f"--model benchmarks.sweep_cache:Tiny --num-classes 10 --preset imagenet "
    f"--epochs {EPOCHS} --loader-workers 0 "
    "--search lr=grid:1e-3,2e-3,3e-3,4e-3,5e-3,6e-3,7e-3,8e-3 --trials 1 --scheduler random "
    "--metric val_loss --trackers"
)


class Tiny(nn.Linear):
    """It looks at 49 pixels, so that a sweep waits on its data, as it may beside a GPU."""

    def __init__(self, num_classes: int) -> None:
        super().__init__(3 * 49, num_classes)

    def forward(self, images):
        return super().forward(images[..., ::32, ::32].flatten(1))


def time_sweep(*flags: str) -> tuple[float, list[list[str]]]:
    """Return the command's wall time, and each trial's score and rate."""
    data = DATA / "imagenet"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ray_wds", "tune", "--train-shards", data]
        command += ["--val-shards", data, *flags, *SWEEP.split()]
        environment = os.environ | {"RAY_WDS_CACHE": f"{folder}/cache"}
        start = time.perf_counter()
        output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
        seconds = time.perf_counter() - start
    rows = [line.split() for line in output.splitlines()]
    return seconds, sorted(row[1:] for row in rows if row[2:3] == [str(EPOCHS)])


def main() -> None:
    shards("imagenet")
    cached, scores = time_sweep()
    plain, plain_scores = time_sweep("--decoded-cache", "0")
    assert len(scores) == 8
    assert scores == plain_scores
    print(f"8 trials: {cached:.0f} s with the cache, {plain:.0f} s without, {plain / cached:.1f}x")


if __name__ == "__main__":
    main()
