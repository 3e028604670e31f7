"""Kills runs on Ray at seeded random moments, takes a node away, and times resuming.

python -m benchmarks.faults [kills] [node] [resume]
"""

import contextlib
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmarks.datasets import shards
from ray_wds import Loader, train_loop
from ray_wds.vision import ImageClassification
from tests.support.processes import flags, on_ranks, wait_until
from tests.support.runs import assert_same_weights, checkpoints, load
from tests.support.shards import write_images

KILLS = 20
VICTIMS = ("rank", "loader worker", "driver", "rank 0 in a write")
SMALL_NODE = {"object_store_memory": 100_000_000}


def train_unbroken(config: dict, ranks: int) -> None:
    def train() -> None:
        logging.getLogger("ray_wds").setLevel(logging.WARNING)
        train_loop(config | {"name": "unbroken"})

    on_ranks(ranks, train)


def kills(folder: Path, ranks: int) -> None:
    from ray.cluster_utils import Cluster

    config = {"train_shards": write_images(folder / "data", [150, 3, 98, 50], side=16)}
    config |= {"model": "small_cnn", "num_classes": 3, "preset": "cifar", "image_size": 16}
    config |= {"global_batch_size": 25, "epochs": 60, "lr": 0.01, "lr_schedule": "cosine"}
    config |= {"loader_workers": 1, "storage_path": folder, "num_workers": ranks}
    train_unbroken(config, ranks)

    cluster = Cluster(
        True, head_node_args=SMALL_NODE | {"num_cpus": ranks, "include_dashboard": False}
    )
    config |= {"name": "run", "checkpoint_every_steps": 5, "address": cluster.address}
    config |= {"max_failures": -1, "loss": "tests.support.runs:loss_that_signs_in"}
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.1"
    run, rng, driver, inside = folder / "run", random.Random(ranks), None, 0
    for number in range(KILLS + 1):
        for path in Path.home().glob("rank-*"):
            path.unlink()
        if driver is None:
            command = [sys.executable, "-m", "ray_wds", "train", *flags(config)]
            driver = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        if number == KILLS:
            break
        wait_until(lambda: len(list(Path.home().glob("rank-*-*"))) == ranks, timeout=300)
        signed = sorted(Path.home().glob("rank-*"))
        workers = [psutil.Process(int(path.name.rpartition("-")[2])) for path in signed]
        progress = len(checkpoints(run)) + rng.randrange(6)  # so a slow machine gets as far
        wait_until(lambda count=progress: len(checkpoints(run)) >= count, timeout=300)
        time.sleep(rng.uniform(0.05, 0.4))
        victim = VICTIMS[number % len(VICTIMS)]
        if victim == "driver":
            driver.kill()
            driver = None
        elif victim == "loader worker":
            wait_until(rng.choice(workers).children)[0].kill()
        elif victim == "rank":
            rng.choice(workers).kill()
        else:
            while not any(name.startswith(".draft") for name in os.listdir(run)):
                pass
            workers[0].kill()
            workers[0].wait()
            inside += any(run.glob(".draft*"))
        psutil.wait_procs(workers, timeout=120)
        print(
            f"  killed the {victim} after "
            f"{checkpoints(run)[-1].parent.name if checkpoints(run) else 'no checkpoint'}",
            flush=True,
        )
    assert driver.wait() == 0
    cluster.shutdown()
    assert_same_weights(run, folder / "unbroken")
    print(
        f"{ranks} ranks, {KILLS} kills, {inside} of them inside a write: the weights are "
        f"bit-identical"
    )


def lose_a_node(folder: Path) -> None:
    import ray
    from ray.cluster_utils import Cluster
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    preset, gate = ImageClassification("cifar", train=True, size=8), folder / "node-lost"

    def loss(output, numbers):
        """Log the samples that reach the model, and hold the run at step 14 for a node to go."""
        log = folder / f"{dist.get_world_size()}-{dist.get_rank()}.jsonl"
        with log.open("a") as file:
            print(numbers.tolist(), file=file)
        while len(log.read_text().splitlines()) == 15 and not gate.exists():
            time.sleep(0.1)
        return torch.nn.functional.cross_entropy(output, numbers % 3)

    def batches(size: int) -> list[list[int]]:
        logs = [path.read_text().splitlines()[1:] for path in folder.glob(f"{size}-*.jsonl")]
        return [
            sorted(n for line in step for n in json.loads(line))
            for step in zip(*logs, strict=False)
        ]

    config = {"train_shards": write_images(folder / "data", [150, 3, 98, 50]), "model": "trivial"}
    config |= {"num_classes": 3, "batch_size": 9, "max_steps": 30, "lr": 0.01, "loss": loss}
    config |= {"transform": lambda sample: (preset(sample)[0], int(sample["__key__"]))}
    config |= {"checkpoint_every_steps": 4, "loader_workers": 1}
    gate.touch()
    train_unbroken(config | {"storage_path": folder}, 3)
    expected = batches(3)
    for path in [gate, *folder.glob("3-*.jsonl")]:
        path.unlink()

    cluster = Cluster(True, head_node_args=SMALL_NODE | {"num_cpus": 1, "include_dashboard": False})
    nodes = [cluster.add_node(num_cpus=1, **SMALL_NODE) for _ in range(2)]
    ray.init(cluster.address, log_to_driver=False)

    @ray.remote(num_cpus=0)
    def fit():
        run = RunConfig("run", str(folder), failure_config=FailureConfig(max_failures=3))
        scaling = ScalingConfig(num_workers=(2, 3))
        TorchTrainer(
            train_loop, train_loop_config=config, scaling_config=scaling, run_config=run
        ).fit()

    fitting = fit.options(resources={"node:__internal_head__": 0.01}).remote()
    wait_until(lambda: len(batches(3)) == 14, timeout=300)
    cluster.remove_node(nodes[-1], allow_graceful=False)
    gate.touch()
    ray.get(fitting)
    ray.shutdown()
    cluster.shutdown()
    before, after = batches(3), batches(2)
    assert before == expected[: len(before)]
    assert after == expected[-len(after) :]
    assert len(before) + len(after) >= len(expected)
    ours, theirs = (load(folder / name)["model"] for name in ("run", "unbroken"))
    worst = max((ours[name] - theirs[name]).abs().max() for name in ours)
    print(
        f"3 nodes, then 2 from step {30 - len(after)}: the same 30 global batches, weights "
        f"within {worst:.1e}"
    )


def time_resuming() -> None:
    def first_batch(share: float) -> float:
        loader = Loader(
            shards("imagenet"), 64, shuffle=True, transform=ImageClassification(train=True)
        )
        state = loader.state_dict() | {"position": int(share * len(loader.source))}
        start = time.perf_counter()
        loader.load_state_dict(state)
        samples = len(next(iter(loader))[1])
        return 1e3 * (time.perf_counter() - start) * 64 / samples

    early, late = map(
        statistics.median, zip(*[(first_batch(0), first_batch(0.9)) for _ in range(9)], strict=True)
    )
    print(
        f"The first batch: {early:.0f} ms at 0% of an epoch, {late:.0f} ms at 90%, "
        f"{late / early:.2f}x"
    )


def main(parts: list[str]) -> None:
    with contextlib.ExitStack() as stack:

        def scratch() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        if "resume" in parts:
            time_resuming()
        if "node" in parts:
            lose_a_node(scratch())
        for ranks in (2, 3) if "kills" in parts else ():
            kills(scratch(), ranks)


if __name__ == "__main__":
    main(sys.argv[1:] or ["resume", "node", "kills"])
