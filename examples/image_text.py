"""A small contrastive image-text model in a loop of your own, which resumes in mid-epoch.

python examples/image_text.py WEB_SHARDS CURATED_SHARDS    # under torchrun too

Samples have jpg and txt. The web's are as img2dataset writes them, with a `similarity` column.
"""

import os
import sys
import zlib

import torch
import torch.distributed as dist
from torch import nn
from torchvision.transforms import v2

from ray_wds import DataSource, Loader, Mix, build_model, decode

WORDS, CAPTION_LENGTH, WIDTH = 4096, 16, 64
AUGMENT = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, True)])


def transform(sample: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """The loader seeds the global generators for each sample, so the crop is reproducible."""
    sample = decode(sample)
    words = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in sample["txt"].lower().split()]
    return AUGMENT(sample["jpg"]), torch.tensor((words + [0] * CAPTION_LENGTH)[:CAPTION_LENGTH])


class Contrastive(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = build_model("small_cnn", num_classes=WIDTH)
        self.text = nn.EmbeddingBag(WORDS, WIDTH, padding_idx=0)

    def forward(self, images: torch.Tensor, captions: torch.Tensor) -> torch.Tensor:
        unit = nn.functional.normalize
        scores = 10 * unit(self.image(images)) @ unit(self.text(captions)).T
        return nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def sources(web: str, curated: str) -> tuple[Mix, DataSource]:
    """Return the mixture to train on, and the samples held out. No tar is rewritten."""
    good = DataSource(web).select("similarity > 0.28")  # This reads only the Parquet tables.
    mix = Mix({"web": good, "curated": curated}, weights={"web": 0.7, "curated": 0.3})
    train, held_out = mix.split(0.05)
    return train, held_out.unmixed()


@torch.no_grad()
def validate(model: nn.Module, held_out: DataSource) -> float:
    loader = Loader(held_out, 32, transform=transform, on_error="skip", rank=0, world_size=1)
    model.eval()
    losses = [(model(*batch).item(), loader.batch_info.samples) for batch in loader]
    return sum(loss * samples for loss, samples in losses) / sum(samples for _, samples in losses)


def main(web: str, curated: str, epochs: int = 10, path: str = "image_text.pt") -> list[float]:
    train, held_out = sources(web, curated)
    model = Contrastive()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    loader = Loader(train, 32, shuffle=True, transform=transform, num_workers=2, on_error="skip")
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(path):
        for name, state in torch.load(path, weights_only=True).items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    losses = []
    for _ in range(loader.epoch, epochs):
        for step, (images, captions) in enumerate(loader, 1):
            loss = parallel(images, captions) * (not loader.is_stand_in)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if loader.rank == 0 and (step % 100 == 0 or loader.state_dict()["step"] == 0):
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
                os.replace(f"{path}.new", path)
    if loader.rank == 0:
        print(f"held-out loss: {validate(model, held_out):.3f}")
        print("samples drawn:", {name: drawn.samples for name, drawn in loader.drawn.items()})
    return losses


if __name__ == "__main__":
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    print("last losses:", main(sys.argv[1], sys.argv[2])[-3:])
