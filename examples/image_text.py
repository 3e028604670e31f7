"""A small CLIP on a mixture of sources, validated by retrieval and by zero-shot classification.

python examples/image_text.py WEB_SHARDS CURATED_SHARDS LABELLED_SHARDS CLASS...    # or torchrun

Samples have jpg and txt, and the labelled ones jpg and cls. The web's are as img2dataset writes
them, with a `similarity` column.
"""

import functools
import math
import sys
import zlib

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from ray_wds import DataSource, Mix, build_model, train_loop
from ray_wds.vision import ImageClassification, Images

WORDS, CAPTION_LENGTH, WIDTH, SIDE = 4096, 16, 64, 32


def tokenize(text: str) -> torch.Tensor:
    words = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in text.lower().split()]
    return torch.tensor((words + [0] * CAPTION_LENGTH)[:CAPTION_LENGTH])


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = build_model("small_cnn", num_classes=WIDTH)
        self.text = nn.EmbeddingBag(WORDS, WIDTH, padding_idx=0)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(10)))


def encode(model: Clip, batch: dict) -> tuple[torch.Tensor, ...]:
    images, texts = model.image(batch["image"]), model.text(batch["txt"])
    return normalize(images), normalize(texts), model.logit_scale.exp()


def clip_loss(images: torch.Tensor, texts: torch.Tensor, scale: torch.Tensor) -> dict:
    """Each image meets every caption of the global batch, on any ranks and with accumulation."""
    scores = scale * images @ texts.T
    own = torch.arange(len(scores), device=scores.device)
    loss = (cross_entropy(scores, own) + cross_entropy(scores.T, own)) / 2
    return {"loss": loss, "recall": (scores.argmax(1) == own).float().mean()}


def zero_shot(model: Clip, batch: tuple, classes: list[str]) -> dict:
    images, labels = batch
    prompts = torch.stack([tokenize(f"a {name}") for name in classes]).to(images.device)
    images, texts, scale = encode(model, {"image": images, "txt": prompts})
    scores = scale * images @ texts.T
    return {
        "loss": cross_entropy(scores, labels),
        "acc": (scores.argmax(1) == labels).float().mean(),
    }


def sources(web: str, curated: str) -> tuple[Mix, DataSource]:
    """Return the mixture to train on, and the samples held out. No tar is rewritten."""
    good = DataSource(web).select("similarity > 0.28")  # This reads only the Parquet tables.
    mix = Mix({"web": good, "curated": curated}, weights={"web": 0.7, "curated": 0.3})
    train, held_out = mix.split(0.05)
    return train, held_out.unmixed()


def main(web: str, curated: str, labelled: str, classes: list[str], **changes) -> dict:
    train, held_out = sources(web, curated)
    config = {
        "train_shards": train,
        "val_shards": {
            "pairs": held_out,
            "zero_shot": {
                "shards": labelled,
                "transform": ImageClassification("imagenet", size=SIDE),
                "compute_loss": functools.partial(zero_shot, classes=classes),
            },
        },
        "model": Clip,
        "transform": Images("imagenet", train=True, size=SIDE, fields={"txt": tokenize}),
        "encode": encode,
        "global_loss": clip_loss,
        "global_batch_size": 32,
        "grad_accum_steps": 2,
        "on_error": "skip",
        "optimizer": "adamw",
        "lr": 1e-3,
        "weight_decay": 0.1,
        "no_decay": ["bias", "norm", "logit_scale"],
        "epochs": 10,
        "best_metric": "val_zero_shot_acc",
        "name": "image-text",
    }
    return train_loop(config | changes)


if __name__ == "__main__":
    metrics = main(*sys.argv[1:4], classes=sys.argv[4:])
    print(f"Zero-shot accuracy: {metrics['val_zero_shot_acc']:.3f}")
