"""Fine-tunes a pretrained ResNet-18 by a modern recipe, and then predicts with its best weights.

python examples/finetune_timm.py TRAIN_SHARDS VAL_SHARDS NUM_CLASSES    # under torchrun too

It needs the extra `timm`, and downloads the weights from Hugging Face.
"""

import sys

from ray_wds import predict, train_loop


def main(train_shards: str, val_shards: str, num_classes: int, **changes) -> dict:
    config = {
        "train_shards": train_shards,
        "val_shards": val_shards,
        "model": "timm/resnet18.a1_in1k",
        "pretrained": True,  # with a fresh last layer for these classes
        "num_classes": num_classes,
        "model_args": {"drop_rate": 0.1},
        "mixup": 0.2,  # never in validation
        "loss_args": {"label_smoothing": 0.1},
        "optimizer": "adamw",
        "lr": 1e-3,
        "weight_decay": 0.05,
        "no_decay": ["bias", "norm"],
        "lr_schedule": "cosine",
        "warmup_epochs": 1,
        "epochs": 30,
        "ema_decay": 0.99,
        "best_metric": "val_ema_acc",
        "patience": 3,
        "keep_checkpoints": 1,  # besides the best
        "name": "finetune",
    }
    train_loop(config | changes)
    # This takes the run's best checkpoint, and its averaged weights since they were ranked.
    return predict("runs/finetune", val_shards, output="predictions.parquet")


if __name__ == "__main__":
    print(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
