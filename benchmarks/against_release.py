"""Today's loader and loop against the first release's, on work that uses nothing newer.

Each side has a process of its own, and they take turns. This file is also what those run.
"""

import json
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RELEASE = "c161dcb"
ROUNDS = 15
ROOT = Path(__file__).parents[1]


def loading(shards: list[str], images: bool, epochs: int):
    from ray_wds import Loader
    from ray_wds.vision import ImageClassification

    transform = ImageClassification("imagenet", train=True) if images else None
    loader = Loader(shards, 64, shuffle=True, transform=transform)
    return lambda: sum(64 for _ in range(epochs) for _ in loader)


def training(shards: list[str], model: str, steps: int):
    from ray_wds import train_loop

    config = {"train_shards": shards, "model": model, "num_classes": 10, "preset": "cifar"}
    config |= {"steps_per_epoch": steps, "batch_size": 16, "loader_workers": 0, "lr": 1e-4}

    def run() -> int:
        with tempfile.TemporaryDirectory() as folder:
            return train_loop(config | {"storage_path": folder})["step"]

    return run


def serve(works: dict) -> None:
    """Run the work that each line names, and answer with its CPU microseconds per unit."""
    logging.getLogger("ray_wds").setLevel(logging.WARNING)
    runs = {name: globals()[kind](*arguments) for name, (kind, *arguments) in works.items()}
    for line in sys.stdin:
        start = time.process_time()
        units = runs[line.strip()]()
        print(1e6 * (time.process_time() - start) / units, flush=True)


def resuming(folder: str, steps: int) -> None:
    """Train 50 million parameters with AdamW, and print the most that start-up ever held."""
    import torch

    from ray_wds import train_loop

    class Wide(torch.nn.Linear):
        def __init__(self, num_classes):
            super().__init__(1, num_classes)
            self.bulk = torch.nn.ParameterList(torch.ones(1_000_000) for _ in range(50))
            self.peak = None

        def forward(self, inputs):
            if self.peak is None:
                self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
                print(os.environ["RANK"], self.peak, flush=True)
            return super().forward(inputs) + sum(part[0] for part in self.bulk)

    def transform(_):
        return torch.ones(1), 0

    config = {"train_shards": f"{folder}/data", "model": Wide, "transform": transform}
    config |= {"optimizer": "adamw", "max_steps": steps, "loader_workers": 0, "trackers": []}
    train_loop(config | {"storage_path": folder, "name": "run", "batch_size": 1})


def start(tree: Path, *arguments: str, **variables: str) -> subprocess.Popen:
    command = [sys.executable, "-P", __file__, *arguments]
    environment = os.environ | variables | {"PYTHONPATH": str(tree)}
    return subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1, env=environment)


def race(trees: list[Path]) -> None:
    from benchmarks.datasets import shards

    works = {
        "raw 2 KB, a sample": ["loading", shards("raw_2k"), False, 6],
        "ImageNet training, a sample": ["loading", shards("imagenet")[:2], True, 1],
        "train_loop with trivial, a step": ["training", shards("cifar_png"), "trivial", 300],
        "train_loop with small_cnn, a step": ["training", shards("cifar_png"), "small_cnn", 40],
    }
    sides = [start(tree, "serve", json.dumps(works)) for tree in trees]
    for name in works:
        rounds = []
        for _ in range(1 + ROUNDS):
            for side in sides:
                print(name, file=side.stdin)
                rounds.append(float(side.stdout.readline()))
        old, new = rounds[2::2], rounds[3::2]  # the first round warms up
        ratios = sorted(ours / theirs for theirs, ours in zip(old, new, strict=True))
        print(
            f"{name}: {statistics.median(new):,.1f} µs, {statistics.median(ratios):.2f} times the "
            f"release's ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    for side in sides:
        side.communicate()


def memory_of_resuming(tree: Path) -> str:
    """Return what each of two ranks holds at most when resuming, beyond a fresh start's."""
    from tests.support.processes import free_port
    from tests.support.shards import write_shards

    with tempfile.TemporaryDirectory() as folder:
        write_shards(f"{folder}/data", [8])
        peaks = []
        for steps in ("1", "2"):
            job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            ranks = [start(tree, "resuming", folder, steps, RANK=rank, **job) for rank in "01"]
            peaks.append([float(rank.communicate()[0].split()[1]) for rank in ranks])
        size = next(Path(folder).glob("run/*/checkpoint.pt")).stat().st_size / 1e6
    copies = [f"{(resumed - fresh) / size:.1f}" for fresh, resumed in zip(*peaks, strict=True)]
    return f"{' and '.join(copies)} copies of a checkpoint of {size:.0f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "ray_wds"])
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        race([Path(release), ROOT])
        for name, tree in {"the release": Path(release), "today": ROOT}.items():
            print(f"Resuming on ranks 0 and 1, {name}: {memory_of_resuming(tree)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(json.loads(sys.argv[2]))
    elif sys.argv[1:2] == ["resuming"]:
        resuming(sys.argv[2], int(sys.argv[3]))
    else:
        main()
