"""Makes the benchmarks' shards from the photographs that scikit-image ships."""

import io
import itertools
import random
import shutil

from PIL import Image

from benchmarks import DATA
from ray_wds import pack

SIZES = {"imagenet": 1024, "cifar_png": 4096, "cifar_jpg": 4096, "raw_2k": 16384}
SIZES |= {"imagenet_420": 512, "large": 64, "captions": 1024}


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
        if name.startswith("imagenet"):
            size = (500, rng.randint(333, 400))[:: rng.choice([1, 1, 1, -1])]
            options = {"quality": 96, "subsampling": 0 if name == "imagenet" else 2}
            field = {"jpg": encoded(cut(photos, size, rng), "JPEG", **options)}
        elif name == "large":  # a mosaic, since enlarging one photograph would leave no detail
            image = Image.new("RGB", (3000, 2000))
            for corner in itertools.product(range(0, 3000, 500), range(0, 2000, 400)):
                image.paste(cut(photos, (500, 400), rng), corner)
            field = {"jpg": encoded(image, "JPEG", quality=90)}
        elif name == "captions":  # as img2dataset writes them
            image = encoded(cut(photos, (256, 256), rng), "JPEG", quality=95)
            field = {"jpg": image, "txt": f"photograph number {number} of the collection"}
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
