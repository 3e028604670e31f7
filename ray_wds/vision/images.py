"""`Images` and `ImageClassification`: the stages from encoded images to normalised batches."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from ray_wds.base.errors import ConfigError, SampleError, unknown
from ray_wds.base.migrations import upgrade_preset
from ray_wds.base.permutation import derive
from ray_wds.base.seeding import preserved_globals, seed_globals
from ray_wds.base.values import as_optional_count
from ray_wds.loader.fields import Fields, FieldsArgument, label_outside, read_label
from ray_wds.loader.stages import Items, Stages
from ray_wds.shards.pillow import IMAGE_FORMATS
from ray_wds.shards.shard import Sample, describe
from ray_wds.vision.presets import Channels, Prepared, Preset

Augment = Callable[[torch.Tensor], torch.Tensor]

_USUAL_FIELDS = ("jpg", "jpeg", "png", "webp")
_IMAGE_FIELDS = (*_USUAL_FIELDS, *sorted(IMAGE_FORMATS.keys() - _USUAL_FIELDS))


class Images(Stages):
    """A `Loader` transform that gives dicts: float32 N x 3 x H x W under "image", and `fields`.

        transform = Images("imagenet", train=True, fields={"txt": tokenize, "__key__": None})

    Batches travel as bytes and are normalised last, on the loader's device. Called on a single
    sample, it returns that sample's dict. After `batch_by_shape`, it crops to each step's shape.

    Args:
        preset: "imagenet" (random resized crop and flip; resize and centre crop to evaluate),
            "cifar" (pad, random crop and flip; as is to evaluate) or "plain" (as is).
        train: Whether to crop at random, and to `augment`.
        fields: Maps a field, or a path inside one such as "json.width", to a function of its
            decoded value, or to None for the value itself. Or just their names.
        augment: Takes and returns each cropped image as a uint8 3 x H x W tensor, as torchvision's
            RandAugment does. For it and the functions, the global generators are seeded per sample.
        size: The output's side, or (height, width), instead of the preset's.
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
        augment: Augment | None = None,
        size: int | Sequence[int] | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        image_field: str | Sequence[str] | None = None,
        white: float | None = None,
    ) -> None:
        fields = Fields(fields).functions  # since an iterator serves only once
        self._configure(_arguments_in(locals()))

    def _configure(self, options: dict[str, Any]) -> None:
        self.__options, self.__setup = options, _Setup(**options)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that it was made with."""
        return dict(self.__options)

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with other values for some arguments, such as `train=False`."""
        for name in changes.keys() - self.__options.keys():
            raise unknown("option", name, self.__options)
        changed = copy.copy(self)  # with whatever a subclass has added
        changed.__setstate__({"options": self.__options | changes})
        return changed

    def __getstate__(self) -> dict[str, Any]:
        of_subclass = {k: v for k, v in vars(self).items() if not k.startswith("_Images__")}
        return of_subclass | {"options": self.__options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(upgrade_preset(state))
        self._configure(state.pop("options"))
        vars(self).update(state)

    def cache_key(self) -> str:
        return self.__setup.preset.cache_key()

    def prepare_sample(self, sample: Sample, seed: int) -> Prepared:
        """Only find things. Decoding waits for the batch, into which it can then write."""
        setup = self.__setup
        for field in setup.image_fields:
            if field in sample:
                return sample, field, setup.extras.read(sample)
        raise _no_image(sample, setup.image_fields)

    def collate_batch(self, items: Items) -> Any:
        images, extras = self.__crop_and_augment(items)
        return self.__setup.extras.batch(images, extras) if extras else None

    def finish_batch(self, batch: Any) -> Any:
        normalise = self.__setup.preset.normalise
        if isinstance(batch, dict):
            return batch | {"image": normalise(batch["image"])}
        return normalise(batch[0]), batch[1]

    def finish_sample(self, value: Prepared, seed: int) -> Any:
        images, (extra,) = self.__crop_and_augment(Items([value], [seed]))
        return self.__setup.extras.single(self.__setup.preset.normalise(images)[0], extra)

    def __crop_and_augment(self, items: Items) -> tuple[torch.Tensor, list[Any]]:
        """Return the good samples' images, still as bytes, and what goes with each."""
        setup = self.__setup
        images = torch.from_numpy(setup.preset.crop_all(items, self.decoded_cache))
        extras = [extra for _, _, extra in items.values]
        if setup.augment is None and not setup.extras.has_functions:
            return images, extras

        def run_user_code(index: int) -> int:
            seed_globals(derive(items.seeds[index]))  # or `random` could repeat the crop's draws
            if setup.augment is not None:
                _augment_in_place(setup.augment, images[index])
            extras[index] = setup.extras.convert(extras[index])
            return index

        with preserved_globals():
            good = items.each(run_user_code)
        return images if len(good) == len(images) else images[good], [extras[i] for i in good]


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
        mean: Channels | None = None,
        std: Channels | None = None,
        image_field: str | Sequence[str] | None = None,
        label_field: str = "cls",
        num_classes: int | None = None,
        missing_label: int | None = None,
        augment: Augment | None = None,
        white: float | None = None,
    ) -> None:
        self._configure(_arguments_in(locals()))


def preprocessing_of(transform: Any) -> dict[str, Any] | None:
    """Return how it resizes, crops and normalises for evaluation, unless it is the user's code."""
    is_ours = type(transform) in (Images, ImageClassification)
    return _Setup(**transform.options).preset.preprocessing() if is_ours else None


def _arguments_in(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name != "self"}


class _Setup:
    """The checked options. They are an object apart, to take no names from a user's subclass."""

    def __init__(
        self,
        preset: str,
        train: bool,
        size: int | Sequence[int] | None,
        mean: Channels | None,
        std: Channels | None,
        white: float | None,
        image_field: str | Sequence[str] | None,
        augment: Augment | None,
        **extras: Any,
    ) -> None:
        self.preset = Preset(preset, train, size, mean, std, white)
        names = image_field.split(";") if isinstance(image_field, str) else image_field
        self.image_fields = tuple(name.lower() for name in names or _IMAGE_FIELDS)
        if augment is not None and (not callable(augment) or isinstance(augment, type)):
            raise ConfigError(f"augment must be a callable such as RandAugment(), not {augment!r}.")
        self.augment = augment if self.preset.train else None
        self.extras = _AsDict(**extras) if "fields" in extras else _AsPair(**extras)


class _AsDict(Fields):
    """What goes with the image in `Images`."""

    def __init__(self, fields: FieldsArgument | None) -> None:
        super().__init__(fields)
        if "image" in self.functions:
            raise ConfigError("fields must name a sample's fields other than the image: 'image'.")

    def batch(self, images: torch.Tensor, values: list[Any]) -> Any:
        return {"image": images} | self.collate(values)

    def single(self, image: torch.Tensor, value: Any) -> Any:
        return {"image": image} | value


class _AsPair:
    """What goes with the image in `ImageClassification`."""

    has_functions = False

    def __init__(
        self, label_field: str, num_classes: int | None, missing_label: int | None
    ) -> None:
        self._field = label_field
        self._classes = as_optional_count("num_classes", num_classes)
        self._missing = as_optional_count("missing_label", missing_label, least=-(1 << 63))

    def read(self, sample: Sample) -> int | None:
        label = read_label(sample, self._field, may_lack=self._missing is not None)
        if label is None:
            return self._missing
        if self._classes is not None and not 0 <= label < self._classes:
            raise label_outside(label, self._classes, sample)
        return label

    def convert(self, label: Any) -> Any:
        return label

    def batch(self, images: torch.Tensor, labels: list[Any]) -> Any:
        return images, torch.from_numpy(np.array(labels, np.int64))

    def single(self, image: torch.Tensor, label: Any) -> Any:
        return image, torch.tensor(label)


def _augment_in_place(augment: Augment, image: torch.Tensor) -> None:
    result = augment(image)
    kind = getattr(result, "dtype", type(result).__name__), getattr(result, "shape", ())
    if kind != (image.dtype, image.shape):
        raise ConfigError(
            f"augment must return what it gets, a uint8 tensor of {list(image.shape)}, and "
            f"not {kind[0]} {list(kind[1])}. The preset crops first, and normalises last."
        )
    image.copy_(result)


def _no_image(sample: Sample, fields: tuple[str, ...]) -> SampleError:
    other = next((field for field in sample if field.rpartition(".")[2] in IMAGE_FORMATS), None)
    advice = "It may be a stray file; if images are under another field, name it with image_field."
    if other:
        advice = f"A key ends at the first dot of a file's name. Set image_field={other!r}."
    return SampleError(f"{describe(sample)} has no image under {', '.join(fields[:4])}. {advice}")
