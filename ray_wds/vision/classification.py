"""`ImageClassification`: from encoded images and labels to normalised batches."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.old_pickles import upgrade_preset
from ray_wds.base.values import as_optional_count
from ray_wds.data.samples.decoding import bad_field
from ray_wds.data.samples.stages import StagedTransform, Stages
from ray_wds.data.shards.shard import Sample, describe
from ray_wds.vision.codecs.encoded_image import EncodedImage
from ray_wds.vision.fields import IMAGE_FIELDS, find_image, read_label
from ray_wds.vision.presets import Preset

Batch = tuple[torch.Tensor, torch.Tensor]  # images and labels


class ImageClassification(StagedTransform):
    """A `Loader` transform that gives (float32 N x 3 x H x W images, int64 labels).

        Loader(source, batch_size=64, transform=ImageClassification("imagenet", train=True))

    Batches travel as bytes and are normalised last, on the loader's device. Called on a single
    sample, it returns that sample's (image, label).

    Args:
        preset: "imagenet" (random resized crop and flip; resize and centre crop to evaluate),
            "cifar" (pad, random crop and flip; as is to evaluate) or "plain" (as is).
        train: Whether to augment.
        size: The output's side, or (height, width), instead of the preset's.
        mean, std: One value or three, on a scale of 0 to 1, instead of the preset's.
        image_field: Where the image is, if not under jpg, jpeg, png or webp.
        label_field: Where the label is: a field, or a path inside one such as "json.label".
        num_classes: If given, a label outside it stops the run.
        missing_label: The label of a sample that has none. By default that is a bad sample.
    """

    def __init__(
        self,
        preset: str = "imagenet",
        train: bool = False,
        *,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        image_field: str | Sequence[str] | None = None,
        label_field: str = "cls",
        num_classes: int | None = None,
        missing_label: int | None = None,
    ) -> None:
        self._arguments: dict[str, Any] = {
            "preset": preset,
            "train": train,
            "size": size,
            "mean": mean,
            "std": std,
            "image_field": image_field,
            "label_field": label_field,
            "num_classes": num_classes,
            "missing_label": missing_label,
        }
        self._stages = _ClassificationStages(**self._arguments)

    @property
    def stages(self) -> Stages[Any]:
        return self._stages

    def with_options(self, **changes: Any) -> "ImageClassification":
        """Return a copy with other values for some arguments, such as `train=False`."""
        for name in changes:
            if name not in self._arguments:
                raise unknown("option", name, self._arguments)
        changed = copy.copy(self)
        changed.__setstate__({"_arguments": self._arguments | changes})
        return changed

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stages"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_preset(state))
        self._stages = _ClassificationStages(**self._arguments)


class _Decoded(NamedTuple):
    """A sample before its random crop."""

    image: EncodedImage | np.ndarray
    label: int
    sample: Sample  # these two are for messages
    field: str


class _ClassificationStages(Stages[_Decoded]):
    """Applies a preset to each sample's image, and reads its label."""

    def __init__(
        self,
        image_field: str | Sequence[str] | None,
        label_field: str,
        num_classes: int | None,
        missing_label: int | None,
        **preset: Any,
    ) -> None:
        self._preset = Preset(**preset)
        fields = image_field.split(";") if isinstance(image_field, str) else image_field
        self._image_fields = tuple(field.lower() for field in fields or IMAGE_FIELDS)
        self._label_field = label_field
        self._num_classes = as_optional_count("num_classes", num_classes)
        self._missing_label = as_optional_count("missing_label", missing_label, least=-(1 << 63))

    def decode(self, sample: Sample) -> _Decoded:
        field = find_image(sample, self._image_fields)
        label = read_label(sample, self._label_field, may_lack=self._missing_label is not None)
        if label is None:
            assert self._missing_label is not None
            label = self._missing_label
        elif self._num_classes is not None and not 0 <= label < self._num_classes:
            raise label_outside(label, self._num_classes, sample)
        try:
            return _Decoded(self._preset.decode(sample[field]), label, sample, field)
        except ValueError as error:
            raise bad_field(sample, field, error) from error

    def augment(
        self, items: Iterable[_Decoded], seeds: list[int]
    ) -> tuple[Batch | None, dict[int, Exception]]:
        good: list[_Decoded] = []
        crops: list[np.ndarray] = []
        errors: dict[int, Exception] = {}
        for index, (item, seed) in enumerate(zip(items, seeds, strict=True)):
            try:
                crops.append(self._preset.crop(item.image, seed))
                good.append(item)
            except ValueError as error:
                errors[index] = bad_field(item.sample, item.field, error)
            except Exception as error:
                errors[index] = error
        if not good:
            return None, errors
        return (_stack(crops, good), torch.tensor([item.label for item in good])), errors

    def finish(self, batch: Batch) -> Batch:
        images, labels = batch
        return self._preset.normalise(images), labels


def _stack(crops: list[np.ndarray], items: list[_Decoded]) -> torch.Tensor:
    """Join height x width x 3 crops to N x 3 x height x width bytes."""
    shape = crops[0].shape
    images = np.empty((len(crops), 3, *shape[:2]), np.uint8)
    for image, crop, item in zip(images.transpose(0, 2, 3, 1), crops, items, strict=True):
        if crop.shape != shape:
            raise ConfigError(
                f"Images differ in size: {describe(items[0].sample)} is {shape[1]} x {shape[0]}, "
                f"and {describe(item.sample)} is {crop.shape[1]} x {crop.shape[0]}. Set size "
                '(image_size in a config), or use the "imagenet" preset.'
            )
        image[...] = crop
    return torch.from_numpy(images)


def label_outside(label: int, num_classes: int, sample: Sample) -> ConfigError:
    """Build the error for a label that the model has no output for. It is never skipped."""
    return ConfigError(
        f"The label {label} of {describe(sample)} is outside num_classes={num_classes} "
        f"(0 to {num_classes - 1}). Set num_classes to fit the data."
    )
