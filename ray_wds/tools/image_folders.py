"""Reads labelled images for packing: from a folder per class, or a torchvision data set."""

import inspect
import json
import logging
import operator
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray_wds.base.errors import ConfigError, listed, printable, unknown
from ray_wds.base.values import as_path
from ray_wds.data.shards.shard import Sample
from ray_wds.data.source.counts.count_files import INDEX_NAME
from ray_wds.tools.class_folders import list_class_folders

log = logging.getLogger(__name__)

Collection = tuple[Iterator[Sample], list[str]]  # the samples, and the names of their classes


def open_collection(source: str, root: str, split: str, classes_from: str | None) -> Collection:
    folder = Path(os.path.expanduser(as_path("The source", source)))
    if folder.is_dir():
        return _image_folder(
            folder, None if classes_from is None else _stored_classes(classes_from)
        )
    if os.sep in source:
        raise ConfigError(f"There is no folder {folder}.")
    if classes_from is not None:
        raise ConfigError(
            "--classes-from is for folders: a torchvision data set has its own labels."
        )
    return _torchvision(source, as_path("--root", root), split)


def _stored_classes(folder: str) -> list[str]:
    index = Path(os.path.expanduser(as_path("--classes-from", folder)), INDEX_NAME)
    try:
        return [str(name) for name in json.loads(index.read_bytes())["classes"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{folder} has no {INDEX_NAME} with class names.") from None


def _composed(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems with its letter."""
    return unicodedata.normalize("NFC", name)


def _labels(folders: list[str], classes: list[str]) -> dict[str, int]:
    """Return each folder's label. An earlier pack may have one name in two forms."""
    exact = {name: label for label, name in enumerate(classes)}
    known = {_composed(name): label for name, label in exact.items()} | exact
    strangers = [name for name in folders if name not in known and _composed(name) not in known]
    if strangers:
        raise ConfigError(
            f"The earlier pack lacks these classes: {listed(map(repr, strangers))}. Rename their "
            "folders as they were then, or move them away."
        )
    return {name: known[name if name in known else _composed(name)] for name in folders}


def _image_folder(folder: Path, classes: list[str] | None) -> Collection:
    found = list_class_folders(folder)
    classes = classes or sorted(set(map(_composed, found.names)))
    labels = _labels(found.names, classes)
    if not found.images:
        raise ConfigError(
            f"{folder} has no images in subfolders. Put each class in a folder of its own."
        )
    for paths, what in [
        (found.others, "files that are not images in a class's folder"),
        (found.links, "links that loop, or lead to images that are packed already"),
    ]:
        if paths:
            log.warning("Left out %d %s: %s", len(paths), what, printable(listed(paths, 3)))

    def samples() -> Iterator[Sample]:
        for number, path in enumerate(found.images):
            label = labels[path.parts[0]]
            extension = path.suffix[1:].lower()
            try:
                data = (folder / path).read_bytes()
            except OSError as error:
                raise ConfigError(f"Cannot read {folder / path}: {error.strerror}.") from None
            yield {
                "__key__": f"{number:09d}",
                extension: data,
                "cls": label,
                "json": {"class": classes[label], "file": path.as_posix()},
            }

    return samples(), classes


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
            yield {"png": image, "cls": operator.index(label)}

    return samples(), [str(each) for each in getattr(dataset, "classes", [])]
