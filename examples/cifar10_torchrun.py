"""CIFAR-10 with SyncBatchNorm and a tracker, under torchrun. Ray is never imported.

ray-wds pack CIFAR10 data/train && ray-wds pack CIFAR10 data/val --split test
torchrun --nproc-per-node 2 examples/cifar10_torchrun.py data/train data/val [EPOCHS]
"""

import sys

from ray_wds import train_loop


class BestSoFar:
    """A tracker is a name, or any object with this method. Only rank 0 calls it."""

    best = -1.0

    def log_metrics(self, metrics: dict, step: int) -> None:
        if metrics.get("val_acc", -1) > self.best:
            self.best = metrics["val_acc"]
            print(f"best val_acc so far: {self.best:.4f}, at step {step}")


if __name__ == "__main__":
    train_loop(
        {
            "train_shards": sys.argv[1],
            "val_shards": sys.argv[2],
            "epochs": int(sys.argv[3]) if sys.argv[3:] else 50,
            "model": "resnet18",
            "num_classes": 10,
            "preset": "cifar",
            "sync_bn": True,
            "global_batch_size": 256,
            "weight_decay": 5e-4,
            "lr_schedule": "cosine",
            "trackers": ["tensorboard", BestSoFar()],  # or "mlflow", "wandb"
            "name": "cifar10",
        }
    )
