"""What `train_loop` costs over a bare DDP loop, and gains over the usual webdataset script."""

import logging
import statistics
import tempfile
import time

import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from benchmarks.datasets import SIZES, shards
from ray_wds import Loader, build_model, train_loop
from ray_wds.loader.batching import Batcher, Collated
from ray_wds.loader.pipeline import Pipeline
from ray_wds.vision import ImageClassification
from tests.support.processes import on_ranks

RANKS, BATCH, ROUNDS = 2, 64, 15


def bare_loop(name: str, batches, example) -> float:
    """Train as a tutorial would, and return samples per second over all ranks."""
    model = build_model(name, 10)
    model(example)  # sizes a lazy layer
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    samples, start = 0, time.perf_counter()
    for images, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        samples += RANKS * len(labels)
    return samples / (time.perf_counter() - start)


def in_memory(name: str, steps: int) -> list[tuple[float, float]]:
    logging.getLogger("ray_wds").setLevel(logging.WARNING)
    batch = next(iter(Loader(shards("cifar_png"), BATCH, transform=ImageClassification("cifar"))))
    Pipeline._make_here = lambda *_: Collated([batch], [BATCH], [], [], [BATCH])
    Batcher.finish = lambda _, made: made
    config = {"train_shards": shards("cifar_png"), "model": name, "num_classes": 10, "lr": 1e-4}
    config |= {"steps_per_epoch": steps, "batch_size": BATCH, "loader_workers": 0}
    rates = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            ours = train_loop(config | {"storage_path": folder})["samples_per_s"]
        rates.append((ours, bare_loop(name, [batch] * steps, batch[0])))
    return rates


def usual_script(config: dict) -> None:
    import ray.train
    import webdataset as wds
    from torchvision import transforms as T

    from benchmarks.recipes import IMAGENET

    steps = [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize(*IMAGENET),
    ]
    data = wds.WebDataset(
        config["train_shards"], resampled=True, shardshuffle=False, nodesplitter=wds.split_by_node
    )
    data = data.shuffle(1000).decode("pil").to_tuple("jpg", "cls").map_tuple(T.Compose(steps), None)
    loader = wds.WebLoader(data, batch_size=BATCH, num_workers=1).with_epoch(
        config["steps_per_epoch"]
    )
    rate = bare_loop("trivial", loader, torch.zeros(1, 3, 224, 224))
    with tempfile.TemporaryDirectory() as folder:
        ray.train.report({"samples_per_s": rate}, ray.train.Checkpoint.from_directory(folder))


def under_trainer(function) -> tuple[float, float]:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    config = {"train_shards": shards("imagenet"), "model": "trivial", "num_classes": 10, "lr": 1e-4}
    config |= {"steps_per_epoch": 8 * SIZES["imagenet"] // (RANKS * BATCH), "loader_workers": 1}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = TorchTrainer(
            function,
            train_loop_config=config,
            scaling_config=ScalingConfig(num_workers=RANKS),
            run_config=RunConfig(storage_path=folder),
        ).fit()
    return result.metrics["samples_per_s"], time.perf_counter() - start


def main() -> None:
    import ray

    for name, steps in {"small_cnn": 40, "trivial": 500}.items():
        rates = on_ranks(RANKS, lambda name=name, steps=steps: in_memory(name, steps))[0]
        extra = sorted(100 * (bare / ours - 1) for ours, bare in rates)
        step_ms = 1e3 * RANKS * BATCH / statistics.median(bare for _, bare in rates)
        print(
            f"{name}, a bare step of {step_ms:.2f} ms: train_loop takes "
            f"{statistics.median(extra):+.1f}% ({extra[0]:+.1f} to {extra[-1]:+.1f})"
        )
    ray.init(num_cpus=RANKS, include_dashboard=False, log_to_driver=False)
    (ours, our_fit), (usual, usual_fit) = under_trainer(train_loop), under_trainer(usual_script)
    print(
        f"An epoch under TorchTrainer: {ours:,.0f} samples/s against {usual:,.0f}, "
        f"{ours / usual:.2f}x"
    )
    print(f"The whole fit, with Ray's start: {our_fit:.0f} s against {usual_fit:.0f} s")


if __name__ == "__main__":
    main()
