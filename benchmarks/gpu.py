"""ResNet-50 under `train_loop` from tars, against a bare loop on a batch that stays on the GPU."""

import os
import tempfile
import time

import torch
import torchvision

from ray_wds import train_loop
from tests.support.jpegs import jpeg_of, picture
from tests.support.shards import write_shards

BATCH, WARM_UP, STEPS = 128, 20, 100


class Stopwatch:
    """A callback that times the steps after the warm-up."""

    def __init__(self) -> None:
        self.steps, self.times = 0, []

    def after_step(self, run=None) -> None:
        self.steps += 1
        if self.steps in (WARM_UP, WARM_UP + STEPS):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    @property
    def rate(self) -> float:
        return BATCH * STEPS / (self.times[1] - self.times[0])


def bare_rate() -> float:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer, watch = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), Stopwatch()
    images = torch.randn(BATCH, 3, 224, 224).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(1000, (BATCH,)).to("cuda")
    for _ in range(WARM_UP + STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.after_step()
    return watch.rate


def our_rate(folder: str) -> tuple[float, float]:
    """Also return the share of the time that was spent waiting for data."""
    files = [jpeg_of(picture(375, 500, seed), "420", 75) for seed in range(16)]
    shards = write_shards(
        folder, [512] * 4, lambda n: {"jpg": files[n % 16], "cls": b"%d" % (n % 9)}
    )
    config = {"train_shards": shards, "model": "resnet50", "batch_size": BATCH, "lr": 0.01}
    config |= {"amp": "bf16", "channels_last": True, "cudnn_benchmark": True, "trackers": []}
    config |= {"loader_workers": min(12, len(os.sched_getaffinity(0))), "storage_path": folder}
    watch = Stopwatch()
    metrics = train_loop(config | {"steps_per_epoch": WARM_UP + STEPS, "callbacks": [watch]})
    return watch.rate, metrics["data_wait"]


def main() -> None:
    if not torch.cuda.is_available():
        print("There is no CUDA device, so ResNet-50's rate is not measured.")
        return
    with tempfile.TemporaryDirectory() as folder:
        ours, waiting = our_rate(folder)
    bare = bare_rate()
    print(
        f"ResNet-50 on {torch.cuda.get_device_name()}: {ours:,.0f} samples/s against {bare:,.0f} "
        f"in a bare loop ({ours / bare:.0%}), waiting for data {waiting:.0%} of the time"
    )


if __name__ == "__main__":
    main()
