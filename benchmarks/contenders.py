"""Each loader, set up for the same work. A contender returns a function that starts an epoch.

Image batches are (normalised float32 N x 3 x H x W or a list of such views, int64 labels or masks).
Raw batches are (list of bytes, anything). All but evaluation are shuffled, as well as each loader
shuffles by default.
"""

import functools
import io
import math
import operator
import os
import tarfile
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from benchmarks.datasets import SIZES, folder_of, shards
from benchmarks.recipes import IMAGENET, RECIPES, SHAPES, Recipe
from ray_wds import DataSource, Loader
from ray_wds.loader.stages import Items
from ray_wds.vision import ImageClassification, Images

BATCH = 64


@dataclass(frozen=True)
class Work:
    data: str
    field: str
    preset: str | None  # None reads raw samples
    train: bool = True
    workers: int = 0
    captions: bool = False  # in place of labels
    recipe: Recipe = RECIPES["Crop and flip"]  # of "imagenet" training

    @property
    def normalisation(self):
        return IMAGENET if self.preset == "imagenet" else ((0.5,) * 3,) * 2

    def augmentations(self, T) -> list:
        if self.preset == "cifar":
            return [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
        if self.train:
            return [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
        return [T.Resize(256), T.CenterCrop(224)]

    @property
    def shards(self) -> list[str]:
        """The dearer recipes take fewer of the eight, or the others would need hours."""
        count = 2 if len(self.recipe.views) > 1 else 8 if self.recipe == Recipe() else 4
        return shards(self.data)[:count]

    @property
    def has_recipe(self) -> bool:
        return self.preset == "imagenet" and self.train and not self.captions


def ray_wds(work: Work, **options):
    recipe, source = work.recipe, DataSource(work.shards)
    settings, names = {}, ("image", "txt") if work.captions else (work.field, "cls")
    if work.has_recipe:
        views = [
            {"size": None if recipe.buckets else view.size, "scale": view.scale, "n": view.n}
            | {"augment": view.torchvision()}
            for view in recipe.views
        ]
        views[0].pop("n")
        settings = {"views": views} if len(views) > 1 else views[0]
        settings |= {name: getattr(recipe, name) for name in ("interpolation", "flip", "ratio")}
    transform = work.preset and ImageClassification(work.preset, work.train, **settings)
    if work.captions:
        transform = Images(work.preset, work.train, fields=["txt"])
    if recipe.mask:
        transform, names = Images(train=True, masks=["mask.png"]), ("image", "mask.png")
    options |= {"shuffle": work.train, "transform": transform, "num_workers": work.workers}
    loader = Loader(source.batch_by_shape(SHAPES) if recipe.buckets else source, BATCH, **options)
    if isinstance(transform, ImageClassification):
        return lambda: loader
    return lambda: map(operator.itemgetter(*names), loader)


def ray_wds_without_the_kernel(work: Work):
    os.environ["RAY_WDS_TURBOJPEG"] = "off"
    return ray_wds(work)


def ray_wds_later_epochs(work: Work):
    """The epoch that warms up fills the cache."""
    return ray_wds(work, decoded_cache="4GB")


def ray_wds_in_a_dataloader(work: Work):
    """Our reading and decoding in torch's worker processes, to compare only the transport."""
    source = DataSource(work.shards)
    stages = ImageClassification(work.preset, work.train)

    def collate(samples):
        seeds = [int.from_bytes(os.urandom(7)) for _ in samples]
        return stages.collate_batch(Items(list(map(stages.prepare_sample, samples, seeds)), seeds))

    loader = _in_workers(source, work, batch_size=BATCH, shuffle=True, collate_fn=collate)
    return lambda: map(stages.finish_batch, loader)


def webdataset_pil(work: Work, urls=None):
    from torchvision import transforms as T

    pipeline = _webdataset(work, urls)
    if not work.preset:
        return lambda: pipeline.to_tuple(work.field, "cls").batched(BATCH)
    if work.has_recipe:
        return _by_recipe(pipeline, work, _on_pil)
    steps = T.Compose([*work.augmentations(T), T.ToTensor(), T.Normalize(*work.normalisation)])
    target = "txt" if work.captions else "cls"
    pipeline = pipeline.decode("pil").to_tuple(work.field, target).map_tuple(steps, None)
    loader = _in_workers(pipeline, work, batch_size=BATCH)
    return lambda: loader


def webdataset_albumentations(work: Work):
    return _by_recipe(_webdataset(work), work, _on_albumentations)


def _on_pil(recipe: Recipe, shape):
    """Return a function from a sample to its views, and its mask if the recipe has one."""
    from torchvision import transforms as T
    from torchvision.transforms import functional as F

    mode, floats = T.InterpolationMode(recipe.interpolation), [T.ToTensor(), T.Normalize(*IMAGENET)]
    ratio = [each * (shape[1] / shape[0] if shape else 1) for each in recipe.ratio]
    flip, views = [T.RandomHorizontalFlip()] if recipe.flip else [], []
    for view in recipe.views:
        crop = T.RandomResizedCrop(shape or view.size, view.scale, ratio, mode)
        views += [T.Compose([crop, *flip, *view.torchvision(), *floats])] * view.n

    def transform(sample):
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
        if not recipe.mask:
            return [view(image) for view in views], None
        box = crop.get_params(image, crop.scale, crop.ratio)
        image = F.resized_crop(image, *box, crop.size, mode)
        mask = Image.open(io.BytesIO(sample["mask.png"]))
        mask = F.resized_crop(mask, *box, crop.size, T.InterpolationMode.NEAREST)
        image, mask = map(F.hflip, (image, mask)) if torch.rand(1) < 0.5 else (image, mask)
        return [T.Compose(floats)(image)], F.pil_to_tensor(mask)[0]

    return transform


def _on_albumentations(recipe: Recipe, shape):
    """As `_on_pil`. OpenCV decodes, and resizes without antialiasing, which is less work."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    mode = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[recipe.interpolation]
    ratio = [each * (shape[1] / shape[0] if shape else 1) for each in recipe.ratio]
    flip, views = [A.HorizontalFlip()] if recipe.flip else [], []
    for view in recipe.views:
        crop = A.RandomResizedCrop(shape or (view.size, view.size), view.scale, ratio, mode)
        steps = [crop, *flip, *view.albumentations(), A.Normalize(*IMAGENET), A.ToTensorV2()]
        views += [A.Compose(steps)] * view.n

    def transform(sample):
        inputs = {"image": cv2.imdecode(np.frombuffer(sample["jpg"], "u1"), cv2.IMREAD_COLOR_RGB)}
        if recipe.mask:
            inputs["mask"] = np.asarray(Image.open(io.BytesIO(sample["mask.png"])))
        results = [view(**inputs) for view in views]
        return [result["image"] for result in results], results[0].get("mask")

    return transform


def _by_recipe(pipeline, work: Work, library):
    """Batch webdataset's samples, with a queue for each bucket if the recipe has those."""
    recipe = work.recipe
    transforms = {shape: library(recipe, shape) for shape in (SHAPES if recipe.buckets else [None])}

    def bucket_of(sample):
        width, height = Image.open(io.BytesIO(sample["jpg"])).size
        return min(SHAPES, key=lambda shape: abs(math.log(shape[1] / shape[0] * height / width)))

    def batches(samples):
        queues = {}
        for sample in samples:
            shape = bucket_of(sample) if recipe.buckets else None
            views, mask = transforms[shape](sample)
            queues.setdefault(shape, []).append(
                (views, mask if recipe.mask else int(sample["cls"]))
            )
            if len(queues[shape]) == BATCH:
                yield default_collate(queues.pop(shape))
        yield from map(default_collate, queues.values())

    loader = _in_workers(pipeline.compose(batches), work, batch_size=None)
    return lambda: ((views, target.long()) for views, target in loader)


def webdataset_tuned(work: Work):
    prepare, finish = _torchvision(work)
    pipeline = _webdataset(work).map(
        lambda sample: (prepare(sample[work.field]), int(sample["cls"]))
    )
    loader = _in_workers(pipeline, work, batch_size=BATCH)
    return lambda: map(finish, loader)


def litdata(work: Work):
    import litdata
    from litdata.streaming.cache import Cache

    folder = folder_of(work.data).with_suffix(".litdata")
    if not (folder / "index.json").exists():
        folder.mkdir(exist_ok=True)
        writer = Cache(str(folder), chunk_bytes="64MB")
        for number, sample in enumerate(DataSource(work.shards)):
            writer[number] = (sample[work.field], int(sample["cls"]))
        writer.done()
        writer.merge()
    dataset = litdata.StreamingDataset(str(folder), shuffle=work.train)
    if not work.preset:
        return lambda: _batches(dataset)
    prepare, finish = _torchvision(work)

    def collate(samples):
        return default_collate([(prepare(data), label) for data, label in samples])

    loader = _in_workers(dataset, work, batch_size=BATCH, collate_fn=collate)
    return lambda: map(finish, loader)


def dali(work: Work):
    from nvidia.dali import fn, pipeline_def, types

    recipe, threads = work.recipe, max(1, work.workers)
    mean, std = ([255 * value for value in values] for values in work.normalisation)
    finish = functools.partial(fn.crop_mirror_normalize, mean=mean, std=std, output_layout="CHW")
    kind = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}[recipe.interpolation]

    def by_recipe(data, target):
        views = [view for view in recipe.views for _ in range(view.n)]
        if recipe.mask:  # which needs the crop's place
            shape = fn.peek_image_shape(data)
            anchor, size = fn.random_crop_generator(shape, random_area=views[0].scale)
            image = fn.decoders.image_slice(data, anchor, size, axes=[0, 1])
            mask = fn.decoders.image_slice(
                target, anchor, size, axes=[0, 1], output_type=types.GRAY
            )
            mask = fn.resize(mask, size=[224, 224], interp_type=types.INTERP_NN, antialias=False)
            image, mirror = fn.resize(image, size=[224, 224]), fn.random.coin_flip()
            return finish(image, mirror=mirror), fn.flip(mask, horizontal=mirror)
        whole, images = fn.decoders.image(data) if len(views) > 1 else None, []
        for view in views:
            area, resize = (
                {"random_area": view.scale},
                {"size": [view.size] * 2, "interp_type": kind},
            )
            if len(views) > 1:
                image = fn.random_resized_crop(whole, **area, **resize)
            else:
                image = fn.resize(fn.decoders.image_random_crop(data, **area), **resize)
            mirror = fn.random.coin_flip(probability=recipe.flip / 2)
            images.append(finish(view.dali(image), mirror=mirror))
        return *images, target

    @pipeline_def(batch_size=BATCH, num_threads=threads, device_id=None, enable_conditionals=True)
    def graph():
        fields = [work.field, "mask.png" if recipe.mask else "cls"]
        data, label = fn.readers.webdataset(
            paths=work.shards, ext=fields, random_shuffle=work.train
        )
        if not work.preset:
            return data, label
        if work.has_recipe:
            return by_recipe(data, label)
        where = {"mirror": fn.random.coin_flip()} if work.train else {}
        linear = {"interp_type": types.INTERP_LINEAR, "antialias": True}
        if work.preset == "cifar":
            image = fn.decoders.image(data)
            top, left = (fn.random.uniform(values=list(range(-4, 5))) for _ in range(2))
            image = fn.slice(
                image,
                start=fn.cast(fn.stack(top, left), dtype=types.INT32),
                shape=[32, 32],
                axes=[0, 1],
                out_of_bounds_policy="pad",
            )
        else:
            image = fn.resize(fn.decoders.image(data), resize_shorter=256, **linear)
            where = {"crop": [224, 224]}
        return finish(image, **where), label

    pipeline = graph()

    def epoch():
        for _ in range(SIZES[work.data] // 8 * len(work.shards) // BATCH):
            *outputs, labels = pipeline.run()  # which reuses its buffers, so the batch is copied
            if recipe.mask:
                labels = torch.from_numpy(labels.as_array())[..., 0].long()
            else:
                labels = torch.tensor([int(labels.at(i).tobytes()) for i in range(BATCH)])
            if work.preset:
                yield [torch.from_numpy(view.as_array()) for view in outputs], labels
            else:
                yield [outputs[0].at(i).tobytes() for i in range(BATCH)], labels

    return epoch


def turboloader(work: Work):
    """It reads one tar, and its fused crop has only the usual settings."""
    import turboloader as turbo

    whole = folder_of(work.data).with_suffix(".tar")
    if not whole.exists():
        with tarfile.open(whole, "w") as out:
            for shard in map(tarfile.open, work.shards):
                for member in shard:
                    out.addfile(member, shard.extractfile(member))
    options = {"image_size": 224, "train_aug": True, "antialias": True, "output_format": "pytorch"}
    loader = turbo.DataLoader(
        str(whole), BATCH, max(1, work.workers), True, turbo.ImageNetNormalize(), **options
    )
    return lambda: ((torch.as_tensor(i), torch.as_tensor(meta["indices"])) for i, meta in loader)


def ray_data(work: Work):
    import ray
    from torchvision import transforms as T

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False
    dataset = ray.data.read_webdataset(
        work.shards, decoder=None, shuffle="files" if work.train else None
    )
    if not work.preset:
        batches = lambda: dataset.iter_batches(batch_size=BATCH, local_shuffle_buffer_size=1000)  # noqa: E731
        return lambda: ((list(batch[work.field]), batch["cls"]) for batch in batches())
    steps, field = T.Compose([*work.augmentations(T), T.PILToTensor()]), work.field

    def prepare(row):
        image = Image.open(io.BytesIO(row[field])).convert("RGB")
        return {"image": np.asarray(steps(image)), "label": int(row["cls"])}

    dataset, finish = dataset.map(prepare), _torchvision(work)[1]
    return lambda: (
        finish((b["image"], b["label"])) for b in dataset.iter_torch_batches(batch_size=BATCH)
    )


def plain_read(work: Work):
    """The floor for raw samples: one sequential read() of a sample's size, with nothing kept."""
    size = sum(map(os.path.getsize, work.shards)) // SIZES[work.data]

    def epoch():
        for path in work.shards:
            with open(path, "rb", buffering=0) as file:
                for _ in range(SIZES[work.data] // 8 // BATCH):
                    yield [file.read(size)[:0] for _ in range(BATCH)], None

    return epoch


def _webdataset(work: Work, urls=None):
    import webdataset as wds

    pipeline = wds.WebDataset(urls or work.shards, shardshuffle=8 if work.train else False)
    return pipeline.shuffle(1000) if work.train else pipeline


def _torchvision(work: Work):
    """torchvision at its fastest: its own decoder, bytes throughout, and normalising by batch."""
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    steps = v2.Compose(work.augmentations(v2))
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in work.normalisation)

    def prepare(data):
        return steps(decode_image(torch.frombuffer(data, dtype=torch.uint8), mode="RGB"))

    return prepare, lambda batch: (batch[0].float().sub_(mean).div_(std), batch[1])


def _in_workers(dataset, work: Work, **options) -> DataLoader:
    return DataLoader(
        dataset, num_workers=work.workers, persistent_workers=work.workers > 0, **options
    )


def _batches(samples):
    batch = []
    for data, _ in samples:
        batch.append(bytes(data))
        if len(batch) == BATCH:
            yield batch, None
            batch = []


PEERS = {
    "webdataset": webdataset_pil,
    "webdataset, tuned": webdataset_tuned,
    "LitData": litdata,
    "DALI": dali,
    "Ray Data": ray_data,
}
CONTENDERS = {
    "ray_wds": ray_wds,
    "ray_wds, later epochs": ray_wds_later_epochs,
    "ray_wds, no kernel": ray_wds_without_the_kernel,
    "ray_wds in a DataLoader": ray_wds_in_a_dataloader,
    "read()": plain_read,
    "webdataset, Albumentations": webdataset_albumentations,
    "TurboLoader": turboloader,
    **PEERS,
}
_IMAGES = ["ray_wds", *PEERS]
_CACHED = [*_IMAGES, "ray_wds, later epochs"]
_PHOTOS = [*_CACHED, "ray_wds, no kernel"]
_FEW = ["ray_wds", "ray_wds, later epochs", "webdataset", "webdataset, Albumentations", "DALI"]
_RAW = [name for name in _IMAGES if name != "webdataset, tuned"] + ["read()"]


def _recipe_works():
    for name, recipe in RECIPES.items():
        names = _FEW[:-1] if recipe.buckets else _FEW  # DALI cannot batch by shape
        alone, in_workers = [], []
        if recipe == Recipe():
            alone = [
                "TurboLoader",
                "ray_wds, no kernel",
                "webdataset, tuned",
                "LitData",
                "Ray Data",
            ]
            in_workers = ["TurboLoader", "ray_wds in a DataLoader"]
        work = Work("masked" if recipe.mask else "imagenet", "jpg", "imagenet", recipe=recipe)
        yield name, (work, names + alone)
        yield f"{name}, 2 workers", (replace(work, workers=2), names + in_workers)


WORKS = dict(_recipe_works()) | {
    "Large photographs": (Work("large", "jpg", "imagenet"), [*_FEW, "TurboLoader"]),
    "ImageNet evaluation": (Work("imagenet", "jpg", "imagenet", train=False), _PHOTOS),
    "256 pixels with captions": (Work("captions", "jpg", "imagenet", captions=True), _FEW[:3]),
    "CIFAR PNG": (Work("cifar_png", "png", "cifar"), _CACHED),
    "CIFAR JPEG": (Work("cifar_jpg", "jpg", "cifar"), _CACHED),
    "raw 2 KB": (Work("raw_2k", "bin", None), _RAW),
    "raw 100 KB": (Work("imagenet", "jpg", None), _RAW),
}
