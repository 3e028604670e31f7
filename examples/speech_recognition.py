"""Speech recognition with CTC, in steps of like durations, scored by its word error rate.

python examples/speech_recognition.py    # needs ray_wds[audio] and torchmetrics

It makes its own speech, in which each letter is a tone. Real shards need only a sound and a txt.
"""

import io
import os
import random

import numpy as np
import soundfile
import torch
from torch import nn
from torchmetrics.text import WordErrorRate

from ray_wds import DataSource, pack, predict, train_loop
from ray_wds.media import Audio

LETTERS = "_ abcdefgh"  # the first is CTC's blank
WORDS = ["bad", "cab", "face", "head", "cage", "edge", "beach", "chef", "hedge", "dab"]
RATE, WINDOW, HOP = 16_000, 256, 256


def spoken(number: int) -> dict:
    """Return a sample at some rate, which says nowhere how long it is."""
    rng = random.Random(number)
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 5)))
    rate = rng.choice([8_000, 16_000, 22_050])
    tones = []
    for letter in text:
        time = np.arange(int(rate * rng.uniform(0.06, 0.1))) / rate
        tones.append(np.sin(2 * np.pi * 300 * LETTERS.index(letter) * time) * np.hanning(len(time)))
    soundfile.write(file := io.BytesIO(), 0.5 * np.concatenate(tones), rate, format="FLAC")
    return {"flac": file.getvalue(), "txt": text}


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        bins = WINDOW // 2 + 1
        self.layers = nn.Sequential(
            nn.Conv1d(bins, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, len(LETTERS), 1)
        )

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        """Return N x letters x frames. Padding looks like the silence beyond the ends."""
        window = torch.hann_window(WINDOW, device=audio.device)
        spectra = audio.stft(WINDOW, HOP, window=window, pad_mode="constant", return_complex=True)
        return self.layers(spectra.abs().log1p()).log_softmax(1)


def heard_in(scores: torch.Tensor, lengths: torch.Tensor) -> list[str]:
    paths = zip(scores.argmax(1), 1 + lengths // HOP, strict=True)
    said = (path[:frames].unique_consecutive().tolist() for path, frames in paths)
    return ["".join(LETTERS[number] for number in numbers if number) for numbers in said]


def compute_loss(model: Recogniser, batch: dict) -> dict:
    scores, texts = model(batch["audio"]), batch["txt"]
    letters = torch.tensor([LETTERS.index(letter) for text in texts for letter in text])
    lengths = 1 + batch["lengths"] // HOP, torch.tensor([len(text) for text in texts])
    loss = nn.functional.ctc_loss(scores.permute(2, 0, 1), letters.to(scores.device), *lengths)
    if model.training:
        return {"loss": loss}
    return {"loss": loss, "output": heard_in(scores, batch["lengths"]), "target": texts}


def transcribe(shards: str, output: str) -> None:
    """Write a text for each sound of shards that need no transcripts."""

    def listen(model: Recogniser, batch: dict) -> dict:
        return {"output": heard_in(model(batch["audio"]), batch["lengths"])}

    changes = {"transform": Audio(RATE), "compute_loss": listen, "metrics": None}
    predict("runs/speech", by_duration(shards), output, model=Recogniser, **changes)


def by_duration(shards: str) -> DataSource:
    """A step has 30 s with its padding, over all ranks. The durations are from the headers."""
    return DataSource(shards).batch_by_length("duration", budget=30.0)


def make_data(folder: str) -> None:
    pack(map(spoken, range(400)), f"{folder}/train")
    pack(map(spoken, range(400, 440)), f"{folder}/val")


def main(folder: str, **changes) -> dict:
    config = {
        "train_shards": by_duration(f"{folder}/train"),
        "val_shards": by_duration(f"{folder}/val"),
        "model": Recogniser,
        "transform": Audio(RATE, fields=["txt"]),
        "compute_loss": compute_loss,
        "metrics": {"wer": WordErrorRate()},
        "best_metric": "val_wer",
        "optimizer": "adamw",
        "lr": 0.01,
        "epochs": 8,
        "decoded_cache": "1GB",
        "name": "speech",
    }
    return train_loop(config | changes)


if __name__ == "__main__":
    if not os.path.exists("tones"):
        make_data("tones")
    print(f"Word error rate: {main('tones')['val_wer']:.1%}")
    transcribe("tones/val", "transcripts.parquet")
