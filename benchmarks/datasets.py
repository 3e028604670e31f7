"""Makes the benchmarks' shards from scikit-image's photographs, or from a folder of JPEGs."""

import io
import itertools
import os
import random
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from xxhash import xxh32_hexdigest

from benchmarks import DATA
from ray_wds import pack

SIZES = {"imagenet": 1024, "masked": 1024, "large": 128, "captions": 1024}
SIZES |= {"cifar_png": 4096, "cifar_jpg": 4096, "raw_2k": 16384}
OWN_PHOTOS = "BENCH_PHOTOS"  # the variable by which the lanes hear of --photos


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


def like_imagenet(photos: list[Image.Image], rng: random.Random) -> bytes:
    """Sizes, qualities and samplings are spread as in ImageNet's files, with 3% progressive."""
    long = 500 if rng.random() < 0.62 else min(2400, round(rng.lognormvariate(6.1, 0.5)))
    ratio = rng.choice([1.33, 1.33, 1.33, 1.5, 1.5, rng.uniform(1, 1.7)])
    image = cut(photos, (long, round(long / ratio))[:: rng.choice([1, 1, 1, -1])], rng)
    # A cut is often enlarged, and so lacks the fine detail that takes most of a real file.
    noise = np.random.default_rng(rng.getrandbits(32)).normal(size=(image.height, image.width, 1))
    image = Image.fromarray((image + noise * rng.uniform(0, 9)).clip(0, 255).astype(np.uint8))
    options = {"quality": 96, "subsampling": 0, "optimize": True}
    if long != 500:
        options = {"quality": rng.choice([75, 75, 80, 85, 90, 95]), "optimize": rng.random() < 0.5}
        options["subsampling"] = rng.choices([0, 1, 2], [33, 4, 63])[0]
        options["restart_marker_rows"] = int(rng.random() < 0.2)
    image = image.convert("L") if rng.random() < 0.02 else image
    return encoded(image, "JPEG", progressive=rng.random() < 0.03, **options)


def mask_for(jpeg: bytes) -> bytes:
    """Six classes in smooth regions, in a palette PNG of 8 bits as Pascal VOC has them."""
    grey = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))).convert("L")
    mask = grey.filter(ImageFilter.GaussianBlur(max(grey.size) / 60)).point(lambda v: v // 48)
    mask.putpalette(bytes(range(256)) * 3)
    return encoded(mask, "PNG")


def own_photos() -> list[Path]:
    files = Path(os.environ[OWN_PHOTOS]).rglob("*")
    return sorted(path for path in files if path.suffix.lower() in (".jpg", ".jpeg"))


def is_own(name: str) -> bool:
    return name in ("imagenet", "masked") and OWN_PHOTOS in os.environ


def samples(name: str):
    photos, rng = photographs(), random.Random(0)
    own = own_photos() if is_own(name) else []
    rng.shuffle(own)
    for number in range(SIZES[name]):
        if name in ("imagenet", "masked"):
            jpeg = own[number % len(own)].read_bytes() if own else like_imagenet(photos, rng)
            # A comment makes each copy of a file its own entry in the decoded cache.
            field = {"jpg": jpeg[:2] + b"\xff\xfe\0\4" + number.to_bytes(2) + jpeg[2:]}
            field |= {"mask.png": mask_for(jpeg)} if name == "masked" else {}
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


def folder_of(name: str) -> Path:
    return DATA / (
        f"{name}-{xxh32_hexdigest(str(own_photos()).encode())}" if is_own(name) else name
    )


def shards(name: str) -> list[str]:
    """Return a data set's eight shards, making them first if need be."""
    folder = folder_of(name)
    if not (folder / "index.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        pack(samples(name), folder, max_samples=SIZES[name] // 8)
    return sorted(map(str, folder.glob("*.tar")))
