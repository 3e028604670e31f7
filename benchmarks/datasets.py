"""Makes the benchmarks' shards from the photographs that scikit-image ships."""

import io
import random
import shutil

from PIL import Image

from benchmarks import DATA
from ray_wds import pack

SIZES = {"imagenet": 1024, "cifar_png": 4096, "cifar_jpg": 4096, "raw_2k": 16384}


def photographs() -> list[Image.Image]:
    from skimage import data

    names = (
        "astronaut",
        "coffee",
        "chelsea",
        "rocket",
        "immunohistochemistry",
        "hubble_deep_field",
    )
    return [Image.fromarray(getattr(data, name)()) for name in names]


def cut(photos: list[Image.Image], size: tuple[int, int], rng: random.Random) -> Image.Image:
    photo = rng.choice(photos)
    scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.7, 1)
    width, height = size[0] * scale, size[1] * scale
    left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    return photo.resize(size, Image.Resampling.BICUBIC, (left, top, left + width, top + height))


def encoded(image: Image.Image, kind: str, **options) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def samples(name: str):
    photos, rng = photographs(), random.Random(0)
    for number in range(SIZES[name]):
        if name == "imagenet":
            size = (500, rng.randint(333, 400))[:: rng.choice([1, 1, 1, -1])]
            field = {"jpg": encoded(cut(photos, size, rng), "JPEG", quality=96, subsampling=0)}
        elif name == "cifar_png":
            field = {"png": encoded(cut(photos, (32, 32), rng), "PNG")}
        elif name == "cifar_jpg":
            field = {"jpg": encoded(cut(photos, (32, 32), rng), "JPEG", quality=90)}
        else:
            field = {"bin": rng.randbytes(2048)}
        yield field | {"cls": number % 10}


def shards(name: str) -> list[str]:
    """Return a data set's eight shards, making them first if need be."""
    if not (DATA / name / "index.json").exists():
        shutil.rmtree(DATA / name, ignore_errors=True)
        pack(samples(name), DATA / name, max_samples=SIZES[name] // 8)
    return sorted(map(str, (DATA / name).glob("*.tar")))
