"""Fine-tunes a Hugging Face language model, with dict batches and a loss per token.

python examples/language_model.py TRAIN_SHARDS VAL_SHARDS    # samples with txt; under torchrun too

It needs `transformers`, and downloads the model from Hugging Face.
"""

import functools
import math
import sys

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_wds import train_loop

PADDING = -100  # the label that cross_entropy ignores


def load_model(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name)


@functools.cache
def load_tokenizer(name: str):
    return AutoTokenizer.from_pretrained(name)


def tokenize(sample: dict, name: str, max_length: int) -> torch.Tensor:
    tokenizer = load_tokenizer(name)
    tokens = tokenizer.encode(sample["txt"].decode(), add_special_tokens=False)
    return torch.tensor([*tokens, tokenizer.eos_token_id][:max_length])


def pad(texts: list[torch.Tensor]) -> dict:
    labels = pad_sequence(texts, batch_first=True, padding_value=PADDING)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != PADDING, "labels": labels}


def next_token_loss(model: torch.nn.Module, batch: dict) -> dict:
    """With `count`, every token weighs the same, however texts fall on ranks and passes."""
    output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    logits, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    count = (labels != PADDING).sum()
    acc = (logits.argmax(1) == labels).sum() / count
    return {"loss": cross_entropy(logits, labels), "count": count, "acc": acc}


def main(
    train_shards: str, val_shards: str, name: str = "distilbert/distilgpt2", **changes
) -> dict:
    config = {
        "train_shards": train_shards,
        "val_shards": val_shards,
        "model": load_model,
        "model_args": {"name": name},
        "transform": tokenize,
        "transform_args": {"name": name, "max_length": 256},
        "collate_fn": pad,
        "compute_loss": next_token_loss,
        "global_batch_size": 32,
        "grad_accum_steps": 4,
        "optimizer": "adamw",
        "lr": 5e-5,
        "lr_schedule": "linear",
        "clip_grad": 1.0,
        "epochs": 3,
        "name": "language-model",
    }
    return train_loop(config | changes)


if __name__ == "__main__":
    metrics = main(sys.argv[1], sys.argv[2])
    print(f"Perplexity: {math.exp(metrics['val_loss']):.1f}")
