"""Writes `index.json`, the wids index that declares shards' counts."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_path
from ray_wds.data.source.catalog import Catalog
from ray_wds.data.source.counts.count_formats import UNPACKED_SIZE
from ray_wds.data.storage.locations import file_name, redact, scheme
from ray_wds.data.storage.patterns import absolute

_WIDS_KIND = "wids-shard-index-v1"


class IndexEntry(NamedTuple):
    """One shard. Its sizes are in bytes, and 0 where they are not known."""

    url: str
    samples: int
    stored_size: int
    unpacked_size: int


def write_index_of(catalog: Catalog, path: str) -> None:
    """Scan a catalog's shards, and write their index. The catalog must ignore declared counts."""
    path = absolute(as_path("--output", path))
    if scheme(path):
        raise ConfigError("--output must be a local file. Write it here, and then upload it.")
    counts, unpacked_sizes = catalog.counts.tolist(), catalog.known_sizes.tolist()
    shards = []
    for url, count, unpacked in zip(catalog.urls, counts, unpacked_sizes, strict=True):
        # An index may hold no command, so a command's shard goes by its file name.
        name = file_name(url) if scheme(url) == "pipe" else url
        shards.append(IndexEntry(name, count, catalog.storage.stat(url).size or 0, unpacked))
    try:
        write_index(path, shards, _about_the_data(path))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def write_index(path: str, shards: Iterable[IndexEntry], about: Mapping[str, Any]) -> None:
    """Write an index, with locations relative where they can be. `about` has its other keys."""
    folder = os.path.dirname(os.path.abspath(path))
    entries = []
    for url, count, stored, unpacked in shards:
        location = os.path.relpath(url, folder) if url.startswith("/") else redact(url)
        entry = {"url": location, "nsamples": count}
        if stored:
            entry["filesize"] = stored
        if unpacked != stored:
            entry[UNPACKED_SIZE] = unpacked
        entries.append(entry)
    index = {"__kind__": _WIDS_KIND, "wids_version": 1, **about, "shardlist": entries}
    os.makedirs(folder, exist_ok=True)
    draft = f"{path}.part"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(index, file, indent=1)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def _about_the_data(path: str) -> dict[str, Any]:
    """Return what `pack` put into the index that is about to be replaced, and no scan can find."""
    try:
        with open(path, "rb") as file:
            earlier = json.load(file)
        return {key: earlier[key] for key in ("name", "classes") if key in earlier}
    except (OSError, RecursionError, TypeError, ValueError):
        return {}
