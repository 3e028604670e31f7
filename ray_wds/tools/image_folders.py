"""Reads labelled images for packing: from a folder per class, or a torchvision data set."""

import inspect
import io
import json
import logging
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray_wds.base.errors import ConfigError, printable, unknown
from ray_wds.data.samples.decoding import IMAGE_EXTENSIONS
from ray_wds.data.shards.shard import Sample
from ray_wds.data.source.count_files import INDEX_NAME

log = logging.getLogger(__name__)

Collection = tuple[Iterator[Sample], list[str]]  # the samples, and the names of their classes


def open_collection(source: str, root: str, split: str, classes_from: str | None) -> Collection:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return _image_folder(folder, _stored_classes(classes_from) if classes_from else None)
    if os.sep in source:
        raise ConfigError(f"There is no folder {folder}.")
    return _torchvision(source, root, split)


def _stored_classes(folder: str) -> list[str]:
    try:
        return list(json.loads(Path(folder, INDEX_NAME).read_bytes())["classes"])
    except (OSError, ValueError, KeyError):
        raise ConfigError(f"{folder} has no {INDEX_NAME} with class names.") from None


def _image_folder(folder: Path, classes: list[str] | None) -> Collection:
    found = sorted(path.name for path in folder.iterdir() if path.is_dir() and _is_shown(path.name))
    labels = {name: label for label, name in enumerate(classes or found)}
    strangers = [name for name in found if name not in labels]
    if strangers:
        raise ConfigError(f"The class {strangers[0]!r} is not among the earlier pack's.")
    images, others = list[Path](), list[Path]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(filter(_is_shown, folders))
        for name in sorted(filter(_is_shown, names)):
            path = Path(parent, name).relative_to(folder)
            is_image = path.suffix[1:].lower() in IMAGE_EXTENSIONS and len(path.parts) > 1
            if is_image:
                images.append(path)
            else:
                others.append(path)
    if not images:
        raise ConfigError(
            f"{folder} has no images in subfolders. Put each class in a folder of its own."
        )
    if others:
        first = printable(str(others[0]))
        log.warning(
            "Left out %d files that are not images in a class's folder: %s", len(others), first
        )

    def samples() -> Iterator[Sample]:
        for number, path in enumerate(images):
            extension = path.suffix[1:].lower()
            try:
                data = (folder / path).read_bytes()
            except OSError as error:
                raise ConfigError(f"Cannot read {folder / path}: {error.strerror}.") from None
            yield {
                "__key__": f"{number:09d}",
                extension: data,
                "cls": labels[path.parts[0]],
                "json": {"class": path.parts[0], "file": path.as_posix()},
            }

    return samples(), list(labels)


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _torchvision(name: str, root: str, split: str) -> Collection:
    from torchvision import datasets

    known = {each.lower(): each for each in datasets.__all__}
    spelled = name.lower().replace("-", "").replace("_", "")
    if spelled not in known:
        raise unknown("folder or torchvision data set", name, known.values())
    factory = getattr(datasets, known[spelled])
    accepted = inspect.signature(factory).parameters
    options: dict[str, Any] = {"download": True} if "download" in accepted else {}
    if "train" not in accepted:
        options["split"] = split
    elif split in ("train", "test", "val"):
        options["train"] = split == "train"
    else:
        raise unknown("split", split, ("train", "test", "val"))
    try:
        dataset = factory(root, **options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot load {known[spelled]} from {root}: {error}") from None

    def samples() -> Iterator[Sample]:
        for number in range(len(dataset)):
            image, label = dataset[number]
            if not hasattr(label, "__index__"):
                raise ConfigError(f"{name} has no plain class labels. Pack it with ray_wds.pack.")
            encoded = io.BytesIO()
            image.save(encoded, "PNG")
            yield {"png": encoded.getvalue(), "cls": operator.index(label)}

    return samples(), [str(each) for each in getattr(dataset, "classes", [])]
