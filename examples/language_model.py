"""Fine-tunes a Hugging Face language model with LoRA and FSDP, on packed sequences, and exports it.

python examples/language_model.py TRAIN_SHARDS VAL_SHARDS    # samples with txt; under torchrun too

It needs `transformers` 5 and `peft`, and downloads the model from Hugging Face.
"""

import functools
import math
import os
import sys

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_wds import DataSource, export, train_loop

IGNORED = -100  # the label that cross_entropy ignores
ROW_LENGTH = 256  # tokens


def load_model(name: str) -> torch.nn.Module:
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)


@functools.cache
def load_tokenizer(name: str):
    return AutoTokenizer.from_pretrained(name)


def tokenize(sample: dict, name: str) -> list[int]:
    tokenizer = load_tokenizer(name)
    tokens = tokenizer.encode(sample["txt"].decode(), add_special_tokens=False, verbose=False)
    return [*tokens, tokenizer.eos_token_id]


def packed(shards: str, name: str) -> DataSource:
    """Lay the texts out in full rows. Their lengths are found once, and the cache keeps them."""

    def length(sample: dict) -> int:
        return len(tokenize(sample, name)) - 1  # the last token is only predicted

    options = {"too_long": "split", "fields": ["txt"], "cache_key": name}
    return DataSource(shards).pack_sequences(ROW_LENGTH, length, **options)


def tokens_in_row(sample: dict, name: str) -> torch.Tensor:
    """Return a text's part of a row, and the token that follows."""
    start, stop = sample["__span__"]
    return torch.tensor(tokenize(sample, name)[start : stop + 1])


def join(groups: list[list[torch.Tensor]]) -> dict:
    """Make a row of each group. The model keeps texts apart where the positions restart at 0."""

    def rows(of_text, padding: int = 0) -> torch.Tensor:
        joined = [torch.cat([of_text(text) for text in texts]) for texts in groups]
        return pad_sequence(joined, batch_first=True, padding_value=padding)

    return {
        "input_ids": rows(lambda text: text[:-1]),
        "position_ids": rows(lambda text: torch.arange(len(text) - 1)),
        "labels": rows(lambda text: text[1:], IGNORED),
    }


def next_token_loss(model: torch.nn.Module, batch: dict) -> dict:
    """With `count`, every token weighs the same, however texts fall on ranks and passes."""
    output = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    logits, labels = output.logits.flatten(0, 1), batch["labels"].flatten()
    count = (labels != IGNORED).sum()
    acc = (logits.argmax(1) == labels).sum() / count
    return {"loss": cross_entropy(logits, labels), "count": count, "acc": acc}


def main(
    train_shards: str, val_shards: str, name: str = "distilbert/distilgpt2", **changes
) -> dict:
    config = {
        "train_shards": packed(train_shards, name),
        "val_shards": packed(val_shards, name),
        "model": load_model,
        "model_args": {"name": name},
        "transform": tokens_in_row,
        "transform_args": {"name": name},
        "collate_fn": join,
        "compute_loss": next_token_loss,
        "global_batch_size": 32,  # rows
        "grad_accum_steps": 4,
        "strategy": "fsdp",
        "activation_checkpointing": True,
        "save_frozen": False,  # A checkpoint holds only the adapter and its optimizer's state.
        "optimizer": "adamw",
        "lr": 5e-4,
        "lr_schedule": "linear",
        "clip_grad": 1.0,
        "epochs": 3,
        "name": "language-model",
    }
    metrics = train_loop(config | changes)
    if os.environ.get("RANK", "0") == "0":  # AutoPeftModelForCausalLM loads this folder.
        export("runs/language-model", f"adapter-{metrics['step']}")
    return metrics


if __name__ == "__main__":
    metrics = main(sys.argv[1], sys.argv[2])
    print(f"Perplexity: {math.exp(metrics['val_loss']):.1f}")
