"""What FSDP saves of a rank's memory, and how long a large checkpoint stalls training.

python -m benchmarks.large_models [memory] [stall]
"""

import logging
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time

import torch
from torch import nn

from ray_wds import train_loop
from ray_wds.training.storage_path import StoragePath
from tests.support.processes import on_ranks
from tests.support.runs import AwaitCheckpoint
from tests.support.servers import S3Server
from tests.support.shards import write_shards
from tests.support.small_runs import AfterStep

RANKS, WIDTH, CHECKPOINTS = 4, 2500, 5  # A layer has 25 MB.


def layers(depth: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))


def config_in(folder: str, depth: int) -> dict:
    logging.getLogger("ray_wds").setLevel(logging.WARNING)
    return {
        "train_shards": f"{folder}/shard-000.tar",
        "transform": lambda sample: (torch.ones(WIDTH), 0),
        "model": layers,
        "model_args": {"depth": depth},
        "batch_size": 2,
        "lr": 1e-5,
        "loader_workers": 0,
        "trackers": [],
        "storage_path": folder,
        "name": "run",
    }


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def memory() -> None:
    """AdamW on 800 MB of weights. Rank 0's first figure is taken before its snapshot."""

    def peaks(folder: str, strategy: str, steps: int) -> tuple[float, float]:
        seen: list[float] = []
        keys = {"strategy": strategy, "optimizer": "adamw", "max_steps": steps}
        keys["callbacks"] = [AfterStep(lambda _: seen.append(peak_mb()))]
        train_loop(config_in(folder, depth=32) | keys)
        return seen[-1], peak_mb()

    found = {}
    for strategy in ("ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as folder:
            write_shards(folder, [100])
            (first, snapshot), *others = on_ranks(RANKS, lambda s=strategy: peaks(folder, s, 3))
            found[strategy] = max(first, *(end for _, end in others))
            line = f"{strategy}: {found[strategy]:,.0f} MB, and {snapshot:,.0f} on rank 0 to save"
            if strategy == "fsdp":
                _, *others = on_ranks(RANKS, lambda: peaks(folder, "fsdp", 5))
                line += f"; {max(end for _, end in others):,.0f} on the others after resuming"
            print(line)
    print(f"A rank's peak under FSDP is {found['fsdp'] / found['ddp']:.2f} of DDP's.")


def stalls_to(storage: str, folder: str) -> tuple[list[float], list[float]]:
    """Return the seconds between two steps at each checkpoint, and those of saving in the loop."""
    ours, plain, ended = [], [], []

    def compute_loss(model: nn.Module, batch: list) -> torch.Tensor:
        ours.extend(time.perf_counter() - end for end in ended)
        return model(batch[0]).mean()

    def save_plainly(run) -> None:
        state = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
        target, start = StoragePath.at(storage), time.perf_counter()
        torch.save(state, f"{folder}/plain.pt")
        if target.is_local:
            shutil.copyfile(f"{folder}/plain.pt", f"{storage}/copy.pt")
        else:
            target.store(f"{folder}/plain.pt", target / "copy.pt")
        plain.append(time.perf_counter() - start)
        ended[:] = [time.perf_counter()]

    keys = {"storage_path": storage, "max_steps": CHECKPOINTS + 1, "checkpoint_every_steps": 1}
    keys |= {
        "compute_loss": compute_loss,
        "callbacks": [AwaitCheckpoint(), AfterStep(save_plainly)],
    }
    train_loop(config_in(folder, depth=10) | keys)
    return ours, plain


def stall() -> None:
    """250 MB of weights and as much momentum. Each write has ended before the next is timed."""
    for place in ("a disk", "a bucket"):
        with tempfile.TemporaryDirectory() as folder, S3Server(folder) as server:
            write_shards(folder, [100])
            storage = folder if place == "a disk" else server.bucket

            def run(storage: str = storage, environment: dict = server.environment):
                os.environ.update(environment)
                return stalls_to(storage, folder)

            (first, *later), plain = on_ranks(1, run)[0]
        ours, theirs = statistics.median(later), statistics.median(plain)
        print(
            f"To {place}: {ours:.3f} s against {theirs:.2f} s, or {ours / theirs:.2f}. "
            f"The first takes {first:.3f} s, or {first / theirs:.2f}."
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["memory", "stall"]:
        {"memory": memory, "stall": stall}[part]()
