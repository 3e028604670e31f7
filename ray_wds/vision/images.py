"""`Images` and `ImageClassification`: the stages from encoded images to normalised batches."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ray_wds.base.errors import ConfigError, SampleError
from ray_wds.base.migrations import upgrade_preset
from ray_wds.base.permutation import derive
from ray_wds.base.seeding import preserved_globals, seed_globals
from ray_wds.base.values import as_switch
from ray_wds.loader.decoding import as_white
from ray_wds.loader.fields import Fields, FieldsArgument, extras_of
from ray_wds.loader.stages import Configured, Items
from ray_wds.shards.media import fields_among
from ray_wds.shards.pillow import IMAGE_FORMATS
from ray_wds.shards.shard import Sample, describe
from ray_wds.vision.cropper import CROP, Cropped, Cropper, Followers, Names, Prepared
from ray_wds.vision.normalising import Memory, Normaliser, widened
from ray_wds.vision.view import Channels, views_of

Augment = Callable[[torch.Tensor], torch.Tensor]

_USUAL_FIELDS = ("jpg", "jpeg", "png", "webp")
_IMAGE_FIELDS = (*_USUAL_FIELDS, *sorted(IMAGE_FORMATS.keys() - _USUAL_FIELDS))


class Images(Configured):
    """A `Loader` transform that gives dicts: float32 N x 3 x H x W under "image", and `fields`.

        transform = Images("imagenet", train=True, fields={"txt": tokenize, "__key__": None})

    Batches travel as bytes and are normalised last, on the loader's device. Called on a single
    sample, it returns that sample's dict. After `batch_by_shape`, it crops to each step's shape.

    Args:
        preset: "imagenet" (random resized crop and flip; resize and centre crop to evaluate),
            "clip" (open_clip's version of that), "cifar" (pad, random crop and flip; as is to
            evaluate) or "plain" (as is).
        train: Whether to crop and flip at random, and to `augment`.
        fields: Maps a field, or a path inside one such as "json.width", to a function of its
            decoded value, or to None for the value itself. Or just their names. "__crop__" gives
            top, left, height, width, flipped, and the image's own height and width.
        augment: Takes and returns each cropped image as a uint8 3 x H x W tensor, as torchvision's
            RandAugment does; or a list of such. For it and the functions, the global generators
            are seeded per sample.
        size: The output's side, or (height, width), instead of the preset's.
        scale, ratio: The least and most of a random crop's share of the area, and of its width
            over its height, as in RandomResizedCrop. After `batch_by_shape`, ratio 1 is the step's.
        flip: Whether training mirrors half of the images.
        interpolation: "bilinear", "bicubic" or "lanczos".
        crop_share: The part of the shorter side that evaluation's centre crop takes.
        views: For several crops of one decoding: dicts of the settings from `augment` to here,
            and a count `n`. "image" and what follows it are then lists, with a batch for each view.
        masks: Fields that follow the crop with their stored values, as N x H x W.
        boxes: Fields or paths with rows of left, top, right and bottom in pixels. They follow the
            crop as a list of K x 4 tensors, clipped to it.
        paired: Fields of images that are cropped and normalised like the image, but not augmented.
        mean, std: One value or three, on a scale of 0 to 1, instead of the preset's.
        image_field: Where the image is, if not under jpg, jpeg, png or webp.
        white: The value that is white in images of more than 8 bits, such as 4095.
    """

    __module__ = "ray_wds.vision"  # which is what pickles name

    uses_global_rng = False  # it seeds them itself, and only if it runs the user's code

    def __init__(
        self,
        preset: str = "imagenet",
        train: bool = False,
        *,
        fields: FieldsArgument | None = None,
        augment: Augment | Sequence[Augment] | None = None,
        size: int | Sequence[int] | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        flip: bool | None = None,
        interpolation: str | None = None,
        crop_share: float | None = None,
        views: Sequence[Mapping[str, Any]] | None = None,
        masks: Names = None,
        boxes: Names = None,
        paired: Names = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        image_field: str | Sequence[str] | None = None,
        white: float | None = None,
    ) -> None:
        fields = Fields(fields).functions  # since an iterator serves only once
        self._set_options(locals())
        self.__setup.refuse_second_images(besides=self.__setup.image_fields)

    def _configure(self, options: dict[str, Any]) -> None:
        self.__setup = _Setup(options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_preset(state))

    def cache_key(self) -> str:
        return self.__setup.cropper.cache_key()

    def prepare_sample(self, sample: Sample, seed: int) -> Prepared:
        """Only find things. Decoding waits for the batch, into which it can then write."""
        setup = self.__setup
        for field in setup.image_fields:
            if field in sample:
                if setup.uncropped:
                    setup.refuse_second_images(besides=[field])
                return sample, field, setup.extras.read(sample)
        raise _no_image(sample, setup.image_fields)

    def collate_batch(self, items: Items) -> Any:
        cropped, extras = self.__crop_and_augment(items)
        return self.__setup.extras.batch(cropped, extras) if extras else None

    def finish_batch(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return self.__setup.finish(batch)
        return self.__setup.finish({"image": batch[0]})["image"], batch[1]

    def finish_sample(self, value: Prepared, seed: int) -> Any:
        setup = self.__setup
        cropped, (extra,) = self.__crop_and_augment(Items([value], [seed]))
        single = {
            name: setup.from_views([batch[0] for batch in setup.as_views(value)])
            for name, value in setup.finish(cropped).items()
        }
        return setup.extras.single(single, extra)

    def __crop_and_augment(self, items: Items) -> tuple[dict[str, Any], list[Any]]:
        """Return the good samples' images as bytes, with their followers, and the rest of each."""
        setup = self.__setup
        cropped = setup.cropper.crop_all(items, self.decoded_cache)
        extras = [extra for _, _, extra in items.values]
        if not (extras and setup.runs_user_code):
            return setup.as_tensors(cropped), extras
        augmenters = setup.augmenters()

        def run_user_code(index: int) -> int:
            seed_globals(derive(items.seeds[index]))  # or `random` could repeat the crop's draws
            for number, augment in augmenters:
                augment(cropped["image"][number][index])
            extras[index] = setup.extras.convert(extras[index])
            return index

        with preserved_globals():
            good = items.each(run_user_code)
        if len(good) < len(extras):
            cropped = {name: [_rows(b, good) for b in each] for name, each in cropped.items()}
        return setup.as_tensors(cropped), [extras[index] for index in good]


class ImageClassification(Images):
    """A `Loader` transform that gives (float32 N x 3 x H x W images, int64 labels).

        Loader(source, batch_size=64, transform=ImageClassification("imagenet", train=True))

    It is `Images` with a label, and its other arguments mean the same. Called on a single sample,
    it returns that sample's (image, label).

    Args:
        label_field: Where the label is: a field, or a path inside one such as "json.label".
        num_classes: If given, a label outside it stops the run.
        missing_label: The label of a sample that has none. By default that is a bad sample.
    """

    __module__ = "ray_wds.vision"

    def __init__(
        self,
        preset: str = "imagenet",
        train: bool = False,
        *,
        size: int | Sequence[int] | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        flip: bool | None = None,
        interpolation: str | None = None,
        crop_share: float | None = None,
        views: Sequence[Mapping[str, Any]] | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        image_field: str | Sequence[str] | None = None,
        label_field: str = "cls",
        num_classes: int | None = None,
        missing_label: int | None = None,
        augment: Augment | Sequence[Augment] | None = None,
        white: float | None = None,
    ) -> None:
        self._set_options(locals())


def preprocessing_of(transform: Any) -> dict[str, Any] | None:
    """Describe evaluation to other libraries, unless it is the user's code or has several views.

    `resize` is a shorter side, or both sides.
    """
    if type(transform) not in (Images, ImageClassification) or transform.options["views"]:
        return None
    setup = _Setup(transform.options)
    (view,) = setup.views
    return {
        "resize": list(view.resize) if isinstance(view.resize, tuple) else view.resize,
        "interpolation": view.interpolation.name,
        "crop": list(view.size) if view.zooms and view.size else None,
        "mean": setup.normalise.mean,
        "std": setup.normalise.std,
    }


class _Setup:
    """The checked options. They are an object apart, to take no names from a user's subclass."""

    def __init__(self, options: dict[str, Any]) -> None:
        preset, views, image_field = options["preset"], options["views"], options["image_field"]
        self.views = views_of(preset, as_switch("train", options["train"]), options, views)
        self._has_views = views is not None
        self.normalise = Normaliser(preset, options["mean"], options["std"])
        self.extras = extras_of(options)
        has_crop = CROP in self.extras.functions
        if self.extras.functions.pop(CROP, None) is not None:
            raise ConfigError(f"{CROP} takes no function in fields. Give it None.")
        self._followers = followers = Followers(options, has_crop)
        entries = ["image", *self.extras.functions, *followers.names]
        for name in (name for name in entries if entries.count(name) > 1):
            raise ConfigError(
                f"{name!r} would be in the batch twice. fields, masks, boxes and paired must name "
                "different fields of a sample, other than the image."
            )
        self.cropper = Cropper(self.views, followers, as_white(options["white"]))
        self._memory: dict[tuple[str, int], Memory] = defaultdict(Memory)

        names = image_field.split(";") if isinstance(image_field, str) else image_field
        taken = [name.lower() for name in followers.names]
        usual_fields = [name for name in _IMAGE_FIELDS if name not in taken]
        self.image_fields = tuple(name.lower() for name in names or usual_fields)
        is_random = any(view.is_random for view in self.views)
        self.uncropped = list(filter(_is_image, self.extras.functions)) if is_random else []
        steps = [step for view in self.views for step in view.augment]
        self.runs_user_code = bool(steps) or self.extras.has_functions
        if steps:
            from ray_wds.vision.augment import moving_pixels  # here, and not in each worker

            for name in moving_pixels(steps if followers.masks_boxes_or_pairs else []):
                raise ConfigError(
                    f"augment has {name}, which moves pixels, and masks, boxes and paired images "
                    "follow only the crop and its flip. Keep to transforms of colour."
                )

    def refuse_second_images(self, besides: Sequence[str]) -> None:
        for name in self.uncropped:
            if name.lower() not in besides:
                raise ConfigError(
                    f"fields names the image {name}, which would not follow the random crop. "
                    f"Name it in masks=[{name!r}] or paired=[{name!r}] instead."
                )

    def augmenters(self) -> list[tuple[int, Callable[[np.ndarray], None]]]:
        """Return each view's number and function, made anew since transforms can be changed."""
        augmented = [(number, view) for number, view in enumerate(self.views) if view.augment]
        if not augmented:
            return []
        from ray_wds.vision.augment import augmenter

        return [(number, augmenter(view.augment)) for number, view in augmented]

    def as_tensors(self, cropped: Cropped) -> dict[str, Any]:
        return {
            name: self.from_views([b if type(b) is list else torch.from_numpy(b) for b in batches])
            for name, batches in cropped.items()
        }

    def finish(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch, masks = dict(batch), self._followers.masks
        for name in ("image", *self._followers.paired, *masks):
            step = widened if name in masks else self.normalise
            views = enumerate(self.as_views(batch[name]))
            batch[name] = self.from_views([step(v, self._memory[name, n]) for n, v in views])
        return batch

    def as_views(self, value: Any) -> list[Any]:
        return value if self._has_views else [value]

    def from_views(self, values: list[Any]) -> Any:
        return values if self._has_views else values[0]


def _rows(batch: Any, indexes: list[int]) -> Any:
    return [batch[index] for index in indexes] if isinstance(batch, list) else batch[indexes]


def _is_image(field: str) -> bool:
    return field.rpartition(".")[2].lower() in IMAGE_FORMATS


def _no_image(sample: Sample, fields: tuple[str, ...]) -> SampleError:
    other = next((field for field in sample if _is_image(field)), None)
    advice = "It may be a stray file; if images are under another field, name it with image_field."
    if other:
        advice = f"A key ends at the first dot of a file's name. Set image_field={other!r}."
    elif fields_among(sample):
        advice = 'For sounds and videos, set preset to "audio" or "video", or see ray_wds.media.'
    return SampleError(f"{describe(sample)} has no image under {', '.join(fields[:4])}. {advice}")
