"""ResNet-50 on ImageNet-style shards from a web server, through each node's cache.

python examples/imagenet_over_http.py 'https://HOST/train-{000000..001281}.tar' \
    'https://HOST/val-{000000..000049}.tar' /shared/runs

Run it again, on any number of GPUs, and it goes on from its last checkpoint.
"""

import sys

from ray.train import FailureConfig, Result, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ray_wds import train_loop

RECIPE = {
    "model": "resnet50",
    "preset": "imagenet",
    "epochs": 90,
    "global_batch_size": 1024,
    "lr": 0.4,
    "weight_decay": 1e-4,
    "lr_schedule": "multistep",
    "lr_milestones": [30, 60, 80],
    "warmup_epochs": 5,
    "amp": "bf16",
    "loader_workers": 8,
    "cache_size": "200GB",
    "checkpoint_every_s": 600,
}
EIGHT_GPUS = ScalingConfig(num_workers=8, use_gpu=True, resources_per_worker={"CPU": 9})


def main(train: str, val: str, storage: str, scaling=EIGHT_GPUS, **changes) -> Result:
    return TorchTrainer(
        train_loop,
        train_loop_config={"train_shards": train, "val_shards": val} | RECIPE | changes,
        scaling_config=scaling,
        run_config=RunConfig("resnet50", storage, failure_config=FailureConfig(max_failures=10)),
    ).fit()


if __name__ == "__main__":
    print(main(*sys.argv[1:4]).metrics)
