"""Video classification that trains on random clips, and evaluates the mean of three.

python examples/video_classification.py    # needs ray_wds[video]

It makes its own videos, of a pattern that drifts one of four ways. For real ones, try
model="r3d_18" with pretrained=True and image_size=112.
"""

import io
import os

import av
import numpy as np
from torch import nn

from ray_wds import pack, predict, train_loop

WAYS = {"down": (1, 0), "up": (-1, 0), "right": (0, 1), "left": (0, -1)}


def filmed(number: int) -> dict:
    """Return a sample of 1 to 2 s. No single frame shows its class."""
    rng, label = np.random.default_rng(number), number % len(WAYS)
    pattern = rng.integers(0, 2, (6, 8, 1), np.uint8).repeat(8, 0).repeat(8, 1).repeat(3, 2) * 255
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48)
        for time in range(rng.integers(25, 50)):
            pixels = np.roll(pattern, time * np.array(list(WAYS.values())[label]), (0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return {"mp4": file.getvalue(), "cls": label}


def small_3d_cnn(num_classes: int) -> nn.Module:
    features = nn.Conv3d(3, 32, (3, 5, 5), (1, 2, 2)), nn.BatchNorm3d(32), nn.ReLU()
    return nn.Sequential(
        *features, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, num_classes)
    )


def make_data(folder: str) -> None:
    pack(map(filmed, range(96)), f"{folder}/train", classes=list(WAYS))
    pack(map(filmed, range(96, 116)), f"{folder}/val", classes=list(WAYS))


def main(folder: str, **changes) -> dict:
    config = {
        "train_shards": f"{folder}/train",
        "val_shards": f"{folder}/val",
        "model": small_3d_cnn,
        "num_classes": len(WAYS),
        "preset": "video",
        "image_size": 32,
        "transform_args": {"frames": 4, "stride": 2, "scale": (0.5, 1), "clips": 3},
        "global_batch_size": 8,
        "optimizer": "adamw",
        "lr": 0.01,
        "lr_schedule": "cosine",
        "epochs": 12,
        "decoded_cache": "1GB",  # for validation's clips
        "name": "video",
    }
    train_loop(config | changes)
    return predict("runs/video", f"{folder}/val", "predictions.parquet")  # a row for each video


if __name__ == "__main__":
    if not os.path.exists("drifts"):
        make_data("drifts")
    print(f"Accuracy: {main('drifts')['val_acc']:.1%}")
