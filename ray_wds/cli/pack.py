"""`ray-wds pack`: labelled images, from a folder per class or a torchvision data set."""

import inspect
import json
import logging
import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tyro.conf import Positional

from ray_wds.base.errors import ConfigError, listed, printable, unknown
from ray_wds.base.values import as_path, format_count
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say
from ray_wds.shards.pillow import IMAGE_FORMATS
from ray_wds.shards.shard import Sample
from ray_wds.source.class_names import normalized
from ray_wds.source.count_files import INDEX_NAME
from ray_wds.source.pack import Numbered, pack
from ray_wds.storage.locations import redact

log = logging.getLogger(__name__)

_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")

Collection = tuple[Numbered, list[str]]  # the samples, and the names of their classes


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write shuffled shards, and an index.json of their counts and class names."""

    source: Positional[str]
    """A folder with a subfolder per class, or a torchvision data set such as CIFAR10."""
    folder: Positional[str]
    """Where the shards go."""
    split: str = "train"
    """torchvision's train, test or val."""
    root: str = "downloads"
    """torchvision's download folder."""
    classes_from: str | None = None
    """An earlier pack's folder, whose class numbers to use."""
    prefix: str = "shard"
    """The start of each shard's name."""
    max_samples: int = 10_000
    """Samples per shard, at most."""
    max_size: str = "250MB"
    """A shard ends at this size."""
    shuffle: bool = True
    """Shuffle over all samples."""
    seed: int = 0
    """Decides the order."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "pack", arguments)
    keys = ("prefix", "max_samples", "max_size", "shuffle", "seed")
    settings = {key: getattr(options, key) for key in keys}
    try:
        samples, classes = _open_collection(options)
        shards = pack(samples, options.folder, classes=classes, **settings)
    except OSError as error:
        raise ConfigError(
            f"Cannot pack {options.source} into {redact(options.folder)}: {error}."
        ) from None
    what = format_count(samples.count, "sample")
    if classes:
        what += f" of {format_count(len(classes), 'class', 'classes')}"
    say(f"Wrote {what} to {format_count(len(shards), 'shard')} in {redact(options.folder)}")


def _open_collection(options: Options) -> Collection:
    source, earlier = options.source, options.classes_from
    folder = Path(os.path.expanduser(as_path("The source", source)))
    if folder.is_dir():
        return _image_folder(folder, None if earlier is None else _stored_classes(earlier))
    if os.sep in source:
        raise ConfigError(f"There is no folder {folder}.")
    if earlier is not None:
        raise ConfigError(
            "--classes-from is for folders: a torchvision data set has its own labels."
        )
    return _torchvision(source, as_path("--root", options.root), options.split)


def _stored_classes(folder: str) -> list[str]:
    index = Path(os.path.expanduser(as_path("--classes-from", folder)), INDEX_NAME)
    try:
        return [str(name) for name in json.loads(index.read_bytes())["classes"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{folder} has no {INDEX_NAME} with class names.") from None


def _labels(folders: list[str], classes: list[str]) -> dict[str, int]:
    """Return each folder's label. An earlier pack may have one name in two Unicode forms."""
    exact = {name: label for label, name in enumerate(classes)}
    known = {normalized(name): label for name, label in exact.items()}
    new = [name for name in folders if normalized(name) not in known]
    if new:
        raise ConfigError(
            f"The earlier pack lacks these classes: {listed(map(repr, new))}. Rename their "
            "folders as they were then, or move them away."
        )
    return {name: exact.get(name, known[normalized(name)]) for name in folders}


def _image_folder(folder: Path, classes: list[str] | None) -> Collection:
    names, images = _find_images(folder)
    if not images:
        raise ConfigError(
            f"{folder} has no images in subfolders. Put each class in a folder of its own."
        )
    classes = classes or sorted(set(map(normalized, names)))
    labels = _labels(names, classes)

    def load(number: int) -> Sample:
        path = images[number]
        label = labels[path.partition("/")[0]]
        with open(f"{folder}/{path}", "rb", buffering=0) as file:
            data = file.read()
        about = {"class": classes[label], "file": path}
        return {_extension(path): data, "cls": label, "json": about}

    return Numbered(len(images), load), classes


def _find_images(root: Path) -> tuple[list[str], list[str]]:
    """Return the names of the classes' folders, and their images' paths from the root."""
    entries, real_root = _visible(os.listdir(root)), root.resolve()
    folders = {name: (root / name).resolve() for name in entries if (root / name).is_dir()}
    folders = {name: real for name, real in folders.items() if not real_root.is_relative_to(real)}
    class_folders = set(folders.values())
    images: list[str] = []
    left_out = [name for name in entries if name not in folders]
    for name, own in folders.items():
        seen = {own, *own.parents, real_root, *real_root.parents}
        for folder, subfolders, files in os.walk(root / name, onerror=_raise, followlinks=True):
            here = Path(folder).relative_to(root)
            subfolders[:] = _visible(subfolders)
            for path in [Path(folder, subfolder) for subfolder in subfolders]:
                real = path.resolve()
                # A link into a class would give its images a second label.
                if real in seen or (path.is_symlink() and class_folders & {real, *real.parents}):
                    left_out.append(f"{here}/{path.name}")
                    subfolders.remove(path.name)
                else:
                    seen.add(real)
            for file in _visible(files):
                (images if _extension(file) in IMAGE_FORMATS else left_out).append(f"{here}/{file}")
    if left_out:
        log.warning(
            "Left out %d entries that are no images in a class's folder, or are links that loop or "
            "lead into a class: %s",
            len(left_out),
            printable(listed(left_out, 3)),
        )
    return list(folders), images


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name not in _SYSTEM_FILES)


def _extension(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def _raise(error: OSError) -> NoReturn:
    """`os.walk` would pass over a folder that it cannot read."""
    raise error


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

    def load(number: int) -> Sample:
        image, label = dataset[number]
        if not hasattr(label, "__index__"):
            raise ConfigError(f"{name} has no plain class labels. Pack it with ray_wds.pack.")
        return {"png": image, "cls": operator.index(label)}

    return Numbered(len(dataset), load), [str(each) for each in getattr(dataset, "classes", [])]
